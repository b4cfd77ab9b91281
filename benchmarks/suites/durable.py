"""The durable stores and the outbox, all synced, against python-socketio in memory."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import simpleio

from .. import scenarios, stores
from ..bodies import SMALL, numbered
from ..contenders import ours
from ..contenders.interface import Pair
from ..report import Report, Row
from ..trials import PATIENCE, CheckFailed, Plan
from .peers import SINGLES, WEBSOCKET, WIDE, better, start_socketio

LOOP = 500  # sends that each wait for a sync


def run(plan: Plan, report: Report) -> None:
    with ExitStack() as stack:
        _rates(plan, report, stack)
    for name, store in stores.DURABLE.items():
        with store() as url:
            _against_bare_writes(plan, report, name, url)
            with ours.start(url) as pair, closing(_server(url)) as sender:
                waits = plan.interleave({"simpleio": pair}, partial(_wake, sender), 10, warm_up=False)
        report.add(Row(f"{name}: from another process to an idle client, worst", "ms", False, waits))


def _rates(plan: Plan, report: Report, stack: ExitStack) -> None:
    enter, peers = stack.enter_context, start_socketio(stack, report)
    pairs = {name: enter(ours.start(enter(store()), many=True)) for name, store in stores.DURABLE.items()}
    rates = plan.interleave(pairs | better(peers, "down"), scenarios.rate_down, WIDE)
    report.add_each(pairs, "{}: send_many, down", "per second", True, rates)

    pairs["Outbox"] = enter(ours.start(many=True, outbox=f"{enter(stores.folder())}/outbox.db"))
    rates = plan.interleave(pairs | better(peers, "up"), scenarios.rate_up, WIDE)
    report.add_each(pairs, "{}: send_many, up", "per second", True, rates)

    requests = {name: pair.request for name, pair in pairs.items()} | {WEBSOCKET: peers[WEBSOCKET].request}
    times = plan.interleave(requests, scenarios.round_trip, SINGLES // 3)
    report.add_each(pairs, "{}: request and reply", "ms", False, times)

    outbox = enter(ours.start(outbox=f"{enter(stores.folder())}/outbox.db"))
    bare = enter(stores.bare_write(enter(stores.sqlite()), json.dumps(SMALL)))
    loops = {
        "simpleio": lambda count: scenarios.rate_up(outbox, count),
        "a bare synced write": lambda count: _rate(bare, count),
    }
    rates = plan.interleave(loops, lambda loop, count: loop(count), LOOP)
    report.add(Row("Outbox: a loop of send", "per second", True, rates))


def _rate(write: Callable[[int], object], count: int) -> float:
    start = time.perf_counter()
    for number in range(count):
        write(number)
    return count / (time.perf_counter() - start)


def _against_bare_writes(plan: Plan, report: Report, name: str, url: str) -> None:
    """The user is absent, so what is timed and checked is that each message is stored."""
    with closing(_server(url)) as server, stores.bare_write(url, json.dumps(SMALL)) as bare:

        def sends(count: int) -> float:
            rate = _rate(lambda number: server.send("absent", {"n": number, **SMALL}), count)
            mailbox = server.mailbox("absent")
            if [message.body for message in mailbox.peek(count + 1)] != numbered(SMALL, count):
                raise CheckFailed("the mailbox does not hold what was sent")
            mailbox.drop()
            return rate

        loops = {"simpleio": sends, "a bare synced write": lambda count: _rate(bare, count)}
        rates = plan.interleave(loops, lambda loop, count: loop(count), LOOP)
    report.add(Row(f"{name}: a loop of send", "per second", True, rates))


def _server(url: str) -> simpleio.Server:
    return simpleio.Server(url, authenticate=simpleio.server.anonymous)


def _wake(sender: simpleio.Server, pair: Pair, count: int) -> float:
    [user] = sender.online()
    departures = []
    for body in numbered(SMALL, count):
        time.sleep(0.03 if departures else 1.1)  # the first finds the store's watcher idle
        departures.append(time.monotonic())
        sender.send(user, body, "data").result(PATIENCE)
    return 1000 * max(map(float.__sub__, pair.client.arrival_times(SMALL, count), departures))

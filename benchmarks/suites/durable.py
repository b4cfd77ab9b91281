"""The durable stores and the outbox, all synced, against python-socketio in memory."""

import io
import json
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from statistics import median
from typing import Any

import simpleio

from .. import scenarios, stores
from ..bodies import TEXT
from ..contenders import ours
from ..contenders.interface import Pair
from ..report import Report, Row
from ..trials import PATIENCE, CheckFailed, Plan
from .peers import BURST, SINGLES, start_socketio


def run(plan: Plan, report: Report) -> None:
    for many, count in ((True, BURST), (False, BURST // 10)):
        with ExitStack() as stack:
            _rates(plan, report, stack, many, count)
    for name in ("Redis", "PostgreSQL"):
        _against_bare_writes(plan, report, name)
    for name, store in stores.DURABLE.items():
        _poll_costs(plan, report, name, store)
        with store() as url:
            waits = plan.interleave({"simpleio": url}, _wake, 50)
        report.add(
            Row(f"{name}: a send in another process reaches an idle client, worst", "ms", False, waits)
        )


def _rates(plan: Plan, report: Report, stack: ExitStack, many: bool, count: int) -> None:
    enter, call = stack.enter_context, "send_many" if many else "send"
    pairs: dict[str, Pair] = {
        name: enter(ours.start(enter(store()), many)) for name, store in stores.DURABLE.items()
    }
    pairs["Outbox"] = enter(ours.start(many=many, outbox=f"{enter(stores.folder())}/outbox.db"))
    peers = start_socketio(stack, report)
    measures: list[tuple[str, str, Any, int]] = [
        (f"{call}, up", "per second", scenarios.rate_up, count),
        (f"{call}, down", "per second", scenarios.rate_down, count),
    ]
    if not many:
        measures.append(
            ("request and reply", "ms", lambda pair, n: scenarios.round_trip(pair.request, n), SINGLES)
        )
    for measure, unit, scenario, size in measures:
        names = [name for name in pairs if name != "Outbox" or "down" not in measure]
        samples = plan.interleave({name: pairs[name] for name in names} | peers, scenario, size)
        report.add_each(names, measure, unit, unit != "ms", samples)


def _against_bare_writes(plan: Plan, report: Report, name: str) -> None:
    def rate(write: Callable[[int], object], count: int) -> float:
        start = time.perf_counter()
        for number in range(count):
            write(number)
        return count / (time.perf_counter() - start)

    with stores.DURABLE[name]() as url, closing(_server(url)) as server, stores.bare_write(url, TEXT) as bare:
        writers = {"simpleio": lambda number: server.send("absent", TEXT), "a bare synced write": bare}
        report.add(Row(f"{name}: a loop of send", "per second", True, plan.interleave(writers, rate, 1000)))


def _poll_costs(plan: Plan, report: Report, name: str, store: Callable[[], Any]) -> None:
    scale = 50 if plan.quick else 1
    with ExitStack() as stack:
        servers = {}
        for users, waiting in ((10, 10), (10_000 // scale, 10), (10, 100_000 // scale)):
            server = stack.enter_context(closing(_server(stack.enter_context(store()))))
            for user in range(1, users):
                server.join(user, "others")
            server.publish("others", TEXT)
            server.send_many("c", [TEXT] * waiting)
            servers[f"{users:,} users, {waiting:,} waiting"] = server
        report.add(
            Row(f"{name}: a poll for ten messages", "ms", False, plan.interleave(servers, _poll, SINGLES))
        )


def _server(url: str) -> simpleio.Server:
    return simpleio.Server(url, authenticate=simpleio.server.anonymous)


def _poll(server: simpleio.Server, count: int) -> float:
    body = b'{"client": "c", "window": 10}'
    environ = {"REQUEST_METHOD": "POST", "CONTENT_TYPE": "application/json", "HTTP_PREFER": "wait=0"}
    answer = partial(server.respond, {**environ, "CONTENT_LENGTH": str(len(body))}, None)
    times = []
    for _ in range(count):
        start = time.perf_counter()
        data = answer(io.BytesIO(body).read)[2]
        times.append(time.perf_counter() - start)
        if len(json.loads(data)["messages"]) != 10:
            raise CheckFailed("a poll did not get its ten messages")
    return median(times) * 1000


def _wake(url: str, count: int) -> float:
    with ours.start(url) as pair, closing(_server(url)) as sender:
        [user] = sender.online()
        time.sleep(0.1)
        departures = []
        for number in range(count):
            time.sleep(0.03 if number else 1.1)  # the first finds the store's watcher idle
            departures.append(time.monotonic())
            sender.send(user, [number, 0], "data").result(PATIENCE)
        return 1000 * max(map(float.__sub__, pair.client.arrival_times(0, count), departures))

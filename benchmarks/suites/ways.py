"""Other ways to use it: hosts, frameworks, Node, tracing, many clients and distance."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from .. import scenarios
from ..bodies import SMALL, numbered
from ..contenders import node, ours, socket_io
from ..contenders.interface import End, Pair, together
from ..contenders.remote import RemoteEnd
from ..distance import far_away
from ..processes import gunicorn
from ..report import Report, Row
from ..trials import Plan, Unavailable
from .peers import POLLING, SINGLES, WEBSOCKET, WIDE, better, start_socketio

WAYS: dict[str, dict[str, Any]] = {
    "WSGI": {},
    "gevent worker": {"worker_class": "gevent"},
    "ASGI, plain handlers": {"asgi": True},
    "ASGI, async handlers": {"asgi": True, "coroutines": True},
    "Flask view": {"framework": "Flask"},
    "Django view": {"framework": "Django"},
}
DOWN = "gevent worker", "ASGI, plain handlers", "JavaScript client"
SAMPLES = {"Tracing on": 1.0, "Tracing 1%": 0.01}


def run(plan: Plan, report: Report) -> None:
    for part in (_one_client, _tracing, _many_clients, _far_away):
        with ExitStack() as stack:
            part(plan, report, stack)


def _one_client(plan: Plan, report: Report, stack: ExitStack) -> None:
    peers = start_socketio(stack, report)
    ways = {name: stack.enter_context(ours.start(**options)) for name, options in WAYS.items()}
    requests = {name: pair.request for name, pair in ways.items()} | {WEBSOCKET: peers[WEBSOCKET].request}
    times = plan.interleave(requests, scenarios.round_trip, SINGLES)
    report.add_each(ways, "{}: request and reply", "ms", False, times)
    try:
        report.versions["Node"] = node.version()
        ways["JavaScript client"] = stack.enter_context(node.start())
    except Unavailable as why:
        report.note(f"Skipped the JavaScript client: {why}.")
    for way, scenario in scenarios.RATES.items():
        # Going down, none of the server's handlers runs, and a view adds only what it adds going up.
        names = [name for name in ways if way == "up" or name in DOWN]
        rates = plan.interleave({name: ways[name] for name in names} | better(peers, way), scenario, WIDE)
        report.add_each(names, f"{{}}: {way}", "per second", True, rates)


def _tracing(plan: Plan, report: Report, stack: ExitStack) -> None:
    pair: Any = stack.enter_context(ours.start())

    def trial(scenario: Callable[[Pair, int], float], sample: float | None, count: int) -> float:
        if sample is None:
            return scenario(pair, count)
        pair.client.trace(sample)
        try:
            pair.server.call("trace", sample)
            return scenario(pair, count)
        finally:
            pair.client.trace(None)
            pair.server.call("trace", None)

    for way, scenario in scenarios.RATES.items():
        rates = plan.interleave({**SAMPLES, "tracing off": None}, partial(trial, scenario), WIDE // 2)
        report.add_each(SAMPLES, f"{{}}: {way}", "per second", True, rates)


def _many_clients(plan: Plan, report: Report, stack: ExitStack) -> None:
    size = 4 if plan.quick else 200

    def crowd(app: str, connect: Callable[[str], Any]) -> tuple[list[End], End]:
        url = stack.enter_context(gunicorn(app, options=[f"--threads={3 * size}"])).url
        return [stack.enter_context(connect(url)) for _ in range(size)], RemoteEnd(url)

    def trial(ends: tuple[list[End], End], count: int) -> float:
        bodies = numbered(SMALL, count)
        seconds = together([partial(end.send_all, bodies[n::size]) for n, end in enumerate(ends[0])])
        ends[1].check_in_any_order(SMALL, count)
        return count / seconds

    crowds = {"simpleio": crowd(f"{ours.__name__}:application('', {size})", ours.connect)}
    polling = partial(socket_io.connect, transport="polling")
    crowds[POLLING] = crowd(f"{socket_io.__name__}:application()", polling)
    report.add(Row("200 busy clients, up", "per second", True, plan.interleave(crowds, trial, WIDE)))


def _far_away(plan: Plan, report: Report, stack: ExitStack) -> None:
    route, trusted = stack.enter_context(far_away(0.05))
    starts = {"simpleio": ours.start, POLLING: partial(socket_io.start, "polling")}
    pairs = {name: stack.enter_context(start(route=route, verify=trusted)) for name, start in starts.items()}
    report.note("python-socketio's WebSocket is left out of the distant bursts: it stalls behind this proxy.")
    for way, scenario in scenarios.RATES.items():
        rates = plan.interleave(pairs, scenario, WIDE)
        report.add(Row(f"TLS and 50 ms away: {way}", "per second", True, rates))

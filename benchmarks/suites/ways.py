"""Other ways to use the client and the server: protocols, frameworks, threads, many clients and distance."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from .. import scenarios
from ..bodies import TEXT, numbered
from ..contenders import ours, socket_io
from ..contenders.interface import End, Pair, together
from ..contenders.remote import RemoteEnd
from ..distance import far_away
from ..processes import gunicorn
from ..report import Report, Row
from ..trials import Plan
from .peers import BURST, SINGLES, start_socketio

WAYS: dict[str, dict[str, Any]] = {
    "simpleio protocol": {"protocol": "simpleio"},
    "overlap=False": {"overlap": False},
    "receive()": {"handler": False},
    "uvicorn": {"asgi": True},
    "Flask view": {"framework": "Flask"},
    "Django view": {"framework": "Django"},
}
TRANSPORTS = {"python-socketio, polling": "polling", "python-socketio, WebSocket": "websocket"}


def run(plan: Plan, report: Report) -> None:
    for part in (_one_client, _many_clients, _far_away):
        with ExitStack() as stack:
            part(plan, report, stack)


def _one_client(plan: Plan, report: Report, stack: ExitStack) -> None:
    peers = start_socketio(stack, report)
    ways = {name: stack.enter_context(ours.start(**options)) for name, options in WAYS.items()}
    for way, scenario in scenarios.RATES.items():
        report.add_each(ways, way, "per second", True, plan.interleave(ways | peers, scenario, BURST))
    del ways["simpleio protocol"], ways["receive()"]  # one has no replies, and the other is no different
    requests = {name: pair.request for name, pair in (ways | peers).items()}
    report.add_each(
        ways, "request and reply", "ms", False, plan.interleave(requests, scenarios.round_trip, SINGLES)
    )
    pairs = {"simpleio": stack.enter_context(ours.start()), **peers}
    for way in scenarios.RATES:
        rates = plan.interleave(pairs, partial(_in_threads, up=way == "up"), BURST)
        report.add(Row(f"16 sending threads, {way}", "per second", True, rates))


def _in_threads(pair: Pair, count: int, up: bool) -> float:
    sender, receiver = (pair.client, pair.server) if up else (pair.server, pair.client)
    seconds = sender.burst_in_threads(TEXT, count, 16)
    receiver.check_in_any_order(TEXT, count)
    return count / seconds


def _many_clients(plan: Plan, report: Report, stack: ExitStack) -> None:
    size = 4 if plan.quick else 200

    def crowd(app: str, connect: Callable[[str], Any]) -> tuple[list[End], End]:
        url = stack.enter_context(gunicorn(app, options=[f"--threads={3 * size}"])).url
        return [stack.enter_context(connect(url)) for _ in range(size)], RemoteEnd(url)

    def trial(ends: tuple[list[End], End], count: int) -> float:
        bodies = numbered(TEXT, count)
        seconds = together([partial(end.send_all, bodies[n::size]) for n, end in enumerate(ends[0])])
        ends[1].check_in_any_order(TEXT, count)
        return count / seconds

    crowds = {"simpleio": crowd(f"{ours.__name__}:application('', {size})", ours.connect)}
    for name, transport in TRANSPORTS.items():
        crowds[name] = crowd(
            f"{socket_io.__name__}:application()", partial(socket_io.connect, transport=transport)
        )
    report.add(Row("200 busy clients, up", "per second", True, plan.interleave(crowds, trial, BURST)))


def _far_away(plan: Plan, report: Report, stack: ExitStack) -> None:
    route, trusted = stack.enter_context(far_away(0.05))
    starts = {"simpleio": ours.start, "overlap=False": partial(ours.start, overlap=False)}
    starts |= {name: partial(socket_io.start, transport) for name, transport in TRANSPORTS.items()}
    pairs = {name: stack.enter_context(start(route=route, verify=trusted)) for name, start in starts.items()}

    def idle_round_trip(pair: Pair, count: int) -> float:
        return scenarios.round_trip(pair.request, count, gap=0.1)

    report.add(
        Row("TLS and 50 ms away, request and reply", "ms", False, plan.interleave(pairs, idle_round_trip, 5))
    )
    del pairs["python-socketio, WebSocket"]
    report.note("python-socketio's WebSocket is left out of the distant bursts: it stalls behind this proxy.")
    for way, scenario in scenarios.RATES.items():
        report.add(
            Row(
                f"TLS and 50 ms away, {way}", "per second", True, plan.interleave(pairs, scenario, BURST // 2)
            )
        )

"""How old a steady flow of messages is when it arrives, 50 ms away."""

from contextlib import ExitStack
from functools import partial

from .. import scenarios
from ..contenders import ours, socket_io
from ..distance import far_away
from ..report import Report, Row
from ..trials import Plan

COUNT = 100
STARTS = {
    "simpleio": ours.start,
    "simpleio on uvicorn": partial(ours.start, asgi=True),
    "python-socketio, WebSocket": partial(socket_io.start, "websocket"),
}


def run(plan: Plan, report: Report) -> None:
    with ExitStack() as stack:
        route, trusted = stack.enter_context(far_away(0.05, encrypted=False))  # the peer stalls over TLS
        pairs = {
            name: stack.enter_context(start(route=route, verify=trusted)) for name, start in STARTS.items()
        }
        for way, scenario in scenarios.AGES.items():
            ages = plan.interleave(pairs, scenario, COUNT)
            report.add(Row(f"Age of 100 messages a second at 50 ms, {way}", "ms", False, ages))

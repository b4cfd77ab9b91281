"""Bodies of other shapes and types, and replies."""

from contextlib import ExitStack
from functools import partial

from .. import scenarios
from ..contenders import ours
from ..report import Report, Row
from ..trials import Plan
from .peers import WIDE, better, start_socketio

ORDER = {
    "customer": {"name": "A shop", "tags": ["new", "retail"], "credit": None},
    "lines": [{"sku": f"item-{n}", "count": n, "price": n * 1.25, "gift": False} for n in range(10)],
}
BODIES = {
    "None, floats and non-ASCII": {"name": "Zoë 漢字 😀", "price": 19.99, "ratio": 1e-7, "note": None},
    "Nested, 700 B": ORDER,
}


def run(plan: Plan, report: Report) -> None:
    with ExitStack() as stack:
        own, peers = stack.enter_context(ours.start()), start_socketio(stack, report)
        typed = {name: stack.enter_context(ours.start(model=name)) for name in ("dataclass", "pydantic")}
        for way, scenario in scenarios.RATES.items():
            peer = better(peers, way)
            for name, body in BODIES.items():
                rates = plan.interleave({"simpleio": own, **peer}, partial(scenario, body=body), WIDE)
                report.add(Row(f"{name}, {way}", "per second", True, rates))
            rates = plan.interleave(typed | peer, scenario, WIDE)
            report.add_each(typed, f"body={{}}, {way}", "per second", True, rates)
        rates = plan.interleave({"simpleio": own, **peers}, scenarios.rate_of_replies, WIDE)
        report.add(Row("A burst with replies, up", "per second", True, rates))

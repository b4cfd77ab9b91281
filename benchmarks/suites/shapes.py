"""Bodies of other sizes and shapes."""

from contextlib import ExitStack
from functools import partial

from .. import scenarios
from ..report import Report, Row
from ..trials import Plan
from .peers import start_all

ORDER = {
    "customer": {"name": "A shop", "tags": ["new", "retail"], "credit": None},
    "lines": [{"sku": f"item-{n}", "count": n, "price": n * 1.25, "gift": False} for n in range(10)],
}
BODIES = {
    "10 B": ("x" * 10, 10_000),
    "10 kB": ("x" * 10_000, 2000),
    "1 MB": ("x" * 1_000_000, 40),
    "nested, 700 B": (ORDER, 5000),
    "non-ASCII, 900 B": ("é漢😀" * 100, 5000),
}


def run(plan: Plan, report: Report) -> None:
    with ExitStack() as stack:
        pairs = start_all(stack, report)
        for name, (body, count) in BODIES.items():
            for way, scenario in scenarios.RATES.items():
                rates = plan.interleave(pairs, partial(scenario, body=body), count)
                report.add(Row(f"{name}, {way}", "per second", True, rates))

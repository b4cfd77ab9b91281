"""A publish to 5,000 streaming clients on each store, and the 5,000 acks that follow it."""

from contextlib import ExitStack

from .. import stores
from ..contenders import crowds
from ..report import Report, Row
from ..trials import Plan, Unavailable

COUNT = 5000


def run(plan: Plan, report: Report) -> None:
    crowds.room_for(2 * COUNT)
    for name, store in stores.ALL.items():
        with ExitStack() as stack:
            try:
                url = stack.enter_context(store())
            except Unavailable as why:
                report.note(f"Skipped {name}: {why}.")
                continue
            crowd = stack.enter_context(crowds.gather(crowds.Ours, COUNT // 50 if plan.quick else COUNT, url))
            samples = plan.interleave({name: crowd}, lambda crowd, _: crowd.publish(), 1, warm_up=False)[name]
        for at, measure in enumerate(["a publish reaches 5,000 clients", "and their acks are stored"]):
            report.add(Row(f"{name}: {measure}", "ms", False, {"simpleio": [each[at] for each in samples]}))

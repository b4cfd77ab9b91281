"""Ten times the work should cost about ten times as much, and a million messages should leave nothing."""

from contextlib import ExitStack

from .. import scenarios, stores
from ..bodies import TEXT
from ..contenders import ours
from ..contenders.interface import Pair
from ..report import Report, Row
from ..trials import Plan


def run(plan: Plan, report: Report) -> None:
    for name, store in stores.ALL.items():
        with ExitStack() as stack:
            url = stack.enter_context(store())
            pair = stack.enter_context(ours.start(url, many=name != "memory"))
            for way, scenario in scenarios.RATES.items():
                sizes = {"100,000 at once": 10, "10,000 at once": 1}
                rates = plan.interleave(sizes, lambda times, n, s=scenario, p=pair: s(p, times * n), 10_000)
                report.add(Row(f"{name}, {way}", "per second", True, rates))
            _million(plan, report, name, pair, url)


def _million(plan: Plan, report: Report, name: str, pair: Pair, url: str) -> None:
    def sizes() -> dict[str, float]:
        found = {"client": pair.client.memory(), "server": pair.server.memory()}
        if stored := stores.size(url):
            found["store"] = stored
        return found

    step = 200 if plan.quick else 10_000
    for number in range(110):
        if number == 10:
            before = sizes()
        for scenario in scenarios.RATES.values():
            scenario(pair, step, TEXT)
    after = sizes()
    for part in after:
        samples = {"after": [after[part] / 1e6], "before": [before[part] / 1e6]}
        report.add(Row(f"{name}, a million each way: {part}", "MB", False, samples))

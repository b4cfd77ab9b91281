"""A million messages each way should leave nothing behind. It takes minutes, so it runs only if named."""

from .. import scenarios, stores
from ..contenders import ours
from ..contenders.interface import Pair
from ..report import Report, Row
from ..trials import Plan


def run(plan: Plan, report: Report) -> None:
    for name, store in stores.ALL.items():
        with store() as url, ours.start(url, many=name != "memory") as pair:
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
            scenario(pair, step)
    after = sizes()
    for part in after:
        samples = {"after": [after[part] / 1e6], "before": [before[part] / 1e6]}
        report.add(Row(f"{name}, a million each way: {part}", "MB", False, samples))

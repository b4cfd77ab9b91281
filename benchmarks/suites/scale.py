"""Ten times the work should cost about ten times as much, and a million messages should leave nothing."""

import os
from contextlib import ExitStack, nullcontext
from functools import partial

import redis

from .. import scenarios, stores
from ..bodies import TEXT
from ..contenders import ours
from ..contenders.interface import Pair
from ..report import Report, Row
from ..trials import Plan

STORES = {"memory": partial(nullcontext, "memory://"), **stores.DURABLE}


def run(plan: Plan, report: Report) -> None:
    for name, store in STORES.items():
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
        if url.startswith("sqlite"):
            found["file"] = os.path.getsize(url.removeprefix("sqlite:///"))
        elif url.startswith("redis"):
            with redis.Redis.from_url(url) as client:
                found["Redis's data"] = sum(client.memory_usage(key) for key in client.scan_iter())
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

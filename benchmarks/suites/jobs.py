"""Job queues: a backlog, a lone job, a claim in a full queue, and a pool of 200."""

import itertools
import secrets
import time
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

import requests

import simpleio

from .. import stores
from ..bodies import SMALL
from ..contenders import crowds, pools
from ..report import Report, Row
from ..trials import CheckFailed, Plan, Unavailable

BACKLOG = 3000
FULL = 99_000
POOL = 200
CELERY, JETSTREAM = "Celery", "nats-py, JetStream"


def run(plan: Plan, report: Report) -> None:
    for name, store in stores.DURABLE.items():
        try:
            with store() as url:
                with pools.served(url) as (submitter, hub):
                    _one_worker(plan, report, name, url, submitter, hub)
                    _claims(plan, report, name, submitter, hub)
                _large_pool(plan, report, name, url)
        except Unavailable as why:
            report.note(f"Skipped {name}: {why}.")


def _one_worker(
    plan: Plan, report: Report, name: str, url: str, submitter: simpleio.Server, hub: str
) -> None:
    with ExitStack() as stack:
        peers = {CELERY: stack.enter_context(pools.on_celery(url))} if name == "Redis" else {}
        nats_url = stack.enter_context(pools.jetstream()) if peers else None
        for slots in (16, 1):
            contenders = {"simpleio": pools.ours(submitter, hub, slots), **peers}
            backlogs = {key: pool.backlog for key, pool in contenders.items()}
            if nats_url:
                backlogs[JETSTREAM] = partial(pools.jetstream_backlog, nats_url, slots)
            rates = plan.interleave(backlogs, lambda backlog, count: backlog(count), BACKLOG, warm_up=False)
            report.add(Row(f"{name}: a backlog, concurrency={slots}", "per second", True, rates))
        times = plan.interleave(contenders, lambda pool, count: median(pool.round_trips(count)), 100, False)
        report.add(Row(f"{name}: from submit to result", "ms", False, times))


class _BareWorker:
    def __init__(self, http: requests.Session, url: str, queue: str) -> None:
        self._post = partial(http.post, f"{url}?simpleio=work", headers={"Prefer": "wait=0"})
        self._facts, self._numbers = {"queue": queue, "worker": "bare", "run": "r"}, itertools.count(1)
        self._finished: list[Any] = []

    def take(self, count: int) -> float:
        """Report the last jobs, and claim this many. Returns the milliseconds that it took."""
        request = self._facts | {"number": next(self._numbers), "free": count, "finished": self._finished}
        start = time.perf_counter()
        self._finished = [{"claim": job["claim"]} for job in self._post(json=request).json().get("jobs", ())]
        if len(self._finished) != count:
            raise CheckFailed(f"a worker was given {len(self._finished)} jobs, and not {count}")
        return 1000 * (time.perf_counter() - start)


def _claims(plan: Plan, report: Report, name: str, submitter: simpleio.Server, hub: str) -> None:
    full, workers = 1000 if plan.quick else FULL, {}
    with requests.Session() as http:
        http.trust_env = False
        for state in ("waiting", "delayed", "done", "an empty queue"):
            queue = submitter.queue(secrets.token_hex(4))
            worker = workers[state] = _BareWorker(http, hub, queue.name)
            for _ in range(0 if state == "an empty queue" else full // 1000):
                queue.submit_many([SMALL] * 1000, delay=3600 if state == "delayed" else 0)
                if state == "done":
                    worker.take(1000)
            queue.submit_many([SMALL] * 110 * plan.runs)
        times = plan.interleave(
            workers, lambda worker, count: median(worker.take(1) for _ in range(count)), 100
        )
    report.add_each(["waiting", "delayed", "done"], f"{name}: a claim beside 99,000 {{}}", "ms", False, times)


def _large_pool(plan: Plan, report: Report, name: str, url: str) -> None:
    count = POOL // 50 if plan.quick else POOL
    crowds.room_for(10 * count)
    with pools.served(url, asgi=True) as (submitter, hub):
        pool = pools.ours(submitter, hub, 1, count)
        idle = pool.round_trips(30, settle=count / 100)
        report.add(
            Row(f"{name}: from submit to result, 200 idle workers", "ms", False, {"simpleio": [median(idle)]})
        )
        busy = pool.backlog(15 * count)
        report.add(Row(f"{name}: a backlog, 200 busy workers", "per second", True, {"simpleio": [busy]}))

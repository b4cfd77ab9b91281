"""Job queues: a backlog, a lone job, large bodies, a store that is further away, and a pool of 200."""

from contextlib import ExitStack
from functools import partial
from statistics import median
from urllib.parse import urlsplit

from .. import distance, stores
from ..contenders import crowds, pools
from ..report import Report, Row
from ..trials import Plan, Unavailable

BACKLOGS = {16: 3000, 1: 1000}  # by concurrency
POOL = 200
CELERY, JETSTREAM = "Celery", "nats-py, JetStream"


def run(plan: Plan, report: Report) -> None:
    for name, store in stores.DURABLE.items():
        try:
            with store() as url:
                _one_worker(plan, report, name, url)
                _large_pool(plan, report, name, url)
                if name == "Redis":
                    _large_bodies(plan, report, name, url)
                    _further_away(plan, report, f"{name}, 2 ms away", url)
        except Unavailable as why:
            report.note(f"Skipped {name}: {why}.")


def _backlogs(plan: Plan, contenders: dict[str, pools.Pool], count: int) -> dict[str, list[float]]:
    return plan.interleave(contenders, pools.Pool.backlog, count, warm_up=False)


def _lone_jobs(plan: Plan, name: str, contenders: dict[str, pools.Pool], count: int) -> Row:
    times = plan.interleave(contenders, lambda pool, count: median(pool.round_trips(count)), count, False)
    return Row(f"{name}: from submit to result", "ms", False, times)


def _one_worker(plan: Plan, report: Report, name: str, url: str) -> None:
    with ExitStack() as stack:
        submitter, hub = stack.enter_context(pools.served(url))
        peers = {CELERY: stack.enter_context(pools.on_celery(url))} if name == "Redis" else {}
        nats_url = stack.enter_context(pools.jetstream()) if peers else None
        for slots, count in BACKLOGS.items():
            contenders = {"simpleio": pools.ours(submitter, hub, slots), **peers}
            backlogs = {key: pool.backlog for key, pool in contenders.items()}
            if nats_url:
                backlogs[JETSTREAM] = partial(pools.jetstream_backlog, nats_url, slots)
            rates = plan.interleave(backlogs, lambda backlog, count: backlog(count), count, warm_up=False)
            report.add(Row(f"{name}: a backlog, concurrency={slots}", "per second", True, rates))
        report.add(_lone_jobs(plan, name, contenders, 50))


def _large_bodies(plan: Plan, report: Report, name: str, url: str) -> None:
    body = "x" * 100_000
    with pools.served(url) as (submitter, hub), pools.on_celery(url, body) as celery:
        rates = _backlogs(plan, {"simpleio": pools.ours(submitter, hub, 16, body=body), CELERY: celery}, 150)
    report.add(Row(f"{name}: a backlog of 100 kB bodies, concurrency=16", "per second", True, rates))


def _further_away(plan: Plan, report: Report, name: str, near: str) -> None:
    with distance.far_away(0.002, encrypted=False) as (route, _):
        url = near.replace(urlsplit(near).netloc, urlsplit(route(near)).netloc)
        with pools.served(url) as (submitter, hub), pools.on_celery(url) as celery:
            contenders = {"simpleio": pools.ours(submitter, hub, 1), CELERY: celery}
            rates = _backlogs(plan, contenders, 64)
            report.add(Row(f"{name}: a backlog, concurrency=1", "per second", True, rates))
            report.add(_lone_jobs(plan, name, contenders, 10))


def _large_pool(plan: Plan, report: Report, name: str, url: str) -> None:
    count = POOL // 50 if plan.quick else POOL
    crowds.room_for(10 * count)
    with pools.served(url, asgi=True) as (submitter, hub):
        pool = pools.ours(submitter, hub, 1, count)
        idle = pool.round_trips(30, settle=count / 100)
        report.add(
            Row(f"{name}: from submit to result, 200 idle workers", "ms", False, {"simpleio": [median(idle)]})
        )
        busy = pool.backlog(10 * count)
        report.add(Row(f"{name}: a backlog, 200 busy workers", "per second", True, {"simpleio": [busy]}))

"""Many users of one worker, one message each: what a message costs, and how many the worker carries."""

from contextlib import ExitStack
from functools import partial
from statistics import median

from .. import stores
from ..contenders import crowds, users
from ..contenders.users import Site
from ..report import Report, Row
from ..trials import CheckFailed, Plan, Unavailable
from .peers import WEBSOCKET

FLOOR = "floor: a bare ASGI echo"
PLAIN = "memory, plain handler and login"
PROMPT_S = 0.1  # the 99th percentile at which a worker counts as carrying a rate
STEP = 1.15  # from one rate that is tried to the next


def run(plan: Plan, report: Report) -> None:
    crowds.room_for(11_000)
    with ExitStack() as stack:
        costs = _costs(plan, report, _empty_stores(stack, report))
    with ExitStack() as stack:
        _capacities(plan, report, _empty_stores(stack, report), costs)


def _empty_stores(stack: ExitStack, report: Report) -> dict[str, str]:
    urls = {}
    for name, start in stores.ALL.items():
        try:
            urls[name] = stack.enter_context(start())
        except Unavailable as why:
            report.note(f"Skipped {name}: {why}.")
    return urls


def _costs(plan: Plan, report: Report, urls: dict[str, str]) -> dict[str, float]:
    """Returns each contender's milliseconds for a message up."""
    count, seconds = (20, 0.5) if plan.quick else (500, 2)
    with ExitStack() as stack:

        def gather(kind: type[users.User], url: str = "memory://", plain: bool = False) -> Site:
            return stack.enter_context(users.gather(kind, count, url, plain, partial(stores.processes, url)))

        sites = {name: gather(users.Ours, url) for name, url in urls.items()}
        sites |= {PLAIN: gather(users.Ours, plain=True), WEBSOCKET: gather(users.SocketIO)}
        ours, floor, up = [*urls, PLAIN], {FLOOR: gather(users.User)}, {}
        for way, contenders in ("up", sites | floor), ("down", sites):
            for site in contenders.values():
                site.cost(way, count, min(seconds, 1))
            costs = plan.interleave(
                contenders, lambda site, _, way=way: site.cost(way, count, seconds), 1, False
            )
            worker = {name: [each for each, _ in runs] for name, runs in costs.items()}
            report.add_each(ours, f"500 users, a message {way}: the worker, {{}}", "ms", False, worker)
            for name in [name for name in urls if stores.processes(urls[name])]:
                store = {"simpleio": [each for _, each in costs[name]]}
                report.add(Row(f"500 users, a message {way}: {name} itself", "ms", False, store))
            up = up or {name: median(runs) for name, runs in worker.items()}
    return up


def _capacities(plan: Plan, report: Report, urls: dict[str, str], costs: dict[str, float]) -> None:
    count, seconds = (10, 0.6) if plan.quick else (5000, 3)
    most, at_twice = {}, {}
    for name, url in {**urls, WEBSOCKET: "memory://"}.items():
        with users.gather(users.SocketIO if name == WEBSOCKET else users.Ours, count, url) as site:
            rate = 100 if plan.quick else _most_carried(site, 700 / costs[name], seconds)
            ages = site.up(2 * rate, seconds)
            most[name], at_twice[name] = [rate], [1000 * _p99(ages)]
            if median(site.up(rate / 2, seconds / 3)) > PROMPT_S:
                raise CheckFailed(f"{name} did not recover from twice its rate")
            site.check_each_ran_once()
    report.add_each(urls, "5,000 users, the most with a p99 under 100 ms: {}", "per second", True, most)
    report.add_each(urls, "5,000 users, the p99 after 3 s at twice that: {}", "ms", False, at_twice)


def _most_carried(site: Site, rate: float, seconds: float) -> float:
    """Raises the rate until the worker falls behind. A full garbage collection can fail a lower one."""
    carried = 0.0
    while median(ages := site.up(rate, seconds)) < PROMPT_S:
        carried = rate if _p99(ages) < PROMPT_S else carried
        rate *= STEP
    return carried or _most_carried(site, rate / 2, seconds)


def _p99(ages: list[float]) -> float:
    return sorted(ages)[int(0.99 * len(ages))]

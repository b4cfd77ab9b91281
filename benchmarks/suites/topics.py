"""Topics: a publish to 5,000 subscribers on each store, a dashboard, a crowd's return, and a burst."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from .. import scenarios, stores
from ..bodies import SMALL
from ..contenders import crowds, socket_io, subscribers
from ..contenders.subscribers import LoneSubscriber, Subscriber
from ..report import Report, Row
from ..trials import Plan, Unavailable
from .peers import BURST, WEBSOCKET

COUNT = 5000
LARGE = "x" * 100_000
FLOOR = "floor: a bare event stream"


def run(plan: Plan, report: Report) -> None:
    count = COUNT // 50 if plan.quick else COUNT
    crowds.room_for(5 * count)
    with ExitStack() as stack:
        peers = {
            WEBSOCKET: stack.enter_context(crowds.gather(crowds.SocketIO, count)),
            FLOOR: stack.enter_context(crowds.gather(crowds.Line, count)),
        }
        for name, store in stores.ALL.items():
            try:
                with store() as url:
                    _one_topic(plan, report, name, url, count, peers)
                    _dashboard(plan, report, name, url, count // 5)
                    _many_topics(plan, report, name, url, count // 5)
            except Unavailable as why:
                report.note(f"Skipped {name}: {why}.")
    _burst(plan, report)


def _one_topic(
    plan: Plan, report: Report, name: str, url: str, count: int, peers: dict[str, crowds.Crowd]
) -> None:
    with crowds.gather(Subscriber, count, url) as crowd:
        gathered = {"simpleio": crowd, **peers}
        times = plan.interleave(gathered, lambda each, _: each.publish()[0], 1)
    report.add(Row(f"{name}: a publish reaches 5,000 subscribers", "ms", False, times))
    if url == "memory://":  # a subscriber takes as much with any other store
        memory = {key: [each.memory] for key, each in gathered.items()}
        report.add(Row("Memory for each subscriber", "kB", False, memory))


def _dashboard(plan: Plan, report: Report, name: str, url: str, count: int) -> None:
    def share_of_a_core(crowd: crowds.Crowd, values: int) -> float:
        with ThreadPoolExecutor(1) as pool:
            share = pool.submit(crowd.control.call, "publish_keyed", values, 0.05)
            for line in crowd.lines:  # the others' events wait in their sockets
                while values - 1 not in [body["n"] for body in line.note(line.event())]:
                    pass
            return float(share.result())

    with crowds.gather(Subscriber, count, url) as crowd:
        shares = plan.interleave({"simpleio": crowd}, share_of_a_core, 20, warm_up=False)
    report.add(Row(f"{name}: 20 keyed values a second to 1,000", "% of a core", False, shares))


def _many_topics(plan: Plan, report: Report, name: str, url: str, count: int) -> None:
    with crowds.gather(LoneSubscriber, count, url) as crowd:
        times = plan.interleave({"simpleio": crowd}, lambda each, _: each.publish()[0], 1, warm_up=False)
        positions = [line.position for line in crowd.lines]
    report.add(Row(f"{name}: a publish to each of 1,000 topics", "ms", False, times))
    if url == "memory://":
        return
    with crowds.gather(LoneSubscriber, 0, url) as crowd:  # a new worker
        lines = [crowd.open(LoneSubscriber, number) for number in range(count)]
        for line, position in zip(lines, positions, strict=True):
            line.position = position
        start = time.perf_counter()
        crowds.greet(lines)
        returned = [1000 * (time.perf_counter() - start)]
    report.add(Row(f"{name}: they all return after a restart", "ms", False, {"simpleio": returned}))


def _burst(plan: Plan, report: Report) -> None:
    with ExitStack() as stack:
        ends = {
            name: stack.enter_context(subscribers.one(many))
            for name, many in [("publish", False), ("publish_many", True)]
        }
        peer = partial(scenarios.rate_down, stack.enter_context(socket_io.start("websocket")))
        calls = {name: partial(end.rate, SMALL) for name, end in ends.items()}
        rates = plan.interleave(calls | {WEBSOCKET: peer}, lambda rate, count: rate(count), BURST)
        report.add_each(calls, "A burst to one subscriber, {}", "per second", True, rates)
        large = {"simpleio": partial(ends["publish"].rate, LARGE), WEBSOCKET: partial(peer, body=LARGE)}
        rates = plan.interleave(large, lambda rate, count: rate(count), 200)
        report.add(Row("A burst of 100 kB bodies to one subscriber", "per second", True, rates))

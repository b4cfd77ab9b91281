"""What is timed, written once for all contenders. Each returns one sample, or raises ``CheckFailed``."""

import math
import time
from statistics import median
from typing import Any, NamedTuple

from .bodies import SMALL, in_order, numbered
from .contenders.interface import End, Pair, Request
from .trials import CheckFailed

GAP = 0.003  # seconds from one confirmation to the next message: enough for a client to be idle again
FLOW_GAP = 0.01  # seconds between the messages of a steady flow


class Latency(NamedTuple):
    median: float
    p99: float


def rate_up(pair: Pair, count: int, body: Any = SMALL) -> float:
    """Confirmed messages a second, from client to server."""
    seconds = pair.client.burst(body, count)
    pair.server.check(body, count)
    return count / seconds


def rate_down(pair: Pair, count: int, body: Any = SMALL) -> float:
    """Confirmed messages a second, from server to client."""
    seconds = pair.server.burst(body, count)
    pair.client.check(body, count)
    return count / seconds


RATES = {"up": rate_up, "down": rate_down}


def rate_of_replies(pair: Pair, count: int) -> float:
    """Requests a second, sent without waiting, each of which the server answers with its body."""
    bodies = numbered(SMALL, count)
    start = time.perf_counter()
    replies = pair.client.ask_all(bodies)
    seconds = time.perf_counter() - start
    if in_order(replies) != bodies:
        raise CheckFailed("replies were lost, repeated or changed")
    return count / seconds


def _age(sender: End, receiver: End, count: int) -> float:
    """The median milliseconds from a call to its handler, in a steady flow."""
    departures = sender.flow(SMALL, count, FLOW_GAP)
    arrivals = receiver.arrival_times(SMALL, count)
    return median((end - start) * 1000 for start, end in zip(departures, arrivals, strict=True))


AGES = {
    "down": lambda pair, count: _age(pair.server, pair.client, count),
    "up": lambda pair, count: _age(pair.client, pair.server, count),
}


def round_trip(request: Request, count: int, body: Any = SMALL, gap: float = 0) -> float:
    """The median milliseconds from a request to its reply, one at a time."""
    times = []
    for sent in numbered(body, count):
        if gap:
            time.sleep(gap)
        start = time.perf_counter()
        reply = request(sent)
        times.append(time.perf_counter() - start)
        if reply != sent:
            raise CheckFailed(f"the reply to {sent!r:.40} was {reply!r:.40}")
    return median(times) * 1000


def latency_down(pair: Pair, count: int, body: Any = SMALL) -> Latency:
    """Milliseconds from the server's call to an idle client's handler. Processes share a monotonic clock."""
    departures = pair.server.trickle(body, count, GAP)
    arrivals = pair.client.arrival_times(body, count)
    times = sorted((end - start) * 1000 for start, end in zip(departures, arrivals, strict=True))
    return Latency(median(times), times[math.ceil(0.99 * count) - 1])

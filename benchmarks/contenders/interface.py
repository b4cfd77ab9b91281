"""What a contender provides: two ends that send to each other, and keep what arrives."""

import gc
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from ..bodies import in_order, numbered
from ..trials import PATIENCE, CheckFailed

Request = Callable[[Any], Any]
Route = Callable[[str], str]  # from a server's URL to the one that its client uses


class End(ABC):
    """A client or a server. A contender writes `send_all`, and has its handler call `arrived`."""

    keeps_order = True  # whether the library promises to run this end's handlers in order

    def __init__(self) -> None:
        self._bodies: list[Any] = []
        self._times: list[float] = []

    @abstractmethod
    def send_all(self, bodies: Sequence[Any]) -> None:
        """Send each in a plain loop, then block until all are confirmed."""

    def ask_all(self, bodies: Sequence[Any]) -> list[Any]:
        """Send each to the server's echo in a plain loop, then block for the replies, in any order."""
        raise NotImplementedError

    def typed(self, bodies: list[Any]) -> list[Any]:
        """The bodies as this end's program holds them. It is not timed."""
        return bodies

    def arrived(self, body: Any) -> None:
        self._times.append(time.monotonic())
        self._bodies.append(body)

    def burst(self, template: Any, count: int) -> float:
        """The seconds from the first send to the last confirmation."""
        bodies = self.typed(numbered(template, count))
        gc.collect()
        start = time.perf_counter()
        self.send_all(bodies)
        return time.perf_counter() - start

    def burst_in_threads(self, template: Any, count: int, threads: int) -> float:
        bodies = numbered(template, count)
        return together([partial(self.send_all, bodies[n::threads]) for n in range(threads)])

    def check_in_any_order(self, template: Any, count: int) -> None:
        self._bodies = in_order(self._bodies)
        self.check(template, count)

    def memory(self) -> int:
        """This process's resident bytes."""
        gc.collect()
        return int(psutil.Process().memory_info().rss)

    def trickle(self, template: Any, count: int, gap: float) -> list[float]:
        """Send one at a time, each ``gap`` seconds after the last was confirmed. Returns when each left."""
        departures = []
        for body in numbered(template, count):
            time.sleep(gap)
            departures.append(time.monotonic())
            self.send_all([body])
        return departures

    def flow(self, template: Any, count: int, gap: float) -> list[float]:
        """Send one every ``gap`` seconds, without waiting for confirmations. Returns when each left."""
        paced = _Paced(numbered(template, count), gap)
        self.send_all(paced)
        return paced.departures

    def check(self, template: Any, count: int) -> None:
        """Fail unless exactly these bodies have arrived since the last check."""
        self.arrival_times(template, count)

    def arrival_times(self, template: Any, count: int) -> list[float]:
        """Like `check`, and return when each arrived."""
        deadline = time.monotonic() + PATIENCE
        while len(self._bodies) < count and time.monotonic() < deadline:
            time.sleep(0.005)  # a broker confirms before it has delivered
        bodies, times, self._bodies, self._times = self._bodies, self._times, [], []
        if len(bodies) != count:
            raise CheckFailed(f"{count} messages were confirmed, but {len(bodies)} arrived")
        if (bodies if self.keeps_order else in_order(bodies)) != self.typed(numbered(template, count)):
            raise CheckFailed("messages arrived changed, repeated or out of order")
        return times


class _Paced(list[Any]):
    """Bodies that a loop gets on a timetable."""

    def __init__(self, bodies: list[Any], gap: float) -> None:
        super().__init__(bodies)
        self._gap = gap
        self.departures: list[float] = []

    def __iter__(self) -> Iterator[Any]:
        start = time.monotonic()
        for number, body in enumerate(super().__iter__()):
            time.sleep(max(0, start + number * self._gap - time.monotonic()))
            self.departures.append(time.monotonic())
            yield body


def together(jobs: Sequence[Callable[[], object]]) -> float:
    """The seconds that these take, each in a thread."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        start = time.perf_counter()
        for future in [pool.submit(job) for job in jobs]:
            future.result()
        return time.perf_counter() - start


@dataclass(frozen=True)
class Pair:
    """A client in this process, connected to a server in another."""

    client: End
    server: End
    request: Request  # sends a body from the client, and blocks for the server's echo


class Countdown:
    """A callback for libraries that confirm by calling one, from any thread."""

    def __init__(self, count: int) -> None:
        self._left = count
        self._lock = threading.Lock()
        self._done = threading.Event()

    def tick(self, *_: object) -> None:
        with self._lock:
            self._left -= 1
            if not self._left:
                self._done.set()

    def wait(self) -> None:
        if self._left and not self._done.wait(PATIENCE):
            raise CheckFailed(f"{self._left} messages were never confirmed")

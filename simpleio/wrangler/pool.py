"""The wrangler's threads: one for each client, and one for its timers."""

import math
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from .._system.threads import IDLE_S, Alarm, spawn

Action = Callable[[], object]


class ThreadPool:
    def __init__(self) -> None:
        self._idle: dict[queue.SimpleQueue[Action | None], bool] = {}
        self.threads: set[threading.Thread] = set()
        self._dismissed = False
        self._timers: dict[object, tuple[float, Action]] = {}
        self._alarm = Alarm("wrangler-timers", self._ring)

    def run(self, action: Action) -> None:
        try:
            self._idle.popitem()[0].put(action)
        except KeyError:
            spawn("wrangler", partial(self._work, [action]))

    def _work(self, first: list[Action]) -> None:
        self.threads.add(threading.current_thread())
        inbox: queue.SimpleQueue[Action | None] = queue.SimpleQueue()
        action: Action | None = first.pop()
        try:
            while action is not None:
                action()
                action = None  # an idle thread keeps no client alive
                action = self._next(inbox)
        finally:
            self.threads.discard(threading.current_thread())

    def _next(self, inbox: "queue.SimpleQueue[Action | None]") -> Action | None:
        self._idle[inbox] = True
        try:
            return inbox.get(timeout=0 if self._dismissed else IDLE_S)
        except queue.Empty:
            return None if self._idle.pop(inbox, False) else inbox.get()  # it may have been taken just now

    def later(self, key: object, seconds: float, action: Action) -> None:
        """Replace the timer of ``key``. ``action`` must not block."""
        now = time.monotonic()
        self._timers[key] = (now + seconds, action)
        self._alarm.set(now + min(seconds, IDLE_S))

    def cancel(self, key: object) -> None:
        self._timers.pop(key, None)

    def _ring(self) -> float:
        now, soonest = time.monotonic(), math.inf
        for key, (moment, action) in self._timers.copy().items():
            if moment <= now:
                self.cancel(key)
                action()
            else:
                soonest = min(soonest, moment, now + IDLE_S)  # so that this thread ends soon after its work
        return soonest

    def dismiss(self) -> list[threading.Thread | None]:
        """Have the threads end as soon as they are free, and return them."""
        self._dismissed = True
        threads = [*self.threads.copy(), self._alarm.thread]
        self._alarm.stop()
        while True:
            try:
                self._idle.popitem()[0].put(None)
            except KeyError:
                return threads

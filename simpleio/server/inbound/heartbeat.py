"""Tells the store, once a second, which requests this process is running, so that their leases hold.

However many there are, that is one trip. It has its own thread and its own handle on the store, so it waits
behind none of the process's other work. Under gevent the thread is a real one, because a handler that blocks
in C stops every greenlet. It goes on after `close` for as long as a request is running.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable

from ..._system import forks
from ..._system.log_limits import LogLimiter
from ..._system.threads import join, report, spawn
from ...errors import StoreError
from ..rules import Timings
from ..stores.contract import Store

IDLE_BEAT_S = 60.0  # with nothing running, so that no firewall has forgotten the connection when it is needed


class Heartbeat:
    """``connect`` gives a new handle. Without it the store is this process's alone, and needs no beats."""

    def __init__(self, connect: Callable[[], Store] | None, timings: Timings) -> None:
        self._interval, self._taken_over_after = timings.heartbeat, timings.lease + timings.lease_grace
        self.running: set[str] = set()  # the requests' tokens
        self._connect = connect
        self._beating = forks.unpatched("_thread", "allocate_lock")()  # held while there is a thread
        self._sleeping = forks.unpatched("_thread", "allocate_lock")()  # released to wake that thread
        self._sleeping.acquire()
        self._thread: threading.Thread | None = None
        self._steady_since = self._latest = 0.0  # no two beats between these were far apart
        self._idle_beat_at = math.inf  # until there is a connection
        self._log_limiter = LogLimiter()
        self._closed = False

    def add(self, token: str) -> None:
        """Call it before the request can take a lease, and take the token out of ``running`` afterwards."""
        self.running.add(token)
        if self._connect is not None and self._beating.acquire(False):
            self._start(self._connect)

    def has_upheld(self, asked: float) -> bool:
        """Whether a lease that was asked for then is surely still ours. After a pause it may not be."""
        now = time.monotonic()
        if self._connect is None or now - asked <= self._taken_over_after:
            return True
        return max(self._steady_since - asked, now - self._latest) <= self._taken_over_after

    def _start(self, connect: Callable[[], Store]) -> None:
        try:
            if forks.green():
                forks.unpatched("_thread", "start_new_thread")(self._run, (connect,))
            else:
                self._thread = spawn("heartbeat", lambda: self._run(connect))
        except RuntimeError:  # no thread could be started
            self._beating.release()
            raise

    def _run(self, connect: Callable[[], Store]) -> None:
        with contextlib.closing(connect()) as store:
            while self.running or not self._closed:
                self._sleeping.acquire(True, self._interval)
                self._beat(store)
        self._beating.release()
        if self.running and self._beating.acquire(False):  # a request has crossed the close
            self._start(connect)

    def _beat(self, store: Store) -> None:
        began = time.monotonic()
        try:
            if (tokens := list(self.running)) or began > self._idle_beat_at:
                self._idle_beat_at = began + IDLE_BEAT_S
                store.heartbeat(tokens)
        except StoreError as error:  # which may be its alone, if the store allows no more connections
            text = "The heartbeat is failing, so other workers may repeat running handlers: %s"
            self._log_limiter.log(logging.WARNING, text, error)
            return
        except Exception as error:
            return report("A heartbeat failed", error)
        if (now := time.monotonic()) - self._latest > self._taken_over_after:
            self._steady_since = now
        self._latest = began

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(RuntimeError):  # it has been closed before
            self._sleeping.release()
        if not self.running:
            join([self._thread], 1)

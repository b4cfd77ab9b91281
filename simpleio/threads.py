"""The two kinds of background thread that client and server share, and how long callers wait."""

import contextlib
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from . import forks

log = logging.getLogger("simpleio")

HANDLER_WAIT = 30.0
handling: ContextVar[int] = ContextVar("simpleio.handling", default=0)  # the id of the process that is


def in_handler() -> bool:
    return handling.get() == os.getpid()


def forked_in_handler() -> bool:
    """Whether this is a child that users' code forked, on its way back into ours."""
    return handling.get() not in (0, os.getpid())


def patience(timeout: float | None) -> float | None:
    """The timeout to wait with. Two handlers that wait for each other must not do so for ever."""
    if timeout is None:
        return HANDLER_WAIT if in_handler() else None
    return min(timeout, threading.TIMEOUT_MAX)


def sleep_until(condition: threading.Condition, moment: float) -> None:
    """Wait for a notification, or until the monotonic clock reaches ``moment``."""
    condition.wait(None if moment == math.inf else min(moment - time.monotonic(), threading.TIMEOUT_MAX))


def spawn(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(None, forks.in_this_process, f"simpleio-{name}", [target], daemon=True)
    thread.start()
    return thread


def join(threads: list[threading.Thread | None], timeout: float) -> None:
    """Give other threads ``timeout`` seconds, in all, to end."""
    deadline = time.monotonic() + timeout
    for thread in threads:
        if thread is not None and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


class Afterwards:
    """Logging that waits until a lock has been released, because a log handler may call `send`."""

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()

    def log(self, level: int, text: str, *values: object) -> None:
        self._jobs.append(partial(log.log, level, text, *values))

    def keep(self, value: object) -> None:
        """Keep alive something that may log when it is dropped."""
        self._jobs.append(lambda: value)

    def run(self) -> None:
        while self._jobs:
            with contextlib.suppress(IndexError):  # another thread took the last one
                self._jobs.popleft()()


class Dispatcher:
    """Runs users' code one job at a time, in order, on a thread that exists only while it is needed."""

    def __init__(self) -> None:
        self._wake = threading.Condition()
        self._jobs: deque[Callable[[], object]] = deque()
        self._stay = False
        self.thread: threading.Thread | None = None

    @property
    def is_current(self) -> bool:
        return self.thread is threading.current_thread()

    @property
    def backlog(self) -> int:
        return len(self._jobs)

    def submit(self, job: Callable[[], object]) -> None:
        with self._wake:
            self._jobs.append(job)
            if self.thread is None:
                self.thread = spawn("dispatch", self._run)
            self._wake.notify()

    def stay(self, stay: bool) -> None:
        """Say whether the thread should wait for more work when it runs out."""
        with self._wake:
            self._stay = stay
            self._wake.notify()

    def _run(self) -> None:
        handling.set(os.getpid())
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        with self._wake:
            while not self._jobs:
                if not self._stay:
                    self.thread = None
                    return False
                self._wake.wait()
            job = self._jobs.popleft()
        try:
            job()
        except BaseException:
            if forked_in_handler():
                raise
            log.exception("A callback failed")
        return in_handler()


class Alarm:
    """Calls ``ring`` at a moment of the monotonic clock; ``ring`` returns the next moment, or infinity."""

    def __init__(self, name: str, ring: Callable[[], float]) -> None:
        self._name = name
        self._ring = ring
        self._wake = threading.Condition()
        self._at = math.inf
        self._stopped = False
        self.thread: threading.Thread | None = None

    def set(self, moment: float) -> None:
        """Ring at ``moment`` or sooner. Call this after recording the work that ``ring`` is to find."""
        if moment >= self._at:
            return
        with self._wake:
            self._at = min(self._at, moment)
            if self.thread is None and not self._stopped:
                self.thread = spawn(self._name, self._run)
            self._wake.notify()

    def stop(self) -> None:
        with self._wake:
            self._stopped = True
            self._wake.notify()

    def _run(self) -> None:
        while self._wait():
            try:
                self.set(self._ring())
            except Exception:
                log.exception("Background work failed, and will be tried again")
                self.set(time.monotonic() + 1)

    def _wait(self) -> bool:
        with self._wake:
            while not self._stopped and self._at != math.inf:
                if time.monotonic() >= self._at:
                    self._at = math.inf
                    return True
                sleep_until(self._wake, self._at)
            self.thread = None
            return False

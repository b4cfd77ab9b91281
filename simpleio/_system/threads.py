"""Our background threads, and how long callers wait.

Nobody waits on a background thread, so if an exception ended one, its owner would look healthy and do
nothing. Hence every thread starts through `spawn`, which logs whatever escapes the thread's work and then
lets the owner recover. A thread that serves many actions survives the failure of one, and tells `report`.

Ctrl-C can stop a caller after any call. So a caller wakes a thread first and gives it its work second, in one
hold of the lock: a thread that is woken for nothing sleeps again, but work that wakes nobody is stranded.
"""

import contextlib
import logging
import math
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial

from .._foreign import django_orm
from .._foreign.conditions import Condition as Condition
from .._foreign.conditions import new_lock as new_lock
from . import forks
from .log_limits import LogLimiter, kind_of

log = logging.getLogger("simpleio")

HANDLER_WAIT_S = 30.0
RETRY_S = 1.0  # before background work that failed is tried again
IDLE_S = 0.25  # that an idle thread waits for more work, so that a trickle does not start one each time


class running_handlers:
    """Marks this thread or task as one that is running users' handlers, for the length of a ``with``.

    A task that a handler starts inherits the mark, and loses it when the ``with`` ends.
    """

    pid = 0  # of the process that is

    def __enter__(self) -> None:
        self.pid, self._outer = os.getpid(), _mark.set(self)

    def __exit__(self, *_: object) -> None:
        self.pid = 0
        _mark.reset(self._outer)


_mark = ContextVar("simpleio.handling", default=running_handlers())  # noqa: B039 (that one is never entered)


def in_handler() -> bool:
    return _mark.get().pid == os.getpid()


def forked_in_handler() -> bool:
    """Whether this is a child that users' code forked, on its way back into ours."""
    return _mark.get().pid not in (0, os.getpid())


def patience(timeout: float | None) -> float | None:
    """The timeout to wait with. Two handlers that wait for each other must not do so for ever."""
    if timeout is None:
        return HANDLER_WAIT_S if in_handler() else None
    return min(timeout, threading.TIMEOUT_MAX)


def sleep_until(condition: threading.Condition, moment: float) -> None:
    """Wait for a notification, or until the monotonic clock reaches ``moment``."""
    condition.wait(None if moment == math.inf else min(moment - time.monotonic(), threading.TIMEOUT_MAX))


def let_others_run() -> None:
    """For a busy loop to call every few milliseconds.

    A lane needs the interpreter several times for each request, and would wait 5 ms for it each time. This
    makes a loop of sends a sixth faster, and a run of quick handlers a tenth.
    """
    time.sleep(0)


_WILL_RETRY = "Background work failed, and will be tried again"
_faults = LogLimiter()


def report(text: str, error: BaseException, log_limiter: LogLimiter = _faults) -> None:
    """Log a failure that there is no caller to raise to. It returns even if a logging handler raises."""
    try:
        log_limiter.log(logging.ERROR, text, error=error, kind=kind_of(error))
    except Exception:
        with contextlib.suppress(Exception):
            traceback.print_exception(error)


def spawn(
    name: str, target: Callable[[], object], recover: Callable[[BaseException], object] | None = None
) -> threading.Thread:
    """Start a daemon thread. If ``target`` raises, that is logged and ``recover`` gets it, on that thread.

    After an interrupt the thread may run although nobody has it. So one that must have no twin first checks,
    under the lock that its starter held, that it is the thread on record.
    """

    def work() -> None:
        error = _attempt(target, f"The thread simpleio-{name} failed unexpectedly")
        if error is not None and recover is not None:
            _attempt(partial(recover, error), f"The thread simpleio-{name} could not recover")

    thread = threading.Thread(None, forks.in_this_process, f"simpleio-{name}", [work], daemon=True)
    thread.start()
    return thread


def persist(work: Callable[[], object]) -> None:
    """Run ``work`` until it returns, starting it again after each failure."""
    while _attempt(work, _WILL_RETRY) is not None:
        time.sleep(RETRY_S)


def _attempt(work: Callable[[], object], complaint: str) -> BaseException | None:
    """Report and return what ``work`` raises, unless that is how this thread is meant to end."""
    pid = os.getpid()
    try:
        work()
    except BaseException as error:
        if os.getpid() != pid or type(error).__name__ == "GreenletExit":
            raise
        report(complaint, error)
        return error
    return None


def recycle_orm_connections() -> None:
    """Around users' code. A thread of ours may last for days, and nobody would replace a dead connection."""
    _attempt(django_orm.recycle_connections, "A database connection could not be closed")


def join(threads: list[threading.Thread | None], timeout: float) -> None:
    """Give other threads ``timeout`` seconds, in all, to end."""
    deadline = time.monotonic() + timeout
    for thread in threads:
        if thread is not None and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


class Afterwards:
    """Logging that waits until a lock has been released, because a log handler may call `send`."""

    def __init__(self) -> None:
        self._actions: deque[Callable[[], object]] = deque()
        self._log_limiter = LogLimiter()

    def log(self, level: int, text: str, *values: object) -> None:
        self._actions.append(partial(self._log_limiter.log, level, text, *values))

    def keep(self, value: object) -> None:
        """Keep alive something that may log when it is dropped."""
        self._actions.append(lambda: value)

    def run(self) -> None:
        while self._actions:
            try:
                self._actions.popleft()()
            except IndexError:  # another thread took the last one
                pass
            except Exception as error:
                report("A logging handler failed", error)


class Dispatcher:
    """Runs users' code one action at a time, in order, on a thread that exists only while it is needed."""

    def __init__(self) -> None:
        self._wake = Condition()
        self._actions: deque[Callable[[], object]] = deque()
        self._stay = IDLE_S
        self._log_limiter = LogLimiter()
        self.thread: threading.Thread | None = None

    @property
    def is_current(self) -> bool:
        return self.thread is threading.current_thread()

    @property
    def backlog(self) -> int:
        return len(self._actions)

    def submit(self, action: Callable[[], object]) -> None:
        self.submit_all((action,))

    def submit_all(self, actions: Iterable[Callable[[], object]]) -> None:
        """Queue actions together. Taking the lock and waking the thread cost far more than one does."""
        with self._wake:
            try:
                if self.thread is None:
                    self.thread = spawn("dispatch", self._run)
                self._wake.notify_all()
            except RuntimeError:  # no thread can be started now, so the next one gets them
                self._actions.extend(actions)
                raise
            self._actions.extend(actions)

    def stay(self, stay: bool) -> None:
        """Say whether the thread is to wait for ever when it runs out of work, or not at all."""
        with self._wake:
            self._wake.notify_all()
            self._stay = math.inf if stay else 0.0

    def _run(self) -> None:
        with self._wake:
            if not self.is_current:
                return
        running_handlers().__enter__()  # for good, so that a forked child still knows as it unwinds
        generation = forks.generation
        while self._actions or self._wait():  # only this thread takes actions, so that needs no lock
            try:
                self._actions.popleft()()
            except BaseException as error:
                if forked_in_handler():
                    raise
                report("A callback failed", error, self._log_limiter)
            if forks.generation != generation:  # the action forked, and this is the child
                return
        django_orm.release_connections()

    def _wait(self) -> bool:
        """Wait for an action. False if the thread is to end instead."""
        recycle_orm_connections()
        idle_since = time.monotonic()
        with self._wake:
            while not self._actions:
                if time.monotonic() >= idle_since + self._stay:
                    self.thread = None
                    return False
                sleep_until(self._wake, idle_since + self._stay)
        recycle_orm_connections()  # they may have grown old meanwhile
        return True


class Alarm:
    """Calls ``ring`` at a moment of the monotonic clock; ``ring`` returns the next moment, or infinity."""

    def __init__(self, name: str, ring: Callable[[], float]) -> None:
        self._name = name
        self._ring = ring
        self._wake = Condition()
        self._at = math.inf
        self._stopped = False
        self.thread: threading.Thread | None = None

    def set(self, moment: float) -> None:
        """Ring at ``moment`` or sooner. Call this after recording the work that ``ring`` is to find."""
        if moment >= self._at:
            return
        with self._wake:
            if self.thread is None and not self._stopped:
                self.thread = spawn(self._name, self._run)
            self._wake.notify_all()
            self._at = min(self._at, moment)

    def stop(self) -> None:
        with self._wake:
            self._wake.notify_all()
            self._stopped = True

    def _run(self) -> None:
        with self._wake:
            if self.thread is not threading.current_thread():
                return
        while self._wait():
            if _attempt(lambda: self.set(self._ring()), _WILL_RETRY) is not None:
                self.set(time.monotonic() + RETRY_S)

    def _wait(self) -> bool:
        with self._wake:
            while not self._stopped and self._at != math.inf:
                if time.monotonic() >= self._at:
                    self._at = math.inf
                    return True
                sleep_until(self._wake, self._at)
            self.thread = None
            return False

"""The private fields of ``concurrent.futures.Future``, which ``wait`` and ``as_completed`` read too.

A plain Future makes a Condition at once: 1,600 bytes against 100 (CPython 3.11), which is 150 MB for a full
queue. It also adds a third to the processor time of a server's send, and three quarters to a client's. So
here the defaults stand on the class, and the Condition is made only when somebody has to wait.
"""

import threading
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from contextlib import AbstractContextManager
from typing import Any

from .conditions import Condition

__all__ = ["CANCELLED", "FINISHED", "PENDING", "LazyFuture", "wakes_a_loop"]

CANCELLED = CANCELLED_AND_NOTIFIED


class LazyFuture(Future[Any]):
    """A subclass keeps the result, does not call ``__init__``, and ends it in one of two ways."""

    _state = PENDING
    _watch: threading.Condition | None = None

    def _guard(self) -> AbstractContextManager[object]:
        """The lock that stands in for the Condition until there is one."""
        raise NotImplementedError

    @property
    def _condition(self) -> threading.Condition:  # type: ignore[override]
        if self._watch is None:
            with self._guard():
                if self._watch is None:
                    self._waiters = []
                    self._watch = Condition()
        return self._watch

    def done(self) -> bool:
        return self._state != PENDING

    def cancelled(self) -> bool:
        return self._state == CANCELLED

    def _end_if_unwatched(self, state: str) -> bool:
        """Needs the guard. After False, call `_end_and_wake` once that is released."""
        if self._watch is None:
            self._state = state
        return self._watch is None

    def _end_and_wake(self, state: str, *, has_failed: bool) -> None:
        """Needs the Condition."""
        self._condition.notify_all()
        self._state = state
        for waiter in self._waiters:
            if state == CANCELLED:
                waiter.add_cancelled(self)
            elif has_failed:
                waiter.add_exception(self)
            else:
                waiter.add_result(self)


def wakes_a_loop(callback: object) -> bool:
    """Whether this is the callback of ``asyncio.wrap_future``, which only passes word to an event loop."""
    return getattr(callback, "__module__", None) == "asyncio.futures"

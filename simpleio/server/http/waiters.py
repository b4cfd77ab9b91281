"""The requests that this process is holding, and how they are woken.

A client has at most one here: its newer poll releases the older. Waking says only "look again", so it may
come too often, but it is never lost: a waiter enters before its request first looks at the mailbox.
"""

import contextlib
import threading
import time
from typing import Protocol

from ..._system import forks
from ..steps import Woke

_occupied: set["Waiters"] = set()  # one for each `Server` that is holding a request
forks.around_fork(after_in_child=_occupied.clear)


class Waiter(Protocol):
    """Any thread may call these, and they never block."""

    def wake(self) -> None: ...

    def release(self) -> None: ...


class ThreadWaiter:
    """Its lock is free while there is news. An ``Event`` would do, but costs each poll 2.5 µs more."""

    __slots__ = ("_news", "_released")

    def __init__(self) -> None:
        self._news = threading.Lock()
        self._news.acquire()
        self._released = False

    def wake(self) -> None:
        if self._news.locked():
            with contextlib.suppress(RuntimeError):  # another thread has just done so
                self._news.release()

    def release(self) -> None:
        self._released = True
        self.wake()

    def wait(self, deadline: float) -> Woke:
        left = deadline - time.monotonic()
        woken = left > 0 and self._news.acquire(timeout=left)
        if self._released:
            return Woke.RELEASED
        return Woke.NEWS if woken else Woke.TIMEOUT


class Waiters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_user: dict[str, dict[str, Waiter]] = {}
        self._closed = False
        self.count = 0

    @property
    def elsewhere(self) -> int:
        """The requests that this process's other servers hold, as a rule on the same threads."""
        return sum(waiters.count for waiters in list(_occupied) if waiters is not self)

    def holds(self, user: str, client: str) -> bool:
        return client in self._by_user.get(user, ())

    def enter(self, user: str, client: str, waiter: Waiter, limit: int) -> bool:
        """Release this client's older poll, and take a place if fewer than ``limit`` are taken."""
        with self._lock:
            self._remove(user, client)
            if self.count >= limit or self._closed:
                return False
            self.count += 1
            _occupied.add(self)
            self._by_user.setdefault(user, {})[client] = waiter
            return True

    def leave(self, user: str, client: str, waiter: Waiter) -> None:
        with self._lock:
            if self._by_user.get(user, {}).get(client) is waiter:
                self._remove(user, client)

    def _remove(self, user: str, client: str) -> None:
        waiters = self._by_user.get(user)
        if waiters and client in waiters:
            waiters.pop(client).release()
            self.count -= 1
            if not self.count:
                _occupied.discard(self)
            if not waiters:
                del self._by_user[user]

    def wake(self, user: str) -> None:
        if waiters := self._by_user.get(user):
            for waiter in list(waiters.values()):
                waiter.wake()

    def wake_all(self) -> None:
        for user in list(self._by_user):
            self.wake(user)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.release_all()

    def release_all(self) -> None:
        with self._lock:
            for user, waiters in list(self._by_user.items()):
                for client in list(waiters):
                    self._remove(user, client)

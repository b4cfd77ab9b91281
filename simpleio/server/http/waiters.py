"""The requests that this process is holding, and how they are woken.

At most one has each name: the newer releases the older. Waking says only "look again", so it may come too
often, but it is never lost: a waiter enters before its request first reads its records.

Where waiters stand in line, as idle workers do, news wakes only the first. When that one leaves, with jobs or
for any other reason, the next is woken. So the first in line has always looked since the latest news, or is
about to, and a submit costs the same however many workers are idle.
"""

import contextlib
import threading
import time
from collections.abc import Hashable
from typing import Protocol

from ..._system import forks
from ..steps import NO_LOGIN, Woke

_occupied: set["Waiters"] = set()  # one for each `Server` that is holding a request
forks.around_fork(after_in_child=_occupied.clear)


class Waiter(Protocol):
    """Any thread may call these, and they never block."""

    def wake(self) -> None: ...

    def release(self) -> None: ...


class ThreadWaiter:
    """Its lock is free while there is news. An ``Event`` would do, but costs each poll 2.5 µs more."""

    __slots__ = ("_news", "released")

    def __init__(self) -> None:
        self._news = threading.Lock()
        self._news.acquire()
        self.released = False

    def wake(self) -> None:
        if self._news.locked():
            with contextlib.suppress(RuntimeError):  # another thread has just done so
                self._news.release()

    def release(self) -> None:
        self.released = True
        self.wake()

    def wait(self, deadline: float) -> Woke:
        left = deadline - time.monotonic()
        woken = left > 0 and self._news.acquire(timeout=left)
        if self.released:
            return Woke.RELEASED
        return Woke.NEWS if woken else Woke.TIMEOUT


class Waiters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_name: dict[Hashable, tuple[Waiter, tuple[str, ...]]] = {}  # each with its keys
        self._by_key: dict[str, dict[Waiter, bool]] = {}  # oldest first; True if they stand in line
        self._closed = False

    @property
    def count(self) -> int:
        return len(self._by_name)

    @property
    def elsewhere(self) -> int:
        """The requests that this process's other servers hold, as a rule on the same threads."""
        return sum(waiters.count for waiters in list(_occupied) if waiters is not self)

    def holds(self, name: Hashable) -> bool:
        return name in self._by_name

    def listen_to(self, key: str) -> bool:
        return key in self._by_key

    def enter(
        self, name: Hashable, keys: tuple[str, ...], waiter: Waiter, limit: int, line: str | None = None
    ) -> bool:
        """Release the older request of this name, and take a place if fewer than ``limit`` are taken."""
        with self._lock:
            self._remove(name)
            if len(self._by_name) >= limit or self._closed:
                return False
            if NO_LOGIN in keys and len(self._by_key.get(NO_LOGIN, ())) >= limit // 2:
                return False
            self._by_name[name] = waiter, keys
            _occupied.add(self)
            for key in keys:
                self._by_key.setdefault(key, {})[waiter] = key == line
            return True

    def leave(self, name: Hashable, waiter: Waiter) -> None:
        with self._lock:
            if name in self._by_name and self._by_name[name][0] is waiter:
                self._remove(name)

    def _remove(self, name: Hashable) -> None:
        if name not in self._by_name:
            return
        waiter, keys = self._by_name.pop(name)
        waiter.release()
        if not self._by_name:
            _occupied.discard(self)
        for key in set(keys):
            waiters = self._by_key[key]
            was_first = waiters[waiter] and next(iter(waiters)) is waiter
            del waiters[waiter]
            if not waiters:
                del self._by_key[key]
            elif was_first:
                self.wake(key)

    def wake(self, key: str) -> None:
        for waiter, is_in_line in self._by_key.get(key, {}).copy().items():  # a copy needs no lock
            waiter.wake()
            if is_in_line:
                break

    def wake_all(self) -> None:
        for key in list(self._by_key):
            self.wake(key)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.release_all()

    def release_all(self) -> None:
        with self._lock:
            for name in list(self._by_name):
                self._remove(name)

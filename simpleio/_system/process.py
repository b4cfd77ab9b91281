"""State that belongs to one process, and so starts afresh after a fork."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from .._foreign.conditions import new_lock

T = TypeVar("T")


class Birthplace:
    """The process in which something was made. A forked child has a copy, but does not own it."""

    __slots__ = ("_pid",)

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def here(self) -> bool:
        return self._pid == os.getpid()


class PerProcess(Generic[T]):
    """One value for each process, made on first use.

    It goes by the process id because some servers fork without running Python's hooks. Each process has
    a lock of its own, because the parent's may be held at the fork.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._locks: dict[int, threading.RLock] = {}
        self._values: dict[int, T] = {}
        self._inherited: list[T] = []  # kept, so that no finaliser touches the parent's files

    def get(self) -> T:
        try:
            return self._values[os.getpid()]
        except KeyError:
            pass
        pid = os.getpid()
        with self._locks.setdefault(pid, new_lock()):
            if pid not in self._values:
                self._inherited += self._values.values()
                self._locks, self._values = {pid: self._locks[pid]}, {}  # an ancestor's id can come again
                self._values[pid] = self._make()
            return self._values[pid]

    def peek(self) -> T | None:
        """This process's value, if it has been made."""
        return self._values.get(os.getpid())

"""State that belongs to one process, and so starts afresh after a fork."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """One value for each process, made on first use.

    It goes by the process id because some servers fork without running Python's hooks, and it takes
    no lock because a lock may be held at the fork. ``make`` must start nothing: it can lose a race.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        self._inherited: list[T | None] = []  # kept, so that no finaliser touches the parent's files

    def get(self) -> T:
        try:
            return self._values[os.getpid()]
        except KeyError:
            pid = os.getpid()
            self._inherited += [self._values.pop(other, None) for other in list(self._values) if other != pid]
            return self._values.setdefault(pid, self._make())

    def peek(self) -> T | None:
        """This process's value, if it has been made."""
        return self._values.get(os.getpid())

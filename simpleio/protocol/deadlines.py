"""Finds what has expired, at a cost that does not depend on how much has not."""

import heapq
import math
from collections.abc import Callable, Container, Sized
from typing import Generic, Protocol, TypeVar

K = TypeVar("K", str, int)

SLACK = 64  # stale keys that are not worth a rebuild


class Table(Sized, Container[object], Protocol):
    """What the owner of the keys keeps them in."""


class Deadlines(Generic[K]):
    """A heap of the deadlines of the keys in ``table``. The time is an argument.

    Most keys leave the table long before their deadline, and taking one out of a heap is slow. So they stay
    in the heap, and are skipped. It is rebuilt when they are the majority, which bounds its memory. New keys
    wait in a dict until a deadline is asked for: a pair for each would add a tenth to the cost of a message.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._heap: list[tuple[float, K]] = []
        self._new: dict[K, float] = {}

    @property
    def soonest(self) -> float:
        """No key expires before this."""
        return heap[0][0] if (heap := self._whole_heap()) else math.inf

    def add(self, key: K, deadline: float) -> None:
        self._new[key] = deadline

    def _whole_heap(self) -> list[tuple[float, K]]:
        if self._new:
            for key, deadline in self._new.items():
                heapq.heappush(self._heap, (deadline, key))
            self._new = {}
        return self._heap

    def pop_expired(self, now: float, limit: float = math.inf) -> list[K]:
        """The keys that are still in the table and whose deadline has come, earliest first."""
        heap, expired = self._whole_heap(), list[K]()
        while heap and heap[0][0] <= now and len(expired) < limit:
            key = heapq.heappop(heap)[1]
            if key in self._table:
                expired.append(key)
        return expired

    def first(self, still_holds: Callable[[K, float], bool]) -> K | None:
        """The key that is next to expire, in a table whose keys may have been given new deadlines."""
        heap = self._whole_heap()
        while heap and not (heap[0][1] in self._table and still_holds(heap[0][1], heap[0][0])):
            heapq.heappop(heap)
        return heap[0][1] if heap else None

    def tidy(self, still_holds: Callable[[K, float], bool] = lambda key, deadline: True) -> None:
        """Call this after taking keys out of the table, or giving them new deadlines."""
        if (size := len(self._heap) + len(self._new)) > SLACK and size > 2 * len(self._table):
            self._new = {key: deadline for key, deadline in self._new.items() if key in self._table}
            heap = [(at, key) for at, key in set(self._heap) if key in self._table and still_holds(key, at)]
            heapq.heapify(heap)
            self._heap = heap

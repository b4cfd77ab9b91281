"""An operator's handle on a log, whatever its kind: listing, retrying and dropping in bounded steps.

Looking changes nothing: it does not even remove what has expired. Work on a whole log goes in steps, so that
its clients never wait long. It stops at the number that was next when it began, or a message that failed
again at once would be retried for ever.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeVar

from ...queues import Queue, QueuedMessage
from .log import Log
from .records import Entry

T = TypeVar("T")

OPERATOR_STEP = 500  # entries in one transaction
OPERATOR_STEP_BYTES = 4_000_000

Operation = Callable[[Any, list[Entry]], None]


class Transacts(Protocol):
    def transact(self, key: str, action: Callable[[Any], T]) -> T: ...


def step(
    log: Log[Any], statuses: Sequence[int], after: int, before: int, most: int = OPERATOR_STEP
) -> list[Entry]:
    """The first entries between two numbers, as many as one transaction should handle."""
    entries: list[Entry] = []
    size, most = 0, min(most, OPERATOR_STEP)
    for entry in islice(log.walk(statuses, after, most), most):
        if entry.seq >= before or size >= OPERATOR_STEP_BYTES:
            break
        entries.append(entry)
        size += entry.size
    return entries


class LogHandle(Queue):
    """``transactor`` is asked for each time, so that a handle outlives a fork."""

    _WAITING: Sequence[int]  # the statuses that `peek` lists
    _FAILED: int

    def __init__(self, transactor: Callable[[], Transacts], key: str) -> None:
        self._transactor = transactor
        self._key = key

    @abstractmethod
    def _copy(self, entry: Entry, body: bytes) -> QueuedMessage: ...

    def _find(self, log: Any, id: str) -> list[Entry]:
        found: list[Entry] = log.find([id])
        return found

    def _transact(self, action: Callable[[Any], T]) -> T:
        return self._transactor().transact(self._key, action)

    def _list(self, limit: int, *, failed: bool) -> list[QueuedMessage]:
        return self._first([self._FAILED] if failed else self._WAITING, limit)

    def _first(self, statuses: Sequence[int], limit: int) -> list[QueuedMessage]:
        def read(after: int, most: int, log: Log[Any]) -> tuple[list[Entry], list[bytes]]:
            entries = step(log, statuses, after, sys.maxsize, most)
            return entries, log.transaction.bodies(entries)

        found: list[QueuedMessage] = []
        after = 0
        while len(found) < limit:
            entries, bodies = self._transact(partial(read, after, limit - len(found)))
            if not entries:
                break
            found += map(self._copy, entries, bodies)
            after = entries[-1].seq
        return found

    def _change(self, id: str | None, statuses: Sequence[int], change: Operation) -> int:
        def run(after: int, before: int, log: Log[Any]) -> list[Entry]:
            if id is None:
                entries = step(log, statuses, after, before)
            else:
                entries = [entry for entry in self._find(log, id) if entry.status in statuses]
            change(log, entries)
            return entries

        self._transact(Log.accept_staged)
        if id is not None:
            return len(self._transact(partial(run, 0, 0)))
        count, after, before = 0, 0, self._transact(lambda log: log.state.next)
        while entries := self._transact(partial(run, after, before)):
            count += len(entries)
            after = entries[-1].seq
        return count

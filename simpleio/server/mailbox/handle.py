"""An operator's handle on a user's mailbox. It runs the steps of `core.operations`, a transaction each."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

from ...queues import Queue, QueuedMessage, QueueStatus
from ..stores.contract import Store
from . import operations
from .moves import Mailbox
from .records import FAILED, STATUSES, UNSETTLED, Entry

T = TypeVar("T")

Change = Callable[[Mailbox, list[Entry]], None]


class Transactor(Protocol):
    def transact(self, user: str, action: Callable[[Mailbox], T]) -> T: ...


def users(store: Store) -> list[str]:
    return sorted(user for user in store.users() if user != operations.PROBE_USER)


def check(transactor: Transactor) -> None:
    transactor.transact(operations.PROBE_USER, operations.add_probe)
    transactor.transact(operations.PROBE_USER, operations.remove_probes)


class MailboxHandle(Queue):
    """``transactor`` is asked for each time, so that a handle outlives a fork."""

    def __init__(self, transactor: Callable[[], Transactor], user: str) -> None:
        self._transactor = transactor
        self._user = user

    def __repr__(self) -> str:
        """Only the start of the name, because an anonymous user's name is their secret."""
        return f"<Mailbox of {self._user[: min(4, len(self._user) // 2)]}...>"

    def _transact(self, action: Callable[[Mailbox], T]) -> T:
        return self._transactor().transact(self._user, action)

    def status(self) -> QueueStatus:
        return self._transact(operations.status)

    def _list(self, limit: int, *, failed: bool) -> list[QueuedMessage]:
        def read(after: int, most: int, box: Mailbox) -> tuple[list[Entry], list[QueuedMessage]]:
            entries = operations.step(box, [FAILED] if failed else UNSETTLED, after, sys.maxsize, most)
            return entries, operations.copies(box, entries)

        found: list[QueuedMessage] = []
        after = 0
        while len(found) < limit:
            entries, messages = self._transact(partial(read, after, limit - len(found)))
            if not entries:
                break
            found += messages
            after = entries[-1].seq
        return found

    def _retry(self, id: str | None) -> int:
        return self._change(id, [FAILED], operations.retry)

    def _drop(self, id: str | None) -> int:
        return self._change(id, STATUSES, operations.drop)

    def _change(self, id: str | None, statuses: Sequence[int], change: Change) -> int:
        def run(choose: Callable[[Mailbox], list[Entry]], box: Mailbox) -> list[Entry]:
            entries = choose(box)
            change(box, entries)
            return entries

        self._transact(Mailbox.move_staged)
        if id is not None:
            return len(self._transact(partial(run, partial(operations.find, id=id, statuses=statuses))))
        count, after, before = 0, 0, self._transact(lambda box: box.state.next)
        step = partial(operations.step, statuses=statuses, before=before)
        while entries := self._transact(partial(run, partial(step, after=after))):
            count += len(entries)
            after = entries[-1].seq
        return count

"""An operator's handle on a user's mailbox.

Looking changes nothing: it does not even remove what has expired. Work on a whole mailbox goes in steps, so
that the user's clients never wait long. It stops at the number that was next when it began, or a message
that failed again at once would be retried for ever.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from ...protocol.ids import new_token
from ...queues import ClientStatus, Queue, QueuedMessage, QueueStatus, readable
from ..log.records import STATUSES, Entry, Sent
from ..stores.contract import Store
from ..transactor import Transactor
from . import moves
from .moves import Mailbox
from .records import FAILED, UNSETTLED

T = TypeVar("T")

STEP = 500  # entries in one transaction
STEP_BYTES = 4_000_000
PROBE_USER = ""  # no real user has this name
PROBE_TTL_S = 10.0  # after which the sweep removes a probe whose process died

Change = Callable[[Mailbox, list[Entry]], None]


def users(store: Store) -> list[str]:
    return sorted(user for user in store.keys("") if user != PROBE_USER)


def check(transactor: Transactor) -> None:
    """A real append, since a full store still takes a commit that adds nothing."""
    probe = Sent(new_token(), "", [b"null"], None, PROBE_TTL_S)
    transactor.transact(PROBE_USER, lambda box: box.append(probe))
    transactor.transact(PROBE_USER, lambda box: box.drop(_step(box, STATUSES, 0, box.state.next)))


def status(box: Mailbox) -> QueueStatus:
    """Reads no body, and at most one entry for each unsettled status."""
    state = box.state
    first = next(box.walk(UNSETTLED, 0, 1), None)
    clients = [*state.clients.values(), *box.roster.clients.values()]
    return QueueStatus(
        waiting=sum(state.counts[each] for each in UNSETTLED),
        size=state.size,
        oldest=None if first is None else max(0.0, box.now - first.sent),
        failed=state.counts[FAILED],
        clients=tuple(ClientStatus(each.id, each.live_until > box.now, each.seen) for each in clients),
    )


def _step(box: Mailbox, statuses: Sequence[int], after: int, before: int, most: int = STEP) -> list[Entry]:
    """The first entries between two numbers, as many as one transaction should handle."""
    entries: list[Entry] = []
    size, most = 0, min(most, STEP)
    for entry in islice(box.walk(statuses, after, most), most):
        if entry.seq >= before or size >= STEP_BYTES:
            break
        entries.append(entry)
        size += entry.size
    return entries


def _copies(box: Mailbox, entries: list[Entry]) -> list[QueuedMessage]:
    return [
        QueuedMessage(
            id=entry.id,
            event=entry.event,
            body=readable(body),
            headers=dict(entry.headers or {}),
            time=entry.sent,
            expires=entry.expires,
            error=entry.error if entry.status == FAILED else moves.hindrance(entry),
            client=entry.client or None,
        )
        for entry, body in zip(entries, box.transaction.bodies(entries), strict=True)
    ]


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
        return self._transact(status)

    def _list(self, limit: int, *, failed: bool) -> list[QueuedMessage]:
        def read(after: int, most: int, box: Mailbox) -> tuple[list[Entry], list[QueuedMessage]]:
            entries = _step(box, [FAILED] if failed else UNSETTLED, after, sys.maxsize, most)
            return entries, _copies(box, entries)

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
        return self._change(id, [FAILED], moves.retry)

    def _drop(self, id: str | None) -> int:
        return self._change(id, STATUSES, moves.discard)

    def _change(self, id: str | None, statuses: Sequence[int], change: Change) -> int:
        def run(choose: Callable[[Mailbox], list[Entry]], box: Mailbox) -> list[Entry]:
            entries = choose(box)
            change(box, entries)
            return entries

        self._transact(Mailbox.accept_staged)
        if id is not None:
            found = partial(run, lambda box: [each for each in box.find([id]) if each.status in statuses])
            return len(self._transact(found))
        count, after, before = 0, 0, self._transact(lambda box: box.state.next)
        step = partial(_step, statuses=statuses, before=before)
        while entries := self._transact(partial(run, partial(step, after=after))):
            count += len(entries)
            after = entries[-1].seq
        return count

"""What an operator does to a mailbox, one transaction at a time.

Looking changes nothing: it does not even remove what has expired. Work on a whole mailbox goes in steps, so
that the user's clients never wait long. It stops at the number that was next when it began, or a message
that failed again at once would be retried for ever.
"""

import dataclasses
import sys
from collections.abc import Sequence, Set
from itertools import islice

from ...protocol.ids import new_token
from ...queues import DROPPED, ClientStatus, QueuedMessage, QueueStatus, readable
from ..log import aliases
from .moves import Mailbox, Sent, hindrance
from .records import FAILED, STATUSES, UNSETTLED, Entry

STEP = 500  # entries in one transaction
STEP_BYTES = 4_000_000
PROBE_USER = ""  # no real user has this name
PROBE_TTL = 10.0  # seconds after which the sweep removes a probe whose process died


def status(box: Mailbox) -> QueueStatus:
    """Reads no body, and at most one entry for each unsettled status."""
    state = box.state
    first = next(box.walk(UNSETTLED, 0, 1), None)
    return QueueStatus(
        waiting=sum(state.counts[each] for each in UNSETTLED),
        size=state.size,
        oldest=None if first is None else max(0.0, box.now - first.sent),
        failed=state.counts[FAILED],
        clients=tuple(
            ClientStatus(client.id, client.live_until > box.now, client.seen)
            for client in [*state.clients.values(), *box.roster.clients.values()]
        ),
    )


def step(box: Mailbox, statuses: Sequence[int], after: int, before: int, most: int = STEP) -> list[Entry]:
    """The first entries between two numbers, as many as one transaction should handle."""
    entries: list[Entry] = []
    size, most = 0, min(most, STEP)
    for entry in islice(box.walk(statuses, after, most), most):
        if entry.seq >= before or size >= STEP_BYTES:
            break
        entries.append(entry)
        size += entry.size
    return entries


def find(box: Mailbox, id: str, statuses: Sequence[int] = STATUSES) -> list[Entry]:
    """The entry that has this id and one of these statuses, or nothing."""
    return find_all(box, {id}, statuses)


def find_all(box: Mailbox, ids: Set[str], statuses: Sequence[int]) -> list[Entry]:
    seqs = sorted(seq for seq in aliases.numbers_of(box.transaction, ids) if 0 < seq < box.state.next)
    return [entry for entry in box.transaction.get(seqs) if entry.id in ids and entry.status in statuses]


def copies(box: Mailbox, entries: list[Entry]) -> list[QueuedMessage]:
    return [
        QueuedMessage(
            id=entry.id,
            event=entry.event,
            body=readable(body),
            headers=dict(entry.headers or {}),
            time=entry.sent,
            expires=entry.expires,
            error=entry.error if entry.status == FAILED else hindrance(entry),
            client=entry.client or None,
        )
        for entry, body in zip(entries, box.transaction.bodies(entries), strict=True)
    ]


def retry(box: Mailbox, entries: list[Entry]) -> None:
    """Put new messages in place of failed ones. With an origin, one that fails again is kept again."""
    bodies = box.transaction.bodies(entries)
    _lift_limits(box)  # the mailbox does not grow, and to make room would cost other failures
    box.drop(entries)
    for entry, body in zip(entries, bodies, strict=True):
        origin = box.origin if entry.origin else ""
        box.append(Sent(new_token(), origin, [body], entry.event, box.rules.ttl, entry.client, entry.headers))


def drop(box: Mailbox, entries: list[Entry]) -> None:
    if entries:
        box.recall(entries)
        box.abandon(entries, DROPPED)
        box.wake()  # so that a held poll says `missed` now


def add_probe(box: Mailbox) -> None:
    """A real append, since a full store still takes a commit that adds nothing."""
    _lift_limits(box)
    box.append(Sent(new_token(), "", [b"null"], None, PROBE_TTL))


def remove_probes(box: Mailbox) -> None:
    box.drop(step(box, STATUSES, 0, box.state.next))


def _lift_limits(box: Mailbox) -> None:
    """For this transaction only."""
    box.rules = dataclasses.replace(box.rules, max_mailbox=sys.maxsize, max_mailbox_bytes=sys.maxsize)

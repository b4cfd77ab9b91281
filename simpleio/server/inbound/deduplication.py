"""Tells a client's new messages from those that have run, and keeps the acks that a retry will ask for.

There is a class for each kind of peer. `sort` gives the acks that are on record and the envelopes to run.
`record` gets all the acks of this request's response so far, of which the last ``new`` are not yet on record.
"""

from itertools import pairwise

from ...errors import ProtocolError
from ...protocol.ids import sequence
from ...protocol.limits import RECENT_BYTES, RECENT_IDS
from ...protocol.messages import FORGOTTEN, Ack, Envelope, Request, ack_weight
from ..log.transaction import Transaction, decode, load_acks, save_acks
from .records import Remembered, Session

TAKEN = "a client with a copy of this outbox has settled the message, so its outcome is unknown here"


class Numbered:
    """Our client's batch starts at its oldest unconfirmed message, so only the last one's replies matter.

    A batch may begin with messages that have run. Their replies are carried over into its own record.
    """

    partial = True  # the client sends the rest again at once

    def __init__(self, request: Request) -> None:
        self._envelopes = request.envelopes
        self._floor = request.extra.floor
        stream = request.extra.stream or ""
        # The author waits for outcomes, unlike a later run that replays an outbox.
        self._is_authors = request.extra.author or request.extra.run == stream
        self._seqs = [sequence(envelope.id, stream) for envelope in request.envelopes]
        if self._seqs and any(map(int.__ge__, [0, *self._seqs], self._seqs)):
            raise ProtocolError("each `id` in `messages` must be <stream>.<number>, in rising order")

    def sort(self, transaction: Transaction, session: Session) -> tuple[list[Ack], list[Envelope]]:
        if self._floor > session.done:
            session.done = session.settled = self._floor - 1
            forget(transaction, session)
        if not self._seqs or self._seqs[0] > session.done:
            return [], self._envelopes
        replies = {ack.id: ack for ack in _load(transaction, replies_key(session))}
        # An outbox may hold what its own earlier run settled. But if the author asks, then a copy of
        # its outbox has taken the outcome, and a plain ack could report a success that never was.
        unknown = session.settled if self._is_authors else 0
        recorded = [
            replies.get(each.id) or Ack(each.id, error=TAKEN if seq <= unknown else None)
            for seq, each in zip(self._seqs, self._envelopes, strict=True)
            if seq <= session.done
        ]
        return recorded, self._envelopes[len(recorded) :]

    def record(self, transaction: Transaction, session: Session, acks: list[Ack], new: int) -> None:
        session.settled = max(session.settled, self._seqs[0] - 1)  # earlier replies are overwritten below
        if not self._is_authors:  # it has given up the messages in any gap, so those never ran
            for before, seq in pairwise([session.done, *self._seqs[len(acks) - new : len(acks)]]):
                if seq > before + 1:
                    session.settled = max(session.settled, seq - 1)
        session.done = max(session.done, self._seqs[len(acks) - 1])
        session.owed = True
        save_acks(
            transaction, replies_key(session), [ack for ack in acks if ack.body or ack.error is not None]
        )


class Nameless:
    """Messages with no ids all run, as often as they come."""

    partial = False  # a 200 confirms them all

    def __init__(self, request: Request) -> None:
        self._envelopes = request.envelopes

    def sort(self, transaction: Transaction, session: Session) -> tuple[list[Ack], list[Envelope]]:
        return [], self._envelopes

    def record(self, transaction: Transaction, session: Session, acks: list[Ack], new: int) -> None:
        """No retry can ask for them."""


class Opaque:
    """Another implementation's ids say nothing of order, so the latest of them are remembered.

    Each batch of acks is one note, and each id has a note with its batch's number. So a request costs the
    same however many are remembered. Replies are forgotten before ids are, so large ones cause no repeats.
    """

    partial = False  # it would send later messages before the rest

    def __init__(self, request: Request) -> None:
        self._envelopes = {envelope.id: envelope for envelope in reversed(request.envelopes)}
        self._order = list(dict.fromkeys(envelope.id for envelope in request.envelopes))

    def sort(self, transaction: Transaction, session: Session) -> tuple[list[Ack], list[Envelope]]:
        known: dict[str, Ack] = {}
        if self._order and session.remembered is not None:
            for batch in set(transaction.notes([_id_key(session, id) for id in self._order])):
                if batch is not None:
                    known.update(
                        (ack.id, ack) for ack in _load(transaction, _batch_key(session, decode(int, batch)))
                    )
        return (
            [known[id] for id in self._order if id in known],
            [self._envelopes[id] for id in self._order if id not in known],
        )

    def record(self, transaction: Transaction, session: Session, acks: list[Ack], new: int) -> None:
        remember(transaction, session, acks[-new:], max(RECENT_IDS, len(self._order)))


def remember(transaction: Transaction, session: Session, acks: list[Ack], keep: int) -> None:
    """Put an `Opaque` peer's acks on record, and forget all but the batches that hold the latest ``keep``."""
    kept = session.remembered = session.remembered or Remembered()
    session.owed = True
    save_acks(transaction, _batch_key(session, kept.next), acks)
    for ack in acks:
        transaction.set_note(_id_key(session, ack.id), b"%d" % kept.next)
    kept.next += 1
    kept.ids += len(acks)
    kept.size += _size(acks)
    while kept.ids > keep and kept.oldest < kept.next:
        oldest = _load(transaction, _batch_key(session, kept.oldest))
        if kept.ids - len(oldest) < keep:
            break
        _forget_oldest(transaction, session, kept, oldest)
    while kept.size > RECENT_BYTES and kept.oldest_with_replies < kept.next - 1:
        key = _batch_key(session, kept.oldest_with_replies)
        batch = _load(transaction, key)
        save_acks(
            transaction, key, [Ack(ack.id, error=FORGOTTEN) if _has_reply(ack) else ack for ack in batch]
        )
        kept.size -= _size(batch)
        kept.oldest_with_replies += 1


def _forget_oldest(transaction: Transaction, session: Session, kept: Remembered, batch: list[Ack]) -> None:
    for ack in batch:
        transaction.set_note(_id_key(session, ack.id), None)
    save_acks(transaction, _batch_key(session, kept.oldest), [])
    kept.ids -= len(batch)
    kept.size -= _size(batch)
    kept.oldest += 1
    kept.oldest_with_replies = max(kept.oldest_with_replies, kept.oldest)


def _has_reply(ack: Ack) -> bool:
    return bool(ack.body) or ack.error not in (None, FORGOTTEN)


def _size(acks: list[Ack]) -> int:
    return sum(ack_weight(ack) for ack in acks if _has_reply(ack))


def forget(transaction: Transaction, session: Session) -> None:
    """Remove the acks that are on record."""
    if (kept := session.remembered) is not None:
        keys = [_batch_key(session, number) for number in range(kept.oldest, kept.next)]
        for batch in load_acks(transaction, keys):
            _forget_oldest(transaction, session, kept, batch)
    elif session.owed:
        save_acks(transaction, replies_key(session), [])
    session.owed, session.remembered = False, None


def _load(transaction: Transaction, key: str) -> list[Ack]:
    return load_acks(transaction, [key])[0]


def replies_key(session: Session) -> str:
    return f"replies {session.number}"


def _batch_key(session: Session, number: int) -> str:
    return f"batch {session.number} {number}"


def _id_key(session: Session, id: str) -> str:
    return f"id {session.number} {id}"


Deduplication = Numbered | Opaque | Nameless


def for_request(request: Request) -> Deduplication:
    if request.extra.stream:
        return Numbered(request)
    return Opaque(request) if request.has_ids else Nameless(request)

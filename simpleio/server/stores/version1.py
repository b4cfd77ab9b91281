"""Turns one user's data from format version 1 into the current records, for either durable store.

Version 1 kept each message's status in the user's one record, as sets of numbers, and had a record for each
client object. Every id stays as it was: the mailbox's token becomes the token of each of its messages.
"""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping

import msgspec
from msgspec import Struct

from ...protocol.limits import RECENT_IDS
from ...protocol.messages import Ack
from ..inbound import deduplication
from ..inbound.records import Session
from ..log.records import Entry, Uncollected
from ..log.transaction import damaged, decode
from ..mailbox.records import CONFIRMED, REFUSED, WAITING, KnownClient, MailboxState, Place, Run
from .buffered import INLINE, INLINE_PUBLISHED, BufferedTransaction

Spans = list[tuple[int, int]]  # sorted and half-open

FLUSH_BYTES = 1 << 20


class _Entry(Struct, array_like=True):
    seq: int
    expires: float
    origin: str
    size: int
    sent: float = 0.0
    event: str | None = None
    body: bytes = b""


class _Peer(Struct):
    client: str
    session: str
    born: int
    acked: Spans
    receives: bool
    proven: bool  # it has used its session, so it is more than a late copy of a first request
    live_until: float
    done: int
    owed: bool
    lease: str
    lease_until: float


class _Post(Struct):
    since: float
    count: int


class _State(Struct):
    stream: str
    next: int
    count: int
    gone: Spans
    settled: Spans
    refused: Spans
    peers: dict[str, _Peer]  # by "<stream> <client id>"
    births: int
    posts: dict[str, _Post]
    online: bool


_states = msgspec.msgpack.Decoder(_State).decode
_entries = msgspec.msgpack.Decoder(_Entry).decode
_acks = msgspec.json.Decoder(list[Ack]).decode


def convert(
    transaction: BufferedTransaction,
    state: bytes,
    entries: Iterable[bytes],
    notes: Mapping[str, bytes],
    flush: Callable[[], object] | None = None,
) -> None:
    """Fill the transaction of a user who has no data yet. Raises `Damaged`.

    ``entries`` come in any order, and are read one at a time. To bound memory, pass a ``flush`` that saves
    the transaction's ``changed`` and ``new_bodies``, which are then emptied.
    """
    old = decode(_states, state)
    new = transaction.state = MailboxState(
        old.stream, old.next, old.stream, births=old.births, online=old.online
    )
    new.due = new.expiry = 0.0  # so that they are worked out afresh
    new.releasing = 0
    acked: dict[int, Spans] = {}
    for key, peer in sorted(old.peers.items(), key=lambda pair: (not pair[1].proven, pair[1].born)):
        _add_peer(transaction, new, old, key.partition(" ")[0], peer, notes, acked)
    flushed = 0
    for packed in entries:
        entry = _convert_entry(transaction, old, decode(_entries, packed), acked, notes)
        transaction.append([entry])
        new.counts[entry.status] += 1
        new.size += entry.size
        if flush is not None and new.size - flushed > FLUSH_BYTES:
            flush()
            transaction.changed.clear()
            transaction.new_bodies.clear()
            flushed = new.size
    if sum(new.counts) != old.count:
        raise damaged()
    for origin, post in old.posts.items():
        new.uncollected[origin] = Uncollected(post.since, post.count)
        for number in range(post.count):
            transaction.set_note(f"outcomes {origin} {number}", notes.get(f"post {origin} {number}"))


def _add_peer(
    transaction: BufferedTransaction,
    new: MailboxState,
    old: _State,
    stream: str,
    peer: _Peer,
    notes: Mapping[str, bytes],
    acked: dict[int, Spans],
) -> None:
    """The last run of a client id to have used its session gives the position. Others add only a session."""
    key = peer.client if stream else f"\0{peer.client}"
    client = new.clients.setdefault(key, KnownClient(peer.client, peer.born, Run(stream), Place(0, 0)))
    seen = min(peer.live_until, transaction.now)
    if client.run.token != stream and peer.proven:
        client.run = Run(stream, (*client.run.displaced, client.run.token))
    if client.run.token == stream:
        acked[client.number] = peer.acked  # a newer run began with all that the older had settled
        client.receives, client.seen, client.live_until = peer.receives, seen, peer.live_until
        client.place.floor = peer.acked[0][1] - 1 if peer.acked and peer.acked[0][0] == 1 else 0
        client.place.handed = old.gone[-1][1] - 1 if old.gone else 0  # so a cursor on a removed one fits
        client.losses.last = _last_outside(old.gone, peer.acked)
    session = Session(peer.session, peer.born, seen, peer.done, peer.owed, peer.lease, peer.lease_until)
    client.sessions[stream] = session
    replies = notes.get(f"replies {peer.session}")
    if replies and stream:
        transaction.set_note(deduplication.replies_key(session), replies)
    elif replies:
        deduplication.remember(transaction, session, decode(_acks, replies), RECENT_IDS)


def _convert_entry(
    transaction: BufferedTransaction,
    old: _State,
    each: _Entry,
    acked: dict[int, Spans],
    notes: Mapping[str, bytes],
) -> Entry:
    status, error = WAITING, None
    if _has(old.refused, each.seq) and each.origin:
        refusal = decode(_acks, notes.get(f"refusal {each.seq}", b"[]"))
        status, error = REFUSED, refusal[0].error if refusal else "the handler failed"
    elif _has(old.settled, each.seq) or _has(old.refused, each.seq):
        status = CONFIRMED
    body, key = each.body, ""
    if len(body) > (INLINE if each.origin else INLINE_PUBLISHED):
        key = hashlib.sha256(body).hexdigest()  # so that the copies of a published body become one
        transaction.new_bodies[key], body = body, b""
    return Entry(
        each.seq,
        old.stream,
        each.sent,
        each.expires,
        each.size,
        each.origin,
        each.event,
        body,
        key,
        status=status,
        answered=tuple(number for number, spans in acked.items() if _has(spans, each.seq)),
        births=None if status == WAITING else old.births,
        error=error,
    )


def _has(spans: Spans, seq: int) -> bool:
    at = bisect_right(spans, (seq, math.inf))
    return at > 0 and seq < spans[at - 1][1]


def _last_outside(spans: Spans, others: Spans) -> int:
    """The highest number in ``spans`` that is not in ``others``, or 0."""
    for start, end in reversed(spans):
        last = end - 1
        if _has(others, last):
            last = others[bisect_right(others, (last, math.inf)) - 1][0] - 1
        if last >= start:
            return last
    return 0

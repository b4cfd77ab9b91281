"""One log inside one transaction: how entries come in, are found, and leave by expiry or for room.

Invariant: the state's counts and size are those of the stored entries, so entries change only through
`append`, `replace` and `drop`. A kind of log is a subclass. It says which entries can be spared when the log
is full, and whom to tell when one is abandoned.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...protocol.ids import numbers
from ...protocol.messages import Ack
from ..rules import Rules
from .records import ALIAS_MARK, Entry, JobFacts, LogState, Sent
from .transaction import Transaction, damaged, decode

ENTRIES_A_STEP = 2000  # entries that one transaction tidies away, so that nobody else waits long
EXPIRY_SLACK_S = 3600.0  # at most, for which expired entries that nobody waits for gather before they go
LISTENING_S = 300.0  # for which a process that has noted itself is told of a log's news

TOO_LATE = "no client confirmed it within its ttl"
MADE_ROOM = "it was dropped to make room in a full mailbox"

S = TypeVar("S", bound=LogState)

by_number = attrgetter("seq")
_decode_sent = msgspec.msgpack.Decoder(Sent).decode
_decode_number = msgspec.json.Decoder(int).decode


class Effects(Struct, gc=False):
    """What the process has to do once a transaction is committed."""

    outcomes: list[Ack] = []  # for its deliveries
    news: set[str] = set()  # what it would be told by an announcement, had another process done this
    presence: list[bool] = []  # the user came online (True), or went offline
    is_gone: bool = False  # an anonymous user has been forgotten, and is to leave their channels
    expired: int = 0
    fatal: list[str | None] = []  # the events of messages that were given up for killing their processes


class Log(Generic[S]):
    """``origin`` names this process. It learns what happened from ``effects``."""

    __slots__ = ("effects", "now", "origin", "rules", "state", "transaction")

    def __init__(self, transaction: Transaction, rules: Rules, origin: str) -> None:
        self.transaction = transaction
        self.state: S = transaction.state  # type: ignore[assignment]
        self.now = transaction.now
        self.rules = rules
        self.origin = origin
        self.effects = Effects()

    # What each kind of log decides

    def accept(self, sent: Sent, promised: bool = False) -> int:
        """`append` a sender's messages if there is room, or return 0. ``promised`` ones need none."""
        raise NotImplementedError

    def spare(self, count: int) -> Iterator[Entry]:
        """The entries that may go to make room, the least wanted first. At least ``count`` are needed."""
        raise NotImplementedError

    def abandon(self, entries: list[Entry], why: str) -> None:
        """Remove entries that somebody may still expect, and tell them."""
        raise NotImplementedError

    # Reading

    def walk(self, statuses: Sequence[int], after: int, step: int) -> Iterator[Entry]:
        """The entries with these statuses, in order. They are read ``step`` at a time, so change none."""
        walks = [self._walk(status, after, step) for status in statuses if self.state.counts[status]]
        return walks[0] if len(walks) == 1 else heapq.merge(*walks, key=by_number)

    def _walk(self, status: int, after: int, step: int) -> Iterator[Entry]:
        while True:
            entries = self.transaction.scan(status, after, step)
            yield from entries
            if len(entries) < step:
                break
            after = entries[-1].seq
        if after == 0 and len(entries) != self.state.counts[status]:
            raise damaged()

    def find(self, ids: Collection[str], after: int = 0) -> list[Entry]:
        """The entries above ``after`` that have these ids, in order."""
        return [entry for entry in self.candidates(ids, after) if entry.id in ids]

    def candidates(self, ids: Collection[str], after: int) -> list[Entry]:
        """Those that may have them. Compare each one's whole id, because a restore gives numbers out again.

        A note leads from an alias to the number, for exactly as long as the entry is stored.
        """
        state = self.state
        if not state.size:
            return []
        if state.aliased:
            keys = [f"alias {id}" for id in ids if id.startswith(ALIAS_MARK) and id.isprintable()]
            found = {decode(_decode_number, note) for note in self.transaction.notes(keys) if note}
            seqs = sorted(found | numbers(id for id in ids if not id.startswith(ALIAS_MARK)))
        else:
            seqs = sorted(numbers(ids))
        return self.transaction.get(seqs[bisect_right(seqs, after) : bisect_left(seqs, state.next)])

    # Changing

    def append(
        self,
        sent: Sent,
        aliases: Sequence[str] = (),
        status: int = 0,
        limited: bool = False,
        job: JobFacts | None = None,
    ) -> int:
        """Store all the bodies, and return the first one's number. If ``limited``, 0 unless they fit."""
        state, rules, now, bodies, extra = self.state, self.rules, self.now, sent.bodies, sent.overhead()
        count = len(bodies)
        size = extra * count
        for body in bodies:
            size += len(body)
        if limited and (
            sum(state.counts) + count > rules.max_mailbox or state.size + size > rules.max_mailbox_bytes
        ):
            return 0
        token, origin, event, headers, client = sent.token, sent.origin, sent.event, sent.headers, sent.client
        first, expires = state.next, now + sent.ttl
        entries, seq = [], first
        for body in bodies:
            weight = len(body) + extra
            entries.append(
                Entry(seq, token, now, expires, weight, origin, event, body, "", headers, client, status)
            )
            seq += 1
        if sent.key or job:
            entries = [replace(entry, key=sent.key, job=job) for entry in entries]
        if aliases:
            entries = [replace(entry, alias=alias) for entry, alias in zip(entries, aliases, strict=True)]
            for entry in entries:
                self.transaction.set_note(f"alias {entry.alias}", b"%d" % entry.seq)
            state.aliased += len(entries)
        self.transaction.append(entries)
        state.next, state.last_token = seq, token
        state.counts[status] += count
        state.size += size
        if expires < state.expiry:
            self._expire_after(entries[0])
        return first

    def accept_staged(self) -> None:
        """Take in what callers' transactions have committed."""
        for staged_at, packed in self.transaction.take_staged():
            sent = decode(_decode_sent, packed)
            sent.age_by(self.now - staged_at)
            self.accept(sent, promised=True)

    def replace(self, changes: list[tuple[Entry, Entry]]) -> None:
        """Each pair is an entry as it was, and as it is to be."""
        counts = self.state.counts
        for old, new in changes:
            counts[old.status] -= 1
            counts[new.status] += 1
            self.state.size += new.size - old.size
            if new.expires < old.expires:
                self._expire_after(new)
        if changes:
            self.transaction.replace([new for _, new in changes])

    def drop(self, entries: list[Entry]) -> None:
        """Remove entries, and tell nobody."""
        state, counts = self.state, self.state.counts
        for entry in entries:
            counts[entry.status] -= 1
        state.size -= sum([entry.size for entry in entries])
        if not state.size:
            state.expiry = math.inf
        for entry in entries if state.aliased else ():
            if entry.alias:
                self.transaction.set_note(f"alias {entry.alias}", None)
                state.aliased -= 1
        if entries:
            self.transaction.drop(entries)

    # News

    def tell(self, origins: Iterable[str], news: str) -> None:
        """Tell this process, and these others, once the transaction is committed."""
        self.effects.news.add(news)
        for origin in origins:
            if origin != self.origin:
                self.transaction.announce(origin, news)

    def tell_listeners(self, news: str) -> None:
        self.tell([origin for origin, until in self.state.listeners.items() if until > self.now], news)

    def listen(self) -> None:
        """Make this process a listener. While it is to stay one, it calls this well within `LISTENING_S`."""
        state = self.state
        if self.transaction.shared and state.listeners.get(self.origin, 0) < self.now + LISTENING_S / 2:
            state.listeners = {origin: until for origin, until in state.listeners.items() if until > self.now}
            state.listeners[self.origin] = self.now + LISTENING_S

    # Limits

    def excess(self, count: int, size: int) -> tuple[int, int]:
        """By how many entries and bytes these more would pass the limits."""
        state, rules = self.state, self.rules
        return sum(state.counts) + count - rules.max_mailbox, state.size + size - rules.max_mailbox_bytes

    def has_room(self, count: int, size: int) -> bool:
        return self._in_the_way(count, size) is not None

    def make_room(self, count: int, size: int) -> bool:
        """Abandon as few spare entries as make room, or none if all would not."""
        if (spare := self._in_the_way(count, size)) is not None:
            self.abandon(spare, MADE_ROOM)
        return spare is not None

    def _in_the_way(self, count: int, size: int) -> list[Entry] | None:
        soon = self.now + EXPIRY_SLACK_S
        while max(self.excess(count, size)) > 0 and self.state.expiry <= soon and self.expire():
            pass
        too_many, too_large = self.excess(count, size)
        spare, taken = self.spare(too_many), list[Entry]()
        while too_many > len(taken) or too_large > 0:
            if (entry := next(spare, None)) is None:
                return None
            taken.append(entry)
            too_large -= entry.size
        return taken

    # Time

    def tidy_at(self, moment: float) -> None:
        if moment < self.state.due:
            self.state.due = moment

    def tidy(self) -> None:
        """Do what the passing of time calls for, and say when there will be more. ``due`` has been reset."""
        if self.state.expiry <= self.now:
            self.expire()
        self.tidy_at(self.state.expiry)

    def expire(self) -> bool:
        """Remove one step of expired entries. Returns whether there may be more."""
        expired = self.transaction.expired(ENTRIES_A_STEP) if self.state.size else []
        self.abandon(expired, TOO_LATE)
        self.state.expiry = math.inf
        if len(expired) == ENTRIES_A_STEP:
            self.state.expiry = self.now
            self.tidy_at(self.now)
        elif self.state.size and (entry := self.transaction.next_to_expire()) is not None:
            self._expire_after(entry)
        return len(expired) == ENTRIES_A_STEP

    def _expire_after(self, entry: Entry) -> None:
        """Nobody waits for a published message, and to remove many at once costs far less than one by one."""
        slack = 0 if entry.origin else min(entry.expires - entry.sent, EXPIRY_SLACK_S)
        self.state.expiry = min(self.state.expiry, entry.expires + slack)
        self.tidy_at(self.state.expiry)

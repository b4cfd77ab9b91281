"""One topic inside one transaction: what it keeps, and what a reader gets from a position. Pure.

An entry is PLAIN or KEYED, and never changes.

=========================================== ======================= ===============================
When                                        What goes               A reader that had not got it
=========================================== ======================= ===============================
a later message has the same key            that KEYED entry        gets the later one
its ttl ends                                a KEYED entry           is told nothing
its ttl ends, or ``keep`` or the size limit a PLAIN entry           is told ``missed``, by ``lost``
is passed
the topic is dropped                        all, and the ``token``  is told ``missed``, as all are
=========================================== ======================= ===============================

A message that ends a key is PLAIN, so a reader that holds the key either gets it or is told ``missed``.

Invariant: reading changes nothing but the record's lifetime, and the list of processes that serve it.
"""

import heapq
import secrets
from collections.abc import Iterator
from itertools import islice
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from ...protocol.ids import new_token
from ..log.log import ENTRIES_A_STEP, Log, by_number
from ..log.records import ALIAS_MARK, RESERVED, Entry, LogState, Sent
from ..log.transaction import WAKE
from . import trail
from .positions import Position, Start, Witness, after, stamp_of

PLAIN, KEYED = 0, 1

PREFIX = f"{RESERVED}topic "  # of a topic's key in the store

MAX_KEYS = 10_000
KEPT_S = 7 * 86_400.0  # for which the record outlasts its last message, or its last use
UNUSED_KEPT_S = 3600.0  # the same, if nothing was ever published


def key_of(name: str) -> str:
    return PREFIX + name


class TopicState(LogState, tag="topic"):
    published: float | None = None  # the time of the latest append
    last_block: bytes = b""  # of the trail
    lost: int = 0  # the highest number of a plain entry that has been removed
    removal: int = 0  # drawn each time that one is; a restore would repeat a count
    keyed_size: int = 0
    kept_until: float = 0.0  # even with no entries; 0 once that has passed

    @property
    def empty(self) -> bool:
        return not (self.size or self.kept_until)


class TopicStatus(Struct):
    """What is stored, which includes what has expired and is not yet swept."""

    messages: int  # that hold no key
    keys: int
    size: int
    published: float | None  # the time of the latest publish


class Item(Struct, gc=False):
    """A message, and the position just after it."""

    position: Position
    entry: Entry
    body: bytes


class Reading(Struct):
    """One bounded step. ``missed`` is the new start to which the reader has been taken back, if it has."""

    items: list[Item]
    end: Position
    now: float
    missed: Position | None = None
    has_more: bool = False


class Topic(Log[TopicState]):
    __slots__ = ()

    # Publishing

    def accept(self, sent: Sent, promised: bool = False) -> int:
        """A ``sent`` with a key has one body. Plain entries make room, so only keys can leave none."""
        state, alias = self.state, sent.key and ALIAS_MARK + quote(sent.key)
        is_keyed, replaced = sent.holds_a_key, self.find([alias]) if alias else []
        if not (promised or self._fits(sent, is_keyed, replaced)):
            while self.expire():
                pass
            if not self._fits(sent, is_keyed, replaced := self.find([alias])):
                return 0
        if replaced:
            self.abandon(replaced, "")
        if is_keyed:
            first = self.append(sent, [alias], KEYED)
            state.keyed_size += sent.size()
        else:
            first = self.append(sent)
        state.published, stamp = self.now, stamp_of(self.now)
        state.last_block = trail.extended(self.transaction, state.last_block, first, len(sent.bodies), stamp)
        self._trim(sent.keep)
        self.use()
        self.tell_listeners(WAKE)
        return first

    def _fits(self, sent: Sent, is_keyed: bool, replaced: list[Entry]) -> bool:
        """Whether its last message would, beside the keys that stay."""
        state = self.state
        if is_keyed and not replaced and state.counts[KEYED] >= MAX_KEYS:
            return False
        needed = len(sent.bodies[-1]) + sent.overhead()
        growth = needed - (replaced[0].size if replaced else 0)
        return growth <= 0 or state.keyed_size + growth <= self.rules.max_mailbox_bytes

    def _trim(self, keep: int) -> None:
        too_many = self.state.counts[PLAIN] - min(keep, self.rules.max_mailbox)
        too_large, spare = self.state.size - self.rules.max_mailbox_bytes, list[Entry]()
        for entry in self.spare(too_many) if too_many > 0 or too_large > 0 else ():
            spare.append(entry)
            too_large -= entry.size
            if len(spare) >= too_many and too_large <= 0:
                break
        self.abandon(spare, "")

    def spare(self, count: int) -> Iterator[Entry]:
        return self.walk([PLAIN], 0, count if count > 0 else 16)

    def abandon(self, entries: list[Entry], why: str) -> None:
        state = self.state
        if plain := [entry.seq for entry in entries if entry.status == PLAIN]:
            state.lost, state.removal = max(state.lost, *plain), secrets.randbits(32)
        state.keyed_size -= sum([entry.size for entry in entries if entry.status == KEYED])
        self.drop(entries)
        if entries and not state.size:
            self.use()

    def drop_before(self, number: int) -> int:
        """Remove one step of the entries below this number, and return how many.

        No position from before fits afterwards, so every reader starts afresh.
        """
        first = islice(self.walk([PLAIN, KEYED], 0, ENTRIES_A_STEP), ENTRIES_A_STEP)
        self.abandon(entries := [entry for entry in first if entry.seq < number], "")
        self.state.token = new_token()
        self.tell_listeners(WAKE)
        return len(entries)

    # The record's life

    def use(self) -> None:
        """Make the record, or keep it: a little longer than it must be, so that most uses write nothing."""
        state = self.state
        life = KEPT_S if state.next > 1 else UNUSED_KEPT_S
        if state.kept_until < self.now + life:
            state.kept_until = self.now + 1.05 * life
            self.tidy_at(state.kept_until)

    def tidy(self) -> None:
        super().tidy()
        if self.state.kept_until <= self.now:
            self.state.kept_until = 0.0
        else:
            self.tidy_at(self.state.kept_until)

    # Reading

    def head(self) -> Position:
        self.use()
        seq = self.state.next - 1
        return Position(self.state.token, seq, Witness(seq, self._stamp_at(seq)))

    def read(self, since: Position | None, history: int, budget: int) -> Reading:
        """About ``budget`` bytes of what follows ``since``, or else of a start with this much ``history``."""
        if since is not None and (reading := self.read_on(since, budget)) is not None:
            return reading
        start = replace(self.head(), start=Start(0, self._cutoff(history, [PLAIN]), self.state.removal))
        reading = self._read(start, budget)
        assert reading is not None  # nothing is above the head
        reading.missed = None if since is None else start
        return reading

    def read_on(self, since: Position, budget: int) -> Reading | None:
        """None if the reader may have missed something."""
        return self._read(since, budget) if self._is_whole_from(since) else None

    def status(self) -> TopicStatus:
        state = self.state
        return TopicStatus(state.counts[PLAIN], state.counts[KEYED], state.size, state.published)

    def latest(self, count: int) -> list[Item]:
        """The last ``count`` messages of either kind."""
        entries = self.walk([PLAIN, KEYED], self._cutoff(count, [PLAIN, KEYED]), ENTRIES_A_STEP)
        token = self.state.token
        return self._items([(after(token, entry), entry) for entry in entries if entry.expires > self.now])

    def _is_whole_from(self, since: Position) -> bool:
        state, start = self.state, since.start
        had = since.seq if start is None or start.removal == state.removal else max(start.at, start.cutoff)
        return since.token == state.token and state.lost <= had and self._can_vouch_for(since.witness)

    def _can_vouch_for(self, witness: Witness) -> bool:
        """False if a restore has undone that message, and also if neither it nor its stamp is kept."""
        seq, stamp = witness.seq, witness.stamp
        return seq < self.state.next and (
            self._stamp_at(seq) == stamp
            or any(stamp_of(entry.sent) == stamp for entry in self.transaction.get([seq]))
        )

    def _stamp_at(self, seq: int) -> int:
        return trail.stamp_at(self.transaction, self.state.last_block, seq)

    def _cutoff(self, count: int, statuses: list[int]) -> int:
        """The number above which there are ``count`` such entries. Stores read forwards, so this bisects."""
        low, high = 0, self.state.next - 1
        if count >= sum(self.state.counts[status] for status in statuses):
            return low
        guess = high - count  # right, unless some of those are of another kind or gone
        while count and low < high:
            found = sum(1 for _ in islice(self.walk(statuses, guess, count + 1), count + 1))
            if found == count:
                return guess
            low, high = (guess + 1, high) if found > count else (low, guess)
            guess = (low + high) // 2
        return high

    def _read(self, since: Position, budget: int) -> Reading | None:
        """None if a plain message that the reader was to get has expired."""
        head, start, at = self.head(), since.start, since.at
        step = min(ENTRIES_A_STEP, 1 + budget * sum(self.state.counts) // max(self.state.size, 1)) + 1
        plain = self.walk([PLAIN], at if start is None else max(at, start.cutoff), step)
        found: list[tuple[Position, Entry]] = []
        has_more, position = False, since
        for entry in heapq.merge(self.walk([KEYED], at, step), plain, key=by_number) if at < head.seq else ():
            if has_more := budget <= 0:
                break
            budget, position = budget - entry.size, position.past(entry, head)
            if entry.expires > self.now:
                found.append((position, entry))
            elif entry.status == PLAIN and entry.seq > since.seq:
                return None
        return Reading(self._items(found), position if has_more else head, self.now, has_more=has_more)

    def _items(self, found: list[tuple[Position, Entry]]) -> list[Item]:
        bodies = self.transaction.bodies([entry for _, entry in found])
        return [Item(position, entry, body) for (position, entry), body in zip(found, bodies, strict=True)]

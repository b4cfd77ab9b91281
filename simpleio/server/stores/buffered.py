"""A transaction on a durable store: reads go to the store, and changes wait here for the commit.

So a store needs only a few reads and one write, and an action that is run again has left nothing behind.

A small body is saved inside its entry, which saves a read. A large one is saved apart, under a key, because
an entry is rewritten as clients answer it. All the copies of a published message have one key, so its body
is stored once. The store frees a body when no entry has its key.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from ...protocol.bodies.codec import is_json
from ..kinds import new_state, read_state
from ..log.records import Entry
from ..log.transaction import damaged, decode

INLINE = 1000  # bytes of a body that stay inside its entry
INLINE_PUBLISHED = 100

pack = msgspec.msgpack.Encoder().encode
_entries = msgspec.msgpack.Decoder(list[Entry]).decode
_seq = attrgetter("seq")
_expires = attrgetter("expires")

#: An expiry as exact text. The entries of one append share theirs, and `repr` takes 0.5 µs each time.
expiry_text = lru_cache(maxsize=8)(repr)


def unpack(packed: list[bytes]) -> list[Entry]:
    """Entries from their saved form, in one call of the decoder."""
    return decode(_entries, b"\xdd" + len(packed).to_bytes(4, "big") + b"".join(packed))


def bounds_of(prefix: str) -> tuple[bytes, bytes]:
    """Just the keys that begin so are between these, since no UTF-8 has the byte 255."""
    return prefix.encode(), prefix.encode() + b"\xff"


def ranges_of(seqs: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    ranges: list[list[int]] = []
    for seq in seqs:
        if ranges and ranges[-1][1] == seq - 1:
            ranges[-1][1] = seq
        else:
            ranges.append([seq, seq])
    return [(first, last) for first, last in ranges]


def heartbeat_text(tokens: list[str]) -> str:
    """The requests' numbers, each between spaces. So the text for one request is a part of it, or is not."""
    return f" {' '.join(token.rpartition('.')[2] for token in tokens)} "


def _intact(entry: Entry, body: bytes | None) -> bytes:
    """A body goes into a response unparsed, so one that is not JSON would spoil the whole response."""
    if body is None or not is_json(body):
        raise damaged(f"the body of message {entry.id} is missing or not JSON")
    return body


class BufferedTransaction(ABC):
    """``saved`` is the packed state, or None for a new record. No ``fetch`` sees a change made here."""

    shared = True
    behind = False

    def __init__(self, key: str, now: float, saved: bytes | None) -> None:
        self.key = key
        self.now = now
        self.saved = saved
        self.state = new_state(key) if saved is None else read_state(saved)
        self.stored: dict[int, Entry] = {}  # as they were fetched
        self.changed: dict[int, Entry | None] = {}  # None if it is dropped; it is new unless in `stored`
        self.new_bodies: dict[str, bytes] = {}
        self.changed_notes: dict[str, bytes | None] = {}
        self.announcements: set[tuple[str, str]] = set()  # each is an origin and its news

    @abstractmethod
    def fetch(self, seqs: list[int]) -> list[Entry]:
        """Those that are stored, in order."""

    @abstractmethod
    def fetch_status(self, status: int, after: int, limit: int) -> list[Entry]: ...

    @abstractmethod
    def fetch_expiring(self, until: float, limit: int) -> list[Entry]:
        """The first to expire, no later than ``until``, which may be infinite."""

    @abstractmethod
    def fetch_bodies(self, keys: list[str]) -> list[bytes | None]: ...

    @abstractmethod
    def fetch_notes(self, keys: list[str]) -> list[bytes | None]: ...

    @abstractmethod
    def since_heartbeat(self, token: str) -> float: ...

    # For the commit

    def changes_only_the_state(self) -> bool:
        """Whether it has left the entries and notes alone."""
        return not (self.changed or self.changed_notes)

    def packed(self) -> bytes | None:
        """The state to save, or None if the record is to be forgotten."""
        return None if self.state.empty else pack(self.state)

    def entry_changes(self) -> tuple[list[Entry], list[tuple[Entry, Entry]], list[Entry]]:
        """The entries to add, those to rewrite as ``(old, new)``, and those to delete."""
        added, rewritten, deleted = [], [], []
        for seq, entry in self.changed.items():
            old = self.stored.get(seq)
            if entry is not None and old is not None:
                rewritten.append((old, entry))
            elif entry is not None:
                added.append(entry)
            elif old is not None:
                deleted.append(old)
        return added, rewritten, deleted

    # Reads

    def _untouched(self, fetched: list[Entry]) -> list[Entry]:
        self.stored.update(zip(map(_seq, fetched), fetched, strict=True))
        return [entry for entry in fetched if entry.seq not in self.changed] if self.changed else fetched

    def get(self, seqs: list[int]) -> list[Entry]:
        unknown = [seq for seq in seqs if seq not in self.stored and seq not in self.changed]
        if unknown and self.saved is not None:
            self._untouched(self.fetch(unknown))
        return list(filter(None, [self.changed.get(seq, self.stored.get(seq)) for seq in seqs]))

    def scan(self, status: int, after: int, limit: int) -> list[Entry]:
        if not self.changed:
            known = self._known(status) if len(self.stored) <= limit else []
            if known and len(known) == self.state.counts[status]:  # there is no other to fetch
                return [entry for entry in known if entry.seq > after]
            return self._untouched(self.fetch_status(status, after, limit))
        later = [seq for seq in self.changed if seq > after]
        stale = sum(seq in self.stored and self.stored[seq].status == status for seq in later)
        found = self._untouched(self.fetch_status(status, after, limit + stale))
        if ours := [entry for seq in later if (entry := self.changed[seq]) and entry.status == status]:
            found = sorted(found + ours, key=_seq)
        return found[:limit]

    def _known(self, status: int) -> list[Entry]:
        return sorted([entry for entry in self.stored.values() if entry.status == status], key=_seq)

    def expired(self, limit: int) -> list[Entry]:
        return self._expiring(self.now, limit)

    def next_to_expire(self) -> Entry | None:
        return next(iter(self._expiring(float("inf"), 1)), None)

    def _expiring(self, until: float, limit: int) -> list[Entry]:
        found = self._untouched(self.fetch_expiring(until, limit + len(self.changed)))
        ours = [entry for entry in self.changed.values() if entry and entry.expires <= until]
        return sorted(found + ours, key=_expires)[:limit]

    def bodies(self, entries: list[Entry]) -> list[bytes]:
        keys = list({entry.body_key for entry in entries} - {"", *self.new_bodies})
        apart = {**self.new_bodies, **dict(zip(keys, self.fetch_bodies(keys) if keys else (), strict=True))}
        return [_intact(entry, apart[entry.body_key] if entry.body_key else entry.body) for entry in entries]

    def notes(self, keys: list[str]) -> list[bytes | None]:
        unknown = [key for key in keys if key not in self.changed_notes]
        fetched = dict(zip(unknown, self.fetch_notes(unknown) if unknown else (), strict=True))
        return [fetched[key] if key in fetched else self.changed_notes[key] for key in keys]

    # Changes

    def append(self, entries: list[Entry]) -> None:
        for place, entry in enumerate(entries):
            self.changed[entry.seq] = self._set_body_apart(entry, place)

    def _set_body_apart(self, entry: Entry, place: int) -> Entry:
        """Copies of a published message differ in their numbers, but not in their ``place`` in the append."""
        if len(entry.body) <= (INLINE if entry.origin else INLINE_PUBLISHED):
            return entry
        key = f"{entry.token}.{entry.seq}" if entry.origin else f"{entry.token}+{place}"
        self.new_bodies[key] = entry.body
        return replace(entry, body=b"", body_key=key)

    def replace(self, entries: list[Entry]) -> None:
        self.changed.update(zip(map(_seq, entries), entries, strict=True))

    def drop(self, entries: list[Entry]) -> None:
        self.changed.update(dict.fromkeys(map(_seq, entries)))

    def take_staged(self) -> list[tuple[float, bytes]]:
        return []

    def set_note(self, key: str, value: bytes | None) -> None:
        self.changed_notes[key] = value

    def announce(self, origin: str, news: str) -> None:
        self.announcements.add((origin, news))

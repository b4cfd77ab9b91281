"""A transaction on a durable store: reads go to the store, and changes wait for the commit."""

from abc import ABC, abstractmethod

import msgspec

from ..core import spans
from ..core.records import Entry, State
from ..core.spans import Spans
from ..core.transaction import decode
from .contract import within

_encode = msgspec.msgpack.Encoder().encode
_states = msgspec.msgpack.Decoder(State).decode
_entries = msgspec.msgpack.Decoder(list[Entry]).decode


class BufferedTransaction(ABC):
    """Each message is kept as two MessagePack values: its head, which is small, and the whole entry."""

    shared = True

    def __init__(self, user: str, now: float, saved: bytes | None) -> None:
        self.user = user
        self.now = now
        self.saved = saved
        self.state: State = State() if saved is None else decode(_states, saved)
        self.added: list[tuple[int, bytes, bytes]] = []  # number, head, entry
        self.dropped: Spans = []
        self.notes: dict[str, bytes | None] = {}
        self.topics: set[str] = set()
        self._heads: tuple[Spans, list[Entry]] = [], []

    @abstractmethod
    def fetch(self, seqs: Spans, whole: bool) -> bytes:
        """The heads, or whole entries, in order and joined together."""

    @abstractmethod
    def fetch_note(self, key: str) -> bytes | None: ...

    def packed(self) -> bytes | None:
        """The state to save, or None if the user is to be forgotten."""
        return None if self.state.empty else _encode(self.state)

    def append(self, entries: list[Entry]) -> None:
        self.added += [(e.seq, _encode((e.seq, e.expires, e.origin, e.size)), _encode(e)) for e in entries]

    def heads(self, seqs: Spans) -> list[Entry]:
        if seqs != self._heads[0]:  # what is settled is usually dropped next
            self._heads = list(seqs), self._load(seqs, False)
        return self._heads[1]

    def read(self, seqs: Spans, budget: int) -> list[Entry]:
        if self.state.size > budget:
            seqs = spans.first(seqs, within(self.heads(seqs), budget))
        return self._load(seqs, True)

    def _load(self, seqs: Spans, whole: bool) -> list[Entry]:
        count = sum(end - start for start, end in seqs)
        array = b"\xdd" + count.to_bytes(4, "big")  # with this header, a missing entry fails to decode
        return decode(_entries, array + self.fetch(seqs, whole)) if count else []

    def drop(self, seqs: Spans) -> None:
        self.dropped += seqs

    def note(self, key: str) -> bytes | None:
        return self.notes[key] if key in self.notes else self.fetch_note(key)

    def set_note(self, key: str, value: bytes | None) -> None:
        self.notes[key] = value

    def announce(self, topic: str) -> None:
        self.topics.add(topic)

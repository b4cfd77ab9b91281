"""The ``memory://`` store: one process, and gone when it ends."""

import threading
import time
from collections.abc import Callable, Sequence

from ..core.records import Entry, State
from ..core.spans import Spans, each
from ..core.transaction import Transaction
from .contract import Opener, T, within


class MemoryTransaction:
    __slots__ = ("entries", "notes", "now", "state")

    shared = False

    def __init__(self) -> None:
        self.now = 0.0
        self.state = State()
        self.entries: dict[int, Entry] = {}
        self.notes: dict[str, bytes] = {}

    def append(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.entries[entry.seq] = entry

    def heads(self, spans: Spans) -> list[Entry]:
        return list(map(self.entries.__getitem__, each(spans)))

    def read(self, spans: Spans, budget: int) -> list[Entry]:
        entries = self.heads(spans)
        return entries[: within(entries, budget)]

    def drop(self, spans: Spans) -> None:
        for seq in each(spans):
            del self.entries[seq]
        if not self.entries:
            self.entries.clear()  # gives back the table of a past burst

    def note(self, key: str) -> bytes | None:
        return self.notes.get(key)

    def set_note(self, key: str, value: bytes | None) -> None:
        if value is None:
            self.notes.pop(key, None)
        else:
            self.notes[key] = value

    def announce(self, topic: str) -> None:
        """There are no other processes."""


class MemoryStore:
    name = "memory://"
    shared = False

    def __init__(self, users_data: dict[str, MemoryTransaction], channels: dict[str, set[str]]) -> None:
        self._users_data = users_data
        self._channels = channels
        self._lock = threading.RLock()

    def update(self, user: str, action: Callable[[Transaction], T]) -> T:
        with self._lock:
            transaction = self._users_data.get(user)
            if transaction is None:
                transaction = self._users_data[user] = MemoryTransaction()
            transaction.now = time.time()
            try:
                return action(transaction)
            finally:
                if transaction.state.empty:
                    del self._users_data[user]

    def update_each(self, users: Sequence[str], action: Callable[[Transaction], T]) -> list[T]:
        return [self.update(user, action) for user in users]

    def listen(self) -> None:
        """There are no other processes."""

    def due(self, lag: float) -> list[str]:
        moment = time.time() - lag
        with self._lock:
            return [user for user, transaction in self._users_data.items() if transaction.state.due <= moment]

    def count(self) -> int:
        return len(self._users_data)

    def online(self) -> list[str]:
        with self._lock:
            return [user for user, transaction in self._users_data.items() if transaction.state.online]

    def set_member(self, channel: str, user: str, member: bool) -> None:
        with self._lock:
            members = self._channels.setdefault(channel, set())
            (members.add if member else members.discard)(user)
            if not members:
                del self._channels[channel]

    def members(self, channel: str) -> list[str]:
        with self._lock:
            return list(self._channels.get(channel, ()))

    def close(self) -> None:
        """There is nothing to let go of."""


def opener() -> Opener:
    """A worker that is forked to serve carries on with a copy of the data, under a lock of its own."""
    users_data: dict[str, MemoryTransaction] = {}
    channels: dict[str, set[str]] = {}
    return lambda listener: MemoryStore(users_data, channels)

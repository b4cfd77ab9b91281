"""The ``memory://`` store: one process, and gone when it ends. Actions change the data in place."""

import heapq
import math
import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Sequence

from ...errors import StoreError
from ...protocol.deadlines import SLACK, Deadlines
from ..kinds import is_listed, new_state
from ..log.records import RESERVED, Entry
from ..log.transaction import Transaction
from .contract import HEARTBEAT_KEPT_S, Opener, T

Heartbeats = dict[str, tuple[float, frozenset[str]]]  # for each origin, the time and the tokens


class MemoryTransaction:
    """One record. Every transaction on that record is this one object."""

    __slots__ = (
        "_deadlines",
        "_entries",
        "_heartbeats",
        "_notes",
        "_queues",
        "key",
        "now",
        "scheduled",
        "state",
    )

    shared = False
    behind = False

    def __init__(self, key: str, heartbeats: Heartbeats) -> None:
        self.key = key
        self._heartbeats = heartbeats
        self.now = 0.0
        self.state = new_state(key)
        self.scheduled = math.inf  # its place in the store's heap, which is no later than ``state.due``
        self._entries: dict[int, Entry] = {}
        self._queues: dict[int, list[int]] = defaultdict(list)  # for each status, its numbers in order
        self._deadlines: Deadlines[int] = Deadlines(self._entries)
        self._notes: dict[str, bytes] = {}

    def get(self, seqs: list[int]) -> list[Entry]:
        return list(filter(None, map(self._entries.get, seqs)))

    def scan(self, status: int, after: int, limit: int) -> list[Entry]:
        queue = self._queues.get(status, [])
        start = bisect_right(queue, after)
        return list(map(self._entries.__getitem__, queue[start : start + limit]))

    def expired(self, limit: int) -> list[Entry]:
        found: dict[int, Entry] = {}  # an entry whose expiry was changed is in the heap twice
        while len(found) < limit and (seqs := self._deadlines.pop_expired(self.now, limit - len(found))):
            found.update((entry.seq, entry) for entry in self.get(seqs) if entry.expires <= self.now)
        return list(found.values())

    def next_to_expire(self) -> Entry | None:
        seq = self._deadlines.first(self._expires_at)
        return None if seq is None else self._entries[seq]

    def _expires_at(self, seq: int, deadline: float) -> bool:
        return self._entries[seq].expires == deadline

    def bodies(self, entries: list[Entry]) -> list[bytes]:
        return [entry.body for entry in entries]

    def append(self, entries: list[Entry]) -> None:
        stored, queue = self._entries, self._queues[entries[0].status]
        for entry in entries:
            stored[entry.seq] = entry
            queue.append(entry.seq)
            self._deadlines.add(entry.seq, entry.expires)

    def replace(self, entries: list[Entry]) -> None:
        stored = self._entries
        self._unlist([stored[entry.seq] for entry in entries])
        for entry in entries:
            if entry.expires != stored[entry.seq].expires:
                self._deadlines.add(entry.seq, entry.expires)
            stored[entry.seq] = entry
            insort(self._queues[entry.status], entry.seq)
        self._deadlines.tidy(self._expires_at)

    def drop(self, entries: list[Entry]) -> None:
        self._unlist([self._entries.pop(entry.seq) for entry in entries])
        self._deadlines.tidy(self._expires_at)
        if not self._entries:
            self._entries.clear()  # gives back the table of a past burst

    def _unlist(self, entries: list[Entry]) -> None:
        for status, queue in self._queues.items():
            if queue and (seqs := sorted([entry.seq for entry in entries if entry.status == status])):
                start = bisect_left(queue, seqs[0])
                if queue[start + len(seqs) - 1] == seqs[-1]:  # they are neighbours, as they nearly always are
                    del queue[start : start + len(seqs)]
                else:
                    for seq in reversed(seqs):
                        del queue[bisect_left(queue, seq)]

    def since_heartbeat(self, token: str) -> float:
        at, tokens = self._heartbeats.get(token.rpartition(".")[0], (0.0, frozenset()))
        return abs(self.now - at) if token in tokens else math.inf

    def notes(self, keys: list[str]) -> list[bytes | None]:
        return list(map(self._notes.get, keys))

    def take_staged(self) -> list[tuple[float, bytes]]:
        return []

    def set_note(self, key: str, value: bytes | None) -> None:
        if value is None:
            self._notes.pop(key, None)
        else:
            self._notes[key] = value

    def announce(self, origin: str, news: str) -> None:
        """There are no other processes."""


class Data:
    def __init__(self) -> None:
        self.records: dict[str, MemoryTransaction] = {}
        self.reserved: set[str] = set()  # those of their keys that are no mailbox's
        self.channels: dict[str, set[str]] = {}
        self.joined: dict[str, set[str]] = {}  # each user's channels
        self.heartbeats: Heartbeats = {}
        self.schedule: list[tuple[float, str]] = []  # a heap; a pair counts if it is the record's `scheduled`


class MemoryStore:
    name = "memory://"
    shared = False

    def __init__(
        self, data: Data, clock: Callable[[], float] = lambda: time.time(), origin: str = ""
    ) -> None:
        self._origin = origin
        self._heartbeats = data.heartbeats
        self._joined = data.joined
        self._records = data.records
        self._reserved = data.reserved
        self._channels = data.channels
        self._schedule = data.schedule
        self._now = clock
        self._lock = threading.RLock()

    def update(self, key: str, action: Callable[[Transaction], T]) -> T:
        with self._lock:
            data = self._records.get(key)
            if data is None:
                data = self._records[key] = MemoryTransaction(key, self._heartbeats)
                if key.startswith(RESERVED):
                    self._reserved.add(key)
            data.now = self._now()
            try:
                return action(data)
            finally:
                if not data.state.size and data.state.empty:
                    del self._records[key]
                    self._reserved.discard(key)
                elif data.state.due < data.scheduled:
                    self._reschedule(key, data)

    def _reschedule(self, key: str, data: MemoryTransaction) -> None:
        data.scheduled = data.state.due
        heapq.heappush(self._schedule, (data.scheduled, key))
        if len(self._schedule) > 2 * len(self._records) + SLACK:
            self._schedule[:] = [(each.scheduled, name) for name, each in self._records.items()]
            heapq.heapify(self._schedule)

    def update_each(
        self, keys: Sequence[str], action: Callable[[Transaction], T], wait: bool = True
    ) -> list[T | StoreError]:
        return [self.update(key, action) for key in keys]

    def listen(self) -> None:
        """There are no other processes."""

    def due(self, lag: float, limit: int) -> list[str]:
        moment, found = self._now() - lag, dict[str, MemoryTransaction]()
        with self._lock:
            while self._schedule and self._schedule[0][0] <= moment and len(found) < limit:
                scheduled, key = heapq.heappop(self._schedule)
                if (data := self._records.get(key)) is None or data.scheduled != scheduled:
                    continue
                if data.state.due <= moment:
                    found[key] = data
                else:
                    self._reschedule(key, data)
            for key, data in found.items():
                self._reschedule(key, data)
        return list(found)

    def postpone(self, key: str, seconds: float) -> None:
        """Nothing here can be damaged."""

    def count(self) -> int:
        with self._lock:
            return len(self._records) - len(self._reserved)

    def keys(self, prefix: str) -> list[str]:
        with self._lock:
            return [key for key in self._records if is_listed(key, prefix)]

    def online(self) -> list[str]:
        with self._lock:
            now = self._now()
            return [user for user, data in self._records.items() if data.state.online_until > now]

    def set_member(self, channel: str, user: str, member: bool) -> None:
        with self._lock:
            for index, key, name in (self._channels, channel, user), (self._joined, user, channel):
                names = index.setdefault(key, set())
                (names.add if member else names.discard)(name)
                if not names:
                    del index[key]

    def members(self, channel: str) -> list[str]:
        with self._lock:
            return list(self._channels.get(channel, ()))

    def leave_channels(self, user: str) -> None:
        with self._lock:
            for channel in list(self._joined.get(user, ())):
                self.set_member(channel, user, False)

    def heartbeat(self, tokens: list[str]) -> None:
        """It takes no lock, so a long transaction does not hold it up."""
        now = self._now()
        for origin, (at, _) in self._heartbeats.copy().items():
            if at <= now - HEARTBEAT_KEPT_S:
                self._heartbeats.pop(origin, None)
        self._heartbeats[tokens[0].rpartition(".")[0] if tokens else self._origin] = now, frozenset(tokens)

    def clear(self) -> None:
        with self._lock:
            for data in self._records, self._reserved, self._channels, self._joined, self._schedule:
                data.clear()

    def close(self) -> None:
        """There is nothing to let go of."""


def opener() -> Opener:
    """A worker that is forked to serve carries on with a copy of the data, under a lock of its own."""
    data = Data()
    return lambda listener: MemoryStore(data, origin=listener.origin)

"""Reads each new message of a topic once for this process, and gives the same bytes to all its subscribers.

A feed follows the head of one topic for as long as requests are held for it. One thread does the reading for
all feeds, and wakes the subscribers afterwards. A feed is only a shortcut: a subscriber whose position it
does not know reads from the store. So a feed may forget anything, and a slow subscriber holds up nobody.

Logouts travel between processes in a topic of our own, which no subscriber can name.
"""

import hashlib
import math
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from ..._system.threads import Alarm, join
from ...errors import StoreError
from ...protocol.ids import new_token
from ...protocol.limits import BATCH, MAX_QUEUE
from ..http.waiters import Waiters
from ..log.log import LISTENING_S
from ..log.records import RESERVED, Sent
from ..stores.contract import ASK_AGAIN_S
from ..transactor import Transactor
from .positions import Position
from .topic import PLAIN, Item, Reading, Topic

LOGOUTS = f"{RESERVED}logouts"
RECENT_S = 2.0  # for which a feed keeps what it has read
FEED_BYTES = 4 * BATCH
ENCODED_S = 0.25  # for which an encoding is used again, since it says how much of each ttl is left
REFRESH_S = LISTENING_S / 10  # between looks at each topic with no news, which keep the process noted there

Encode = Callable[[Reading], bytes]


class Piece(NamedTuple):
    """What a subscriber is to be sent, if anything, and where that leaves it."""

    data: bytes
    end: Position
    has_more: bool = False


class Feed:
    """``head`` is None until the topic has been read."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.head: Position | None = None
        self._base: Position | None = None  # just before the first item
        self._items: list[Item] = []
        self._reads: deque[tuple[float, int, int, Position]] = deque()  # when, how many, how large, the end
        self._size = 0
        self._offset = 0.0  # of the store's clock from the monotonic one
        self._encoded: dict[tuple[Position, Encode], Piece] = {}
        self._encoded_at = 0.0
        self._lock = threading.Lock()

    def since(self, position: Position | None, encode: Encode) -> Piece | None:
        """None if the store has to be asked."""
        if position is None:
            return None
        now = time.monotonic()
        with self._lock:
            if position == self.head:
                return Piece(b"", position)
            if now > self._encoded_at + ENCODED_S:
                self._encoded, self._encoded_at = {}, now
            piece = self._encoded.get((position, encode))
            if piece is None and (reading := self._reading(position, now + self._offset)) is not None:
                piece = self._encoded[position, encode] = Piece(
                    encode(reading), reading.end, reading.has_more
                )
            return piece

    def _reading(self, position: Position, now: float) -> Reading | None:
        items = self._items
        start = bisect_right(items, position.seq, key=lambda item: item.position.seq)
        is_known = position == self._base or (start and items[start - 1].position == position)
        if self.head is None or not (is_known or any(position == end for *_, end in self._reads)):
            return None
        latest: dict[object, Item] = {}  # a later message replaces one with its key, here as in the store
        budget, end = self._budget, start
        while end < len(items) and budget > 0:
            item = items[end]
            budget, end = budget - item.entry.size, end + 1
            if item.entry.key:
                latest.pop(item.entry.key, None)
            if item.entry.expires > now:
                latest[item.entry.seq if item.entry.status == PLAIN else item.entry.key] = item
            elif item.entry.status == PLAIN:
                return None
        given = []
        for item in latest.values():
            position = position.past(item.entry, self.head)
            given.append(Item(position, item.entry, item.body))
        has_more = end < len(items)
        return Reading(given, items[end - 1].position if has_more else self.head, now, has_more=has_more)

    def advance(self, reading: Reading) -> None:
        """``reading`` follows the head or, with ``missed``, only says where the head now is."""
        now, size = time.monotonic(), sum([item.entry.size for item in reading.items])
        with self._lock:
            if reading.missed:
                self._base, self._items, self._reads, self._size = reading.end, [], deque(), 0
            elif reading.end != self.head:
                self._items += reading.items
                self._reads.append((now, len(reading.items), size, reading.end))
                self._size += size
            self.head, self._offset, self._encoded, self._encoded_at = reading.end, reading.now - now, {}, now
        self.forget_old()

    def forget_old(self) -> bool:
        """Returns whether anything is still kept."""
        reads, too_old = self._reads, time.monotonic() - RECENT_S
        with self._lock:
            while reads and (reads[0][0] < too_old or self._size > FEED_BYTES):
                _, count, size, self._base = reads.popleft()
                del self._items[:count]
                self._size -= size
            if not reads:
                self._encoded = {}
        return bool(reads)


class Feeds:
    """``alarm`` gives the thread that reads. A model passes its own, to choose when that runs."""

    def __init__(self, transactor: Transactor, waiters: Waiters, alarm: type[Alarm] = Alarm) -> None:
        self._transactor = transactor
        self._waiters = waiters
        self.budget = min(BATCH, transactor.rules.response_budget // 2)  # bytes in one step of reading
        self._feeds: dict[str, Feed] = {}
        self._stale: set[str] = set()  # the keys of those that are to read
        self._keeping: set[Feed] = set()  # those that have something to forget
        self._logouts: dict[str, float] = {}  # by `logout_key`, on the monotonic clock
        self._refresh_at = math.inf
        self._lock = threading.Lock()
        self._alarm = alarm("topics", self._read)

    def follow(self, key: str) -> Feed:
        """Call it once a waiter is listening to this key, which keeps the feed."""
        with self._lock:
            if (feed := self._feeds.get(key)) is None:
                feed = self._feeds[key] = Feed(self.budget)
                self.note_news(key)
        return feed

    def note_news(self, key: str | None) -> bool:
        """Of this record, or perhaps of any. Returns whether a feed is to wake the key's waiters."""
        if key is None or key in self._feeds:
            self._stale.update(list(self._feeds) if key is None else (key,))
            self._alarm.set(0)
        return key in self._feeds

    def _read(self) -> float:
        now = time.monotonic()
        if now >= self._refresh_at:
            self._refresh()
        self._refresh_at = min(self._refresh_at, now + REFRESH_S) if self._feeds else math.inf
        keys = [self._stale.pop() for _ in range(len(self._stale))]
        feeds = {key: feed for key in keys if (feed := self._feeds.get(key)) is not None}
        try:
            readings = self._transactor.transact_each(list(feeds), partial(_read_on, feeds, self.budget))
        except StoreError:
            self._stale.update(feeds)
            return time.monotonic() + ASK_AGAIN_S
        for (key, feed), reading in zip(feeds.items(), readings, strict=True):
            if not isinstance(reading, StoreError):
                self._pass_on(key, feed, reading)
        self._keeping = {feed for feed in self._keeping if feed.forget_old()}
        return 0 if self._stale else now + RECENT_S if self._keeping else self._refresh_at

    def _pass_on(self, key: str, feed: Feed, reading: Reading) -> None:
        has_moved = reading.end != feed.head
        feed.advance(reading)
        self._keeping.add(feed)
        if reading.has_more:
            self._stale.add(key)
        for item in reading.items if key == LOGOUTS else ():
            user = msgspec.json.decode(item.body, type=str)
            self._logouts[user] = time.monotonic() - (reading.now - item.entry.sent)
            self._waiters.wake(user)
        if has_moved and key != LOGOUTS:
            self._waiters.wake(key)

    def _refresh(self) -> None:
        with self._lock:  # so that `follow` gives out no feed that is being dropped
            followed = {key: feed for key, feed in self._feeds.items() if self._waiters.listen_to(key)}
            self._feeds = followed
        self._stale.update(followed)
        too_old = time.monotonic() - self._logout_ttl
        self._logouts = {user: at for user, at in self._logouts.items() if at > too_old}
        self._refresh_at = math.inf

    # Logouts

    @property
    def _logout_ttl(self) -> float:
        """Longer than any request is held."""
        return 60 + self._transactor.rules.longest_hold

    def log_out(self, user: str) -> None:
        sent = Sent(
            new_token(), "", [msgspec.json.encode(logout_key(user))], None, self._logout_ttl, keep=MAX_QUEUE
        )
        self._transactor.transact(LOGOUTS, lambda topic: topic.accept(sent, promised=True))

    def logged_out_at(self, key: str) -> float:
        return self._logouts.get(key, -math.inf)

    def close(self) -> None:
        self._alarm.stop()
        join([self._alarm.thread], 1)


def logout_key(user: str) -> str:
    """What a subscriber's waiter listens to. No record has it, and it does not show the user's name."""
    return RESERVED + hashlib.sha256(user.encode()).hexdigest()[:32]


def _read_on(feeds: dict[str, Feed], budget: int, topic: Topic) -> Reading:
    """An action. A new feed, or one that has fallen too far behind, begins at the head."""
    key = topic.transaction.key
    head = feeds[key].head
    topic.listen()
    topic.use()
    if key == LOGOUTS:
        return topic.read(head, topic.rules.max_mailbox, budget)
    reading = None if head is None else topic.read_on(head, budget)
    return reading or Reading([], topic.head(), topic.now, missed=topic.head())

"""A subscriber's request, as steps: from one of our clients, or a plain event stream from anybody's.

The server keeps nothing between two requests. Each brings its positions, and is asked for its access again.
"""

import hashlib
import random
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from ... import options
from ...errors import ProtocolError, TransportError
from ...protocol import topics as wire
from ...protocol.limits import WINDOW_BYTES
from ...protocol.messages import date
from ...protocol.sse import encode_event
from ..http.auth import permitted
from ..log.transaction import Damaged
from ..rules import Rules
from ..steps import (
    NO_LOGIN,
    UNHELD_PAUSE_S,
    Listen,
    Steps,
    TooLateToRefuse,
    Transact,
    WaitForNews,
    Woke,
    Write,
    as_event,
)
from . import positions
from .feeds import LOGOUTS, Encode, Feed, Feeds, Piece, logout_key
from .positions import Position
from .topic import Item, Reading, Topic, key_of

# Milliseconds before an `EventSource` comes back. No blank line follows: by the HTML standard, one that comes
# before a stream's first `id` erases the id with which the next request would resume.
RETRY = b"retry: 1000\n"

_decode = msgspec.json.Decoder().decode


class Gate(NamedTuple):
    """The site's ``may_subscribe``. A ``public`` one is also asked about requests that have no login."""

    hook: Callable[[Any, str], Any] | None = None
    public: bool = False


class Cursor:
    """One subscription, during one request. ``at`` is its index there."""

    __slots__ = ("at", "feed", "history", "key", "position")

    def __init__(self, at: int, key: str, position: Position | None, history: int) -> None:
        self.at, self.key, self.position, self.history = at, key, position, history
        self.feed: Feed | None = None  # only while the request is held


class SubscriberExchange:
    """``user`` is None for an anonymous caller, and for one with no login, who ``is_public``."""

    __slots__ = (
        "_began",
        "_budget",
        "_cursors",
        "_feeds",
        "_hold",
        "_logout",
        "_rules",
        "_user",
        "is_public",
    )

    def __init__(self, feeds: Feeds, rules: Rules, user: str | None, is_public: bool, hold: float) -> None:
        self._feeds, self._rules, self._user, self.is_public, self._hold = feeds, rules, user, is_public, hold
        self._began = time.monotonic()
        self._logout = "" if user is None else logout_key(user)
        self._cursors: list[Cursor] = []
        self._budget = feeds.budget  # bytes in one step

    # Our clients

    def answer(self, request: wire.SubscribeRequest, gate: Gate, can_stream: bool) -> Steps[bytes | None]:
        """Returns the response, or None after a stream."""
        most = wire.MAX_SUBSCRIPTIONS_WITHOUT_LOGIN if self.is_public else wire.MAX_SUBSCRIPTIONS
        self._budget = min(self._budget, request.window or self._budget)
        parts = []
        for at, wanted in enumerate(request.subscribe):
            if at < most:
                refusal = yield from self._admit(at, wanted, gate)
            else:
                refusal = TransportError(f"a request with no login may have only {most} subscriptions", 400)
            if refusal is not None:
                parts.append((at, wire.encode_part(error=str(refusal), status=refusal.status)))
        login = hashlib.sha256(f"{request.run} {self._user}".encode()).hexdigest()[:16]
        is_held = yield from self._listen((self._user, request.run))
        told = [at for at, wanted in enumerate(request.subscribe) if wanted.refused] or ()
        del request
        found, has_more = yield from self._gather(_for_our_client)
        parts += found
        if can_stream and is_held and not self._must_pause():
            yield Write(as_event(wire.encode_response(parts, login)))
            del parts, found
            yield from self._stream(_for_our_client, _as_our_event, has_more)
            if pause := self._must_pause():
                yield Write(as_event(wire.encode_response([], pause=pause)))
            return None
        woke = Woke.NEWS
        try:
            # An error alone does not end the wait, since the client would ask for that topic again at once.
            while not (self._has_news(parts) or self._must_pause()) and self._hold and woke is Woke.NEWS:
                until = self._hold if all(at in told for at, _ in parts) else min(self._hold, UNHELD_PAUSE_S)
                if (woke := (yield WaitForNews(until))) is Woke.NEWS:
                    found, has_more = yield from self._gather(_for_our_client)
                    parts += found
        except TooLateToRefuse:
            pass
        is_unheld = woke is Woke.NO_ROOM or not self._rules.longest_hold
        pause = self._must_pause() or (UNHELD_PAUSE_S if is_unheld and not self._has_news(parts) else 0)
        return wire.encode_response(parts, login, pause)

    def _has_news(self, parts: list[tuple[int, bytes]]) -> bool:
        """A subscription that has had an error has no cursor."""
        return not {at for at, _ in parts}.isdisjoint(cursor.at for cursor in self._cursors)

    # Anybody's

    def answer_plainly(self, wanted: wire.Wanted, gate: Gate, can_stream: bool) -> Steps[bytes | None]:
        """Returns a whole event stream, or None after one that was written in parts."""
        if (refusal := (yield from self._admit(0, wanted, gate))) is not None:
            raise refusal
        is_held = can_stream and (yield from self._listen(object()))
        found, has_more = yield from self._gather(_for_event_source)
        first = RETRY + (found[0][1] if found else _id_alone(self._cursors[0].position))
        if not is_held or self._must_pause():
            return first
        yield Write(first)
        del first, found
        yield from self._stream(_for_event_source, lambda parts: parts[0][1], has_more)
        return None

    # Both

    def _admit(self, at: int, wanted: wire.Wanted, gate: Gate) -> Steps[TransportError | None]:
        """Returns the refusal of this one subscription, if there is one."""
        try:
            name = options.text("a topic's name", wanted.topic, self._rules.max_id_length)
            position = None if wanted.since is None else positions.parse(wanted.since)
        except ValueError as error:
            return TransportError(str(error), 400)
        if (why := (yield from permitted("may_subscribe", gate.hook, self._user, name))) is not None:
            return TransportError(why, 403)
        self._cursors.append(Cursor(at, key_of(name), position, wanted.history))
        return None

    def _listen(self, name: Hashable) -> Steps[bool]:
        own = (self._logout, LOGOUTS) if self._logout else (NO_LOGIN,) if self.is_public else ()
        if not (yield Listen(name, (*[cursor.key for cursor in self._cursors], *own), self._hold)):
            return False
        for cursor in self._cursors:
            cursor.feed = self._feeds.follow(cursor.key)
        if self._logout:
            self._feeds.follow(LOGOUTS)
        return True

    def _must_pause(self) -> float:
        """For how long, after a logout. A request from just after it may still have had the old cookie."""
        pause = self._rules.timings.logout_pause
        return pause if self._logout and self._feeds.logged_out_at(self._logout) > self._began - pause else 0

    def _stream(
        self, encode: Encode, join: Callable[[list[tuple[int, bytes]]], bytes], has_more: bool
    ) -> Steps[None]:
        """It ends at the hold, or when it has carried as much as a slow reader may leave in our buffers."""
        room = WINDOW_BYTES // 2
        while room > 0 and (has_more or (yield WaitForNews(self._hold)) is Woke.NEWS):
            parts, has_more = yield from self._gather(encode)
            if parts:
                step = Write(join(parts))
                room -= len(step.data)
                yield step
                del step, parts  # an idle stream keeps no batch alive
            elif self._must_pause():
                return

    def _gather(self, encode: Encode) -> Steps[tuple[list[tuple[int, bytes]], bool]]:
        """One bounded step of each subscription that has news, and whether there is more."""
        parts: list[tuple[int, bytes]] = []
        if self._must_pause():
            return parts, False
        cursors, room, has_more = self._cursors, self._budget, False
        if len(cursors) > 1:  # so that a busy topic cannot always use up the room
            cursors = random.sample(cursors, len(cursors))
        for cursor in cursors:
            if room <= 0:
                return sorted(parts), True
            piece = None if cursor.feed is None else cursor.feed.since(cursor.position, encode)
            if piece is None or self._budget < min(len(piece.data), self._feeds.budget):
                piece = yield from self._read_store(cursor, encode)
            if piece.data:
                parts.append((cursor.at, piece.data))
                room -= len(piece.data)
            cursor.position = piece.end
            has_more |= piece.has_more
        return sorted(parts), has_more

    def _read_store(self, cursor: Cursor, encode: Encode) -> Steps[Piece]:
        read = partial(Topic.read, since=cursor.position, history=cursor.history, budget=self._budget)
        try:
            reading: Reading = yield Transact(cursor.key, read, light=True)
        except Damaged:
            if encode is _for_event_source:
                raise
            self._cursors = [each for each in self._cursors if each is not cursor]
            return Piece(wire.encode_part(error="the topic's data is damaged", status=503), positions.NOWHERE)
        if cursor.feed is not None and not reading.has_more and cursor.feed.head not in (None, reading.end):
            self._feeds.note_news(cursor.key)  # which it may never hear otherwise, after a restore
        is_news = reading.end != cursor.position or reading.missed
        return Piece(encode(reading) if is_news else b"", reading.end, reading.has_more)


def plain_request(query: dict[str, list[str]], last_event_id: str | None) -> wire.Wanted:
    """Raises ProtocolError."""
    if len(query["topic"]) > 1:
        raise ProtocolError("a plain event stream has one `topic`")
    history = query.get("history", [""])[-1].strip() or "0"
    if not (history.isascii() and history.isdecimal() and len(history) <= 16):
        raise ProtocolError("`history` must be a whole number, 0 or more, of up to 16 digits")
    return wire.Wanted(query["topic"][0], last_event_id or query.get("since", [""])[-1] or None, int(history))


# Encodings. Each is made once for all the subscribers that are at one position.


def published(item: Item, now: float) -> wire.Published:
    entry, position = item.entry, item.position
    left, is_own_witness = entry.expires - now, position.witness.seq == entry.seq
    return wire.Published(
        str(position),
        msgspec.Raw(item.body),
        date(int(entry.sent * 1000)),
        entry.event,
        entry.key or None,
        entry.headers,
        None if left * 1000 == float("inf") else left * 1000 // 1 / 1000,
        None if is_own_witness else str(positions.after(position.token, entry)),
    )


def _for_our_client(reading: Reading) -> bytes:
    messages = [published(item, reading.now) for item in reading.items]
    return wire.encode_part(missed=bool(reading.missed), position=str(reading.end), messages=messages)


def _as_our_event(parts: list[tuple[int, bytes]]) -> bytes:
    return b"data: %b\n\n" % wire.encode_response(parts)  # what we have encoded has no line break


def _for_event_source(reading: Reading) -> bytes:
    events = [encode_event("missed", wire.MISSED_EVENT, str(reading.missed))] if reading.missed else []
    for item in reading.items:
        data = _decode(item.body) if item.body.startswith(b'"') else item.body.decode()
        events.append(encode_event(data, item.entry.event or "message", str(item.position)))
    if not reading.items or reading.items[-1].position != reading.end:
        events.append(_id_alone(reading.end))
    return b"".join(events)


def _id_alone(position: Position | None) -> bytes:
    """It fires no event, and yet is where the next request resumes."""
    return b"" if position is None else f"id: {position}\n\n".encode()

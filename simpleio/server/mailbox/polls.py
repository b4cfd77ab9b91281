"""A client's poll: whether it is the one that counts, what it takes to its client, and whether it waits.

A client has one poll that counts, the newest. An older one that is still held gets nothing, or a message
could go into a connection that nobody reads. Which entries it takes is for `moves` to say.

A message that an earlier run or another client fetched, and never answered, may have killed that process.
It goes out with an ``attempt`` above 1, and our client then says when it starts the handler. A message with
``max_attempts`` such starts and no answer is given up.
"""

from msgspec import Raw, Struct

from ...protocol.messages import Envelope, Request, date
from ..log.records import Entry
from . import clients, cursors, moves
from .moves import Mailbox
from .records import REFUSED, KnownClient

ROLL_CALL_PAUSE_S = 1.0  # between looks at whether the clients that started a message are alive


class Found(Struct):
    """What one look at the mailbox gave."""

    envelopes: list[Envelope] = []
    cursor: str | None = None
    missed: bool = False
    rewind: bool = False
    pause: float = 0
    worth_waiting: bool = False
    unfinished: bool = False  # there is more to look through, so it is no use waiting
    behind: bool = False  # the client has yet to answer what it was given before
    only_repeats: bool = False  # there are messages, but this client has been offered them before


class Poll:
    """``token`` names the request, and ``hold`` is how many seconds it may wait."""

    def __init__(self, request: Request, token: str, hold: float, streams: bool) -> None:
        self._key = clients.key_of(request)
        self._asked = request.extra
        self._takes_headers = request.takes_headers
        self._token = token
        self._hold = hold
        self._streams = streams

    def begin(self, box: Mailbox, client: KnownClient, held: bool) -> None:
        box.wake_elsewhere(client)  # so that the older poll is released
        client.poll, client.poll_until = self._token, box.now + (self._hold if held else 0)

    def end(self, box: Mailbox) -> None:
        """The request is no longer open."""
        client = box.state.clients.get(self._key)
        if client is not None and client.poll == self._token:
            client.poll_until = box.now
            if box.state.counts[REFUSED]:
                box.tidy_at(box.at_hand_until(client))

    def look(self, box: Mailbox, cursor: str | None, arrived: float, count: int, repeats: bool) -> Found:
        """Find up to ``count`` messages. With ``repeats``, an earlier offer will do."""
        client, logout_pause = box.state.clients.get(self._key), box.rules.timings.logout_pause
        if client is not None and not client.poll:
            return Found(pause=logout_pause)
        if client is None or client.poll != self._token or client.live_until <= box.now:
            return Found()
        if 0 <= (since := box.now - box.state.disconnected) < logout_pause:
            found = Found(pause=logout_pause - since)  # it was between two polls then
        elif self._asked.rewinds is not None and client.run.rewinds < client.run.rewinds_due:
            found = Found(rewind=True)
        elif client.receives:
            found = self._read(box, client, cursor if self._asked.stream else None, arrived, count, repeats)
        else:
            found = Found(pause=self._hold)  # nothing will come, so spare the thread
        if not (found.worth_waiting or found.unfinished):
            self.end(box)
        return found

    def _read(
        self, box: Mailbox, client: KnownClient, cursor: str | None, arrived: float, count: int, repeats: bool
    ) -> Found:
        start = moves.resume(box, client, cursor, self._asked)
        selection = moves.select(box, client, start, count)
        if not (self._asked.stream or repeats) and self._hold and _only_repeats(client, selection):
            return Found(worth_waiting=True, only_repeats=True)
        found, lost = Found(behind=start.seq > client.place.floor), client.losses.last
        entries = moves.hand_out(box, client, selection, self._takes_headers)
        found.envelopes = self._envelopes(box, client, entries, arrived)
        found.unfinished = selection.unfinished or len(entries) < len(selection.entries)
        if selection.fatal is not None and not selection.entries:
            _roll_call(box, client, selection.fatal, found)
        if self._asked.stream:
            found.missed = start.missed or client.losses.last > lost
            found.cursor = cursors.write(box.state, client, selection.end)
        self._decide_wait(found, has_more=selection.end.seq + 1 < box.state.next)
        return found

    def _decide_wait(self, found: Found, has_more: bool) -> None:
        """A stream stays open. A plain poll ends as soon as it has something to say."""
        if self._streams and not found.pause:
            found.worth_waiting = True
            found.unfinished |= bool(found.envelopes) and has_more
        elif found.envelopes or found.missed or found.pause:
            found.unfinished = False
        else:
            found.worth_waiting = self._hold > 0

    def _envelopes(
        self, box: Mailbox, client: KnownClient, entries: list[Entry], arrived: float
    ) -> list[Envelope]:
        envelopes = []
        sent, expires, when, ttl = -1.0, -1.0, "", None
        timed = self._asked.run is not None
        suspect = max(client.place.handed_before, client.place.handed_to_others) if timed else 0
        for entry, body in zip(entries, box.transaction.bodies(entries), strict=True):
            if not sent <= entry.sent < sent + 0.001:  # the entries of a burst share a date
                sent, when = entry.sent // 0.001 * 0.001, date(int(entry.sent * 1000))
            if timed and not expires <= entry.expires < expires + 0.001:  # and, to a millisecond, a ttl
                expires, ttl = entry.expires, (entry.expires - arrived) * 1000 // 1 / 1000
            id = entry.alias or f"{entry.token}.{entry.seq}"
            headers = entry.headers if self._takes_headers else None
            envelope = Envelope(id, Raw(body), entry.event, when, headers, ttl)
            if timed and not entry.origin:
                envelope.published = True
            if entry.seq <= suspect or (entry.starts and timed):
                envelope.attempt = _attempt(box, client, entry)
            envelopes.append(envelope)
        return envelopes


def _only_repeats(client: KnownClient, selection: moves.Selection) -> bool:
    """For a peer with no cursor, whose acks of these messages are probably on their way."""
    return bool(selection.entries) and selection.end.seq <= client.place.handed


def _attempt(box: Mailbox, client: KnownClient, entry: Entry) -> int:
    fetched_before = entry.seq <= client.place.handed_before
    if not (fetched_before or entry.starts) and entry.seq <= client.place.handed_to_others:
        fetched_before = any(other is not client for other in box.holders([entry]))
    return 2 + len(entry.starts) if fetched_before or entry.starts else 1


def _roll_call(box: Mailbox, client: KnownClient, fatal: Entry, found: Found) -> None:
    """Give up a message whose starters have all died, or else pause: one may still be running it.

    A dead client's poll looks open until its hold ends. So their polls are ended, and the living poll again.
    """
    starters = [other for other in box.receivers() if other.run.token in fatal.starts]
    if alive := [other for other in starters if box.at_hand_until(other) > box.now]:
        box.wake()
        for other in alive:
            other.poll, other.poll_until = clients.ENDED, min(other.poll_until, box.now)
        found.pause = ROLL_CALL_PAUSE_S
    else:
        moves.give_up(box, client, fatal)
    found.unfinished = not alive

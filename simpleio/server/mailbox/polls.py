"""Chooses what a poll takes to its client.

A client has one poll that counts, the newest. An older one that is still held gets nothing, or a message
could go into a connection that nobody reads. Handing a message out never removes it: only an ack does.

A message that an earlier run or another client fetched, and never answered, may have killed that process.
It goes out with an ``attempt`` above 1, and our client then says when it starts the handler. A message with
``max_attempts`` such starts and no answer is given up.

A client that cannot take a message's headers is not given it. We refuse it in that client's name, so another
client of the user may still succeed, and tell it ``missed``.
"""

from datetime import datetime, timezone
from functools import lru_cache
from itertools import islice

from msgspec import Raw, Struct

from ...protocol.headers import are_essential
from ...protocol.limits import BATCH
from ...protocol.messages import Ack, Envelope, Request
from . import answers, clients, cursors
from .cursors import Position
from .moves import Mailbox, awaits, is_owed
from .records import CONFIRMED, DELIVERABLE, REFUSED, Client, Entry

DISCONNECT_PAUSE = 1.0  # seconds for a logout's response to clear the cookie, before the next poll carries it
ROLL_CALL_PAUSE = 1.0  # seconds between looks at whether the clients that started a message are alive
FIRST_FEW = 8  # entries of each status that are looked at for lost acks
EARLY = 60.0  # seconds by which a slow request can make a client's deadline earlier than ours
MOST_SKIPPED = 20_000  # entries that one transaction passes over
NO_HEADERS = "the message has headers, which the client cannot take: it needs this version and protocol lpio"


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


class _Selection(Struct):
    entries: list[Entry]
    expired: list[Entry]
    fatal: Entry | None = None
    unfinished: bool = False


@lru_cache(maxsize=64)
def date(milliseconds: int) -> str:
    moment = datetime.fromtimestamp(milliseconds / 1000, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Poll:
    """``token`` names the request, and ``hold`` is how many seconds it may wait."""

    def __init__(self, request: Request, token: str, hold: float, streams: bool) -> None:
        self._key = clients.key_of(request)
        self._asked = request.extra
        self._takes_headers = request.takes_headers
        self._token = token
        self._hold = hold
        self._streams = streams

    def begin(self, box: Mailbox, client: Client, held: bool) -> None:
        box.wake_elsewhere(client)  # so that the older poll is released
        client.poll, client.poll_until = self._token, box.now + (self._hold if held else 0)

    def end(self, box: Mailbox) -> None:
        """The request is no longer open."""
        client = box.state.clients.get(self._key)
        if client is not None and client.poll == self._token:
            client.poll_until = box.now
            if box.state.counts[REFUSED]:
                box.tidy_at(answers.at_hand_until(client))

    def look(self, box: Mailbox, cursor: str | None, arrived: float, count: int, repeats: bool) -> Found:
        """Find up to ``count`` messages. With ``repeats``, an earlier offer will do."""
        client = box.state.clients.get(self._key)
        if client is not None and not client.poll:
            return Found(pause=DISCONNECT_PAUSE)
        if client is None or client.poll != self._token or client.live_until <= box.now:
            return Found()
        if 0 <= (since := box.now - box.state.disconnected) < DISCONNECT_PAUSE:
            found = Found(pause=DISCONNECT_PAUSE - since)  # it was between two polls then
        elif self._asked.rewinds is not None and client.rewinds < client.rewinds_due:
            found = Found(rewind=True)
        elif client.receives:
            found = self._read(box, client, cursor, arrived, count, repeats)
        else:
            found = Found(pause=self._hold)  # nothing will come, so spare the thread
        stays_open = found.worth_waiting or found.unfinished
        if not stays_open:
            self.end(box)
        return found

    def _read(
        self, box: Mailbox, client: Client, cursor: str | None, arrived: float, count: int, repeats: bool
    ) -> Found:
        asked, found = self._asked, Found()
        position = cursors.locate(box, client, cursor if asked.stream else None)
        if cursor is not None and cursor == asked.cursor and not position.missed:
            if asked.idle or asked.run is None or not client.lost_in_hand:
                client.told, client.lost_in_hand = client.lost, False
            if asked.idle and _acks_were_lost(box, client, position):
                position = Position(client.floor)
        found.behind = position.seq > client.floor
        selection = _select(box, client, position, count)
        entries = selection.entries
        if not asked.stream and entries and position.seq <= client.handed and self._hold and not repeats:
            return Found(worth_waiting=True, only_repeats=True)  # its acks are probably on their way
        lost = client.lost
        if not self._takes_headers:
            entries = _refuse_those_with_headers(box, client, entries)
            selection.unfinished |= len(entries) < len(selection.entries)
        found.envelopes = self._envelopes(box, client, entries, arrived)
        client.handed = max(client.handed, position.seq)
        found.unfinished = selection.unfinished
        if selection.fatal is not None and not selection.entries:
            found.unfinished = _give_up(box, client, selection.fatal)
            found.pause = 0 if found.unfinished else ROLL_CALL_PAUSE
        box.remove_expired(selection.expired)
        if asked.stream:
            found.missed = position.missed or client.lost > lost
            found.cursor = cursors.write(box, client, position)
        if self._streams and not found.pause:
            found.worth_waiting = True
            found.unfinished |= bool(entries) and position.seq + 1 < box.state.next
        elif entries or found.missed or found.pause:
            found.unfinished = False
        else:
            found.worth_waiting = self._hold > 0
        return found

    def _envelopes(
        self, box: Mailbox, client: Client, entries: list[Entry], arrived: float
    ) -> list[Envelope]:
        envelopes = []
        sent, expires, when, ttl = -1.0, -1.0, "", None
        timed = self._asked.run is not None
        suspect = max(client.handed_before, client.handed_to_others) if timed else 0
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


def _acks_were_lost(box: Mailbox, client: Client, position: Position) -> bool:
    """The client holds nothing, so a message behind its cursor that awaits it shows that the store went back.

    It is given those again, and answers from memory. Only a few are read, whatever the backlog.
    """
    for status in DELIVERABLE if position.seq > client.floor else ():
        for entry in islice(box.walk([status], client.floor, FIRST_FEW), FIRST_FEW):
            may_have_expired = entry.expires < box.now + EARLY  # and a client drops those with no ack
            if entry.seq <= position.seq and awaits(client, entry) and not may_have_expired:
                return True
    return False


def _select(box: Mailbox, client: Client, position: Position, count: int) -> _Selection:
    """The next entries that ``client`` is owed. ``position`` moves past them."""
    state, selection = box.state, _Selection([], [])
    if position.seq + 1 >= state.next or not count:
        return selection
    budget, now, entries = min(box.rules.response_budget, BATCH), box.now, selection.entries
    step = min(max(count, 64), 1 + budget * sum(state.counts) // max(state.size, 1)) + 1
    max_attempts = box.rules.max_attempts
    from_floor, skipped, last = position.seq == client.floor, 0, None
    for entry in box.walk(DELIVERABLE, position.seq, step):
        if entry.expires > now and is_owed(client, entry):
            budget -= entry.size
            if len(entries) == count or (budget < 0 and entries):
                break
            if entry.starts and len(entry.starts) >= max_attempts and client.run not in entry.starts:
                selection.fatal = entry
                break
            entries.append(entry)
        elif (skipped := skipped + 1) > MOST_SKIPPED:
            selection.unfinished = True
            break
        elif entry.expires <= now:
            selection.expired.append(entry)
        last = entry
    else:
        position.seq, position.token, last = state.next - 1, state.last_token, None
    if last is not None:
        position.seq, position.token = last.seq, last.token
    if from_floor and not selection.expired:  # those are marked as lost by whether they are owed
        client.floor = entries[0].seq - 1 if entries else position.seq
    return selection


def _refuse_those_with_headers(box: Mailbox, client: Client, entries: list[Entry]) -> list[Entry]:
    """Returns the others."""
    refused = [entry for entry in entries if entry.headers and are_essential(entry.headers)]
    if not refused:
        return entries
    client.lost = max(client.lost, refused[-1].seq)
    answers.answer(box, client, [(entry, Ack(entry.id, error=NO_HEADERS)) for entry in refused])
    answers.settle_refusals(box)
    return [entry for entry in entries if not are_essential(entry.headers)]


def _attempt(box: Mailbox, client: Client, entry: Entry) -> int:
    fetched_before = entry.seq <= client.handed_before
    if not (fetched_before or entry.starts) and entry.seq <= client.handed_to_others:
        fetched_before = any(other is not client for other in box.holders([entry]))
    return 2 + len(entry.starts) if fetched_before or entry.starts else 1


def _give_up(box: Mailbox, client: Client, entry: Entry) -> bool:
    """Give up a message whose starters have all died. False if one may still be running it.

    A dead client's poll looks open until its hold ends. So their polls are ended, and the living poll again.
    """
    starters = [other for other in box.receivers() if other.run in entry.starts]
    if alive := [other for other in starters if answers.at_hand_until(other) > box.now]:
        box.wake()
        for other in alive:
            other.poll, other.poll_until = "ended", min(other.poll_until, box.now)
        return False
    why = f"the message killed its client's process {len(entry.starts)} times, and is not run again"
    box.effects.fatal.append(entry.event)
    if entry.origin and entry.status != CONFIRMED:
        answers.fail(box, [(entry, why)])
    else:  # no sender will hear of it, and this client may not be one of those that it killed
        client.lost = max(client.lost, entry.seq)
        answers.answer(box, client, [(entry, Ack(entry.id, error=why))])
    return True

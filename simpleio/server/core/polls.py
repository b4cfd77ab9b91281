"""Chooses what a poll takes to its client.

A client has one poll that counts, the newest. An older one that is still held gets nothing, or a message
could go into a connection that nobody reads. Handing a message out changes nothing: only an ack deletes it.
"""

from datetime import datetime, timezone
from functools import lru_cache

from msgspec import Raw, Struct

from ...protocol.limits import BATCH, WINDOW
from ...protocol.messages import Envelope, RequestAdditions
from .mailbox import Mailbox
from .records import Session

DISCONNECT_PAUSE = 1.0  # seconds for a logout's response to clear the cookie, before the next poll carries it


class Found(Struct):
    """What one look at the mailbox gave."""

    envelopes: list[Envelope] = []
    cursor: str | None = None
    missed: bool = False
    pause: float = 0
    worth_waiting: bool = False
    only_repeats: bool = False  # there are messages, but this client has been offered them before


@lru_cache(maxsize=64)
def date(milliseconds: int) -> str:
    moment = datetime.fromtimestamp(milliseconds / 1000, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Poll:
    """``token`` names the request, and ``hold`` is how many seconds it may wait."""

    def __init__(self, key: str, asked: RequestAdditions, token: str, hold: float) -> None:
        self._key = key
        self._asked = asked
        self._token = token
        self._hold = hold

    def begin(self, box: Mailbox, session: Session) -> None:
        box.wake_elsewhere(session)  # so that the older poll is released
        session.poll, session.poll_until = self._token, box.now + self._hold

    def look(self, box: Mailbox, *, room: bool = True, repeats: bool = False) -> Found:
        """Without ``room``, the response is full of acks. With ``repeats``, an earlier offer will do."""
        session = box.state.peers.get(self._key)
        if session is not None and not session.poll:
            return Found(pause=DISCONNECT_PAUSE)
        if session is None or session.poll != self._token or session.live_until <= box.now:
            return Found()
        if not session.receives:
            return Found(pause=self._hold)  # nothing will come, so spare the thread
        asked, stream = self._asked, box.state.stream
        position = box.position(asked.cursor)
        box.excuse(session, (position or 0) if asked.stream else box.state.next)
        count = WINDOW if asked.window is None else min(asked.window, WINDOW)
        budget = min(box.rules.response_budget, BATCH)
        entries, reached, passed = box.read(session, position or 0, count if room else 0, budget)
        found = Found()
        if asked.stream:
            found.cursor = f"{stream}.{reached}"
            found.missed = passed or (position is None and asked.cursor is not None)
        elif entries:
            if reached <= session.offered and self._hold and not repeats:
                return Found(worth_waiting=True, only_repeats=True)  # its acks are probably on their way
            session.offered = reached
        found.envelopes = [
            Envelope(f"{stream}.{entry.seq}", Raw(entry.body), entry.event, date(int(entry.sent * 1000)))
            for entry in entries
        ]
        found.worth_waiting = self._hold > 0 and not entries and not found.missed
        return found

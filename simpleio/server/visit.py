"""One request's way through the protocol, as steps that each take one transaction. Pure."""

from collections.abc import Container
from datetime import datetime, timezone
from functools import lru_cache

from msgspec import Raw

from ..protocol.limits import BATCH, WINDOW
from ..protocol.messages import Ack, Envelope, Request, Response, ResponseAdditions, ack_weight
from . import roster
from .ledger import GRACE, LEASE, ledger_for
from .mailbox import Mailbox
from .state import Peer

BUSY_PAUSE = 0.25  # seconds that a retry is told to wait while its batch is still running
DISCONNECT_PAUSE = 1.0  # seconds for a logout's response to clear the cookie, before the next poll carries it


@lru_cache(maxsize=64)
def _date(milliseconds: int) -> str:
    moment = datetime.fromtimestamp(milliseconds / 1000, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Visit:
    """First `arrive`. If that leaves envelopes in ``todo``, run them, then `record`. While ``waiting``, `look`.

    ``token`` is unique to the request, and begins with its process's origin. ``hold`` is in seconds.
    ``running`` has the tokens whose handlers are running in this process, whatever the clock says.
    """

    def __init__(self, request: Request, token: str, hold: float, running: Container[str] = ()) -> None:
        extra = request.extra
        self.request = request
        self.key = roster.key_of(request)
        self.ledger = ledger_for(request)
        self.response = Response([], [], ResponseAdditions(overlap=True))
        self.todo: list[Envelope] = []
        self.date = ""
        self.polls = extra.poll and not extra.bye
        self._greets = bool(extra.stream) and extra.session is None
        self.hold = hold if self.polls and not self._greets and not request.envelopes else 0
        self.waiting = False
        self.only_repeats = False  # there are messages, but this client has been offered them before
        self.lost = False  # the lease has passed to another request
        self.token = token
        self._running = running

    def arrive(self, box: Mailbox) -> None:
        request = self.request
        peer = roster.admit(box, request)
        if peer is None:
            return
        if request.extra.stream:
            self.response.extra.session = peer.session
        if not self._greets:
            if request.acks:
                box.acknowledge(peer, request.acks)
            self.response.acks, envelopes = self.ledger.sort(box, peer)
            if envelopes:
                self._claim(box, peer, envelopes)
            if request.extra.bye:
                roster.dismiss(box, request, peer)
        if self.polls:
            box.wake_elsewhere(peer)  # so that the older poll is released
            peer.poll, peer.poll_until = self.token, box.now + self.hold
            if not self.todo:
                self.look(box)

    def _claim(self, box: Mailbox, peer: Peer, envelopes: list[Envelope]) -> None:
        if peer.lease and peer.lease_until <= box.now and not peer.overdue:
            peer.overdue, peer.lease_until = True, box.now + GRACE
        if peer.lease_until > box.now or peer.lease in self._running:
            self.response.extra.pause = BUSY_PAUSE
        else:
            peer.lease, peer.lease_until, peer.overdue = self.token, box.now + LEASE, False
            self.todo = envelopes
            self.date = _date(int(box.now * 1000))

    def renew(self, box: Mailbox) -> None:
        if (peer := self._leaseholder(box)) is not None:
            peer.lease_until, peer.overdue = box.now + LEASE, False

    def record(self, box: Mailbox, acks: list[Ack]) -> None:
        """``acks`` answer the first envelopes of ``todo``. They are not sent unless they are on record."""
        if (peer := self._leaseholder(box)) is None:
            return
        peer.lease, peer.lease_until = "", 0.0
        if acks:
            self.ledger.record(box, peer, acks)
            self.response.acks = self.response.acks + acks
        if self.polls:
            self.look(box)

    def _leaseholder(self, box: Mailbox) -> Peer | None:
        peer = box.state.peers.get(self.key)
        self.lost = peer is None or peer.lease != self.token
        return None if self.lost else peer

    def look(self, box: Mailbox, last: bool = False) -> None:
        """Put the client's next messages in the response. On the ``last`` look, repeats will do."""
        self.waiting = self.only_repeats = False
        peer = box.state.peers.get(self.key)
        if peer is not None and not peer.poll:
            self.response.extra.pause = DISCONNECT_PAUSE
        if peer is None or peer.poll != self.token or peer.live_until <= box.now:
            return
        extra, answer = self.request.extra, self.response.extra
        if not peer.receives:
            answer.pause = answer.pause or self.hold  # nothing will come, so spare the thread
            return
        position = box.position(extra.cursor)
        box.excuse(peer, (position or 0) if extra.stream else box.state.next)
        budget = box.rules.response_budget
        count = WINDOW if extra.window is None else min(extra.window, WINDOW)
        if self.response.acks and sum(map(ack_weight, self.response.acks)) > budget:
            count = 0
        entries, reached, passed = box.read(peer, position or 0, count, min(budget, BATCH))
        stream = box.state.stream
        if extra.stream:
            answer.cursor = f"{stream}.{reached}"
            answer.missed = passed or (position is None and extra.cursor is not None)
        elif entries and reached <= peer.offered and self.hold and not last:
            self.only_repeats, entries = True, []  # its acks are probably on their way
        elif entries:
            peer.offered = reached
        self.response.envelopes = [
            Envelope(f"{stream}.{entry.seq}", Raw(entry.body), entry.event, _date(int(entry.sent * 1000)))
            for entry in entries
        ]
        self.waiting = self.hold > 0 and not entries and not answer.missed

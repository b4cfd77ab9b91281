"""The server's messages, from their arrival until their acks are confirmed.

A server sends a message again until it has the ack, so repeats are normal. Ours numbers its messages, and
the cursor is the last number that we have. Other servers' repeats are known by their ids.

Invariant: a message enters ``envelopes`` once, and takes a place in the window from then until its ack is
confirmed. Without the first a handler would run twice, and without the second a slow handler or a dead
connection would let memory grow without bound.
"""

from collections import deque

from ...protocol.ids import sequence, split
from ...protocol.limits import WINDOW, WINDOW_BYTES
from ...protocol.messages import Ack, Envelope, Response, ack_weight
from ...protocol.recent import Recent
from .queues import Queues


class Inbox:
    """Drops repeats, and bounds both what waits to be handled and the acks that wait to leave."""

    def __init__(self, queues: Queues, ack_on_arrival: bool, window: int = WINDOW) -> None:
        self._queues = queues
        self.ack_on_arrival = ack_on_arrival
        self._window = window
        self.envelopes: deque[Envelope] = deque()
        self.cursor: str | None = None
        self.unhandled = 0  # in `envelopes`, or being handled
        self.owed = 0  # acks that no 200 has confirmed
        self.received = 0
        self._bytes = 0
        self._owed_bytes = 0
        # Without a cursor, repeats are known by their ids.
        self._unhandled_ids: set[str] = set()
        self._recent = Recent(keep=2 * window)

    def room(self, leaving: int = 0) -> int:
        """How many more messages fit, once ``leaving`` acks have been confirmed."""
        if self._bytes >= WINDOW_BYTES:
            return 0
        return max(0, self._window - self.unhandled - self.owed + leaving)

    @property
    def roomy(self) -> bool:
        """Whether it is worth asking for more."""
        return 2 * (self.unhandled + self.owed) <= self._window and 2 * self._bytes <= WINDOW_BYTES

    def accept(self, response: Response, now: float) -> int:
        """Take in a response's messages. Returns how many were new."""
        cursor = response.extra.cursor
        if cursor is None:
            fresh = self._new_by_id(response.envelopes, now)
        elif response.extra.missed:  # our cursor no longer fits, so it says nothing about these
            fresh, self.cursor = response.envelopes, cursor
        else:
            fresh = self._new_by_cursor(response.envelopes)
            if fresh or not response.envelopes:  # a late response full of repeats must not move it back
                self.cursor = cursor
        if self.envelopes:
            for envelope in fresh:
                envelope.body = envelope.body.copy()  # or one small envelope could pin a whole response
        self.envelopes += fresh
        self.unhandled += len(fresh)
        self.received += len(fresh)
        self._bytes += sum([len(envelope.body) for envelope in fresh])
        if self.ack_on_arrival:
            for envelope in fresh:
                self._acknowledge(Ack(envelope.id), now)
        return len(fresh)

    def take(self) -> Envelope | None:
        """The next message to handle. None while too many bytes of replies wait to leave."""
        return self.envelopes.popleft() if self.envelopes and self._owed_bytes < WINDOW_BYTES else None

    def handled(self, envelope: Envelope, ack: Ack, now: float) -> bool:
        """Returns whether there may now be a request to make."""
        size = len(envelope.body)
        self.unhandled -= 1
        self._bytes -= size
        # Its ack takes its place in the window, so only its bytes come free.
        made_room = 2 * self._bytes <= WINDOW_BYTES < 2 * (self._bytes + size)
        if self.ack_on_arrival:
            return True
        is_first_ack = self._acknowledge(ack, now)
        return is_first_ack or made_room or not self.unhandled

    def confirmed(self, acks: list[Ack]) -> None:
        """The server has these acks."""
        self.owed -= len(acks)
        self._owed_bytes -= sum([ack_weight(ack) for ack in acks if ack.body or ack.error])

    def owe(self, ack: Ack, now: float) -> bool:
        """Queue an ack. Returns whether it is the only one in the queue."""
        self.owed += 1
        if ack.body or ack.error:
            self._owed_bytes += ack_weight(ack)
        return self._queues.put_ack(ack, now)

    def _acknowledge(self, ack: Ack, now: float) -> bool:
        if self._unhandled_ids and ack.id in self._unhandled_ids:
            self._unhandled_ids.remove(ack.id)
            self._recent.add(ack)
        return self.owe(ack, now)

    def _new_by_cursor(self, envelopes: list[Envelope]) -> list[Envelope]:
        if self.cursor is None or not envelopes:
            return envelopes
        stream, seen = split(self.cursor)
        if not 0 < sequence(envelopes[0].id, stream) <= seen:
            return envelopes
        return [envelope for envelope in envelopes if sequence(envelope.id, stream) > seen]

    def _new_by_id(self, envelopes: list[Envelope], now: float) -> list[Envelope]:
        # This server knows no window. What does not fit stays unconfirmed, so it will come again.
        room = self._window if self.room() else 0
        fresh: list[Envelope] = []
        for envelope in envelopes:
            if (ack := self._recent.acks.get(envelope.id)) is not None:
                if self.owed < 2 * self._window:
                    self.owe(ack, now)
            elif envelope.id not in self._unhandled_ids and len(fresh) < room:
                self._unhandled_ids.add(envelope.id)
                fresh.append(envelope)
        return fresh

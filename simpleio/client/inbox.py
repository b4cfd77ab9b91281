"""The server's messages, from their arrival until their acks are confirmed. Pure."""

from collections import deque

from ..protocol.ids import sequence
from ..protocol.limits import WINDOW, WINDOW_BYTES
from ..protocol.messages import Ack, Envelope, Response, ack_weight
from ..protocol.recent import Recent
from .multiplexer import Multiplexer


class Inbox:
    """Drops repeats, and bounds both what waits to be handled and the acks that wait to leave."""

    def __init__(self, queue: Multiplexer, ack_on_arrival: bool, window: int = WINDOW) -> None:
        self._queue = queue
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
        else:
            fresh = response.envelopes if response.extra.missed else self._new_by_cursor(response.envelopes)
            if fresh or response.extra.missed or not response.envelopes:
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

    def handled(self, envelope: Envelope, ack: Ack, now: float | None = None) -> bool:
        """Returns whether there may now be a request to make."""
        self.unhandled -= 1
        self._bytes -= len(envelope.body)
        return self.ack_on_arrival or self._acknowledge(ack, now) or not self.unhandled

    def confirmed(self, acks: list[Ack]) -> None:
        self.owed -= len(acks)
        self._owed_bytes -= sum([ack_weight(ack) for ack in acks if ack.body or ack.error])

    def owe(self, ack: Ack, now: float | None) -> bool:
        self.owed += 1
        if ack.body or ack.error:
            self._owed_bytes += ack_weight(ack)
        return self._queue.put(ack, now)

    def _acknowledge(self, ack: Ack, now: float | None) -> bool:
        if self._unhandled_ids and ack.id in self._unhandled_ids:
            self._unhandled_ids.remove(ack.id)
            self._recent.add(ack)
        return self.owe(ack, now)

    def _new_by_cursor(self, envelopes: list[Envelope]) -> list[Envelope]:
        if self.cursor is None or not envelopes:
            return envelopes
        stream = self.cursor.rpartition(".")[0]
        seen = sequence(self.cursor, stream)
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

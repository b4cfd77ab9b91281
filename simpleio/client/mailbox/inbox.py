"""The server's messages, from their arrival until their acks are confirmed.

A server sends a message again until it has the ack, so repeats are normal, and are known by their ids. Ours
also gives a cursor, which spares it from repeating. A cursor is only ever echoed: it says nothing about ids.

Invariant: a message is in ``envelopes`` once, never after it has been answered, and takes a place in the
window until its ack is confirmed. Without the first a handler would run twice, and without the second a slow
handler or a dead connection would let memory grow without bound.
"""

from collections import deque
from itertools import takewhile

from msgspec.structs import replace

from ...protocol.limits import RECENT_IDS, WINDOW, WINDOW_BYTES
from ...protocol.messages import PASSED, Ack, Envelope, Response, ack_weight
from ..link.calls import NOW
from .answers import Answers, Journal
from .queues import Queues

SHORT_TTL_S = 3600.0  # a message with less left is not acknowledged on arrival.


class Inbox:
    """Drops repeats, and bounds both what waits to be handled and the acks that wait to leave.

    Here an envelope's ``expires`` is its deadline on our own clock.
    """

    takes_replies = True  # what a handler returns goes into its message's ack
    may_fill_untended = True  # a message that nobody takes is not lost by coming here

    def __init__(self, queues: Queues, window: int = WINDOW, journal: Journal | None = None) -> None:
        self._queues = queues
        self.window = window
        self._journal = journal
        self.envelopes: deque[Envelope] = deque()
        self.cursor: str | None = None
        self.unhandled = 0  # in `envelopes`, or being handled
        self.owed = 0  # acks that no 200 has confirmed
        self.remarks = 0  # those of them that have an `outcome`, and so are no answers
        self.awaited = False  # something waits until none is owed, so they must not sit in a held poll
        self.received = 0
        self._bytes = 0
        self._owed_bytes = 0
        self._answers = Answers()
        self._known = self._answers.by_id

    def room(self, leaving: int = 0) -> int:
        """How many more messages fit, once ``leaving`` acks have been confirmed."""
        if self._bytes >= WINDOW_BYTES:
            return 0
        return max(0, self.window - self.unhandled - self.owed + leaving)

    @property
    def roomy(self) -> bool:
        """Whether it is worth asking for more."""
        return 2 * (self.unhandled + self.owed) <= self.window and 2 * self._bytes <= WINDOW_BYTES

    @property
    def acks_due(self) -> float:
        """When the queued acks have been collected for long enough."""
        return self._queues.due

    @property
    def acks_are_coming(self) -> bool:
        return self.unhandled > 0

    @property
    def _overflowing(self) -> bool:
        """Whether it holds more than a server that keeps to the window could have sent."""
        return self.unhandled > self.window or self._bytes > 2 * WINDOW_BYTES

    def recount(self, running: Envelope | None, flying: list[Ack]) -> None:
        """Work the counts out again, from the messages that are held and the acks that are unconfirmed."""
        held = [*self.envelopes] if running is None else [running, *self.envelopes]
        self.unhandled, self._bytes = len(held), sum(len(each.body) for each in held)
        for id in {id for id, ack in self._known.items() if ack is None} - {each.id for each in held}:
            del self._known[id]
        acks = [*self._queues.acks, *flying]
        self.owed, self.remarks = len(acks), sum(ack.outcome is not None for ack in acks)
        self._owed_bytes = sum(ack_weight(ack) for ack in acks if ack.body or ack.error is not None)
        self.awaited = self.awaited and self.owed > 0

    # Messages

    def accept(self, response: Response, asked: float, now: float) -> int:
        """Take in the messages of a request that began at ``asked``. Returns how many were new."""
        fresh = response.envelopes
        arrivals: dict[str, Ack | None] = dict.fromkeys([envelope.id for envelope in fresh])
        all_new = len(arrivals) == len(fresh) and self._known.keys().isdisjoint(arrivals)
        if response.extra.cursor is None:
            # This server knows no window. What does not fit stays unconfirmed, so it will come again.
            fresh = self._sift(fresh, self.window if self.room() else 0, now)
        elif self._overflowing:
            return 0  # the cursor stays, so they will come again
        else:
            self.cursor = response.extra.cursor
            if all_new:
                self._known.update(arrivals)
            else:
                fresh = self._sift(fresh, len(fresh), now)
        if self.envelopes:
            for envelope in fresh:
                envelope.body = envelope.body.copy()  # or one small envelope could pin a whole response
        size = 0
        for envelope in fresh:
            size += len(envelope.body)
            envelope.expires = None if envelope.ttl is None else asked + envelope.ttl
        self._arriving(fresh, now)
        self._bytes += size
        self.envelopes += fresh
        self.unhandled += len(fresh)
        self.received += len(fresh)
        return len(fresh)

    def _sift(self, envelopes: list[Envelope], room: int, now: float) -> list[Envelope]:
        """The new ones, as far as there is ``room``. Those that were answered before are answered again."""
        fresh: list[Envelope] = []
        for envelope in envelopes:
            if envelope.id not in self._known:
                if len(fresh) < room:
                    self._known[envelope.id] = None
                    fresh.append(envelope)
            elif (ack := self._known[envelope.id]) is not None and self.owed < 2 * self.window:
                self.owe(replace(ack, id=envelope.id), now)  # an id also carries its type on the wire
        return fresh

    def _arriving(self, fresh: list[Envelope], now: float) -> None:
        """These are about to join ``envelopes``."""

    def is_acknowledged(self, envelope: Envelope) -> bool:
        """Whether this unhandled message has had its ack, and so will not come again."""
        return False

    @property
    def head_is_acknowledged(self) -> bool:
        return bool(self.envelopes) and self.is_acknowledged(self.envelopes[0])

    def poll_answered(self) -> None:
        """No response can now repeat a message whose ack is confirmed, unless the server has lost that."""
        self._answers.trim(2 * self.window if self.cursor is None else RECENT_IDS)

    def peek(self) -> Envelope | None:
        """The next message to handle. None while too many bytes of replies wait to leave."""
        return self.envelopes[0] if self.envelopes and self._owed_bytes < WINDOW_BYTES else None

    def take(self) -> Envelope:
        """Take out what `peek` gave. It goes on to `handled`, `put_back` or `drop`."""
        return self.envelopes.popleft()

    def hand_over(self, now: float) -> Envelope:
        """Like `take`, for a message that the user's code is about to get."""
        return self.envelopes.popleft()

    def put_back(self, envelope: Envelope) -> None:
        self.envelopes.appendleft(envelope)

    def drop(self, envelope: Envelope) -> None:
        """Forget a message without answering it. If it comes again, it is new."""
        self.unhandled -= 1
        self._bytes -= len(envelope.body)
        if not self.is_acknowledged(envelope):
            self._known.pop(envelope.id, None)

    def drop_unacknowledged(self) -> None:
        while self.envelopes and not self.is_acknowledged(self.envelopes[-1]):
            self.drop(self.envelopes.pop())

    def forget_cursor(self) -> None:
        self.cursor = None

    def is_unanswered(self, id: str) -> bool:
        return id in self._known and self._known[id] is None

    def handled(self, envelope: Envelope, ack: Ack, now: float) -> bool:
        """Returns whether there may now be a request to make."""
        size = len(envelope.body)
        self.unhandled -= 1
        self._bytes -= size
        self._known[ack.id] = ack
        if self._journal is not None:
            self._journal.owed(ack)
        if self.owe(ack, now, envelope.published) or not self.unhandled:
            return True
        # Its ack takes its place in the window, so only its bytes come free.
        return 2 * self._bytes <= WINDOW_BYTES < 2 * (self._bytes + size)

    # Acks

    def restore(self, acks: list[Ack], now: float) -> None:
        """Owe what an earlier run did."""
        for ack in acks:
            self._known[ack.id] = ack
            self.owe(ack, now)

    def owe(self, ack: Ack, now: float, can_wait: bool = False) -> bool:
        """Queue an ack. Returns whether the acks may now be due sooner."""
        self.owed += 1
        if ack.body or ack.error is not None:
            self._owed_bytes += ack_weight(ack)
            if ack.outcome is not None:
                self.remarks += 1
        return self._queues.put_ack(ack, now, can_wait)

    def await_acks(self) -> None:
        """Have what is owed confirmed soon. ``awaited`` is false again once it has been."""
        self.awaited = self.owed > 0

    def confirmed(self, acks: list[Ack]) -> None:
        """The server has these acks."""
        if not acks:
            return
        replies = self._release(acks)
        if any(ack.outcome is not None for ack in replies):
            acks = [ack for ack in acks if ack.outcome is None]
            replies = [ack for ack in replies if ack.outcome is None]
        if acks:
            self._answers.confirmed(acks, replies, sum(map(ack_weight, replies)))
        if self._journal is not None:
            self._journal.confirmed(self._journaled(acks))

    def _journaled(self, confirmed: list[Ack]) -> list[Ack]:
        """Those of these acks of which the journal was told."""
        return confirmed

    def substitute(self, old: Ack, new: Ack, now: float) -> None:
        """Owe ``new`` instead of an ack that is no longer queued, and can never be sent."""
        self.owe(new, now)
        self._release([old])
        if new.outcome is None:
            self._known[new.id] = new

    def withdraw_remarks(self, now: float) -> None:
        """This server would take any remark for a refusal, which is right only for a pass."""
        for ack in self._queues.take_remarks():
            if ack.outcome == PASSED:
                self.substitute(ack, Ack(ack.id, error=ack.error), now)
            else:
                self._release([ack])

    def _release(self, acks: list[Ack]) -> list[Ack]:
        """Owe these no longer. Returns those that have a body or an error."""
        replies = [ack for ack in acks if ack.body or ack.error is not None]
        self.owed -= len(acks)
        self._owed_bytes -= sum(map(ack_weight, replies))
        if self.remarks:
            self.remarks -= len([ack for ack in replies if ack.outcome is not None])
        if not self.owed:
            self.awaited = False
        return replies


class ConfirmingInbox(Inbox):
    """For the ``simpleio`` protocol, which acknowledges a message as it arrives.

    Its sender takes that for success. So one that could well expire while it waits is acknowledged only as it
    is handed over, and no ack reaches the outbox before its message is handled: a crash would lose that.

    Invariant: the messages that have been acknowledged are ahead of all that have not. Otherwise closing,
    which runs only the former, would reorder them.
    """

    takes_replies = False
    may_fill_untended = False

    def __init__(self, queues: Queues, window: int = WINDOW, journal: Journal | None = None) -> None:
        super().__init__(queues, window, journal)
        self._unjournaled: set[str] = set()  # acknowledged, and neither handled nor confirmed yet

    @property
    def acks_due(self) -> float:
        return NOW

    @property
    def acks_are_coming(self) -> bool:
        return False

    def is_acknowledged(self, envelope: Envelope) -> bool:
        return not self.is_unanswered(envelope.id)

    def _arriving(self, fresh: list[Envelope], now: float) -> None:
        if not self.envelopes or self.is_acknowledged(self.envelopes[-1]):
            for envelope in takewhile(lambda e: e.expires is None or e.expires > now + SHORT_TTL_S, fresh):
                self._acknowledge(envelope, now)

    def hand_over(self, now: float) -> Envelope:
        envelope = self.envelopes.popleft()
        if self.is_unanswered(envelope.id):
            self._acknowledge(envelope, now)
        return envelope

    def _acknowledge(self, envelope: Envelope, now: float) -> None:
        ack = self._known[envelope.id] = Ack(envelope.id)
        self.owe(ack, now)
        if self._journal is not None:
            self._unjournaled.add(envelope.id)

    def handled(self, envelope: Envelope, ack: Ack, now: float) -> bool:
        self.unhandled -= 1
        self._bytes -= len(envelope.body)
        if self._journal is not None and ack.id in self._unjournaled:
            self._unjournaled.remove(ack.id)
            self._journal.owed(Ack(ack.id))
        return True

    def _journaled(self, confirmed: list[Ack]) -> list[Ack]:
        journaled = [ack for ack in confirmed if ack.id not in self._unjournaled]
        self._unjournaled.difference_update([ack.id for ack in confirmed])
        return journaled

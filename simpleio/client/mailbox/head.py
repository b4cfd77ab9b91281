"""Decides what becomes of the message at the head of the inbox, and when.

- One that has expired is dropped. That is `missed`, since another client may have confirmed it to its sender.
- One that no handler takes is passed, and the server keeps it. When a handler for it appears we *rewind*:
  drop what waits, let the running handler finish and every ack be confirmed, then poll with no cursor.
  We also rewind when a newer client takes our id, since it is given all that we have not answered, when
  our credentials come to name another user, and when the server has withdrawn a message that we hold.
- One whose handler raised `Retry` stays at the head until its time comes.
- A *suspect* is one that an earlier process fetched and never answered, perhaps because it was killed by it.
  The server counts the starts that it hears of, and that neither an answer nor a deferral follows.

Invariant: only the head ever runs, and one at a time, so order holds. A suspect runs only when the server
has its start and all earlier acks. Otherwise a death would go uncounted, or repeat the messages before it.
"""

from msgspec import Struct

from ...errors import Retry
from ...protocol.messages import DEFERRED, PASSED, STARTED, UNCLAIMED, Ack, Envelope, no_handler
from ..link.calls import NEVER, NOW
from .inbox import Inbox
from .passes import Interest, Passes

RETRY_FOR_S = 86_400.0  # for which a message with no ttl is retried
NOT_YET = "not handled yet"


class _Retries(Struct):
    until: float
    count: int = 0
    next_at: float = NOW


class HeadOfLine:
    """``remarks`` says whether the server reads an ack's ``outcome``."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self.passes = Passes()
        self.running: Envelope | None = None
        self.in_hand: Envelope | None = None  # what `receive` has taken, until the driver clears this
        self.attempt = 1  # of the running one
        self.answered = False  # the running one was acknowledged by its handler
        self.rewinding = False
        self.rewinds = 0  # so far
        self.expired = 0  # messages dropped so far
        self._has_unclaimed = False
        self._started: str | None = None  # the suspect whose start the server is told of
        self._retries: dict[str, _Retries] = {}  # the head's, and those of heads that a rewind dropped

    def ready_at(self) -> float:
        """When `take` will have something to do."""
        head = self._inbox.peek()
        if head is None or self.running is not None:
            return NEVER
        if head.id == self._started and self._inbox.awaited:
            return NEVER
        retries = self._retries.get(head.id)
        return NOW if retries is None else retries.next_at

    def take(self, now: float, interest: Interest, remarks: bool) -> Envelope | None:
        """The message to run now. With None it may have queued acks, and `ready_at` says when to go on."""
        if interest is not self.passes.interest:
            self.want(interest, now)
        head = self._inbox.peek()
        if head is None:
            return None
        is_taken = interest is None or head.event in interest
        is_fresh = head.expires is None or head.expires > now
        is_first_try = head.attempt == 1 and not self._retries
        if is_taken and is_fresh and is_first_try:
            self.attempt = 1
        elif self._clear_away(now, interest if remarks else None) or not self._prepare(head, now, remarks):
            return None
        self.running = self._inbox.hand_over(now)
        return head

    def take_for_receive(self, now: float, remarks: bool) -> Envelope | None:
        """The next message. Its ack is queued as it is handed over, and may still die with the process."""
        if self.passes.interest is not None:
            self.want(None, now)
        self._clear_away(now, None)
        if (head := self._inbox.peek()) is None or not self._announce(head, now, remarks):
            return None
        self._started = None
        self._retries.pop(head.id, None)
        self.in_hand = head
        return self._inbox.hand_over(now)

    def mend(self, flying: list[Ack], now: float) -> None:
        """See `ClientProtocol.mend`. A message that `receive` did not return is the next that it gives."""
        inbox, taken, self.in_hand = self._inbox, self.in_hand, None
        if taken is not None and not (inbox.envelopes and inbox.envelopes[0] is taken):
            inbox.put_back(taken)
        inbox.recount(None if self.answered else self.running, flying)
        if self.rewinding or self.passes.count:
            self.rewind(now)

    def pass_all(self, now: float) -> None:
        """Nobody takes our messages. While we sat on them, another client's refusal would wait for us."""
        self._has_unclaimed |= self._clear_away(now, frozenset(), UNCLAIMED)

    def _clear_away(self, now: float, interest: Interest, outcome: str = PASSED) -> bool:
        """Drop or pass what is not to run, from the head on. Returns whether there was any."""
        inbox = self._inbox
        before = inbox.unhandled
        while (head := inbox.peek()) is not None:
            if head.expires is not None and head.expires <= now:
                self._leave(head, now)
                self.expired += 1
                inbox.drop(inbox.take())
            elif interest is not None and head.event not in interest:
                self._pass(inbox.take(), now, outcome)
            else:
                break
        return inbox.unhandled != before

    def _pass(self, envelope: Envelope, now: float, outcome: str = PASSED) -> None:
        self._leave(envelope, now)
        self._inbox.drop(envelope)
        self._inbox.owe(Ack(envelope.id, error=no_handler(envelope.event), outcome=outcome), now)
        self.passes.add(envelope.event)

    def _prepare(self, head: Envelope, now: float, remarks: bool) -> bool:
        """Whether a message that is being retried, or is a suspect, may run now."""
        inbox = self._inbox
        retries = self._retries.get(head.id)
        if retries is not None and now >= retries.until:
            why = f"the handler still asked to retry after {RETRY_FOR_S:g} s"
            self._answer(inbox.take(), Ack(head.id, error=why), now)
            return False
        if retries is not None and now < retries.next_at:
            return False
        if not self._announce(head, now, remarks):
            return False
        self.attempt = head.attempt + (0 if retries is None else retries.count)
        return True

    def _announce(self, head: Envelope, now: float, remarks: bool) -> bool:
        """Tell the server of a suspect's start. Returns whether nothing of that is left to wait for."""
        inbox = self._inbox
        if head.attempt > 1 and remarks and self._started != head.id:
            self._started = head.id
            inbox.owe(Ack(head.id, error=NOT_YET, outcome=STARTED), now)
            inbox.await_acks()
        return not (self._started == head.id and inbox.awaited)

    def finish(self, result: Ack | Retry, now: float) -> bool:
        """The running handler has ended. Returns whether there may now be a request to make."""
        envelope, self.running = self.running, None
        assert envelope is not None
        if self.answered:
            self.answered = False
        elif isinstance(result, Retry):
            self._retry(envelope, result.after, now)
        elif result.outcome == PASSED:
            self._pass(envelope, now)
        else:
            return self._answer(envelope, result, now) or self.rewinding
        return True

    def answer_early(self, ack: Ack, now: float) -> None:
        """The running handler acknowledges its message. Only the first time counts."""
        if self.running is not None and not self.answered:
            self.answered = True
            self._answer(self.running, ack, now)

    def _answer(self, envelope: Envelope, ack: Ack, now: float) -> bool:
        self._started = None
        if self._retries:
            self._retries.pop(envelope.id, None)
        return self._inbox.handled(envelope, ack, now)

    def _retry(self, envelope: Envelope, after: float, now: float) -> None:
        self.defer(now)
        retries = self._retries.setdefault(envelope.id, _Retries(now + RETRY_FOR_S))
        if envelope.expires is not None:
            retries.until = envelope.expires
        retries.count += 1
        retries.next_at = min(now + after, retries.until)
        if self.rewinding and not self._inbox.is_acknowledged(envelope):
            self._inbox.drop(envelope)
        else:
            self._inbox.put_back(envelope)

    def _leave(self, envelope: Envelope, now: float) -> None:
        self.defer(now)
        self._retries.pop(envelope.id, None)

    def defer(self, now: float) -> None:
        """Tell the server that a death from now on is not the doing of the suspect that was started."""
        if self._started is not None:
            self._inbox.owe(Ack(self._started, error=NOT_YET, outcome=DEFERRED), now)
            self._started = None

    # Rewinding

    def want(self, interest: Interest, now: float) -> None:
        """Say what the user's code takes. If that includes something that was passed, a rewind begins."""
        if self.passes.widen(interest) or self._has_unclaimed:  # those are then run, or passed in earnest
            self.rewind(now)

    def rewind(self, now: float) -> None:
        self.rewinding, self._has_unclaimed = True, False
        if self.running is None:
            self.defer(now)
        self._inbox.drop_unacknowledged()
        self._retries = {id: each for id, each in self._retries.items() if each.until > now}

    @property
    def rewound(self) -> bool:
        """Whether all that is left of a rewind is the poll with no cursor."""
        return self.rewinding and self.running is None and not self._inbox.owed

    def end_rewind(self) -> None:
        self.rewinding = False
        self.rewinds += 1
        self._inbox.forget_cursor()

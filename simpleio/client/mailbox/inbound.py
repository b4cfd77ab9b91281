"""The way down: what to ask the server for, when the user's code may have it, and when acks must leave.

`Inbox` holds the messages, and `HeadOfLine` says what becomes of the next. This decides for both, and is the
only part that knows what a rewind, the window and the phase mean for requests.

Invariant: no message is asked for or taken in during a rewind, or once closing has begun to drain. An event
stream brings no more than its poll asked for, or a server could fill the client's memory in one response.
"""

import math

from ...errors import Error, Retry
from ...protocol.limits import WINDOW_BYTES
from ...protocol.messages import Ack, Envelope, Request, RequestAdditions, Response
from ..link.calls import NEVER, NOW
from ..link.failures import may_be_for_size
from ..link.limits import answer_limit
from ..timings import Timings
from .attempts import Attempt
from .head import HeadOfLine
from .inbox import Inbox
from .passes import Interest
from .peers import Remote
from .phases import Lifecycle, Phase
from .queues import Queues

MANY_ACKS = 500  # more leave at once, and unheld, so that their places in the window come free


class Inbound:
    def __init__(
        self, inbox: Inbox, queues: Queues, remote: Remote, lifecycle: Lifecycle, timings: Timings
    ) -> None:
        self.head = HeadOfLine(inbox)
        self.has_taker = inbox.may_fill_untended  # otherwise no message is asked for yet
        self.handlers_suspended = False  # a handler has asked to close, so no other may start before that
        self._inbox = inbox
        self._queues = queues
        self._remote = remote
        self._lifecycle = lifecycle
        self._timings = timings
        self._count = answer_limit(inbox.window)
        self._credit = self._credit_bytes = 0  # what the latest poll's event stream may still bring

    # The user's code

    def want_messages(self) -> None:
        """There is a handler now, or a call of `receive`."""
        self.has_taker = True

    def want(self, interest: Interest, now: float) -> None:
        """A handler has been added, and the user's code now takes these events."""
        self.want_messages()
        self.head.want(interest, now)

    @property
    def _accepting(self) -> bool:
        """Whether a handler may start on a message that is still to be acknowledged."""
        return self._lifecycle.started and self._lifecycle.takes_messages and not self.handlers_suspended

    @property
    def handler_running(self) -> bool:
        return self.head.running is not None

    def handlers_at(self) -> float:
        """When to call `take_for_handler`. A message that will not come again is handled in any phase."""
        if self._inbox.envelopes and (self._accepting or self._inbox.head_is_acknowledged):
            return self.head.ready_at()
        return NEVER

    def take_for_handler(self, interest: Interest, now: float) -> Envelope | None:
        """The message to run, as ``head.attempt``. With None, there may be new acks to send."""
        if self._accepting or self._inbox.head_is_acknowledged:
            return self.head.take(now, interest, self._remote.offer.remarks)
        return None

    def handled(self, result: Ack | Retry, now: float) -> bool:
        """Returns whether a lane or a `close` may now have something to do."""
        return self.head.finish(result, now) or not self._accepting

    def take_for_receive(self, now: float) -> Envelope | None:
        """Once draining has begun an ack might not leave, and then the message would come again."""
        if not self._lifecycle.takes_messages:
            if not self._inbox.head_is_acknowledged:
                return None
            self._inbox.drop_unacknowledged()  # or they would be next, if the head has expired
        return self.head.take_for_receive(now, self._remote.offer.remarks)

    def received(self, envelope: Envelope, ack: Ack, now: float) -> bool:
        """Like `handled`, for what `take_for_receive` gave."""
        return self._inbox.handled(envelope, ack, now) or not self._accepting

    @property
    def may_pass_all(self) -> bool:
        return bool(self._inbox.envelopes) and self._remote.offer.remarks and self._accepting

    # Closing

    def keeps_handlers_busy(self, now: float) -> bool:
        """Whether one runs, or a message that will not come again is to run. Closing waits for no `Retry`."""
        if self.handler_running:
            return True
        return self._inbox.head_is_acknowledged and not now < self.head.ready_at() < NEVER

    @property
    def may_come_again(self) -> int:
        """How many messages reached the user's code without the server having confirmed their acks."""
        if not self._remote.peer.answers_acks:  # it has most likely read them
            return 0
        answers = self._inbox.owed - self._inbox.remarks
        return answers + 1 if self.handler_running and not self.head.answered else answers

    # When

    @property
    def acks_awaited(self) -> bool:
        """Whether closing, a rewind, a suspect or a handler waits for our acks to be confirmed."""
        return self._inbox.awaited or self.head.rewinding or not self._lifecycle.takes_messages

    def acks_at(self) -> float:
        """When the queued acks may leave."""
        if not self._queues.acks:
            return NEVER
        return NOW if self.acks_awaited else self._inbox.acks_due

    def lone_acks_at(self) -> float:
        """Likewise when no poll is coming that they could ride with, so that they cost a request."""
        at, queues = self.acks_at(), self._queues
        if at == NEVER or self.acks_awaited:
            return at
        window_is_filling = not self._inbox.roomy or len(queues.acks) > MANY_ACKS
        if queues.acks_can_wait and self._lifecycle.phase is Phase.RUNNING and not window_is_filling:
            return max(at, queues.acks_since + self._timings.gather)
        if self._inbox.unhandled:  # making the request now would take the interpreter from the next handler
            return max(at, queues.acks_since + self._timings.linger)
        return at

    def poll_at(self, allowed: float, last_ended: float, *, even_if_full: bool) -> float:
        """When to poll, given when the link allows it, and when the last poll ended."""
        if self.head.rewound:
            return NOW
        if even_if_full or self._inbox.roomy:
            return allowed
        return max(allowed, last_ended + self._timings.full_inbox)

    def linger_until(self, last_ended: float) -> float:
        """Until when the next poll waits for quick handlers, so that their acks ride with it."""
        return last_ended + self._timings.linger if self._inbox.acks_are_coming else NOW

    def has_outdated(self, poll: Request) -> bool:
        """Whether it has a cursor that a rewind gives up, or is held for no messages when we want some."""
        if self.head.rewound:
            return True
        return bool(poll.wait) and poll.extra.window == 0 and self._inbox.roomy and self._asks_for_messages

    @property
    def _asks_for_messages(self) -> bool:
        return self.has_taker and self._lifecycle.takes_messages and not self.head.rewinding

    # Requests

    def before_request(self, is_poll: bool, now: float) -> None:
        """Make the changes that take effect with the next request."""
        if self._inbox.remarks and not self._remote.offer.remarks:
            self._inbox.withdraw_remarks(now)
        if is_poll and self.head.rewound:
            self.head.end_rewind()

    def ask(self, extra: RequestAdditions, acks: int, now: float) -> None:
        """Fill in our part of a request with this many acks, for a server that reads our additions."""
        inbox, asks = self._inbox, self._asks_for_messages
        if asks:
            extra.rewinds = self.head.rewinds
        if extra.poll:
            extra.cursor = inbox.cursor
            extra.idle = not inbox.unhandled and inbox.owed == acks
            extra.window = min(inbox.room(acks), math.ceil(self._count.at(now))) if asks else 0
            self._credit, self._credit_bytes = extra.window, WINDOW_BYTES // 2

    def spend_credit(self, event: Response) -> bool:
        """False if the event has more than its poll asked for. The last may go past the limit on bytes."""
        if event.envelopes and (len(event.envelopes) > self._credit or self._credit_bytes <= 0):
            return False
        self._credit -= len(event.envelopes)
        self._credit_bytes -= sum([len(envelope.body) for envelope in event.envelopes])
        return True

    def settle(self, attempt: Attempt, response: Response) -> None:
        """The attempt's acks are confirmed, or else queued again."""
        if attempt.was_acted_on(response):
            self._inbox.confirmed(attempt.request.acks)
        else:
            self._queues.put_back([], attempt.request.acks)
        if attempt.request.extra.window:
            self._count.passed()

    def take_in(self, attempt: Attempt, response: Response, now: float) -> int:
        """Accept the response's messages. Returns how many were new."""
        if response.extra.rewind and attempt.request.extra.rewinds == self.head.rewinds:
            self.head.rewind(now)
        if self.head.rewinding:  # they will come again, behind those that were passed
            response = Response([], response.acks, response.extra)
        return self._inbox.accept(response, attempt.started, now)

    def failed(self, attempt: Attempt, error: Error, now: float) -> None:
        """The request had left, and its response may have been too long for the link."""
        if (window := attempt.request.extra.window) and may_be_for_size(error):
            self._count.failed(window, now)

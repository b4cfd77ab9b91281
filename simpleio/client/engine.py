"""Decides which request to make when, and what its outcome means. Pure: the time is an argument."""

import math
from dataclasses import dataclass
from enum import Enum

from msgspec import Struct

from ..errors import Error, MessageTooLarge, TransportError
from ..protocol.limits import BATCH
from ..protocol.messages import Ack, Additions, Letter, Request, Response
from .inbox import Inbox
from .link import MAX_RETRY_AFTER, Link
from .pace import RELEARN, Pace
from .sender import Outgoing, Sender

NEVER = math.inf
NOW = -math.inf
GREETING = 0.5  # seconds that a server gets to answer a request which asked not to be held
LINGER = 0.002  # seconds that a poll waits for quick handlers, so that their acks ride with it
FULL = 1.0  # seconds that a poll waits for room in the inbox
SETTLE = 0.02  # seconds that a poll's acks get to arrive before more acks abort it


class Lane(Enum):
    """A connection, which carries one request at a time. Without overlap, POLL carries everything."""

    POLL = "poll"
    SEND = "send"
    ACK = "ack"

    __hash__ = object.__hash__


class Attempt(Struct, eq=False):
    lane: Lane
    request: Request
    items: list[Outgoing]
    size: int
    started: float
    round: int
    timeout: float  # of silence
    crowded: bool  # something that was ready did not fit
    nudged: bool = False


class Outcome(Struct):
    """What the threads have to tell the user about an attempt."""

    confirmed: list[Ack] = []
    refused: list[tuple[Outgoing, Error]] = []
    missed: bool = False
    error: Error | None = None


@dataclass(eq=False)
class Engine:
    client: str
    sender: Sender
    inbox: Inbox
    link: Link
    acknowledged: bool  # see Wire
    overlap: bool
    receive: bool
    poll_timeout: float

    def __post_init__(self) -> None:
        self.flying: dict[Lane, Attempt] = {}
        self.session: str | None = None  # only our server gives one
        self.closing = False  # take nothing more in, and have every ack confirmed
        self.wanted = self.acknowledged  # otherwise to arrive is to be confirmed, so wait for a taker
        self.leaving = False  # a goodbye is due
        self.withholding = False  # send acks, but no more messages
        self.gone = False  # make no more requests
        self._pauses = 0  # answers in a row which said that our last batch is still running
        self._pace = Pace(self.poll_timeout)
        self._queue = self.sender.queue
        self._offered = False
        self._greeted = not self.acknowledged
        self._budget = BATCH
        self._refused_at = NOW  # when a 413 last shrank the budget
        self._acks_first = True
        self._polled = NOW  # when the last poll ended
        self._poll_paused = NOW
        self._send_paused = NOW

    @property
    def overlapping(self) -> bool:
        return (self._offered and self.overlap) or not self.acknowledged

    @property
    def _takes_more(self) -> bool:
        return self.wanted and not self.closing

    # When to act

    def ready_at(self, lane: Lane) -> float:
        """When ``lane`` should begin its next request."""
        if lane in self.flying or self.gone:
            return NEVER
        if self.leaving:
            return NOW if lane is (Lane.SEND if self.overlapping else Lane.POLL) else NEVER
        if not self.overlapping:
            if lane is not Lane.POLL or self.flying:
                return NEVER
            at = min(self._poll_at(), self._messages_at(), max(self._acks_at(), self._linger_until()))
        elif lane is Lane.POLL:
            at = max(self._poll_at(), self._linger_until())
        elif lane is Lane.SEND:
            at = self._messages_at()
        elif Lane.POLL in self.flying:
            at = min(self._acks_at(), self._nudge_at())
        else:  # the poll takes the acks, unless it is kept waiting
            at = self._acks_at() if self.closing or self._poll_at() > self._polled + LINGER else NEVER
        return max(at, self.link.retry_at)

    def abort_at(self) -> float:
        """When the held poll should make way for another request."""
        poll = self.flying.get(Lane.POLL)
        if poll is None or poll.items or poll.request.extra.bye:
            return NEVER
        request = poll.request
        if self.leaving:
            return NOW
        may_be_held = request.wait or (not self.acknowledged and self.session is None)
        if may_be_held and self.closing and request.acks:
            return NOW
        if request.wait and request.extra.window == 0 and self.inbox.roomy and self._takes_more:
            return NOW
        if self.overlapping or (self.session is not None and not request.wait):
            return NEVER
        if not self._greeted:
            return max(self.sender.ready_at(), poll.started + GREETING)
        settled = poll.started + SETTLE + 5e-5 * len(request.acks)
        if poll.crowded:  # the same acks would lead the next batch, so only messages gain by it
            return max(self._messages_at(), settled)
        return min(self._messages_at(), max(self._acks_at(), settled))

    def _messages_at(self) -> float:
        return (
            max(self.sender.ready_at(), self._send_paused)
            if self._greeted and not self.withholding
            else NEVER
        )

    def _acks_at(self) -> float:
        if not self._queue.acks:
            return NEVER
        return NOW if self.inbox.ack_on_arrival else self._queue.due

    def _poll_at(self) -> float:
        at = max(self._pace.next_poll, self._poll_paused)
        releases = not self.acknowledged and self.session is None and self.flying  # see _nudge_at
        return at if self.inbox.roomy or releases else max(at, self._polled + FULL)

    def _linger_until(self) -> float:
        return self._polled + LINGER if self.inbox.unhandled and not self.inbox.ack_on_arrival else NOW

    def _nudge_at(self) -> float:
        """The original ``simpleio`` server holds each request until the next. A second one gets an answer."""
        poll = self.flying[Lane.POLL]
        if self.acknowledged or self.session or poll.nudged or not self.link.doubtful or len(self.flying) > 1:
            return NEVER
        return poll.started + GREETING

    # Requests

    def begin(self, lane: Lane, now: float) -> Attempt:
        """Make the request that `ready_at` says is due."""
        polls = lane is Lane.POLL
        with_messages = lane is Lane.SEND or not self.overlapping
        with_acks = lane is Lane.ACK or (polls and not (self.closing and self.overlapping))
        items, acks, size, crowded = self._batch(
            with_messages and not self.leaving and self._messages_at() <= now,
            with_acks and self._acks_at() <= now,
            now,
        )
        extra = Additions(stream=self.sender.stream, receive=self.receive, bye=self.leaving)
        if self._offered:
            extra.session = self.session
            extra.floor = self.sender.floor
            extra.poll = polls
            if polls:
                extra.cursor = self.inbox.cursor
                extra.window = self.inbox.room(len(acks))
        if not self.wanted or (polls and self.closing and self._offered):
            extra.window = 0
        if not polls and self.session is None:
            self._pace.reset()  # this request may release the poll, and need the next to release it
            if Lane.POLL in self.flying:
                self.flying[Lane.POLL].nudged = True
        hurried = self.link.doubtful or crowded or self.leaving or len(acks) > 500 or (self.closing and acks)
        wait = 0 if hurried or (self._offered and not polls) else self._pace.hold(now)
        letters = [Letter(item.id, item.json, item.event) for item in items]
        timeout = self.poll_timeout
        if items and (self.acknowledged or self.session):
            timeout = min(timeout, self.sender.patience(items[0]))
        request = Request(self.client, letters, acks, extra, wait)
        attempt = self.flying[lane] = Attempt(
            lane, request, items, size, now, self.link.round, timeout, crowded
        )
        return attempt

    def _batch(self, messages: bool, acks: bool, now: float) -> tuple[list[Outgoing], list[Ack], int, bool]:
        """When both kinds wait and do not fit together, they take turns to go first."""
        taken: list[Ack] = []
        items: list[Outgoing] = []
        size = 0
        if acks and (self._acks_first or not messages):
            taken, size = self._queue.take_acks(self._budget, True)
        if messages:
            budget = self._budget - size
            if self._pauses and self._queue.messages:  # one message is enough to ask with
                budget = min(budget, self._queue.messages[0].size)
            items, more = self.sender.take(budget, not taken, not self.acknowledged, now)
            size += more
        if acks and not taken:
            taken, more = self._queue.take_acks(self._budget - size, not items)
            size += more
        crowded = bool((acks and self._queue.acks) or (messages and self._queue.messages))
        if crowded and acks and messages:
            self._acks_first = not self._acks_first
        return items, taken, size, crowded

    # Outcomes. Those of an attempt that was aborted meanwhile count for nothing.

    def succeeded(self, attempt: Attempt, response: Response, now: float) -> Outcome:
        if not self._land(attempt, now):
            return Outcome()
        request, advice = attempt.request, response.extra
        self.link.succeed()
        self._greeted = True
        self._offered = advice.overlap
        outcome = Outcome(self.sender.confirm(response.acks))
        unconfirmed = self.sender.unsettled(attempt.items)
        heard = advice.session == request.extra.session  # a request in another session is not acted on
        if heard:
            self.inbox.confirmed(request.acks)
        else:
            self._queue.put_back([], request.acks)
            if self.session == request.extra.session:
                self.session = advice.session
        if unconfirmed and heard and advice.session is None:
            self.sender.await_acks(unconfirmed, attempt.started)
        else:
            self.sender.put_back(unconfirmed)
            for item in unconfirmed if outcome.confirmed else ():
                item.overdue = 0
        if self.session is not None:
            self.sender.rewind()
        arrived = 0
        if self.receive and not self.closing:
            arrived = self.inbox.accept(response, now)
            outcome.missed = advice.missed
        pause = min(advice.pause, MAX_RETRY_AFTER)
        if unconfirmed and heard and not outcome.confirmed:
            self._send_paused = now + (pause or (0.1 if advice.session else 0)) * min(1 + self._pauses, 4)
            self._pauses += bool(pause)
        elif outcome.confirmed:
            self._pauses = 0
            if self._budget < BATCH and now > self._refused_at + RELEARN:
                self._budget = BATCH
        if attempt.lane is Lane.POLL:
            self._poll_paused = now + pause if pause else NOW
            # Our server says so when it cannot hold a poll, and a short `hold` is its owner's choice.
            held = advice.session is not None and now - attempt.started > 0.01
            self._pace.answered(
                attempt.started, now, bool(arrived or attempt.items or held or attempt.nudged)
            )
        if request.extra.bye:
            self.session = None
        return outcome

    def failed(self, attempt: Attempt, error: Error, now: float, *, left: bool = True) -> Outcome:
        """``left`` is false if it is certain that no byte reached the server."""
        if not self._land(attempt, now):
            return Outcome()
        acks = attempt.request.acks
        outcome = Outcome(error=error)
        if isinstance(error, TransportError) and error.status == 413 and (attempt.items or acks):
            self.link.last_error = error
            if len(attempt.items) + len(acks) > 1:
                self._budget, self._refused_at = attempt.size // 2, now
            elif attempt.items:
                refusal = MessageTooLarge(f"the message was refused for its size: {error}")
                outcome.refused = [(item, refusal) for item in self.sender.remove(attempt.items)]
            elif acks[0].body:
                self.inbox.confirmed(acks)
                self.inbox.owe(Ack(acks[0].id, error="the handler did run, but its reply is too large"), now)
                acks = []
            else:
                self.link.fail(error, attempt.round, now)
        else:
            self.link.fail(error, attempt.round, now)
            if attempt.lane is Lane.POLL and attempt.request.wait and not attempt.items:
                self._pace.cut(now - attempt.started, now)
        self.sender.put_back(attempt.items, left=left)
        self._queue.put_back([], acks)
        return outcome

    def timed_out(self, attempt: Attempt, error: Error, now: float) -> Outcome:
        """Silence. An ack that is merely overdue is no failure: the handler may be slow."""
        if attempt.timeout >= self.poll_timeout:
            return self.failed(attempt, error, now)
        self.abort(attempt, now, overdue=True)
        return Outcome()

    def abort(self, attempt: Attempt, now: float, *, overdue: bool = False) -> None:
        """Give a request up, with no backoff."""
        if self._land(attempt, now):
            self._greeted = self._greeted or now >= attempt.started + GREETING
            self.sender.put_back(attempt.items, overdue=overdue)
            self._queue.put_back([], attempt.request.acks)

    def hurry(self) -> None:
        """Drop every delay that is ours to drop."""
        self.link.retry_now()
        self._pace.reset()
        self._poll_paused = self._polled = NOW

    def _land(self, attempt: Attempt, now: float) -> bool:
        if self.flying.get(attempt.lane) is not attempt:
            return False
        del self.flying[attempt.lane]
        if attempt.lane is Lane.POLL:
            self._polled = now
        if attempt.request.extra.bye:
            self.leaving, self.gone = False, True
        return True

"""Decides which request to make when, and what its outcome means. Pure: the time is an argument."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from msgspec import Struct

from ..errors import Error, MessageTooLarge, TransportError
from ..protocol.messages import Ack, Envelope, Request, RequestAdditions, Response
from . import content_filter
from .batch_size import BatchSize
from .inbox import Inbox
from .link import MAX_RETRY_AFTER, Link
from .pace import Pace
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

    @property
    def has_bodies(self) -> bool:
        """Whether it carries anything that the user wrote: a message, a reply or a handler's error."""
        return bool(self.items) or any(ack.body or ack.error for ack in self.request.acks)

    @property
    def timed(self) -> bool:
        """Whether its duration tells of the link. A poll's tells only how long it was held."""
        return bool(self.items) or not self.request.wait

    def ids(self) -> Iterator[str]:
        yield from (ack.id for ack in self.request.acks)
        yield from (item.id for item in self.items)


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
    has_acks: bool  # see Wire
    overlap: bool
    receive: bool
    poll_timeout: float

    def __post_init__(self) -> None:
        self.flying: dict[Lane, Attempt] = {}
        self.session: str | None = None  # only our server gives one
        self.closing = False  # take nothing more in, and have every ack confirmed
        self.wanted = self.has_acks  # otherwise to arrive is to be confirmed, so wait for a taker
        self.leaving = False  # a goodbye is due
        self.withholding = False  # send acks, but no more messages
        self.gone = False  # make no more requests
        self._pauses = 0  # answers in a row which said that our last batch is still running
        self._pace = Pace(self.poll_timeout)
        self._queue = self.sender.queue
        self._offered = False
        self._greeted = not self.has_acks
        self._batch_size = BatchSize(min(self.sender.ack_timeout, self.poll_timeout))
        self._filter = content_filter.ContentFilter()
        self._acks_first = True
        self._polled = NOW  # when the last poll ended
        self._poll_paused = NOW
        self._send_paused = NOW

    @property
    def overlapping(self) -> bool:
        return (self._offered and self.overlap) or not self.has_acks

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
        if request.probe:  # what waits to be sent waits for its answer
            return NEVER
        may_be_held = request.wait or (not self.has_acks and self.session is None)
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
        releases = not self.has_acks and self.session is None and self.flying  # see _nudge_at
        return at if self.inbox.roomy or releases else max(at, self._polled + FULL)

    def _linger_until(self) -> float:
        return self._polled + LINGER if self.inbox.unhandled and not self.inbox.ack_on_arrival else NOW

    def _nudge_at(self) -> float:
        """The original ``simpleio`` server holds each request until the next. A second one gets an answer."""
        poll = self.flying[Lane.POLL]
        if self.has_acks or self.session or poll.nudged or not self.link.doubtful or len(self.flying) > 1:
            return NEVER
        return poll.started + GREETING

    # Requests

    def begin(self, lane: Lane, now: float) -> Attempt:
        """Make the request that `ready_at` says is due."""
        polls = lane is Lane.POLL
        with_messages = lane is Lane.SEND or not self.overlapping
        with_acks = lane is Lane.ACK or (polls and not (self.closing and self.overlapping))
        messages_due = with_messages and not self.leaving and self._messages_at() <= now
        acks_due = with_acks and self._acks_at() <= now
        probe = self._filter.probe_due and (messages_due or acks_due) and not self.leaving
        items, acks, size, crowded = self._batch(messages_due and not probe, acks_due and not probe, now)
        extra = RequestAdditions(stream=self.sender.stream, receive=self.receive, bye=self.leaving)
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
        wait = 0 if hurried or probe or (self._offered and not polls) else self._pace.hold(now)
        envelopes = [Envelope(item.id, item.json, item.event) for item in items]
        timeout = self.poll_timeout
        if items and (self.has_acks or self.session):
            timeout = min(timeout, self.sender.patience(items[0]))
        timeout = self._batch_size.timeout(size, timeout)
        request = Request(self.client, envelopes, acks, extra, wait, probe=probe)
        attempt = self.flying[lane] = Attempt(
            lane, request, items, size, now, self.link.round, timeout, crowded
        )
        return attempt

    def _batch(self, messages: bool, acks: bool, now: float) -> tuple[list[Outgoing], list[Ack], int, bool]:
        """When both kinds wait and do not fit together, they take turns to go first."""
        taken: list[Ack] = []
        items: list[Outgoing] = []
        size = 0
        most = min(self._batch_size.budget(now), self._filter.budget)
        if acks and (self._acks_first or not messages):
            taken, size = self._queue.take_acks(most, True)
        if messages:
            budget = most - size
            if self._pauses and self._queue.messages:  # one message is enough to ask with
                budget = min(budget, self._queue.messages[0].size)
            items, more = self.sender.take(budget, not taken, not self.has_acks, now)
            size += more
        if acks and not taken:
            taken, more = self._queue.take_acks(most - size, not items)
            size += more
        crowded = bool((acks and self._queue.acks) or (messages and self._queue.messages))
        if crowded and acks and messages:
            self._acks_first = not self._acks_first
        return items, taken, size, crowded

    # Outcomes. Those of an attempt that was aborted meanwhile count for nothing.

    def succeeded(self, attempt: Attempt, response: Response, now: float) -> Outcome:
        if not self._land(attempt, now):
            return Outcome()
        request, answer = attempt.request, response.extra
        self.link.succeed()
        self._learn_from_answer(attempt, now)
        self._greeted = True
        self._offered = answer.overlap
        outcome = Outcome(self.sender.confirm(response.acks))
        unconfirmed = self.sender.unsettled(attempt.items)
        heard = answer.session == request.extra.session  # a request in another session is not acted on
        if heard:
            self.inbox.confirmed(request.acks)
        else:
            self._queue.put_back([], request.acks)
            if self.session == request.extra.session:
                self.session = answer.session
        if unconfirmed and heard and answer.session is None:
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
            outcome.missed = answer.missed
        pause = min(answer.pause, MAX_RETRY_AFTER)
        if unconfirmed and heard and not outcome.confirmed:
            self._send_paused = now + (pause or (0.1 if answer.session else 0)) * min(1 + self._pauses, 4)
            self._pauses += bool(pause)
        elif outcome.confirmed:
            self._pauses = 0
        if attempt.lane is Lane.POLL:
            self._poll_paused = now + pause if pause else NOW
            # Our server says so when it cannot hold a poll, and a short `hold` is its owner's choice.
            held = answer.session is not None and now - attempt.started > 0.01
            self._pace.answered(
                attempt.started, now, bool(arrived or attempt.items or held or attempt.nudged)
            )
        if request.extra.bye:
            self.session = None
        return outcome

    def _learn_from_answer(self, attempt: Attempt, now: float) -> None:
        if attempt.timed:
            self._batch_size.answered(attempt.size, now - attempt.started)
        if attempt.request.probe:
            self._filter.probe_passed()
        elif attempt.has_bodies:
            self._filter.passed(attempt.ids())

    def failed(self, attempt: Attempt, error: Error, now: float, *, left: bool = True) -> Outcome:
        """``left`` is false if it is certain that no byte reached the server."""
        if not self._land(attempt, now):
            return Outcome()
        status = error.status if isinstance(error, TransportError) else None
        count = len(attempt.items) + len(attempt.request.acks)
        self.link.last_error = error
        if status == 413 and count > 1:
            self._batch_size.too_large(attempt.size, now)
        elif status == 413 and (attempt.items or (count and attempt.request.acks[0].body)):
            refusal = MessageTooLarge(f"the message was refused for its size: {error}")
            return self._give_up(attempt, error, refusal, "its reply is too large", now)
        elif status in content_filter.STATUSES and self._filtered_out(attempt):
            blocked = TransportError(f"the message was refused for its content: {error}", status)
            return self._give_up(attempt, error, blocked, "its reply was refused for its content", now)
        else:
            self.link.fail(error, attempt.round, now)
            if left:
                self._batch_size.unanswered(attempt.size, now - attempt.started)
            if attempt.lane is Lane.POLL and attempt.request.wait and not attempt.items:
                self._pace.cut(now - attempt.started, now)
        self.sender.put_back(attempt.items, left=left)
        self._queue.put_back([], attempt.request.acks)
        return Outcome(error=error)

    def _filtered_out(self, attempt: Attempt) -> bool:
        """Note a refusal. Returns whether it shows that the attempt's one body will never pass."""
        if attempt.has_bodies:
            return self._filter.refused(list(attempt.ids()), attempt.size)
        self._filter.empty_refused()
        return False

    def _give_up(self, attempt: Attempt, error: Error, refusal: Error, excuse: str, now: float) -> Outcome:
        """Fail a lone message with ``refusal``, or send ``excuse`` in place of a lone reply."""
        self.inbox.confirmed(attempt.request.acks)
        for ack in attempt.request.acks:
            self.inbox.owe(Ack(ack.id, error=f"the handler did run, but {excuse}"), now)
        return Outcome(refused=[(item, refusal) for item in self.sender.remove(attempt.items)], error=error)

    def timed_out(self, attempt: Attempt, error: Error, now: float) -> Outcome:
        """Silence. An ack that is merely overdue is no failure: the handler may be slow."""
        if attempt.timeout >= self.poll_timeout:
            return self.failed(attempt, error, now)
        if self.flying.get(attempt.lane) is attempt:
            self._batch_size.unanswered(attempt.size, now - attempt.started)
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

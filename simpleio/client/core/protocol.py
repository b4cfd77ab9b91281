"""The client's side of the conversation: which request to make when, and what its outcome means.

Any request or response can be lost, late or repeated, so nothing is forgotten on the strength of having been
sent. Invariant: each unsettled message and each unconfirmed ack is in exactly one place: in its queue, in an
attempt that is in flight or, for a message, waiting for a late ack. However an attempt ends, what it did not
settle goes back. Otherwise a message would be stranded, with its sender waiting for ever.

A driver does this, under one lock if it has threads:

- When `ready_at` has come for a lane, it calls `begin` and makes that request. It reports the end with
  `succeeded`, `failed` or `timed_out`. When `abort_at` has come, it calls `abort` on the poll.
- If the request ``accepts_stream`` and gets one, it reports each event with `streamed`, and a clean end with
  `stream_ended`. It stops reading once the attempt is no longer in ``flying``.
- It gives new messages to ``sender``, and has that `expire` them before each `begin`. If it `has_unsendable`
  messages then, it calls `refuse_unsendable`.
- When `handlers_at` has come, it calls `take_for_handler`, and reports that handler's end with `handled`.
  It calls `want` when a handler is added. Without handlers it calls `take_for_receive`, then `received`.
- It calls `close`, and then `advance` after every change until that returns None, and then `give_up`.

Every call may change the times, so the driver then asks for them again.
"""

import math
from dataclasses import dataclass, replace

from ...errors import Error, ProtocolError, Retry
from ...protocol.limits import WINDOW
from ...protocol.messages import Ack, Envelope, Request, RequestAdditions, Response
from . import peers
from .answers import Journal
from .attempts import Attempt, Lane, Outcome
from .backoff import Backoff
from .batches import Batch, Batcher, Refusal
from .event_streams import EventStream, StreamTrust
from .handling import Handling
from .inbox import Inbox
from .pace import Pace
from .passes import Interest
from .phases import Event, ExitPatience, Lifecycle, Phase, Progress, Wait
from .queues import Outgoing, Queues
from .retry import MAX_RETRY_AFTER, RetryState
from .sender import Sender

NEVER = math.inf
NOW = -math.inf
GREETING = 0.5  # seconds that a server gets to answer a request which asked not to be held
LINGER = 0.002  # seconds that a poll waits for quick handlers, so that their acks ride with it
GATHER = 1.0  # seconds that acks which nobody waits for may wait for others, beside a stream
FULL = 1.0  # seconds that a poll waits for room in the inbox
SETTLE = 0.02  # seconds that a poll's acks get to arrive before more acks abort it
SETTLE_EACH = 5e-5  # seconds more for each of those acks
MANY_ACKS = 500  # with more, a request asks not to be held, so that their places in the window come free
HELD = 0.01  # seconds after which our server's answer to a poll counts as held
RESEND = 0.1  # seconds before messages that our server left unconfirmed go again, unless it names a pause


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that the rules depend on. Most are arguments of ``Client``."""

    has_acks: bool  # see `Wire`
    overlap: bool
    receive: bool
    poll_timeout: float
    ack_timeout: float
    backoff: Backoff
    disconnected_after: int
    stream: bool = False
    window: int = WINDOW
    chosen: bool = False  # the client's id will be used again, by its next run


class ClientProtocol:
    """All of one client's protocol state. Each part changes only through its own methods."""

    def __init__(
        self,
        settings: Settings,
        client: str,
        run: str,
        stream: str,
        collect: float = 0,
        journal: Journal | None = None,
    ) -> None:
        """``run`` and ``stream`` are random tokens. With an outbox, ``journal`` gets the acks to keep."""
        self._settings = settings
        self._client = client
        self._run = run
        self.lifecycle = Lifecycle()
        self.peer = peers.presume(settings.has_acks)
        self.offer = peers.Offer(headers=None if settings.has_acks else False)
        self.queues = Queues(collect)
        self.sender = Sender(self.queues, stream, settings.ack_timeout)
        self.inbox = Inbox(self.queues, not settings.has_acks, settings.window, journal)
        self.handling = Handling(self.inbox)
        self.retry = RetryState(settings.backoff, settings.disconnected_after)
        self.flying: dict[Lane, Attempt] = {}
        self.started = False  # between `start` and `stop`
        # Where to arrive is to be confirmed, we ask for no message until somebody is there to take it.
        self.has_taker = settings.has_acks
        self._handlers_suspended = False
        self._pace = Pace(settings.poll_timeout)
        self._stream_trust = StreamTrust()
        self._events: EventStream | None = None  # while the poll in flight is one that asked for a stream
        patience = min(settings.ack_timeout, settings.poll_timeout)
        self._batcher = Batcher(self.queues, patience, consecutive=not settings.has_acks)
        self._pauses = 0  # answers in a row which said that our last batch is still running
        self._poll_nudged = False  # another request has gone out that may end the latest poll
        self._polled = NOW  # when the last poll ended
        self._poll_paused = NOW
        self._send_paused = NOW

    @property
    def phase(self) -> Phase:
        return self.lifecycle.phase

    # Starting and stopping

    def start(self) -> None:
        self.started = True
        self._handlers_suspended = False

    def stop(self) -> None:
        """The driver has aborted what was in flight. The queues are kept, and `start` resumes."""
        self.started = False
        self.retry.stop()
        self.hurry()

    def hurry(self) -> None:
        """Drop every delay that is ours to drop."""
        self.retry.retry_now()
        self._pace.reset()
        self._poll_paused = self._polled = NOW

    # Receiving

    def want_messages(self) -> None:
        """There is a handler now, or a call of `receive`."""
        self.has_taker = True

    def suspend_handlers(self) -> None:
        """A handler has asked to close, so no other may start before closing does."""
        self._handlers_suspended = True

    @property
    def accepting(self) -> bool:
        """Whether a handler may start on a message that is still to be acknowledged."""
        return self.started and self.lifecycle.takes_messages and not self._handlers_suspended

    @property
    def handler_running(self) -> bool:
        return self.handling.running is not None

    def want(self, interest: Interest, now: float) -> None:
        """A handler has been added, and the user's code now takes these events."""
        self.want_messages()
        self.handling.want(interest, now)

    def handlers_at(self) -> float:
        """When to call `take_for_handler`.

        A message that was confirmed as it arrived will not come again, so it is handled in any phase.
        """
        if self.inbox.envelopes and (self.inbox.ack_on_arrival or self.accepting):
            return self.handling.ready_at()
        return NEVER

    def take_for_handler(self, interest: Interest, now: float) -> Envelope | None:
        """The message to run, as ``handling.attempt``. With None, there may be new acks to send."""
        if self.accepting or self.inbox.ack_on_arrival:
            return self.handling.take(now, interest, self.offer.remarks)
        return None

    def handled(self, result: Ack | Retry, now: float) -> bool:
        """Returns whether a lane or a `close` may now have something to do."""
        return self.handling.finish(result, now) or not self.accepting

    def take_for_receive(self, now: float) -> Envelope | None:
        """Once draining has begun an ack might not leave, and then the message would come again."""
        if self.lifecycle.takes_messages or self.inbox.ack_on_arrival:
            return self.handling.take_for_receive(now)
        return None

    def received(self, envelope: Envelope, ack: Ack, now: float) -> bool:
        """Like `handled`, for what `take_for_receive` gave."""
        return self.inbox.handled(envelope, ack, now) or not self.accepting

    # Closing: see `phases`

    def close(self, timeout: float, now: float) -> None:
        self.lifecycle.close(timeout, now)
        self.handling.defer(now)
        self.queues.collect_for(0)
        self.queues.hurry()
        self.retry.retry_now()

    def halt(self) -> None:
        """Take nothing more in, although `close` has not been called yet."""
        self.lifecycle.move(Event.HALT)

    def advance(self, now: float, *, handlers_can_run: bool, outbox_erased: bool = True) -> Wait | None:
        """Go on closing. Returns what to wait for, or None once the phase is CLOSED."""
        confirmed_unhandled = self.inbox.ack_on_arrival and bool(self.inbox.envelopes)
        if confirmed_unhandled and now < self.handling.ready_at() < NEVER:  # closing waits for no `Retry`
            confirmed_unhandled = False
        progress = Progress(
            started=self.started,
            messages_pending=bool(self.sender.pending),
            handlers_busy=handlers_can_run and (self.handler_running or confirmed_unhandled),
            acks_owed=self.inbox.owed > 0,
            acks_get_answered=self.peer.answers_acks,
            session_alive=self.peer.session is not None and not self.retry.doubtful,
            outbox_erased=outbox_erased,
        )
        wait = self.lifecycle.advance(progress, now)
        if self.phase is Phase.DRAINING:  # a suspect may have been started while flushing
            self.handling.defer(now)
        return wait

    def give_up(self) -> list[Outgoing]:
        """Be closed, from any phase. Returns the messages that are left unconfirmed."""
        self.lifecycle.move(Event.END)
        return self.sender.remove(list(self.sender.pending.values()))

    @property
    def may_come_again(self) -> int:
        """How many messages reached the user's code without the server having confirmed their acks."""
        if not self.peer.answers_acks:  # it has most likely read them
            return 0
        answers = self.inbox.owed - self.inbox.remarks
        return answers + 1 if self.handler_running and not self.handling.answered else answers

    def prepare_to_exit(self, deadline: float, now: float) -> ExitPatience:
        self.handling.defer(now)
        self.queues.hurry()
        self.retry.retry_now()
        return ExitPatience(self.sender.next_seq, self.sender.confirmed, now, deadline)

    def delays_exit(self, patience: ExitPatience, now: float) -> bool:
        """Whether a process that is ending should wait longer before it closes this client."""
        failing = self.retry.failures > 0
        acks_stuck = failing and self.inbox.owed > 0
        unfinished = self.sender.floor < patience.target or acks_stuck
        return self.started and unfinished and patience.lasts(self.sender.confirmed, failing, now)

    # When to act

    def ready_at(self, lane: Lane) -> float:
        """When ``lane`` should begin its next request."""
        if lane in self.flying or self.lifecycle.closed:
            return NEVER
        if self.lifecycle.goodbye_due:
            carrier = Lane.SEND if self.peer.overlapping else Lane.POLL
            return NOW if lane is carrier else NEVER
        at = self._overlapped_at(lane) if self.peer.overlapping else self._alone_at(lane)
        return max(at, self.retry.retry_at)

    def _alone_at(self, lane: Lane) -> float:
        if lane is not Lane.POLL or self.flying:
            return NEVER
        return min(self._poll_at(), self._messages_at(), max(self._acks_at(), self._linger_until()))

    def _overlapped_at(self, lane: Lane) -> float:
        if lane is Lane.POLL:
            return max(self._poll_at(), self._linger_until())
        if lane is Lane.SEND:
            return self._messages_at()
        if self._events is not None:
            return self._acks_beside_stream_at()
        if Lane.POLL in self.flying:
            return min(self._acks_at(), self._nudge_at())
        poll_takes_acks = not self._acks_awaited and self._poll_at() <= self._polled + LINGER
        return NEVER if poll_takes_acks else self._acks_at()

    def abort_at(self) -> float:
        """When the held poll should make way for another request."""
        poll = self.flying.get(Lane.POLL)
        if poll is None:
            return NEVER
        request, peer = poll.request, self.peer
        if poll.items or request.extra.bye:
            return NEVER
        if self.lifecycle.goodbye_due:
            return NOW
        if request.probe:  # what waits to be sent waits for its answer
            return NEVER
        if self._holds_up_acks(request) or self._window_has_opened(request) or self._is_outdated(request):
            return NOW
        if self._events is not None:
            return self._events.late_at
        answer_is_coming = peer.honours_wait and not request.wait
        if peer.overlapping or answer_is_coming:
            return NEVER
        if not peer.greeted:
            return max(self.sender.ready_at(), poll.started + GREETING)
        settled = poll.started + SETTLE + SETTLE_EACH * len(request.acks)
        if poll.crowded:  # the same acks would lead the next batch, so only messages gain by it
            return max(self._messages_at(), settled)
        return min(self._messages_at(), max(self._acks_at(), settled))

    @property
    def _acks_awaited(self) -> bool:
        """Whether closing, a rewind, a suspect or a handler waits for our acks to be confirmed."""
        return self.inbox.awaited or self.handling.rewinding or not self.lifecycle.takes_messages

    @property
    def _asks_for_messages(self) -> bool:
        return self.has_taker and self.lifecycle.takes_messages and not self.handling.rewinding

    def _is_outdated(self, poll: Request) -> bool:
        """It has a cursor that a rewind gives up, or is held in a stream that we have left."""
        left_behind = poll.extra.stream != self.sender.streams.current and bool(poll.wait)
        return left_behind or self.handling.rewound

    def _holds_up_acks(self, poll: Request) -> bool:
        """Its acks count as confirmed only when it is answered, and that may take the whole hold."""
        if not (poll.acks and self._acks_awaited):
            return False
        return bool(poll.wait) or self.peer.holds_every_request

    def _window_has_opened(self, poll: Request) -> bool:
        """It is held and asked for no messages, but now we want some."""
        if not poll.wait or poll.extra.window != 0:
            return False
        return self.inbox.roomy and self._asks_for_messages

    def _messages_at(self) -> float:
        if self.offer.headers is None and self.sender.needing_headers:
            return NEVER  # the server might run them without their headers
        if self.peer.greeted and self.lifecycle.sends_messages:
            return max(self.sender.ready_at(), self._send_paused)
        return NEVER

    def _acks_at(self) -> float:
        if not self.queues.acks:
            return NEVER
        return NOW if self.inbox.ack_on_arrival or self._acks_awaited else self.queues.due

    def _acks_beside_stream_at(self) -> float:
        """No poll is coming that they could ride with, so each request for them is an extra one."""
        at, queues = self._acks_at(), self.queues
        if at == NEVER or self._acks_awaited:
            return at
        window_is_filling = not self.inbox.roomy or len(queues.acks) > MANY_ACKS
        if queues.acks_can_wait and self.phase is Phase.RUNNING and not window_is_filling:
            return max(at, queues.acks_since + GATHER)
        if self.inbox.unhandled:  # making the request now would take the interpreter from the next handler
            return max(at, queues.acks_since + LINGER)
        return at

    def _poll_at(self) -> float:
        if self.handling.rewound:
            return NOW
        at = max(self._pace.next_poll, self._poll_paused)
        releases_another = self.peer.holds_every_request and bool(self.flying)
        if self.inbox.roomy or releases_another:
            return at
        return max(at, self._polled + FULL)

    def _linger_until(self) -> float:
        acks_are_coming = self.inbox.unhandled > 0 and not self.inbox.ack_on_arrival
        return self._polled + LINGER if acks_are_coming else NOW

    def _nudge_at(self) -> float:
        """When to send a second request, only so that the first is answered and shows us connected."""
        if not (self.peer.holds_every_request and self.retry.doubtful):
            return NEVER
        if self._poll_nudged or len(self.flying) > 1:
            return NEVER
        return self.flying[Lane.POLL].started + GREETING

    # Requests

    @property
    def has_unsendable(self) -> bool:
        """Whether messages need their headers, and the server is known not to take any."""
        return self.offer.headers is False and bool(self.sender.needing_headers)

    def refuse_unsendable(self) -> list[tuple[Outgoing, Error]]:
        why = "the message has headers, which the server cannot take: it needs this version and protocol lpio"
        return [
            (item, ProtocolError(why)) for item in self.sender.remove_in_order(self.sender.needing_headers)
        ]

    def begin(self, lane: Lane, now: float) -> Attempt:
        """Make the request that `ready_at` says is due."""
        self._catch_up(lane, now)
        batch = self._take_batch(lane, now)
        if lane is Lane.POLL:
            self._poll_nudged = False
        elif not self.peer.honours_wait:
            self._pace.reset()  # this request may release the poll, and need the next to release it
            self._poll_nudged = True
        envelopes = self.offer.envelopes(batch.items)
        extra = self._additions(lane, batch)
        may_stream = bool(extra.window) and self._may_stream(now)  # only a poll has a window
        wait = self._pace.hold(now) if self._may_be_held(lane, batch, may_stream) else 0
        request = Request(self._client, envelopes, batch.acks, extra, wait, probe=batch.probe)
        request.accepts_stream = may_stream and wait > 0
        attempt = self.flying[lane] = Attempt(
            lane, request, batch.items, batch.size, now, self.retry.round, self._timeout(batch), batch.crowded
        )
        if request.accepts_stream:
            self._events = EventStream(attempt)
        return attempt

    def _catch_up(self, lane: Lane, now: float) -> None:
        """Make the changes that take effect with the next request."""
        if self.inbox.remarks and not self.offer.remarks:
            self.inbox.withdraw_remarks(now)
        if lane is Lane.POLL and self.handling.rewound:
            self.handling.end_rewind()
        if self.sender.stream_is_over and not self.lifecycle.goodbye_due:
            self._change_stream()

    def _change_stream(self) -> None:
        """First one request tells the old session that all is settled, so that it drops its replies."""
        if self.peer.session is None:
            self.sender.change_stream()
        elif self.sender.streams.end_told:
            self.sender.change_stream()
            self._set_peer(offered=True, session=None)

    def _take_batch(self, lane: Lane, now: float) -> Batch:
        leaving = self.lifecycle.goodbye_due
        if self.peer.overlapping:
            carries_messages = lane is Lane.SEND
            # Acks that are awaited stay out of the poll, whose answer may be long in coming.
            carries_acks = not self._acks_awaited if lane is Lane.POLL else lane is Lane.ACK
        else:
            carries_messages = carries_acks = True
        batch = self._batcher.take(
            self.sender,
            now,
            messages=carries_messages and self._messages_at() <= now,
            acks=carries_acks and self._acks_at() <= now,
            just_one=self._pauses > 0,  # one is enough to ask whether the last batch has finished
        )
        return Batch([], [], 0) if leaving and batch.probe else batch

    def _additions(self, lane: Lane, batch: Batch) -> RequestAdditions:
        extra = RequestAdditions(
            stream=self.sender.streams.current,
            run=self._run,
            chosen=self._settings.chosen,
            receive=self._settings.receive,
            bye=self.lifecycle.goodbye_due,
        )
        if self.peer.reads_additions:
            extra.session = self.peer.session
            extra.floor = self.sender.stream_floor
            extra.poll = lane is Lane.POLL
            if extra.poll:
                extra.cursor = self.inbox.cursor
                extra.window = self.inbox.room(len(batch.acks)) if self._asks_for_messages else 0
        if not self.has_taker:
            extra.window = 0
        return extra

    def _may_stream(self, now: float) -> bool:
        agreed = self._settings.stream and self.offer.streams
        in_overlapping_session = self.peer.overlapping and self.peer.session is not None
        return agreed and in_overlapping_session and self._stream_trust.allows(now)

    def _may_be_held(self, lane: Lane, batch: Batch, may_stream: bool) -> bool:
        if self.peer.reads_additions and lane is not Lane.POLL:
            return False
        tests_the_way = self.retry.doubtful or batch.probe
        if may_stream:  # its first event confirms the acks at once, however many they are
            return not (tests_the_way or self.lifecycle.goodbye_due)
        more_is_waiting = batch.crowded or len(batch.acks) > MANY_ACKS
        has_awaited_acks = bool(batch.acks) and self._acks_awaited
        return not any((tests_the_way, more_is_waiting, has_awaited_acks, self.lifecycle.goodbye_due))

    def _timeout(self, batch: Batch) -> float:
        timeout = self._settings.poll_timeout
        if batch.items and not self.peer.holds_every_request:
            timeout = min(timeout, self.sender.patience(batch.items[0]))
        return self._batcher.size.timeout(batch.size, timeout)

    # Outcomes. Those of an attempt that was aborted meanwhile count for nothing.

    def succeeded(self, attempt: Attempt, response: Response, now: float) -> Outcome:
        """The attempt got its response: end it, and take in what that says."""
        takes_messages = self._settings.receive and self.lifecycle.takes_messages
        if not self._end(attempt, now):
            return Outcome()
        self._stream_trust.request_succeeded(attempt.started)
        outcome, arrived = self._take_in(attempt, response, takes_messages, now)
        if attempt.lane is Lane.POLL:
            self.inbox.poll_answered()
            self._pace_polls(attempt, response, arrived, now)
        return outcome

    def streamed(self, attempt: Attempt, event: Response, now: float) -> Outcome:
        """One event of the attempt's stream has come. The attempt stays in flight, unless that is bad."""
        if (events := self._events_of(attempt)) is None:
            return Outcome()
        if not events.admits(event):
            return self.failed(attempt, ProtocolError("the server streamed more than it was asked for"), now)
        takes_messages = self._settings.receive and self.lifecycle.takes_messages
        outcome, arrived = self._take_in(attempt, event, takes_messages, now)
        if events.opened_at is None:
            attempt.forget_acks()
            self._stream_trust.stream_opened()
        events.count(event, arrived, now)
        return outcome

    def stream_ended(self, attempt: Attempt, now: float) -> Outcome:
        """The attempt's stream has ended cleanly."""
        if (events := self._events_of(attempt)) is None:
            return Outcome()
        if events.opened_at is None:
            return self.failed(attempt, ProtocolError("the response ended before its first event"), now)
        self._end(attempt, now)
        self.inbox.poll_answered()
        self._pause_polls(events.pause, now)
        self._pace.answered(attempt.started, now, events.arrived > 0 or now - events.opened_at > HELD)
        return Outcome()

    def _events_of(self, attempt: Attempt) -> EventStream | None:
        return self._events if self.flying.get(Lane.POLL) is attempt else None

    def _take_in(
        self, attempt: Attempt, response: Response, takes_messages: bool, now: float
    ) -> tuple[Outcome, int]:
        """Act on a whole response or on an event. Also returns how many of its messages were new."""
        self.retry.succeed()
        self._batcher.answered(attempt, now)
        self._identify_peer(attempt.request, response)
        self.offer = self.offer.after(response.extra, self._settings.has_acks, now)
        outcome = Outcome(self._settle(attempt, response, now))
        arrived = 0
        if takes_messages:
            if self.handling.rewinding:  # they will come again, behind those that were passed
                response = Response([], response.acks, response.extra)
            arrived = self.inbox.accept(response, attempt.started, now)
            outcome.missed = response.extra.missed
        return outcome, arrived

    def _identify_peer(self, request: Request, response: Response) -> None:
        if request.extra.bye:
            return
        # An answer to a request from an earlier session must not take us back from the present one.
        asked, peer = request.extra, self.peer
        up_to_date = asked.session == peer.session and asked.stream == self.sender.streams.current
        session = response.extra.session if up_to_date else peer.session
        offered = response.extra.overlap
        if (True, offered, session) != (peer.greeted, peer.reads_additions, peer.session):
            self._set_peer(offered=offered, session=session)

    def _set_peer(self, *, offered: bool, session: str | None) -> None:
        settings = self._settings
        self.peer = peers.identify(
            has_acks=settings.has_acks, may_overlap=settings.overlap, offered=offered, session=session
        )

    def _settle(self, attempt: Attempt, response: Response, now: float) -> list[Ack]:
        """Settle what the attempt carried, or queue it again. Returns the acks that were news."""
        request, answer = attempt.request, response.extra
        confirmed = self.sender.confirm(response.acks)
        unconfirmed = self.sender.unsettled(attempt.items)
        acted_on = answer.session == request.extra.session  # a request in another session is not
        if acted_on:
            self.inbox.confirmed(request.acks)
        else:
            self.queues.put_back([], request.acks)
        left_over = acted_on and bool(unconfirmed)
        if left_over and answer.session is None:
            self.sender.await_acks(unconfirmed, attempt.started)
        else:
            self.sender.put_back(unconfirmed)
            if confirmed:
                self.sender.renew_patience(unconfirmed)
        if self.peer.session is not None:
            self.sender.rewind()
        if self.sender.streams.replaying and request.extra.stream == self.sender.streams.current:
            self.sender.streams.told(request.extra.floor)
        if left_over and answer.retry:
            self._pauses = 0
            self.sender.hold_back(unconfirmed[0], now + min(answer.retry, MAX_RETRY_AFTER))
        elif confirmed:
            self._pauses = 0
        elif left_over:
            self._pause_sending(response, now)
        return confirmed

    def _pause_sending(self, response: Response, now: float) -> None:
        """The server took our messages and confirmed none, so sending them again at once would spin."""
        asked = min(response.extra.pause, MAX_RETRY_AFTER)
        usual = 0 if response.extra.session is None else RESEND
        self._send_paused = now + (asked or usual) * min(1 + self._pauses, 4)
        if asked:
            self._pauses += 1

    def _pause_polls(self, pause: float, now: float) -> None:
        self._poll_paused = now + min(pause, MAX_RETRY_AFTER) if pause else NOW

    def _pace_polls(self, poll: Attempt, response: Response, arrived: int, now: float) -> None:
        self._pause_polls(response.extra.pause, now)
        # Our server says so when it cannot hold a poll, and a short `hold` is its owner's choice.
        held = response.extra.session is not None and now - poll.started > HELD
        carried_acks = (
            response.extra.session is not None and bool(poll.request.acks) and not poll.request.wait
        )
        had_cause_to_end = any((arrived, poll.items, held, carried_acks, self._poll_nudged))
        self._pace.answered(poll.started, now, had_cause_to_end)

    def failed(self, attempt: Attempt, error: Error, now: float, *, left: bool = True) -> Outcome:
        """``left`` is false if it is certain that no byte reached the server."""
        events = self._events_of(attempt)
        if not self._end(attempt, now):
            return Outcome()
        if events is None:
            self._stream_trust.request_failed()
        elif events.opened_at is None and left:
            self._stream_trust.stream_failed(now, error)
        self.retry.note(error)
        if not self._batcher.split(attempt, error, now):
            if (refusal := self._batcher.refusal(attempt, error)) is not None:
                return Outcome(refused=self._refuse(attempt, refusal, now), error=error)
            self.retry.fail(error, attempt.round, now)
            if left:
                self._batcher.size.unanswered(attempt.size, now - attempt.started)
            if attempt.is_idle_poll:
                self._pace.cut(now - attempt.started, now)
        self.sender.put_back(attempt.items, left=left)
        self.queues.put_back([], attempt.request.acks)
        return Outcome(error=error)

    def _refuse(self, attempt: Attempt, refusal: Refusal, now: float) -> list[tuple[Outgoing, Error]]:
        for ack in attempt.request.acks:
            why = f"the handler did run, but {refusal.excuse}" if ack.outcome is None else "not handled"
            self.inbox.substitute(ack, Ack(ack.id, error=why, outcome=ack.outcome), now)
        return [(item, refusal.error) for item in self.sender.remove(attempt.items)]

    def timed_out(self, attempt: Attempt, error: Error, now: float) -> Outcome:
        """Silence. An ack that is merely overdue is no failure: the handler may be slow."""
        if attempt.timeout >= self._settings.poll_timeout:
            return self.failed(attempt, error, now)
        if self.flying.get(attempt.lane) is attempt:
            self._batcher.size.unanswered(attempt.size, now - attempt.started)
        self.abort(attempt, now, overdue=True)
        return Outcome()

    def abort(self, attempt: Attempt, now: float, *, overdue: bool = False) -> None:
        """Give a request up, with no backoff."""
        if (events := self._events_of(attempt)) is not None and now >= events.late_at:
            self._stream_trust.stream_failed(now)
        if self._end(attempt, now):
            if not self.peer.greeted and now >= attempt.started + GREETING:
                self.peer = replace(self.peer, greeted=True)  # it holds even a greeting, so wait no longer
            self.sender.put_back(attempt.items, overdue=overdue)
            self.queues.put_back([], attempt.request.acks)

    def _end(self, attempt: Attempt, now: float) -> bool:
        """Free the attempt's lane. False if it had ended already."""
        if self.flying.get(attempt.lane) is not attempt:
            return False
        del self.flying[attempt.lane]
        if attempt.lane is Lane.POLL:
            self._polled, self._events = now, None
        if attempt.request.extra.bye:  # answered or not, it is said only once
            self.lifecycle.move(Event.END)
        return True

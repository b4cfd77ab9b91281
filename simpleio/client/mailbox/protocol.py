"""The client's side of the conversation: which request to make when, and what its outcome means.

Any request or response can be lost, late or repeated, so nothing is forgotten on the strength of having been
sent. Invariant: each unsettled message and each unconfirmed ack is in exactly one place: in its queue, in an
attempt that is in flight or, for a message, waiting for a late ack. However an attempt ends, what it did not
settle goes back. Otherwise a message would be stranded, with its sender waiting for ever. A copy is no such
place: see `copies`.

A driver does this, under one lock if it has threads:

- When `ready_at` has come for a lane, it calls `begin` and makes that request. It reports the end with
  `succeeded`, `failed` or `timed_out`. When `abort_at` has come, it calls `abort` on the poll.
- If the request ``accepts_stream`` and gets one, it reports each event with `streamed`, and a clean end with
  `stream_ended`. It stops reading once the attempt is no longer in ``flying``.
- It gives new messages to ``sender``, and has that `expire` them before each `begin`. If it `has_unsendable`
  messages then, it calls `refuse_unsendable`.
- When `handlers_at` has come, it calls `take_for_handler`, and reports that handler's end with `handled`.
  It calls `want` when a handler is added. Without handlers it calls `take_for_receive`, then `received`.
- If an exception cuts one of a caller's changes short, it calls `mend` before anything else.
- It calls `close`, and then `advance` after every change until that returns None, and then `give_up`.

Every call may change the times, so the driver then asks for them again.
"""

from dataclasses import dataclass, replace
from http import HTTPStatus

from ...errors import Closed, Error, ProtocolError, Retry, TransportError
from ...protocol.limits import WINDOW
from ...protocol.messages import Ack, Envelope, Request, RequestAdditions, Response
from ..link.backoff import Backoff
from ..link.event_streams import EventStream
from ..link.limits import may_be_for_size
from ..link.polling import Polling
from ..link.retry import MAX_RETRY_AFTER, RetryState
from ..timings import DEFAULT_TIMINGS, Timings
from . import peers, timetable
from .answers import Journal
from .attempts import Attempt, Lane, Outcome
from .batches import Batch, Batcher, Refusal
from .copies import Copies
from .handling import Handling
from .inbox import Inbox
from .login import Login
from .passes import Interest
from .phases import Event, ExitPatience, Lifecycle, Phase, Progress, Wait
from .queues import Outgoing, Queues
from .send_pause import SendPause
from .sender import Sender
from .timetable import MANY_ACKS, NEVER

NO_HEADERS = "the message has headers, which the server cannot take: it needs this version and protocol lpio"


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
    timings: Timings = DEFAULT_TIMINGS


class ClientProtocol:
    """All of one client's protocol state. Each part changes only through its own methods."""

    def __init__(
        self,
        settings: Settings,
        client: str,
        stream: str,
        collect: float = 0,
        journal: Journal | None = None,
    ) -> None:
        """``stream`` is a random token. With an outbox, ``journal`` gets the acks to keep."""
        self._settings = settings
        self._client = client
        timings = self.timings = settings.timings
        self.login = Login(journal)
        self.lifecycle = Lifecycle(timings)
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
        self.polling = Polling(settings.poll_timeout, settings.window, timings)
        self.send_pause = SendPause()
        self.copies = Copies()
        patience = min(settings.ack_timeout, settings.poll_timeout)
        self._batcher = Batcher(self.queues, patience, not settings.has_acks, timings)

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
        self.polling.hurry()

    def mend(self, now: float) -> None:
        """Restore the invariants, from the pending messages, the inbox, the acks and what is in flight."""
        attempts = [attempt for attempt in self.flying.values() if not attempt.lane.copies]
        self.sender.recount([item for attempt in attempts for item in attempt.items])
        self.handling.mend([ack for attempt in attempts for ack in attempt.request.acks], now)
        if Lane.POLL not in self.flying and self.polling.events is not None:
            self.polling.end(now)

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
        if self.inbox.envelopes and (self.accepting or self.inbox.head_is_acknowledged):
            return self.handling.ready_at()
        return NEVER

    def take_for_handler(self, interest: Interest, now: float) -> Envelope | None:
        """The message to run, as ``handling.attempt``. With None, there may be new acks to send."""
        if self.accepting or self.inbox.head_is_acknowledged:
            return self.handling.take(now, interest, self.offer.remarks)
        return None

    def handled(self, result: Ack | Retry, now: float) -> bool:
        """Returns whether a lane or a `close` may now have something to do."""
        return self.handling.finish(result, now) or not self.accepting

    def take_for_receive(self, now: float) -> Envelope | None:
        """Once draining has begun an ack might not leave, and then the message would come again."""
        if not self.lifecycle.takes_messages:
            if not self.inbox.head_is_acknowledged:
                return None
            self.inbox.drop_unacknowledged()  # or they would be next, if the head has expired
        return self.handling.take_for_receive(now, self.offer.remarks)

    @property
    def may_pass_all(self) -> bool:
        return bool(self.inbox.envelopes) and self.offer.remarks and self.accepting

    def pass_all(self, now: float) -> None:
        """Nobody takes our messages. While we sat on them, another client's refusal would wait for us."""
        self.handling.pass_all(now)

    def received(self, envelope: Envelope, ack: Ack, now: float) -> bool:
        """Like `handled`, for what `take_for_receive` gave."""
        return self.inbox.handled(envelope, ack, now) or not self.accepting

    def unconfirmed_acks(self) -> set[str]:
        flying = [attempt.request.acks for attempt in self.flying.values()]
        return {ack.id for acks in (self.queues.acks, *flying) for ack in acks}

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
        confirmed_unhandled = self.inbox.head_is_acknowledged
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
        return ExitPatience(
            self.sender.next_seq, self.sender.confirmed, now, deadline, self.timings.exit_outage
        )

    def time_to_close_at_exit(self, deadline: float, now: float) -> float:
        """The timeout of the `close` that follows an `ExitPatience`."""
        return 0 if self.retry.failures else min(self.timings.exit_outage, max(0, deadline - now))

    def delays_exit(self, patience: ExitPatience, now: float) -> bool:
        """Whether a process that is ending should wait longer before it closes this client."""
        failing = self.retry.failures > 0
        acks_stuck = failing and self.inbox.owed > 0
        unfinished = self.sender.floor < patience.target or acks_stuck
        return self.started and unfinished and patience.lasts(self.sender.confirmed, failing, now)

    # When to act: see `timetable`

    def ready_at(self, lane: Lane) -> float:
        """When ``lane`` should begin its next request."""
        return timetable.ready_at(self, lane)

    def abort_at(self) -> float:
        """When the held poll should make way for another request."""
        return timetable.abort_at(self)

    @property
    def acks_awaited(self) -> bool:
        """Whether closing, a rewind, a suspect or a handler waits for our acks to be confirmed."""
        return self.inbox.awaited or self.handling.rewinding or not self.lifecycle.takes_messages

    @property
    def asks_for_messages(self) -> bool:
        return self.has_taker and self.lifecycle.takes_messages and not self.handling.rewinding

    # Requests

    @property
    def has_unsendable(self) -> bool:
        """Whether some messages must be given up before any is sent."""
        return self._lacks_headers or (self.login.has_strays and not self.messages_flying)

    @property
    def messages_flying(self) -> bool:
        return any(attempt.items for attempt in self.flying.values())

    @property
    def _lacks_headers(self) -> bool:
        return self.offer.headers is False and bool(self.sender.needing_headers)

    def refuse_unsendable(self) -> list[tuple[Outgoing, Error]]:
        sender = self.sender
        if self._lacks_headers:
            return [
                (item, ProtocolError(NO_HEADERS)) for item in sender.remove_in_order(sender.needing_headers)
            ]
        self.login.strays_given_up()
        why = "the credentials now name another user, and the message had been sent: outcome unknown"
        sent = [item for item in sender.pending.values() if item.sends]
        return [(item, Closed(why)) for item in sender.remove(sent)]

    def begin(self, lane: Lane, now: float) -> Attempt:
        """Make the request that `ready_at` says is due."""
        self._catch_up(lane, now)
        batch = self._take_batch(lane, now)
        if lane is not Lane.POLL and not self.peer.honours_wait:
            self.polling.nudge()
        if batch.items:
            self.copies.departed(now)
        envelopes = self.offer.envelopes(batch.items)
        extra = self._additions(lane, batch)
        may_stream = bool(extra.window) and self._may_stream(now)  # only a poll has a window
        wait = self.polling.pace.hold(now) if self._may_be_held(lane, batch, may_stream) else 0
        request = Request(self._client, envelopes, batch.acks, extra, wait, probe=batch.probe)
        request.accepts_stream = may_stream and wait > 0
        timeout = self._timeout(lane, batch)
        attempt = self.flying[lane] = Attempt(
            lane, request, batch.items, batch.size, now, self.retry.round, timeout, batch.crowded
        )
        if lane is Lane.POLL:
            self.polling.begin(attempt)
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
        if lane.copies:
            return Batch(self.sender.copy(), [], self.sender.size)
        leaving = self.lifecycle.goodbye_due
        if self.peer.overlapping:
            carries_messages = lane is Lane.SEND
            # Acks that are awaited stay out of the poll, whose answer may be long in coming.
            carries_acks = not self.acks_awaited if lane is Lane.POLL else lane is Lane.ACK
        else:
            carries_messages = carries_acks = True
        batch = self._batcher.take(
            lane,
            self.sender,
            now,
            messages=carries_messages and timetable.messages_at(self) <= now,
            acks=carries_acks and timetable.acks_at(self) <= now,
            just_one=self.send_pause.server_is_busy,  # one is enough to ask whether it has finished
        )
        return Batch([], [], 0) if leaving and batch.probe else batch

    def _additions(self, lane: Lane, batch: Batch) -> RequestAdditions:
        extra = RequestAdditions(
            stream=self.sender.streams.current,
            run=self.sender.streams.fresh,  # so the server can tell our own messages from replayed ones
            chosen=self._settings.chosen,
            receive=self._settings.receive,
            bye=self.lifecycle.goodbye_due,
        )
        if self.peer.reads_additions:
            extra.session = self.peer.session
            extra.floor = self.sender.stream_floor
            if self.asks_for_messages:
                extra.rewinds = self.handling.rewinds
            extra.poll = lane is Lane.POLL
            if extra.poll:
                extra.cursor = self.inbox.cursor
                extra.idle = not self.inbox.unhandled and self.inbox.owed == len(batch.acks)
                room = min(self.inbox.room(len(batch.acks)), self.polling.portion.most)
                extra.window = room if self.asks_for_messages else 0
        # Sending depends on the answer to a greeting or a batch, so a backlog must not make those fail.
        sending_depends_on_it = not self.peer.reads_additions or (extra.poll and bool(batch.items))
        if not self.has_taker or (self.retry.doubtful and sending_depends_on_it):
            extra.window = 0
        return extra

    def _may_stream(self, now: float) -> bool:
        agreed = self._settings.stream and self.offer.streams
        in_overlapping_session = self.peer.overlapping and self.peer.session is not None
        return agreed and in_overlapping_session and self.polling.streams.allows(now)

    def _may_be_held(self, lane: Lane, batch: Batch, may_stream: bool) -> bool:
        if self.peer.reads_additions and lane is not Lane.POLL:
            return False
        tests_the_way = self.retry.doubtful or batch.probe
        if may_stream:  # its first event confirms the acks at once, however many they are
            return not (tests_the_way or self.lifecycle.goodbye_due)
        more_is_waiting = batch.crowded or len(batch.acks) > MANY_ACKS
        has_awaited_acks = bool(batch.acks) and self.acks_awaited
        return not any((tests_the_way, more_is_waiting, has_awaited_acks, self.lifecycle.goodbye_due))

    def _timeout(self, lane: Lane, batch: Batch) -> float:
        timeout = self._settings.poll_timeout
        if batch.items and not self.peer.holds_every_request:
            timeout = min(timeout, self.sender.patience(batch.items[0]))
        return self._batcher.sizes[lane].timeout(batch.size, timeout)

    # Outcomes. Those of an attempt that was aborted meanwhile count for nothing.

    def succeeded(self, attempt: Attempt, response: Response, now: float) -> Outcome:
        """The attempt got its response: end it, and take in what that says."""
        takes_messages = self._settings.receive and self.lifecycle.takes_messages
        if not self._end(attempt, now):
            return Outcome()
        if attempt.lane.copies:
            return self._copy_answered(attempt, response.acks, now)
        if attempt.items:
            self.copies.batch_answered(attempt, now)
        self.polling.streams.request_succeeded(attempt.started)
        outcome, arrived = self._take_in(attempt, response, takes_messages, now)
        if attempt.lane is Lane.POLL:
            self.inbox.poll_answered()
            self.polling.answered(attempt, response, arrived, now)
        return outcome

    def _copy_answered(self, copy: Attempt, acks: list[Ack], now: float) -> Outcome:
        confirmed = self.sender.confirm(acks)
        self.copies.ended(not self.sender.unsettled(copy.items), now)
        if confirmed:  # the batch may have found the server busy with this copy
            self.send_pause.end()
        return Outcome(confirmed)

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
            self.polling.streams.stream_opened()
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
        self.polling.stream_ended(attempt, events, now)
        return Outcome()

    def _events_of(self, attempt: Attempt) -> EventStream | None:
        return self.polling.events if self.flying.get(Lane.POLL) is attempt else None

    def _take_in(
        self, attempt: Attempt, response: Response, takes_messages: bool, now: float
    ) -> tuple[Outcome, int]:
        """Act on a whole response or on an event. Also returns how many of its messages were new."""
        self.retry.succeed()
        self._batcher.answered(attempt, now)
        self._identify_peer(attempt.request, response)
        self.offer = self.offer.after(response.extra, self._settings.has_acks, now)
        outcome = Outcome(self._settle(attempt, response, now))
        self._identify_user(response, now)
        arrived = 0
        if takes_messages:
            if response.extra.rewind and attempt.request.extra.rewinds == self.handling.rewinds:
                self.handling.rewind(now)
            if self.handling.rewinding:  # they will come again, behind those that were passed
                response = Response([], response.acks, response.extra)
            arrived = self.inbox.accept(response, attempt.started, now)
            outcome.missed = response.extra.missed
        if attempt.request.extra.window:
            self.polling.portion.succeeded()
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

    def _identify_user(self, response: Response, now: float) -> None:
        """A late answer's login counts for no more than its session does."""
        login, session = response.extra.login, response.extra.session
        if login is not None and session == self.peer.session and self.login.note(login):
            self.handling.rewind(now)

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
            self.sender.put_back(unconfirmed, left=acted_on or not answer.overlap)
            if confirmed:
                self.sender.renew_patience(unconfirmed)
        if self.peer.session is not None:
            self.sender.rewind()
        if self.sender.streams.replaying and request.extra.stream == self.sender.streams.current:
            self.sender.streams.told(request.extra.floor)
        if left_over and answer.retry:
            self.send_pause.end()
            self.sender.hold_back(unconfirmed[0], now + min(answer.retry, MAX_RETRY_AFTER))
        elif confirmed:
            self.send_pause.end()
        elif left_over:
            self.send_pause.begin(answer, now)
        return confirmed

    def failed(self, attempt: Attempt, error: Error, now: float, *, left: bool = True) -> Outcome:
        """``left`` is false if it is certain that no byte reached the server."""
        events = self._events_of(attempt)
        if not self._end(attempt, now):
            return Outcome()
        if attempt.lane.copies:
            self.retry.obey(error, now)
            return self._copy_answered(attempt, [], now)
        if events is None:
            self.polling.streams.request_failed()
        elif events.opened_at is None and left:
            self.polling.streams.stream_failed(now, error)
        self.retry.note(error)
        is_displaced = isinstance(error, TransportError) and error.status == HTTPStatus.CONFLICT
        if is_displaced and self.peer.session is not None:
            self.handling.rewind(now)
        if not self._batcher.split(attempt, error, now):
            if (refusal := self._batcher.refusal(attempt, error)) is not None:
                return Outcome(refused=self._refuse(attempt, refusal, now), error=error)
            only_receives = bool(attempt.request.extra.window) and not attempt.items
            self.retry.fail(
                error, attempt.round, now, of_download=only_receives and left and may_be_for_size(error)
            )
            if left:
                self._shrink(attempt, error)
            if attempt.is_idle_poll:
                self.polling.pace.cut(now - attempt.started, now)
        self.sender.put_back(attempt.items, left=left)
        self.queues.put_back([], attempt.request.acks)
        return Outcome(error=error)

    def _shrink(self, attempt: Attempt, error: Error) -> None:
        """Either the request or its response may have been too long for the link."""
        self._batcher.failed(attempt, error)
        self.polling.failed(attempt, error)

    def _refuse(self, attempt: Attempt, refusal: Refusal, now: float) -> list[tuple[Outgoing, Error]]:
        for ack in attempt.request.acks:
            why = f"the handler did run, but {refusal.excuse}" if ack.outcome is None else "not handled"
            self.inbox.substitute(ack, Ack(ack.id, error=why, outcome=ack.outcome), now)
        return [(item, refusal.error) for item in self.sender.remove(attempt.items)]

    def timed_out(self, attempt: Attempt, error: Error, now: float) -> Outcome:
        """Silence. An ack that is merely overdue is no failure: the handler may be slow."""
        if attempt.timeout >= self._settings.poll_timeout or attempt.lane.copies:
            return self.failed(attempt, error, now)
        if self.flying.get(attempt.lane) is attempt:
            self._shrink(attempt, error)
        self.abort(attempt, now, overdue=True)
        return Outcome()

    def abort(self, attempt: Attempt, now: float, *, overdue: bool = False) -> None:
        """Give a request up, with no backoff."""
        if (events := self._events_of(attempt)) is not None and now >= events.late_at:
            self.polling.streams.stream_failed(now)
        if self.flying.get(attempt.lane) is attempt and not attempt.lane.copies:
            if not self.peer.greeted and now >= attempt.started + self.timings.greeting:
                self.peer = replace(self.peer, greeted=True)  # it holds even a greeting, so wait no longer
            self.sender.put_back(attempt.items, overdue=overdue)
            self.queues.put_back([], attempt.request.acks)
        self._end(attempt, now)  # last, so that an interrupt can repeat an ack, but not lose one

    def _end(self, attempt: Attempt, now: float) -> bool:
        """Free the attempt's lane. False if it had ended already."""
        if self.flying.get(attempt.lane) is not attempt:
            return False
        del self.flying[attempt.lane]
        if attempt.lane is Lane.POLL:
            self.polling.end(now)
        if attempt.request.extra.bye:  # answered or not, it is said only once
            self.lifecycle.move(Event.END)
        return True

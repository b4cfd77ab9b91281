"""The client's side of the conversation: it puts each request together, and hands its end to the parts.

Any request or response can be lost, late or repeated, so nothing is forgotten on the strength of having been
sent. Invariant: each unsettled message and each unconfirmed ack is in exactly one place: in its queue, in an
attempt that is in flight or, for a message, waiting for a late ack. However an attempt ends, what it did not
settle goes back. Otherwise a message would be stranded, with its sender waiting for ever. A copy is no such
place: see `copies`.

A driver does this, under one lock if it has threads:

- It makes the requests as `http.lanes.Core` describes. It is the poll that `abort_at` speaks of.
- It gives new messages to ``sender``, and has that `expire` them before each `begin`. If ``outbound`` then
  `has_unsendable` messages, it calls `refuse_unsendable`.
- When `handlers_at` of ``inbound`` has come, it calls `take_for_handler`, and then `handled`. It calls `want`
  when a handler is added. Without handlers it calls `take_for_receive`, then `received`.
- If an exception cuts one of a caller's changes short, it calls `mend` before anything else.
- It calls `close`, and then `advance` after every change until that returns None, and then `give_up`.
"""

from dataclasses import dataclass
from http import HTTPStatus

from ...errors import Error, ProtocolError
from ...protocol.limits import WINDOW
from ...protocol.messages import Ack, Request, RequestAdditions, Response
from ..link.backoff import Backoff
from ..link.failures import may_be_for_size, status_of
from ..link.polling import Polling
from ..link.retry import RetryState
from ..timings import DEFAULT_TIMINGS, Timings
from .answers import Journal
from .attempts import Attempt, AttemptReport, Lane
from .batches import Batcher, Load, Refusal
from .inbound import MANY_ACKS, Inbound
from .inbox import ConfirmingInbox, Inbox
from .outbound import Outbound
from .peers import Remote
from .phases import ClosingState, ClosingWait, ExitPatience, Lifecycle, Phase, Trigger
from .queues import Outgoing, Queues
from .sender import Sender
from .timetable import Timetable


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
    event_streams: bool = False
    window: int = WINDOW
    chosen: bool = False  # the client's id will be used again, by its next run
    timings: Timings = DEFAULT_TIMINGS


class ClientProtocol:
    """Owns the parts, and the requests in flight. Each part changes only through its own methods."""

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
        timings = settings.timings
        self.flying: dict[Lane, Attempt] = {}
        lifecycle = self.lifecycle = Lifecycle(timings)
        remote = self.remote = Remote(settings.has_acks, settings.overlap, journal)
        self.retry = RetryState(settings.backoff, settings.disconnected_after)
        self.polling = Polling(settings.poll_timeout, timings)
        queues = self.queues = Queues(collect)
        sender = self.sender = Sender(queues, stream, settings.ack_timeout)
        self.inbox = (Inbox if settings.has_acks else ConfirmingInbox)(queues, settings.window, journal)
        outbound = self.outbound = Outbound(sender, remote, lifecycle, self.flying)
        inbound = self.inbound = Inbound(self.inbox, queues, remote, lifecycle, timings)
        patience = min(settings.ack_timeout, settings.poll_timeout)
        self._batcher = Batcher(queues, patience, timings, consecutive=not settings.has_acks)
        self._timetable = Timetable(
            self.flying, lifecycle, remote, sender, outbound, inbound, self.polling, self.retry, timings
        )

    @property
    def phase(self) -> Phase:
        return self.lifecycle.phase

    def unconfirmed_acks(self) -> set[str]:
        flying = [attempt.request.acks for attempt in self.flying.values()]
        return {ack.id for acks in (self.queues.acks, *flying) for ack in acks}

    # Starting and stopping

    def start(self) -> None:
        self.lifecycle.started = True
        self.inbound.handlers_suspended = False

    def stop(self) -> None:
        """The driver has aborted what was in flight. The queues are kept, and `start` resumes."""
        self.lifecycle.started = False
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
        self.inbound.head.mend([ack for attempt in attempts for ack in attempt.request.acks], now)
        if Lane.POLL not in self.flying and self.polling.streaming:
            self.polling.end(now)

    # Closing: see `phases`

    def close(self, timeout: float, now: float) -> None:
        self.lifecycle.close(timeout, now)
        self.queues.collect_for(0)
        self._wind_up(now)

    def _wind_up(self, now: float) -> None:
        self.inbound.head.defer(now)
        self.queues.hurry()
        self.retry.retry_now()

    def halt(self) -> None:
        """Take nothing more in, although `close` has not been called yet."""
        self.lifecycle.move(Trigger.HALT)

    def advance(
        self, now: float, *, handlers_can_run: bool, outbox_erased: bool = True
    ) -> ClosingWait | None:
        """Go on closing. Returns what to wait for, or None once the phase is CLOSED."""
        state = ClosingState(
            messages_pending=bool(self.sender.pending),
            handlers_busy=handlers_can_run and self.inbound.keeps_handlers_busy(now),
            acks_owed=self.inbox.owed > 0,
            acks_get_answered=self.remote.peer.answers_acks,
            session_alive=self.remote.peer.session is not None and not self.retry.doubtful,
            outbox_erased=outbox_erased,
        )
        wait = self.lifecycle.advance(state, now)
        if self.phase is Phase.DRAINING:  # a suspect may have been started while flushing
            self.inbound.head.defer(now)
        return wait

    def give_up(self) -> list[Outgoing]:
        """Be closed, from any phase. Returns the messages that are left unconfirmed."""
        self.lifecycle.move(Trigger.END)
        return self.sender.remove(list(self.sender.pending.values()))

    def prepare_to_exit(self, deadline: float, now: float) -> ExitPatience:
        self._wind_up(now)
        return self.exit_patience(deadline, now)

    def exit_patience(self, deadline: float, now: float) -> ExitPatience:
        outage = self._settings.timings.exit_outage
        return ExitPatience(self.sender.next_seq, self.sender.confirmed, now, deadline, outage)

    def delays_exit(self, patience: ExitPatience, now: float) -> bool:
        """Whether a process that is ending should wait longer before it closes this client."""
        failing = self.retry.failures > 0
        acks_stuck = failing and self.inbox.owed > 0
        unfinished = self.sender.floor < patience.target or acks_stuck
        return self.lifecycle.started and unfinished and patience.lasts(self.sender.confirmed, failing, now)

    def time_to_close_at_exit(self, deadline: float, now: float) -> float:
        """The timeout of the `close` that follows an `ExitPatience`."""
        return 0 if self.retry.failures else min(self._settings.timings.exit_outage, max(0, deadline - now))

    # Requests

    def ready_at(self, lane: Lane) -> float:
        return self._timetable.ready_at(lane)

    def abort_at(self) -> float:
        return self._timetable.abort_at()

    def begin(self, lane: Lane, now: float) -> Attempt:
        """Make the request that `ready_at` says is due."""
        self.inbound.before_request(lane is Lane.POLL, now)
        self.outbound.before_request()
        load = self._load(lane, now)
        if lane is not Lane.POLL and not self.remote.peer.honours_wait:
            self.polling.nudge()
        if load.items:
            self.outbound.departed(now)
        extra = self._additions(lane, load, now)
        may_stream = bool(extra.window) and self._may_stream(now)  # only a poll has a window
        wait = self.polling.hold(now) if self._may_be_held(lane, load, may_stream) else 0
        envelopes = self.remote.offer.envelopes(load.items)
        request = Request(self._client, envelopes, load.acks, extra, wait, probe=load.probe)
        streams = request.accepts_stream = may_stream and wait > 0
        timeout = self._timeout(lane, load)
        attempt = self.flying[lane] = Attempt(
            now, self.retry.round, timeout, wait, streams, load.size, lane, request, load.items, load.crowded
        )
        if lane is Lane.POLL:
            self.polling.begin(attempt)
        return attempt

    def _load(self, lane: Lane, now: float) -> Load:
        if lane.copies:
            return Load(self.sender.copy(), [], self.sender.size)
        messages, acks = self._timetable.takes(lane, now)
        load = self._batcher.take(
            lane, self.sender, now, messages=messages, acks=acks, just_one=self.outbound.server_is_busy
        )
        return Load([], [], 0) if load.probe and self.lifecycle.goodbye_due else load

    def _additions(self, lane: Lane, load: Load, now: float) -> RequestAdditions:
        peer = self.remote.peer
        extra = RequestAdditions(
            stream=self.sender.streams.current,
            run=self.sender.streams.fresh,  # so the server can tell our own messages from replayed ones
            chosen=self._settings.chosen,
            receive=self._settings.receive,
            bye=self.lifecycle.goodbye_due,
        )
        if peer.reads_additions:
            extra.session, extra.floor, extra.poll = peer.session, self.sender.stream_floor, lane is Lane.POLL
            self.inbound.ask(extra, len(load.acks), now)
        # Sending depends on the answer to a greeting or a batch, so a backlog must not make those fail.
        sending_depends_on_it = not peer.reads_additions or (extra.poll and bool(load.items))
        if not self.inbound.has_taker or (self.retry.doubtful and sending_depends_on_it):
            extra.window = 0
        return extra

    def _may_stream(self, now: float) -> bool:
        return self._settings.event_streams and self.remote.can_stream and self.polling.fallback.allows(now)

    def _may_be_held(self, lane: Lane, load: Load, may_stream: bool) -> bool:
        if self.remote.peer.reads_additions and lane is not Lane.POLL:
            return False
        if self.retry.doubtful or load.probe or self.lifecycle.goodbye_due:
            return False  # its answer is all that it is for
        if may_stream:  # its first event confirms the acks at once, however many they are
            return True
        more_is_waiting = load.crowded or len(load.acks) > MANY_ACKS
        return not (more_is_waiting or (load.acks and self.inbound.acks_awaited))

    def _timeout(self, lane: Lane, load: Load) -> float:
        timeout = self._settings.poll_timeout
        if load.items and not self.remote.peer.holds_every_request:
            timeout = min(timeout, self.sender.patience(load.items[0]))
        return self._batcher.sizes[lane].timeout(load.size, timeout)

    # How a request ends. What comes of an attempt that was aborted meanwhile counts for nothing.

    def succeeded(self, attempt: Attempt, response: Response, now: float) -> AttemptReport:
        if not self._end(attempt, now):
            return AttemptReport()
        if attempt.lane.copies:
            return AttemptReport(self.outbound.settle_copy(attempt, response.acks, now))
        self.polling.fallback.request_succeeded(attempt.started)
        report, arrived = self._take_in(attempt, response, now)
        if attempt.lane is Lane.POLL:
            self.inbox.poll_answered()
            is_ours = response.extra.session is not None
            had_cause = bool(
                arrived or attempt.items or (is_ours and attempt.request.acks and not attempt.wait)
            )
            self.polling.answered(
                attempt, now, had_cause=had_cause, is_ours=is_ours, pause=response.extra.pause
            )
        return report

    def streamed(self, attempt: Attempt, event: Response, now: float) -> AttemptReport:
        if self.flying.get(attempt.lane) is not attempt:
            return AttemptReport()
        if not self.inbound.spend_credit(event):
            return self.failed(attempt, ProtocolError("the server streamed more than it was asked for"), now)
        report, arrived = self._take_in(attempt, event, now)
        attempt.forget_acks()
        self.polling.event(now, has_news=arrived > 0, pause=event.extra.pause)
        return report

    def stream_ended(self, attempt: Attempt, now: float) -> AttemptReport:
        if self._end(attempt, now):
            self.inbox.poll_answered()
            self.polling.stream_ended(attempt, now)
        return AttemptReport()

    def _take_in(self, attempt: Attempt, response: Response, now: float) -> tuple[AttemptReport, int]:
        """Act on a whole response or on an event. Also returns how many of its messages were new."""
        self.retry.succeed()
        self._batcher.answered(attempt, now)
        self.remote.answered(attempt.request.extra, response.extra, self.sender.streams.current, now)
        report = AttemptReport(self.outbound.settle(attempt, response, now))
        self.inbound.settle(attempt, response)
        if self.remote.names_another_user(response.extra):
            self.inbound.head.rewind(now)
        if not (self._settings.receive and self.lifecycle.takes_messages):
            return report, 0
        report.missed = response.extra.missed
        return report, self.inbound.take_in(attempt, response, now)

    def failed(self, attempt: Attempt, error: Error, now: float, *, left: bool = True) -> AttemptReport:
        if not self._end(attempt, now):
            return AttemptReport()
        if attempt.lane.copies:
            self.retry.obey(error, now)
            return AttemptReport(self.outbound.settle_copy(attempt, [], now))
        self.polling.failed(attempt, error, now, left=left)
        self.retry.last_error = error  # even one that does not count against the connection
        is_displaced = status_of(error) == HTTPStatus.CONFLICT
        if is_displaced and self.remote.peer.session is not None:
            self.inbound.head.rewind(now)
        if not self._batcher.split(attempt, error, now):
            if (refusal := self._batcher.refusal(attempt, error, now)) is not None:
                return AttemptReport(refused=self._refuse(attempt, refusal, now), error=error)
            only_receives = bool(attempt.request.extra.window) and not attempt.items
            self.retry.fail(
                error, attempt.round, now, of_download=only_receives and left and may_be_for_size(error)
            )
            if left:
                self._shrink(attempt, error, now)
            if attempt.is_idle_poll:
                self.polling.cut(attempt, now)
        self.sender.put_back(attempt.items, left=left)
        self.queues.put_back([], attempt.request.acks)
        return AttemptReport(error=error)

    def _shrink(self, attempt: Attempt, error: Error, now: float) -> None:
        """Either the request or its response may have been too long for the link."""
        self._batcher.failed(attempt, error, now)
        self.inbound.failed(attempt, error, now)

    def _refuse(self, attempt: Attempt, refusal: Refusal, now: float) -> list[tuple[Outgoing, Error]]:
        for ack in attempt.request.acks:
            why = f"the handler did run, but {refusal.excuse}" if ack.outcome is None else "not handled"
            self.inbox.substitute(ack, Ack(ack.id, error=why, outcome=ack.outcome), now)
        return [(item, refusal.error) for item in self.sender.remove(attempt.items)]

    def timed_out(self, attempt: Attempt, error: Error, now: float) -> AttemptReport:
        """An ack that is merely overdue is no failure: the handler may be slow."""
        if attempt.timeout >= self._settings.poll_timeout or attempt.lane.copies:
            return self.failed(attempt, error, now)
        if self.flying.get(attempt.lane) is attempt:
            self._shrink(attempt, error, now)
        self.abort(attempt, now, overdue=True)
        return AttemptReport()

    def abort(self, attempt: Attempt, now: float, *, overdue: bool = False) -> None:
        if self.flying.get(attempt.lane) is attempt and not attempt.lane.copies:
            if attempt.lane is Lane.POLL:
                self.polling.abort(now)
            if now >= attempt.started + self._settings.timings.greeting:
                self.remote.stop_awaiting_greeting()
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
            self.lifecycle.move(Trigger.END)
        return True

"""Hands the server's messages to the user: to handlers on the dispatch thread, or to `receive`.

Invariant: one message is out at a time, and the core gets exactly one result for it, whatever its handler
raises. Without that the message would keep its place in the window for good. Handlers run outside the lock,
so that they can use the client. No thread waits for a message that may not run yet: see `mailbox.head`.
"""

import contextlib
from functools import partial
from typing import Any

from msgspec import Raw

from .. import observer, options
from .._system import forks
from .._system.process import Birthplace
from .._system.threads import Dispatcher, forked_in_handler, let_others_run, log, report
from ..errors import Closed, Error, Retry, StoreError
from ..protocol.messages import NO_BODY, Ack, Envelope, Message
from . import clock
from .config import Config
from .link.calls import NEVER, NOW
from .mailbox.protocol import ClientProtocol
from .monitor import TURN_S, Monitor
from .outbox.writer import OutboxWriter
from .status import Status


class Reception:
    """A part of the runtime. Its public methods need the lock."""

    def __init__(
        self,
        core: ClientProtocol,
        config: Config,
        monitor: Monitor,
        dispatcher: Dispatcher,
        status: Status,
        writer: OutboxWriter | None,
    ) -> None:
        self._core = core
        self._handlers = config.handlers
        self._codec = config.codec
        self._lock = monitor.lock
        self._changing = monitor.changing
        self._dispatcher = dispatcher
        self._writer = writer
        self._progressed = monitor.progressed
        self._wait_for = monitor.wait_for
        self._birthplace = Birthplace()
        self._scheduled = False
        self._expired = 0  # of the core's count, those that have been seen here
        self._passed = 0  # likewise
        self._has_received = False  # `receive` has been called
        self._unclaimed_after = config.settings.timings.unclaimed
        self._unclaimed_at = NEVER
        self._status = status
        self.alarm = clock.ClockAlarm("retry", self._ring, config.settings.timings.glance)

    def schedule(self) -> None:
        """Have the dispatch thread run handlers, now or when they will have something to do."""
        if self._scheduled or (at := self._core.inbound.handlers_at()) == NEVER:
            return
        if not self._handlers:
            with contextlib.suppress(RuntimeError):  # no thread can be started, as at exit
                self._pass_unclaimed()
        elif at == NOW or at <= clock.now():
            self._dispatcher.submit(self._take_turn)
            self._scheduled = True
        else:
            self.alarm.set(at)

    def _pass_unclaimed(self) -> None:
        """A program that has no handler may be about to add one, or to call `receive`. It gets a moment."""
        if self._has_received or not self._core.inbound.may_pass_all:
            return
        now = clock.now()
        self._unclaimed_at = min(self._unclaimed_at, now + self._unclaimed_after)
        if now < self._unclaimed_at:
            self.alarm.set(self._unclaimed_at)
        else:
            self._core.inbound.head.pass_all(now)
            self._cleared_away()
            self._report_passes()

    def _ring(self) -> float:
        with self._lock:
            self.schedule()
        return NEVER

    def take(self) -> Message | None:
        """The next message for `receive`, acknowledged."""
        with self._changing:
            message = self._take()
            self._core.inbound.head.in_hand = None
        return message

    def _take(self) -> Message | None:
        core, handlers = self._core, self._handlers
        while not handlers:
            self._has_received = True
            now, was_awaiting = clock.now(), core.inbound.acks_awaited
            envelope = core.inbound.take_for_receive(now)
            if core.inbound.head.expired != self._expired or core.inbound.acks_awaited != was_awaiting:
                self._cleared_away()
            if envelope is None:
                break
            opened = handlers.open(
                handlers.owner(),
                envelope,
                envelope.date,
                defer=self._dispatcher.submit,
                attempt=envelope.attempt,
                acknowledge=partial(self._acknowledge, core.remote.login.changes),
            )
            if core.inbound.received(
                envelope, Ack(envelope.id) if isinstance(opened, Message) else opened, now
            ):
                self._progressed()
            if self._writer is not None:
                self._writer.note_acks()
            if isinstance(opened, Message):
                return opened
            core.inbound.head.in_hand = None
        return None

    def _take_turn(self) -> None:
        core, head, writer = self._core, self._core.inbound.head, self._writer
        run, owner = self._handlers.run, self._handlers.owner()
        replies, generation = core.inbox.takes_replies, forks.generation
        with self._lock:
            now = clock.now()
            until = now + TURN_S
            # A change of user gives back the messages that are unanswered, which ends this turn.
            acknowledge = partial(self._acknowledge, core.remote.login.changes)
            envelope = self._next(now, in_time=True)
        while envelope is not None:
            try:
                attempt, may_pass = head.attempt, core.remote.offer.remarks
                result = run(
                    owner, envelope, replies, envelope.date, None, None, attempt, acknowledge, may_pass
                )
            except BaseException as error:  # such as KeyboardInterrupt; this thread has nobody to pass it to
                if forked_in_handler():
                    raise
                report("A handler failed", error)
                result = Ack(envelope.id, error="the handler failed")
            if forks.generation != generation:  # the handler forked, and this is the child
                return
            if head.answered and isinstance(result, Retry):
                log.warning(
                    "The handler for event %r raised Retry after ack(), which is too late", envelope.event
                )
            with self._lock:
                now = clock.now()
                if core.inbound.handled(result, now):
                    self._progressed()
                if writer is not None:
                    writer.note_acks()
                if may_pass and type(result) is Ack and result.outcome is not None:
                    self._passed_late(now)
                envelope = self._next(now, now < until)
        if core.inbox.envelopes:
            let_others_run()

    def _passed_late(self, now: float) -> None:
        """The receiver that was to take a message had gone. Another may have come since."""
        self._core.inbound.want(self._handlers.interest(), now)
        self._cleared_away()

    def _next(self, now: float, in_time: bool) -> Envelope | None:
        if in_time and self._core.inbox.envelopes:
            interest = self._handlers.interest()
            if interest is None or interest:
                if (envelope := self._core.inbound.take_for_handler(interest, now)) is not None:
                    if self._core.inbox.is_acknowledged(envelope):  # its ack may have been queued just now
                        self._progressed()
                    return envelope
                self._cleared_away()
        self._scheduled = False
        self._report_passes()
        self.schedule()
        return None

    def _report_passes(self) -> None:
        total = self._core.inbound.head.passes.count
        count, self._passed = total - self._passed, total
        if count and (watcher := observer.current) is not None:
            watcher.passed(count)

    def _cleared_away(self) -> None:
        """The core may have passed, dropped or announced messages. Logging waits until the lock is free."""
        head, later = self._core.inbound.head, self._dispatcher.submit
        for event in head.passes.take_news():
            later(partial(log.warning, "No handler for event %r: its messages stay on the server", event))
        if head.expired != self._expired:
            self._expired = head.expired
            self._status.missed()
        self._progressed()

    def _acknowledge(self, logins: int, message: Message, reply: Any, timeout: float) -> None:
        """`Message.ack`, on any thread and without the lock.

        ``logins`` is how often the user had changed when the message was handed over.
        """
        options.seconds("timeout", timeout, zero=True)
        if not self._birthplace.here:
            raise Closed("this message was received before the fork: only the parent can acknowledge it")
        inbox, head = self._core.inbox, self._core.inbound.head
        body = NO_BODY if reply is None or not inbox.takes_replies else Raw(self._codec.encode(reply))
        with self._lock:
            if head.running is not None and head.running.id == message.id:
                with self._changing:
                    head.answer_early(Ack(message.id, body), clock.now())
            elif inbox.is_unanswered(message.id):
                raise Error("this message is waiting to be retried: call ack() while its handler runs")
            elif body:
                raise Error("this message has been acknowledged already, so it is too late for a reply")
            owed = self._core.unconfirmed_acks()
        if owed:
            self._await_confirmation(owed, timeout)
        if self._core.remote.login.changes != logins:
            raise Closed("the credentials have named another user since, so the message may come again")

    def _await_confirmation(self, owed: set[str], timeout: float) -> None:
        if self._writer is not None:
            with contextlib.suppress(StoreError):  # the server's confirmation is enough
                self._writer.write()
        with self._lock:
            self._core.inbox.await_acks()
            self._progressed()
            self._wait_for(
                lambda: owed.isdisjoint(self._core.unconfirmed_acks()), timeout, "the ack was not confirmed"
            )

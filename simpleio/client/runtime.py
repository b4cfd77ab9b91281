"""A client as it runs in one process: the core under one lock, and the parts that act on what it says.

The core decides everything, and knows no thread or clock. This module starts, stops and closes the client,
and passes what the lanes report to the parts: `Sending`, `Reception`, `Status` and the `OutboxWriter`.
Each has its own fields. All keep the rules of the lock, which are in `monitor`. Other kinds of request than
the mailbox's are started, stopped and closed along with it: see `drivers`.

Invariant: no thread holds the Client, so a dropped one is collected.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from .. import observer
from .._system import forks
from .._system.log_limits import limit_request_lines, requesting
from .._system.process import Birthplace
from .._system.threads import Afterwards, Condition, Dispatcher, join, new_lock
from ..delivery import Delivery
from ..errors import Closed, Error, ProtocolError
from ..protocol.ids import new_token
from ..protocol.messages import Message, Response
from ..protocol.wire import Encoded
from ..queues import Queue
from . import clock
from .config import Config
from .drivers import Driver, Host
from .http.lanes import Hooks, Lanes
from .http.transport import Transport
from .jobs.worker import QueueWorker
from .mailbox.attempts import COPY_LANES, Attempt, AttemptReport, Lane
from .mailbox.phases import EXIT_STALL_S, ExitPatience, Phase
from .mailbox.protocol import ClientProtocol
from .monitor import CLOSED, MailboxLanes, Monitor
from .outbox.writer import OutboxWriter
from .reception import Reception
from .sending import Sending
from .status import Status

if TYPE_CHECKING:
    from .outbox.file import Outbox

D = TypeVar("D", bound=Driver)

JOIN_S = 0.2  # that a stop waits for threads; one that is still connecting ends later, by itself


class Runtime:
    """Public methods take the lock themselves."""

    def __init__(
        self, config: Config, id: str | int, outbox: "Outbox | None" = None, *, chosen: bool
    ) -> None:
        self.config = config
        self.id = id
        self.lock = new_lock()
        changed = Condition(self.lock)
        writer = self._writer = None if outbox is None else OutboxWriter(outbox, changed)
        journal = None if writer is None else writer.journal
        settings = replace(config.settings, chosen=chosen)
        stream = new_token() if outbox is None else outbox.stream
        core = self._core = ClientProtocol(settings, str(id), stream, config.multiplex.duration, journal)
        dispatcher = self._dispatcher = Dispatcher()
        afterwards = self._afterwards = Afterwards()
        monitor = self.monitor = Monitor(core, self.lock, changed, self._mend)
        self.sending = Sending(core, config, monitor, dispatcher, afterwards, outbox, writer)
        self._status = Status(core.retry, config, dispatcher, afterwards)
        self._reception = Reception(core, config, monitor, dispatcher, self._status, writer)
        self.drivers: tuple[Driver, ...] = ()  # those that the program has needed
        self._outbox = outbox
        self._birthplace = Birthplace()
        self._left: list[Delivery] = []  # at the close
        self._jar = config.endpoint.new_jar()
        limit_request_lines()
        self.outbox_handle: Queue | None = None
        if outbox is not None:
            from .outbox.handle import OutboxHandle  # only now, for the sake of a quick import

            self.outbox_handle = OutboxHandle(outbox.path, self.sending)
            core.inbox.restore(outbox.owed_acks(), clock.now())
            self.sending.restore(outbox)
        observer.register(self)

    # What callers may ask

    @property
    def closed(self) -> bool:
        return self._core.lifecycle.closed

    @property
    def connected(self) -> bool:
        return self._core.retry.connected

    @property
    def meant_to_run(self) -> bool:
        """Whether a forked child should connect on first use."""
        return self._core.lifecycle.started or self.monitor.dormant

    @property
    def needs_closing(self) -> bool:
        """Whether it has threads, messages or a file to see to."""
        return not self.closed and any(
            (self._core.lifecycle.started, self._core.sender.pending, self._outbox)
        )

    def stats(self) -> dict[str, Any]:
        core = self._core
        with self.lock:
            return {
                "connected": core.retry.connected,
                "pending": len(core.sender.pending),
                "inbox": self._unhandled,
                "received": core.inbox.received,
                "confirmed": core.sender.confirmed,
                "refused": self.sending.refused,
                "failed": self.sending.failed,
                "requests": self._status.requests,
                "errors": self._status.errors,
                "last_error": core.retry.last_error,
            }

    def levels(self) -> dict[str, int]:
        if self.closed or not self._birthplace.here:
            return {}
        return {"client.queue": len(self._core.sender.pending), "client.inbox": self._unhandled}

    @property
    def _unhandled(self) -> int:
        return self._core.inbox.unhandled + sum(driver.backlog for driver in self.drivers)

    def describe(self) -> str:
        """For ``repr``, which must not wait for the lock."""
        core, state = self._core, self.monitor.explain()[0]
        return f"{len(core.sender.pending)} pending, {self._unhandled} in the inbox, {state}"

    # Starting and stopping

    def driver(self, kind: Callable[[Host], D]) -> D:
        """The one driver of this kind, made and started if need be. Raises ``Closed``."""
        with self.lock:
            self._require_running()
            found = [driver for driver in self.drivers if type(driver) is kind]
            return cast(D, found[0]) if found else self.add_driver(kind)

    def add_driver(self, make: Callable[[Host], D]) -> D:
        """Raises ``Closed``."""
        with self.lock, self.monitor.changing:
            self._require_running()
            shared = self.config, self.monitor, self._dispatcher, self._afterwards, self._status
            new = make(Host(str(self.id), *shared, self.new_transport, self.sending.log_limiter))
            self.drivers += (new,)
            if self._core.lifecycle.started:
                new.start()
            return new

    def _require_running(self) -> None:
        if self._core.phase is not Phase.RUNNING:
            self.monitor.require_open()
            raise Closed(CLOSED)

    def connect(self) -> None:
        """Start now, or on first use where threads would endanger the workers that are yet to be forked."""
        with self.lock:
            self.monitor.require_open()
            core = self._core
            has_work = any((core.lifecycle.started, core.sender.pending, self.config.handlers, self.drivers))
            if forks.will_fork_unsafely() and not has_work:
                self.monitor.start_on_first_use()
                return
        forks.warn_if_threads_are_unsafe()
        with self.lock, self.monitor.changing:
            if not self.closed:
                self._start()

    def wake(self) -> None:
        """This is the first use."""
        forks.warn_if_threads_are_unsafe()
        with self.lock, self.monitor.changing:
            if self.monitor.dormant:
                self._start()

    def _start(self) -> None:
        if not self._core.lifecycle.started:
            self._core.start()
        self._start_threads()

    def _start_threads(self) -> None:
        if self.config.handlers:
            self._core.inbound.want_messages()
        self.monitor.start(self._new_lanes)
        self._dispatcher.stay(True)
        for driver in self.drivers:
            driver.start()
        self._reception.schedule()

    def _new_lanes(self) -> MailboxLanes:
        hooks = Hooks(
            connect=self.new_transport,
            prepare=self._give_up_due,
            began=self._began,
            report=self._ended,
            encode=self._encode,
            decode=self._decode,
            after_report=self._afterwards.run,
            recover=self._recover,
        )
        return Lanes(self._core, self.lock, hooks, (Lane.POLL, Lane.SEND, Lane.ACK), spare=COPY_LANES)

    def new_transport(self) -> Transport:
        """A connection to the endpoint, which shares this runtime's cookies."""
        config, settings = self.config, self.config.settings
        return Transport(
            config.endpoint, self._jar, settings.poll_timeout, config.max_response_size, settings.timings
        )

    def stop(self) -> None:
        with self.lock, self.monitor.changing:
            self._core.lifecycle.started = self.monitor.dormant = False
            threads = self._stop_threads()
        join(threads, JOIN_S)

    def _stop_threads(self) -> list[threading.Thread | None]:
        """Returns those that will end soon."""
        threads: list[threading.Thread | None] = [*self.monitor.stop()]
        for driver in self.drivers:
            threads += driver.stop()
            driver.hurry()
        self._core.stop()
        self._status.announce()
        self._dispatcher.stay(False)
        self.monitor.changed.notify_all()
        if not (self._core.inbound.handler_running or self._has_busy_driver):
            threads.append(self._dispatcher.thread)
        return threads

    @property
    def _has_busy_driver(self) -> bool:
        return any(driver.busy for driver in self.drivers)

    def _wind_up_drivers(self, deadline: float) -> None:
        for driver in self.drivers:
            driver.wind_up(deadline)

    def _mend(self) -> None:
        """A caller was stopped in the middle of a change. Each step is harmless if it is not needed."""
        core = self._core
        core.mend(clock.now())
        self.sending.mend()
        if core.lifecycle.started and not self.closed:
            with suppress(RuntimeError):  # no thread can be started, which may be what stopped the caller
                self._start_threads()
        else:
            self._stop_threads()
        if self.config.handlers:
            core.inbound.want(self.config.handlers.interest(), clock.now())
        if self._writer is not None:
            self._writer.note_acks()
        self.monitor.progressed()

    def replace_poll(self, delayed: bool) -> None:
        with self.lock, self.monitor.changing:
            if (lanes := self.monitor.lanes) is not None:
                poll = self._core.flying.get(Lane.POLL)
                if poll is not None and not poll.items:
                    lanes.abort(Lane.POLL)
                self._core.hurry()
                if delayed:
                    self._core.retry.delay(clock.now())
                else:
                    for driver in self.drivers:
                        driver.hurry()
                lanes.kick()

    # Closing. The core says how long to wait, and for what: see `mailbox.phases`.

    def close(self, timeout: float) -> list[Delivery]:
        is_in_handler = self._dispatcher.is_current or any(each.owns_this_thread for each in self.drivers)
        if is_in_handler and not self.closed:  # the caller's own ack or report is still to come
            with self.lock:
                self._core.inbound.handlers_suspended = True
                self._wind_up_drivers(clock.now() + timeout)
            self._dispatcher.submit(partial(self._close, timeout))
            return []
        return self._close(timeout)

    def _close(self, timeout: float) -> list[Delivery]:
        began, was_closed = clock.now(), self.closed
        try:
            with self.lock, self.monitor.changing:
                if not self.closed:
                    self._core.close(timeout, began)
                    self._wait_for_drivers(began + timeout)
                    self._wait_until_closed()
                    self._warn_of_unfinished_receiving()
        finally:  # Ctrl-C cuts the waiting short, but still closes
            with self.lock, self.monitor.changing:
                self._left += self.sending.give_up()
                self._wind_up_drivers(clock.now())
            self._release()
        return [] if was_closed else list(self._left)  # whichever of two callers gave them up

    def _wait_for_drivers(self, deadline: float) -> None:
        """They come first, since their handlers may still send. The mailbox flushes meanwhile."""
        self._wind_up_drivers(deadline)
        self.monitor.progressed()
        while self._has_busy_driver and not self.closed and clock.now() < deadline:
            clock.sleep_until(self.monitor.changed, deadline)

    def _wait_until_closed(self) -> None:
        core, writer = self._core, self._writer
        while True:
            has_handlers = core.inbound.handler_running or bool(self.config.handlers)
            wait = core.advance(
                clock.now(),
                handlers_can_run=has_handlers and not self._dispatcher.is_current,
                outbox_erased=writer is None or writer.erased,
            )
            if wait is None:
                return
            if wait.reconnect:
                self._start()
                continue
            if writer is not None and core.phase is Phase.GOODBYE:
                writer.hurry()
            if self.monitor.lanes is not None:
                self.monitor.lanes.kick()
            clock.sleep_until(self.monitor.changed, wait.until)

    def _warn_of_unfinished_receiving(self) -> None:
        inbox, warn = self._core.inbox, partial(self._afterwards.log, logging.WARNING)
        if inbox.head_is_acknowledged:
            text = "Closed with %d confirmed message(s) that will be lost if the process ends now"
            warn(text, sum(map(inbox.is_acknowledged, inbox.envelopes)))
        count = self._core.inbound.may_come_again
        if count and (self._outbox is None or self._core.inbound.handler_running):  # an outbox keeps the acks
            warn("Closed before %d message(s) were acknowledged, so they may be handled again", count)

    def _release(self) -> None:
        self.stop()
        self.sending.alarm.stop()
        self._reception.alarm.stop()
        join([self.sending.alarm.thread, self._reception.alarm.thread], JOIN_S)
        self._afterwards.run()
        if self._writer is not None:
            self._writer.finish(JOIN_S)

    def halt(self) -> None:
        """The program has been halted, so `receive` must not acknowledge a message on its behalf."""
        with self.lock:
            if not self.config.handlers:
                self._core.halt()

    def end_jobs_within(self, seconds: float) -> None:
        with self.lock:
            for driver in self.drivers:
                if isinstance(driver, QueueWorker):
                    driver.wind_up(clock.now() + seconds)

    def flush_and_stay_open(self, deadline: float) -> None:
        """Wait for what was sent so far, as patiently as an exit does."""
        with self.lock:
            exit_patience = self._core.exit_patience(deadline, clock.now())
            while self._core.delays_exit(exit_patience, clock.now()):
                self.monitor.changed.wait(0.1)

    def prepare_to_exit(self, deadline: float) -> ExitPatience:
        with self.lock:
            self._wind_up_drivers(min(deadline, clock.now() + EXIT_STALL_S))
            exit_patience = self._core.prepare_to_exit(deadline, clock.now())
            self.monitor.progressed()
            return exit_patience

    def delay_exit(self, exit_patience: ExitPatience | None = None) -> None:
        """Wait for the drivers and, with ``exit_patience``, for the mailbox."""
        with self.lock:
            while (exit_patience and self._core.delays_exit(exit_patience, clock.now())) or any(
                driver.delays_exit for driver in self.drivers
            ):
                self.monitor.changed.wait(0.1)

    def close_at_exit(self, deadline: float) -> None:
        self.close(self._core.time_to_close_at_exit(deadline, clock.now()))

    # For the lanes: see `Hooks`

    def _encode(self, attempt: Attempt) -> Encoded:
        return self.config.wire.encode_request(attempt.request)

    def _decode(self, attempt: Attempt, data: bytes) -> Response:
        try:
            return self.config.wire.decode_response(data, attempt.request)
        except ProtocolError as error:
            raise ProtocolError(f"the answer is not the {self.config.wire.name} protocol: {error}") from None

    def _give_up_due(self, now: float) -> bool:
        """Fail the messages that must not leave. The alarm for their ttl is late after a suspension."""
        if is_due := self._core.sender.next_expiry <= now or self._core.outbound.has_unsendable:
            self.sending.expire_due(now)
        return is_due

    def _began(self, attempt: Attempt) -> None:
        requesting.set(self.sending.log_limiter)
        self._status.began(attempt)

    def _ended(self, report: AttemptReport) -> None:
        requesting.set(None)
        self.sending.settle(report)
        if self._writer is not None:
            self._writer.note_acks()
        self._status.ended(report)
        self._reception.schedule()
        self.monitor.progressed()

    def _recover(self, error: Error) -> None:
        """The last act of a network thread that has raised: say that we are disconnected, and start anew."""
        requesting.set(None)
        with self.lock:
            lanes = self.monitor.lanes
            if lanes is None or not self.monitor.on_a_lane:
                return
            self._core.retry.break_down(error, clock.now())
            self._status.count_error(error)
            self._status.announce()
            lanes.stop()
            self.sending.gather_strays(error)
            self.monitor.restart(self._new_lanes)
        self._afterwards.run()

    # Receiving and waiting

    def handler_added(self) -> None:
        with self.lock, self.monitor.changing:
            if self.config.handlers:
                self._core.inbound.want(self.config.handlers.interest(), clock.now())
                self.monitor.progressed()
                self._reception.schedule()

    def receive(self, timeout: float | None) -> Message:
        self.monitor.hint_before_wait(timeout)
        with self.lock:
            if not self._core.inbound.has_taker:
                with self.monitor.changing:
                    self._core.inbound.want_messages()
                    self.monitor.progressed()
            if (message := self._reception.take()) is not None:
                return message
            what = "no message (handlers take them all)" if self.config.handlers else "no message"
            return self.monitor.wait_for(self._reception.take, timeout, what)

    def wait_connected(self, timeout: float | None) -> None:
        self.monitor.hint_before_wait(timeout)
        with self.lock:
            self.monitor.wait_for(lambda: self.connected, timeout, "no connection")

    def wait_closed(self, timeout: float | None) -> None:
        self.monitor.hint_before_wait(timeout)
        with self.lock:
            self.monitor.wait_for(lambda: self.closed, timeout, "the client was not closed")

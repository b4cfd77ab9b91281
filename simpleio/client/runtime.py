"""A client as it runs in one process: the core under one lock, and the threads that act on what it says.

The core decides everything, and knows no thread or clock. This module gives it the time, makes callers wait,
and turns its outcomes into settled deliveries, signals and log lines.

Invariant: the core is changed only under the lock, and whoever changes it calls `_progressed`, or a lane
would sleep through its turn. The lock is never held for I/O or for users' code, logging handlers included,
because those may call `send`.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from .. import observer
from .._system import forks
from .._system.echoes import Damper, damp_request_lines, requesting
from .._system.threads import Afterwards, Dispatcher, join, patience
from ..delivery import Deliveries, Delivery
from ..errors import Closed, Error, Expired, QueueFull, Timeout
from ..protocol.ids import new_token
from ..protocol.messages import Message
from ..queues import DROPPED, Queue
from ..signals import Signal
from . import clock
from .config import Config
from .core.attempts import Attempt, Lane, Outcome
from .core.phases import ExitPatience, Phase, time_to_close_at_exit
from .core.protocol import ClientProtocol
from .core.queues import Outgoing
from .keeper import Keeper
from .poller import Poller
from .reception import Reception
from .transport import Transport

if TYPE_CHECKING:
    from .outbox import Failure, Outbox

T = TypeVar("T")

JOIN = 0.2  # seconds that a stop waits for threads; one that is still connecting ends later, by itself
RESTART = 0.1  # seconds before network threads that failed are replaced; the backoff delay applies too
CLOSED = "the client is closed: make a new one"


class Runtime:
    """Public methods take the lock themselves. No thread holds the Client, so a dropped one is collected."""

    def __init__(
        self, config: Config, id: str | int, outbox: "Outbox | None" = None, *, chosen: bool
    ) -> None:
        self.config = config
        self.id = id
        self.lock = threading.RLock()
        self.dormant = False  # it is meant to run, and starts when it is first used
        self._changed = threading.Condition(self.lock)
        stream = new_token() if outbox is None else outbox.stream
        self._keeper = None if outbox is None else Keeper(outbox, self._changed)
        journal = None if self._keeper is None else self._keeper.journal
        settings = replace(config.settings, chosen=chosen)
        run = stream  # which tells the server that we sent this stream's messages, and are not replaying them
        self._core = ClientProtocol(settings, str(id), run, stream, config.multiplex.duration, journal)
        self._dispatcher = Dispatcher()
        self._afterwards = Afterwards()
        self._deliveries = Deliveries(self, self._dispatcher, config.codec)
        self._turnstile = self._deliveries.turnstile
        self._reception = Reception(
            self._core, config, self.lock, self._dispatcher, self._keeper, self._progressed, self._wait_for
        )
        self._expiry = clock.Alarm("expiry", self._expire)
        self._poller: Poller | None = None
        self._outbox = outbox
        self._storing = self._storing_bytes = 0  # messages on their way into the outbox
        self._max_callbacks = max(config.max_pending, 1000)
        self._left: list[Delivery] = []  # at the close
        self._why_closed = CLOSED
        self._counts = dict.fromkeys(("refused", "failed", "requests", "errors"), 0)
        self._jar = config.endpoint.new_jar()
        self._announced = False  # which of `connected` and `disconnected` fired last
        self._outage_logged = False
        self._damper = Damper()
        damp_request_lines()
        self.outbox_handle: Queue | None = None
        if outbox is not None:
            from .outbox_handle import OutboxHandle  # only now, for the sake of a quick import

            self.outbox_handle = OutboxHandle(outbox.path, self)
            self._restore(outbox)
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
        return self._core.started or self.dormant

    @property
    def needs_closing(self) -> bool:
        """Whether it has threads, messages or a file to see to."""
        return not self.closed and any((self._core.started, self._core.sender.pending, self._outbox))

    def stats(self) -> dict[str, Any]:
        core = self._core
        with self.lock:
            return {
                "connected": core.retry.connected,
                "pending": len(core.sender.pending),
                "inbox": core.inbox.unhandled,
                "received": core.inbox.received,
                "confirmed": core.sender.confirmed,
                **self._counts,
                "last_error": core.retry.last_error,
            }

    def levels(self) -> dict[str, int]:
        if self.closed or not self._deliveries.birthplace.here:
            return {}
        return {"client.queue": len(self._core.sender.pending), "client.inbox": self._core.inbox.unhandled}

    def describe(self) -> str:
        """For ``repr``, which must not wait for the lock."""
        core = self._core
        return f"{len(core.sender.pending)} pending, {core.inbox.unhandled} in the inbox, {self.explain()[0]}"

    def explain(self, id: str = "") -> tuple[str, BaseException | None]:
        """Why a wait is taking so long, and the last failure."""
        if self.dormant:
            return "forked: starts on first use", None
        if self._poller is None:
            return ("closed" if self.closed else "not running: call connect()"), None
        return self._core.retry.explain()

    # Starting and stopping

    def connect(self) -> None:
        """Start now, or on first use where threads would endanger the workers that are yet to be forked."""
        with self.lock:
            if self.closed:
                raise Closed(self._why_closed)
            has_work = any((self._core.started, self._core.sender.pending, self.config.handlers))
            if forks.will_fork_unsafely() and not has_work:
                self.start_on_first_use()
                return
        forks.warn_if_threads_are_unsafe()
        with self.lock:
            if not self.closed:
                self._start()

    def start_on_first_use(self) -> None:
        self.dormant = True

    def wake(self) -> None:
        """This is the first use."""
        forks.warn_if_threads_are_unsafe()
        with self.lock:
            if self.dormant:
                self._start()

    def _start(self) -> None:
        self.dormant = False
        if self._poller is None:
            self._poller = self._new_poller()
            self._core.start()
            if self.config.handlers:
                self._core.want_messages()
            self._dispatcher.stay(True)
            self._reception.schedule()

    def _new_poller(self) -> Poller:
        config = self.config
        connect = partial(
            Transport, config.endpoint, self._jar, config.settings.poll_timeout, config.max_response_size
        )
        return Poller(
            self._core,
            self.lock,
            config.wire,
            connect,
            self._expire_due,
            self._began,
            self._ended,
            self._afterwards.run,
            self._recover,
        )

    def stop(self) -> None:
        with self.lock:
            self.dormant = False
            poller, self._poller = self._poller, None
            threads: list[threading.Thread | None] = []
            if poller is not None:
                poller.stop()
                threads += poller.threads
            self._core.stop()
            self._announce()
            self._dispatcher.stay(False)
            self._changed.notify_all()
            if not self._core.handler_running:
                threads.append(self._dispatcher.thread)
        join(threads, JOIN)

    def replace_poll(self, delayed: bool) -> None:
        with self.lock:
            if self._poller is not None:
                poll = self._core.flying.get(Lane.POLL)
                if poll is not None and not poll.items:
                    self._poller.abort(Lane.POLL)
                self._core.hurry()
                if delayed:
                    self._core.retry.delay(clock.now())
                self._poller.kick()

    # Closing. The core says how long to wait, and for what: see `core.phases`.

    def close(self, timeout: float) -> list[Delivery]:
        if self._dispatcher.is_current and not self.closed:  # the caller's own ack is still to come
            with self.lock:
                self._core.suspend_handlers()
            self._dispatcher.submit(partial(self._close, timeout))
            return []
        return self._close(timeout)

    def _close(self, timeout: float) -> list[Delivery]:
        began, was_closed = clock.now(), self.closed
        try:
            with self.lock:
                if not self.closed:
                    self._core.close(timeout, began)
                    self._wait_until_closed()
                    self._warn_of_unfinished_receiving()
        finally:  # Ctrl-C cuts the waiting short, but still closes
            with self.lock:
                self._left += self._give_up()
            self._release()
        return [] if was_closed else list(self._left)  # whichever of two callers gave them up

    def _wait_until_closed(self) -> None:
        core, keeper = self._core, self._keeper
        while True:
            has_handlers = core.handler_running or bool(self.config.handlers)
            wait = core.advance(
                clock.now(),
                handlers_can_run=has_handlers and not self._dispatcher.is_current,
                outbox_erased=keeper is None or keeper.erased,
            )
            if wait is None:
                return
            if wait.reconnect:
                self._start()
                continue
            if keeper is not None and core.phase is Phase.GOODBYE:
                keeper.hurry()
            if self._poller is not None:
                self._poller.kick()
            clock.sleep_until(self._changed, wait.until)

    def _warn_of_unfinished_receiving(self) -> None:
        inbox, warn = self._core.inbox, partial(self._afterwards.log, logging.WARNING)
        if inbox.ack_on_arrival and inbox.envelopes:
            text = "Closed with %d confirmed message(s) that will be lost if the process ends now"
            warn(text, len(inbox.envelopes))
        count = self._core.may_come_again
        if count and (self._outbox is None or self._core.handler_running):  # an outbox keeps the acks
            warn("Closed before %d message(s) were acknowledged, so they may be handled again", count)

    def _give_up(self) -> list[Delivery]:
        """Fail what a closed client still holds. It stays in the outbox, if there is one."""
        items = self._core.give_up()
        kept = "" if self._outbox is None else f"in {self._outbox.path} for the next run"
        if items:
            text = "Closed with %d message(s) unconfirmed%s: %s"
            where = f", which stay {kept}" if kept else ""
            self._afterwards.log(logging.WARNING, text, len(items), where, self.explain()[0])

        def why(item: Outgoing) -> str:
            return "the client was closed" + (f"; the message stays {kept}" if kept else f", {_fate(item)}")

        return self._fail_deliveries([(item, Closed(why(item))) for item in items], told=True)

    def _release(self) -> None:
        self.stop()
        self._expiry.stop()
        self._reception.alarm.stop()
        join([self._expiry.thread, self._reception.alarm.thread], JOIN)
        self._afterwards.run()
        if self._keeper is not None:
            self._keeper.finish(JOIN)

    def forbid(self, why: str = CLOSED) -> None:
        """Close a runtime that has never been used."""
        self._why_closed = why
        self._core.give_up()

    def halt(self) -> None:
        """The program has been halted, so `receive` must not acknowledge a message on its behalf."""
        with self.lock:
            if not self.config.handlers:
                self._core.halt()

    def prepare_to_exit(self, deadline: float) -> ExitPatience:
        with self.lock:
            exit_patience = self._core.prepare_to_exit(deadline, clock.now())
            self._progressed()
            return exit_patience

    def delay_exit(self, exit_patience: ExitPatience) -> None:
        with self.lock:
            while self._core.delays_exit(exit_patience, clock.now()):
                self._changed.wait(0.1)

    def close_at_exit(self, deadline: float) -> None:
        self.close(time_to_close_at_exit(self._core.retry.failures > 0, deadline, clock.now()))

    # What the lanes report. All but `_recover` are called with the lock held.

    def _progressed(self) -> None:
        """Let the lanes and the waiting callers see a change."""
        if self._poller is not None:
            self._poller.kick()
        self._changed.notify_all()

    def _began(self, attempt: Attempt) -> None:
        requesting.set(self._damper)
        self._counts["requests"] += 1
        multiplex = self.config.multiplex
        if multiplex.signals.messages.receivers and (batch := [*attempt.request.acks, *attempt.items]):
            self._dispatcher.submit(partial(multiplex.signals.messages.emit, multiplex, messages=batch))

    def _ended(self, outcome: Outcome) -> None:
        requesting.set(None)
        if outcome.confirmed:
            self._counts["refused"] += len([ack for ack in outcome.confirmed if ack.error is not None])
            if self._keeper is not None:
                self._keeper.settle((ack.id, ack.error) for ack in outcome.confirmed)
            self._afterwards.keep(self._deliveries.confirm(outcome.confirmed))
        if outcome.refused:
            self._fail(outcome.refused, keep=True)
        if self._keeper is not None:
            self._keeper.note_acks()
        if outcome.error is not None:
            self._count_error(outcome.error)
        self._announce()
        self._log_outage()
        if outcome.missed:
            text = "%s may have had messages that this client never got"
            self._afterwards.log(logging.WARNING, text, self.config.endpoint.shown)
            self._emit(self.config.signals.missed)
        self._reception.schedule()
        self._progressed()

    def _recover(self, fault: BaseException) -> None:
        """The last act of a network thread that has raised: say that we are disconnected, and start anew."""
        requesting.set(None)
        error = Error(f"a network thread failed unexpectedly: {type(fault).__name__}")
        error.__cause__ = fault
        with self.lock:
            poller = self._poller
            if poller is None or threading.current_thread() not in poller.threads:
                return
            self._core.retry.break_down(error, clock.now())
            self._count_error(error)
            self._announce()
            poller.stop()
            self._gather_strays(error)
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: self._poller is not poller, RESTART):
                self._poller = self._new_poller()
        self._afterwards.run()

    def _gather_strays(self, error: Error) -> None:
        """A fault can strike while messages are between two places. Leave none without a way forward."""
        sender = self._core.sender
        sender.requeue_all()
        answered = [each.id for each in self._deliveries.waiting() if each.id not in sender.pending]
        self._counts["failed"] += len(answered)
        self._erase_later(answered)
        self._afterwards.keep(self._deliveries.fail([(id, True, error) for id in answered]))

    def _count_error(self, error: Error) -> None:
        self._counts["errors"] += 1
        self._emit(self.config.signals.error, error=error)

    def _announce(self) -> None:
        if self._announced != self._core.retry.connected:
            self._announced = not self._announced
            self._emit(self.config.signals.connected if self._announced else self.config.signals.disconnected)

    def _log_outage(self) -> None:
        """One line when it starts and one when it ends."""
        retry = self._core.retry
        if not self._outage_logged and retry.in_outage:
            self._outage_logged = True
            self._afterwards.log(logging.WARNING, "Retrying until it works: %s", retry.last_error)
        elif self._outage_logged and not retry.doubtful:
            self._outage_logged = False
            self._afterwards.log(logging.INFO, "Connected to %s again", self.config.endpoint.shown)

    def _emit(self, signal: Signal, **arguments: Any) -> None:
        if signal.receivers:
            self._dispatcher.submit(lambda: signal.emit(self.config.handlers.owner(), **arguments))

    # Sending

    def send(
        self,
        body: bytes,
        event: str | None,
        ttl: float | None,
        headers: dict[str, str] | None = None,
        callback: Callable[[Delivery], object] | None = None,
    ) -> Delivery:
        """`send_many` for one message. The usual case has a short path, because programs call it in loops."""
        is_usual = ttl is None and self._outbox is None and requesting.get() is None
        if is_usual:
            self._turnstile.enter()
            try:
                with self.lock:
                    if not self._core.lifecycle.closed and self._fits(1, len(body)):
                        return self._queue(body, event, math.inf, clock.now(), headers, callback)
            finally:
                self._turnstile.leave()
        delivery = self.send_many([body], len(body), event, ttl, headers)[0]
        if callback is not None:
            delivery.add_done_callback(callback)
        return delivery

    def send_many(
        self,
        bodies: list[bytes],
        size: int,
        event: str | None,
        ttl: float | None,
        headers: dict[str, str] | None = None,
    ) -> list[Delivery]:
        if requesting.get() is not None and not self._admits_echo(len(bodies), size):
            return [self._cancelled() for _ in bodies]
        lifetime = math.inf if ttl is None else ttl
        deadline = clock.now() + lifetime
        if self._outbox is None:
            with self.lock:
                self._wait_for_room(len(bodies), size)
                deliveries = self._queue_all(bodies, event, deadline, headers)
        else:
            stored = partial(self._queue_stored, bodies, event, deadline, headers)
            store = partial(self._outbox.add, bodies, event, time.time() + lifetime, stored, headers)
            deliveries = self._with_room_reserved(len(bodies), size, store)
        if ttl is not None:
            self._expiry.set(deadline)
        return deliveries

    def _queue(
        self,
        body: bytes,
        event: str | None,
        deadline: float,
        now: float,
        headers: dict[str, str] | None,
        callback: Callable[[Delivery], object] | None = None,
    ) -> Delivery:
        sender, table = self._core.sender, self._deliveries
        item = sender.number(body, event, deadline, headers)
        delivery = table.open(item.id) if callback is None else table.open_with(item.id, callback)
        if sender.add(item, now) and self._poller is not None:
            self._poller.kick()
        return delivery

    def _queue_all(
        self, bodies: list[bytes], event: str | None, deadline: float, headers: dict[str, str] | None
    ) -> list[Delivery]:
        queue, now = self._queue, clock.now()
        return [queue(body, event, deadline, now, headers) for body in bodies]

    def _admits_echo(self, count: int, size: int) -> bool:
        """Whether to take a send from inside a request, which is a logging handler's: see `echoes`.

        It may not wait for room, because the thread that would wait is the one that makes room.
        """
        with self.lock:
            return self._fits(count, size) and self._damper.admit("send") is not None

    def _cancelled(self) -> Delivery:
        with self.lock:
            delivery = self._deliveries.open(new_token())
            self._deliveries.cancel(delivery.id)
        return delivery

    def _fits(self, count: int, size: int) -> bool:
        sender, config = self._core.sender, self.config
        if self._dispatcher.backlog > self._max_callbacks and not self._dispatcher.is_current:
            return False  # slow callbacks hold on to their deliveries
        if len(sender.pending) + self._storing + count > config.max_pending:
            return False
        return sender.size + self._storing_bytes + size <= config.max_pending_bytes or not sender.pending

    def _wait_for_room(self, count: int, size: int) -> None:
        if not self.closed and self._fits(count, size):
            return
        makes_room = self._poller is not None and threading.current_thread() in self._poller.threads
        timeout = 0 if makes_room else self.config.queue_timeout  # as when a logging handler sends
        deadline = clock.now() + timeout
        while not self.closed:
            if self._fits(count, size):
                return
            if (left := deadline - clock.now()) <= 0:
                why, cause = self.explain()
                ahead = f"{len(self._core.sender.pending)} messages and {self._dispatcher.backlog} callbacks"
                raise QueueFull(f"no room after {timeout} s, behind {ahead}: {why}") from cause
            self._changed.wait(min(left, 0.05))  # a callback that ends notifies nobody
        raise Closed(self._why_closed)

    # The outbox. It calls back into the lock, so it is never used while that is held.

    def _restore(self, outbox: "Outbox") -> None:
        """Queue the messages and acks that earlier runs left, under the ids that they had."""
        now = clock.now()
        leftovers = outbox.leftovers(now)
        self._core.sender.restore(leftovers, now)
        for each in leftovers:
            delivery = self._deliveries.open(each.id)
            if (watcher := observer.current) is not None:
                delivery._follow(watcher.restored(each.event, each.headers))
        self._core.inbox.restore(outbox.owed_acks(), now)
        self._expiry.set(self._expire())

    def _with_room_reserved(self, count: int, size: int, store: Callable[[], T]) -> T:
        with self.lock:
            self._wait_for_room(count, size)
            self._storing += count
            self._storing_bytes += size
        try:
            return store()
        finally:
            with self.lock:
                self._storing -= count
                self._storing_bytes -= size

    def _queue_stored(
        self,
        bodies: list[bytes],
        event: str | None,
        deadline: float,
        headers: dict[str, str] | None,
        first: int,
    ) -> list[Delivery]:
        with self.lock:
            self._core.sender.continue_from(first)
            deliveries = self._queue_all(bodies, event, deadline, headers)
            if self.closed:
                self._give_up()
            return deliveries

    def _erase_later(self, ids: Iterable[str]) -> None:
        if self._keeper is not None:
            self._keeper.settle((id, None) for id in ids)

    # For the outbox's handle

    def write_outbox(self) -> None:
        if self._keeper is not None and not self.closed:
            self._keeper.write()

    def send_again(self, failures: "list[Failure]") -> None:
        assert self._outbox is not None
        while failures:
            some, failures = failures[: self.config.max_pending], failures[self.config.max_pending :]
            bodies = [each.body for each in some]
            stored = partial(self._queue_stored, bodies, some[0].event, math.inf, some[0].headers)
            store = partial(self._outbox.add_again, some, stored)
            self._with_room_reserved(len(bodies), sum(map(len, bodies)), store)

    def drop(self, id: str | None) -> int:
        assert self._outbox is not None
        with self.lock:
            if self.closed:
                raise Closed(self._why_closed)
            sender = self._core.sender
            items = sender.remove([item for item in sender.pending.values() if id in (None, item.id)])
            self._fail([(item, Expired(f"{DROPPED}, {_fate(item)}")) for item in items], keep=False)
        self._afterwards.run()
        self.write_outbox()
        return len(items) + self._outbox.erase_failures(id)

    # Messages that end without an ack

    def _fail(self, failures: list[tuple[Outgoing, Error]], *, keep: bool) -> None:
        """Settle messages that the core has given up for good. With ``keep``, an outbox keeps them."""
        if self._keeper is not None:
            self._keeper.settle((item.id, str(error) if keep else None) for item, error in failures)
        self._fail_deliveries(failures, told=False)

    def _fail_deliveries(self, failures: list[tuple[Outgoing, Error]], *, told: bool) -> list[Delivery]:
        self._counts["failed"] += len(failures)
        verdicts = [(item.id, item.sends > 0, error) for item, error in failures]
        failed = self._deliveries.fail(verdicts, told=told)
        self._afterwards.keep(failed)
        self._progressed()
        return failed

    def _expire(self) -> float:
        with self.lock:
            self._expire_due(clock.now())
            next_expiry = self._core.sender.next_expiry
        self._afterwards.run()
        return next_expiry

    def _expire_due(self, now: float) -> None:
        if expired := self._core.sender.expire(now):
            text, why = "not confirmed within its ttl", self.explain()[0]
            self._fail([(item, Expired(f"{text}, {_fate(item)}: {why}")) for item in expired], keep=False)
        if self._core.has_unsendable:
            self._fail(self._core.refuse_unsendable(), keep=True)

    def was_sent(self, id: str) -> bool:
        return self._core.sender.was_sent(id)

    def withdraw(self, id: str) -> None:
        self._cancel([id])

    def _cancel(self, ids: Iterable[str]) -> list[Outgoing]:
        with self.lock:
            unsent = self._core.sender.withdraw(ids)
            self._erase_later(item.id for item in unsent)
            for item in unsent:
                self._deliveries.cancel(item.id)
            self._progressed()
        if unsent and self._keeper is not None:
            self._keeper.write()  # now: the server has no record that would stop the next run sending them
        return unsent

    # For the Multiplexer

    def queued(self) -> list[Any]:
        with self.lock:
            return [*self._core.queues.acks, *self._core.queues.messages]

    def cancel_queued(self) -> list[Any]:
        return self._cancel(self._core.sender.pending)

    def collect_for(self, duration: float) -> None:
        with self.lock:
            if self._core.phase is Phase.RUNNING:
                self._core.queues.collect_for(duration)

    # Receiving and waiting

    def handler_added(self) -> None:
        with self.lock:
            if self.config.handlers:
                self._core.want(self.config.handlers.interest(), clock.now())
                self._progressed()
                self._reception.schedule()

    def receive(self, timeout: float | None) -> Message:
        with self.lock:
            if not self._core.has_taker:
                self._core.want_messages()
                self._progressed()
            if (message := self._reception.take()) is not None:
                return message
            what = "no message (handlers take them all)" if self.config.handlers else "no message"
            return self._wait_for(self._reception.take, timeout, what)

    def flush(self, timeout: float | None) -> bool:
        core = self._core
        with self.lock:
            target, failed = core.sender.next_seq, self._counts["failed"]
            core.queues.hurry()
            self._progressed()
            done = self._changed.wait_for(lambda: core.sender.floor >= target, patience(timeout))
            return done and self._counts["failed"] == failed

    def wait_connected(self, timeout: float | None) -> None:
        with self.lock:
            self._wait_for(lambda: self.connected, timeout, "no connection")

    def _wait_for(self, find: Callable[[], T | None], timeout: float | None, what: str) -> T:
        """Wait until ``find`` returns something true, and return that."""
        limit = patience(timeout)
        deadline = math.inf if limit is None else clock.now() + limit
        while not (found := find()):
            if self.closed:
                raise Closed(self._why_closed)
            if clock.now() >= deadline:
                why, cause = self.explain()
                raise Timeout(f"{what} in time: {why}") from cause
            clock.sleep_until(self._changed, deadline)
        return found


def _fate(item: Outgoing) -> str:
    return "outcome unknown" if item.sends else "never sent"

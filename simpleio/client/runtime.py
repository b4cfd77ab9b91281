"""A client as it runs in one process: the engine under one lock, and everything that waits on it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .._system.echoes import Damper, damp_request_lines, requesting
from .._system.threads import Afterwards, Alarm, Dispatcher, join, patience
from ..delivery import Deliveries, Delivery
from ..errors import Closed, Error, Expired, QueueFull, Timeout
from ..protocol.ids import new_token
from ..protocol.messages import Message
from ..signals import Signal
from .config import Config
from .engine import Attempt, Engine, Lane, Outcome
from .inbox import Inbox
from .link import Link
from .poller import Poller
from .reception import Reception
from .sender import Outgoing, Sender
from .transport import Transport

JOIN = 0.2  # seconds that a stop waits for threads; one that is still connecting ends later, by itself
RESTART = 0.1  # seconds before network threads that failed are replaced; the backoff delay applies too


class Runtime:
    """``owner`` gives the Client, for signals. No thread holds it, so that a dropped one is collected."""

    outbox_path: object = None  # where what is left at the close stays

    def __init__(self, config: Config, id: str | int, owner: Callable[[], object]) -> None:
        queue = config.multiplex
        self.config = config
        self.id = id
        self._owner = owner
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.sender = Sender(queue, new_token(), config.ack_timeout)
        self.inbox = Inbox(queue, not config.wire.has_acks)
        self.link = Link(config.backoff, config.disconnected_after)
        self.engine = Engine(
            str(id),
            self.sender,
            self.inbox,
            self.link,
            config.wire.has_acks,
            config.overlap,
            config.receive,
            config.poll_timeout,
        )
        self.dispatcher = Dispatcher()
        self.afterwards = Afterwards()
        self.deliveries = Deliveries(self, self.dispatcher, config.codec)
        self.reception = Reception(config, self.inbox, self.lock, self.dispatcher, owner, self.progressed)
        self.alarm = Alarm("expiry", self._expire)
        self.poller: Poller | None = None
        self.closed = config.closed
        self.why_closed = "the client is closed: make a new one"
        self.dormant = config.running  # the parent was running at the fork, and this has not been used yet
        self.counts = dict.fromkeys(("confirmed", "refused", "failed", "requests", "errors"), 0)
        self._jar = config.endpoint.new_jar()
        self._announced = False  # which of the two signals fired last
        self._warned = False
        self._damper = Damper()
        config.handlers.owner = owner
        damp_request_lines()
        queue.on_reset = lambda: self._cancel(self.sender.pending)

    # Running

    def start(self) -> None:
        with self.lock:
            self.dormant = False
            if self.poller is None:
                self.poller = self._new_poller()
                self.engine.wanted |= bool(self.config.handlers)
                self.dispatcher.stay(True)
                self.reception.accepting = not self.engine.closing
                self.reception.schedule()

    def _new_poller(self) -> Poller:
        config = self.config
        connect = partial(
            Transport, config.endpoint, self._jar, config.poll_timeout, config.max_response_size
        )
        return Poller(
            self.engine,
            self.lock,
            config.wire,
            connect,
            self._began,
            self._ended,
            self.afterwards.run,
            self._recover,
        )

    def _recover(self, fault: BaseException) -> None:
        """The last act of a network thread that has raised: say that we are disconnected, and start anew."""
        requesting.set(None)
        error = Error(f"a network thread failed unexpectedly: {type(fault).__name__}")
        error.__cause__ = fault
        with self.lock:
            poller = self.poller
            if poller is None or threading.current_thread() not in poller.threads:
                return
            self.link.fail(error, self.link.round, time.monotonic())
            self.link.connected = False
            self.counts["errors"] += 1
            self._emit(self.config.signals.error, error=error)
            self._announce()
            poller.stop()
            self._gather_strays(error)
            self.changed.notify_all()
            if not self.changed.wait_for(lambda: self.poller is not poller, RESTART):
                self.poller = self._new_poller()
        self.afterwards.run()

    def _gather_strays(self, error: Error) -> None:
        """A fault can strike while messages are between two places. Leave none without a way forward."""
        pending = self.sender.pending
        self.sender.rewind()
        self.sender.queue.replace_messages(list(pending.values()))
        answered = [delivery.id for delivery in self.deliveries.waiting() if delivery.id not in pending]
        self.counts["failed"] += len(answered)
        self._forget(answered)
        self.afterwards.keep(self.deliveries.fail([(id, True, error) for id in answered]))

    def wake(self) -> None:
        with self.lock:
            if self.dormant:
                self.start()

    def stop(self) -> None:
        with self.lock:
            self.dormant = False
            poller, self.poller = self.poller, None
            if poller is not None:
                poller.stop()
            self.link.stop()
            self.engine.hurry()
            self.reception.accepting = False
            self._announce()
            self.dispatcher.stay(False)
            self.changed.notify_all()
            idle = None if self.reception.busy else self.dispatcher.thread
        join([*(poller.threads if poller else ()), idle], JOIN)

    def release(self) -> None:
        """The last step of closing."""
        self.stop()
        self.alarm.stop()
        join([self.alarm.thread], JOIN)
        self.afterwards.run()

    def replace_poll(self, delayed: bool) -> None:
        with self.lock:
            if self.poller is not None:
                poll = self.engine.flying.get(Lane.POLL)
                if poll is not None and not poll.items:
                    self.poller.abort(Lane.POLL)
                self.engine.hurry()
                if delayed:
                    self.link.delay(time.monotonic())
                self.poller.kick()

    def want(self) -> None:
        """There may be a new handler. Needs the lock."""
        if self.config.handlers:
            self._ask_for_messages()

    def _ask_for_messages(self) -> None:
        if not self.engine.wanted:
            self.engine.wanted = True
            self.progressed()
        self.reception.schedule()

    def progressed(self) -> None:
        """Let the lanes and the waiting callers see a change. Needs the lock."""
        if self.poller is not None:
            self.poller.kick()
        self.changed.notify_all()

    def _began(self, attempt: Attempt) -> None:
        requesting.set(self._damper)
        self.counts["requests"] += 1
        queue = self.sender.queue
        if queue.signals.messages.receivers and (batch := [*attempt.request.acks, *attempt.items]):
            self.dispatcher.submit(partial(queue.signals.messages.emit, queue, messages=batch))

    def _ended(self, outcome: Outcome) -> None:
        requesting.set(None)
        if outcome.confirmed:
            self.counts["confirmed"] += len(outcome.confirmed)
            self.counts["refused"] += len([ack for ack in outcome.confirmed if ack.error is not None])
            self._forget(ack.id for ack in outcome.confirmed)
            self.afterwards.keep(self.deliveries.confirm(outcome.confirmed))
        if outcome.refused:
            self.fail(outcome.refused)
        if outcome.error is not None:
            self.counts["errors"] += 1
            self._emit(self.config.signals.error, error=outcome.error)
        self._announce()
        self._log_outage()
        if outcome.missed:
            self.afterwards.log(
                logging.WARNING,
                "%s may have had messages that this client never got",
                self.config.endpoint.shown,
            )
            self._emit(self.config.signals.missed)
        self.reception.schedule()
        self.progressed()

    def _announce(self) -> None:
        if self._announced != self.link.connected:
            self._announced = self.link.connected
            self._emit(self.config.signals.connected if self._announced else self.config.signals.disconnected)

    def _log_outage(self) -> None:
        """One line when it starts and one when it ends. A single cut that a retry mends is no outage."""
        link = self.link
        if not self._warned and link.failures > link.connected:
            self._warned = True
            self.afterwards.log(logging.WARNING, "Retrying until it works: %s", link.last_error)
        elif self._warned and not link.doubtful:
            self._warned = False
            self.afterwards.log(logging.INFO, "Connected to %s again", self.config.endpoint.shown)

    def _emit(self, signal: Signal, **arguments: Any) -> None:
        if signal.receivers:
            self.dispatcher.submit(lambda: signal.emit(self._owner(), **arguments))

    # Sending

    def send(self, bodies: list[bytes], size: int, event: str | None, ttl: float | None) -> list[Delivery]:
        if requesting.get() is not None and not self._admits_echo(len(bodies), size):
            return [self._cancelled() for _ in bodies]
        return self._send(bodies, size, event, ttl)

    def _admits_echo(self, count: int, size: int) -> bool:
        """Whether to take a send from inside a request, which is a logging handler's: see `echoes`.

        It may not wait for room, because the thread that would wait is the one that makes room.
        """
        with self.lock:
            return self._fits(count, size) and self._damper.admit("send") is not None

    def _cancelled(self) -> Delivery:
        with self.lock:
            delivery = self.deliveries.open(new_token())
            self.deliveries.cancel(delivery.id)
        return delivery

    def _send(self, bodies: list[bytes], size: int, event: str | None, ttl: float | None) -> list[Delivery]:
        deadline = math.inf if ttl is None else time.monotonic() + ttl
        with self.lock:
            if self.closed or not self._fits(len(bodies), size):
                self._wait_for_room(len(bodies), size)
            deliveries = self._queue(bodies, event, deadline)
        if ttl is not None:
            self.alarm.set(self.sender.next_expiry)
        return deliveries

    def _queue(self, bodies: list[bytes], event: str | None, deadline: float) -> list[Delivery]:
        sender = self.sender
        deliveries = []
        first = False
        for body in bodies:
            item = sender.number(body, event, deadline)
            deliveries.append(self.deliveries.open(item.id))
            first |= sender.add(item)
        if first and self.poller is not None:
            self.poller.kick()
        return deliveries

    def _fits(self, count: int, size: int) -> bool:
        sender, config = self.sender, self.config
        if self.dispatcher.backlog > max(config.max_pending, 1000) and not self.dispatcher.is_current:
            return False  # slow callbacks hold on to their deliveries
        return len(sender.pending) + count <= config.max_pending and (
            sender.size + size <= config.max_pending_bytes or not sender.pending
        )

    def _wait_for_room(self, count: int, size: int) -> None:
        makes_room = self.poller is not None and threading.current_thread() in self.poller.threads
        timeout = 0 if makes_room else self.config.queue_timeout  # as when a logging handler sends
        deadline = time.monotonic() + timeout
        while not (self.closed or self._fits(count, size)) and (left := deadline - time.monotonic()) > 0:
            self.changed.wait(min(left, 0.05))  # a callback that ends notifies nobody
        if self.closed:
            raise Closed(self.why_closed)
        if not self._fits(count, size):
            why, cause = self.explain()
            ahead = f"{len(self.sender.pending)} messages and {self.dispatcher.backlog} callbacks"
            raise QueueFull(f"no room after {timeout} s, behind {ahead}: {why}") from cause

    def fail(self, failures: list[tuple[Outgoing, Error]], *, told: bool = False) -> list[Delivery]:
        """Settle messages that the sender has given up. Needs the lock."""
        self.counts["failed"] += len(failures)
        self._forget(item.id for item, _ in failures)
        failed = self.deliveries.fail(
            [(item.id, item.sends > 0, error) for item, error in failures], told=told
        )
        self.afterwards.keep(failed)
        self.progressed()
        return failed

    def give_up(self) -> list[Delivery]:
        """Fail what a closed client still holds. Needs the lock."""
        items = self.sender.remove(list(self.sender.pending.values()))
        kept = f"in {self.outbox_path} for the next run" if self.outbox_path else ""
        if items:
            text = "Closed with %d message(s) unconfirmed%s: %s"
            self.afterwards.log(
                logging.WARNING, text, len(items), kept and f", which stay {kept}", self.explain()[0]
            )

        def why(item: Outgoing) -> str:
            return "the client was closed" + (f"; the message stays {kept}" if kept else f", {fate(item)}")

        return self.fail([(item, Closed(why(item))) for item in items], told=True)

    def _forget(self, ids: Iterable[str]) -> None:
        """These messages are settled. Needs the lock."""

    def forgotten(self) -> bool:
        """Whether no later run can send a settled message again. Needs the lock."""
        return True

    def _expire(self) -> float:
        with self.lock:
            if expired := self.sender.expire(time.monotonic()):
                why = self.explain()[0]
                self.fail(
                    [
                        (item, Expired(f"not confirmed within its ttl, {fate(item)}: {why}"))
                        for item in expired
                    ]
                )
        self.afterwards.run()
        return self.sender.next_expiry

    def was_sent(self, id: str) -> bool:
        item = self.sender.pending.get(id)
        return item is None or item.sends > 0

    def withdraw(self, id: str) -> None:
        self._cancel([id])

    def _cancel(self, ids: Iterable[str]) -> list[Any]:
        with self.lock:
            unsent = self.sender.remove([self.sender.pending[id] for id in ids if not self.was_sent(id)])
            self._forget(item.id for item in unsent)
            for item in unsent:
                self.deliveries.cancel(item.id)
            self.progressed()
            return unsent

    # Waiting

    def flush(self, timeout: float | None) -> bool:
        with self.lock:
            target, failed = self.sender.next_seq, self.counts["failed"]
            self.sender.queue.hurry()
            self.progressed()
            done = self.changed.wait_for(lambda: self.sender.floor >= target, patience(timeout))
            return done and self.counts["failed"] == failed

    def wait_connected(self, timeout: float | None) -> None:
        with self.lock:
            self._wait_for(lambda: self.link.connected, timeout, "no connection")

    def receive(self, timeout: float | None) -> Message:
        with self.lock:
            if not self.engine.wanted:
                self._ask_for_messages()
            what = "no message (handlers take them all)" if self.config.handlers else "no message"
            message: Message = self._take() or self._wait_for(self._take, timeout, what)
            return message

    def _take(self) -> Message | None:
        """Once closing has begun, an ack might not leave, and then the message would come again."""
        ending = self.closed or self.engine.closing
        return None if ending and not self.inbox.ack_on_arrival else self.reception.take()

    def _wait_for(self, find: Callable[[], Any], timeout: float | None, what: str) -> Any:
        found = self.changed.wait_for(lambda: find() or (self.closed and Closed), patience(timeout))
        if found is Closed:
            raise Closed(self.why_closed)
        if not found:
            why, cause = self.explain()
            raise Timeout(f"{what} in time: {why}") from cause
        return found

    def explain(self, id: str = "") -> tuple[str, BaseException | None]:
        link = self.link
        if self.dormant:
            return "forked: starts on first use", None
        if self.poller is None:
            return ("closed" if self.closed else "not running: call connect()"), None
        if link.failures:
            state = (
                "retrying" if link.connected else "disconnected" if link.ever_connected else "never connected"
            )
            return f"{state}, last error: {link.last_error}", link.last_error
        return ("connected" if link.connected else "connecting, no answer yet"), None


def fate(item: Outgoing) -> str:
    return "outcome unknown" if item.sends else "never sent"

"""Takes the user's messages into the core, and settles their deliveries.

A message ends when it is confirmed, refused, expired, cancelled or dropped, or when the client closes.

Invariant: a delivery is open exactly as long as its message is pending in the core, and both change in one
hold of the lock. Otherwise a caller could wait for ever. With an outbox, a message is on disk before it is
queued, and every end but the client's closing is passed on to the `OutboxWriter`.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import observer
from .._system.log_limits import LogLimiter, requesting
from .._system.threads import Afterwards, Dispatcher, let_others_run, patience
from ..delivery import Deliveries, Delivery
from ..errors import Closed, Error, Expired
from ..protocol.ids import new_token
from ..queues import DROPPED
from . import clock
from .config import Config
from .mailbox.attempts import AttemptReport
from .mailbox.phases import Phase
from .mailbox.protocol import ClientProtocol
from .mailbox.queues import Outgoing
from .monitor import Monitor
from .outbox.writer import OutboxWriter
from .room import Room

if TYPE_CHECKING:
    from .outbox.file import FailedMessage, Outbox

TURN = 256  # sends in a row, after which the lanes get the interpreter


class Sending:
    """A part of the runtime. Its public methods take the lock themselves, unless they say otherwise."""

    def __init__(
        self,
        core: ClientProtocol,
        config: Config,
        monitor: Monitor,
        dispatcher: Dispatcher,
        afterwards: Afterwards,
        outbox: "Outbox | None",
        writer: OutboxWriter | None,
    ) -> None:
        self.refused = 0  # messages whose handler failed
        self.failed = 0  # messages that were given up
        self.alarm = clock.ClockAlarm("expiry", self._expire, config.settings.timings.glance)
        self.log_limiter = LogLimiter()  # of what is sent from inside a request
        self._core = core
        self._config = config
        self._monitor = monitor
        self._lock = monitor.lock
        self._changing = monitor.changing
        self._afterwards = afterwards
        self._outbox = outbox
        self._writer = writer
        self._room = Room(core.sender, config, monitor, dispatcher)
        self._deliveries = Deliveries(self, dispatcher, config.codec, monitor.hint_before_wait)

    # Taking messages in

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
            if not self._core.sender.next_seq % TURN:
                let_others_run()
            with self._lock:
                if not self._core.lifecycle.closed and self._room.fits(1, len(body)):
                    try:
                        return self._queue(body, event, math.inf, clock.now(), headers, callback)
                    except BaseException:  # as ``with self._changing`` does, which would add a tenth
                        self._changing.mend()
                        raise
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
            with self._lock:
                self._room.wait(len(bodies), size)
                return self._queue_all(bodies, event, deadline, headers)
        stored = partial(self._queue_stored, bodies, event, deadline, headers)
        store = partial(self._outbox.add, bodies, event, time.time() + lifetime, stored, headers)
        return self._room.reserve_for(len(bodies), size, store)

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
        if sender.add(item, now) and self._monitor.lanes is not None:
            self._monitor.lanes.kick()
        return delivery

    def _queue_all(
        self, bodies: list[bytes], event: str | None, deadline: float, headers: dict[str, str] | None
    ) -> list[Delivery]:
        queue, now, sender = self._queue, clock.now(), self._core.sender
        first = sender.next_seq
        with self._changing:
            try:
                self.alarm.set(deadline)  # it rings under the lock, so not before they are queued
                return [queue(body, event, deadline, now, headers) for body in bodies]
            except BaseException:  # all of them or none
                ids = [sender.id_of(seq) for seq in range(first, first + len(bodies))]
                sender.withdraw(ids)
                self._withdrawn(ids)
                raise

    def _admits_echo(self, count: int, size: int) -> bool:
        """Whether to take a send from inside a request, which is a logging handler's: see `log_limits`.

        It may not wait for room, because the thread that would wait is the one that makes room.
        """
        with self._lock:
            return self._room.fits(count, size) and self.log_limiter.admit("send") is not None

    def _cancelled(self) -> Delivery:
        with self._lock:
            delivery = self._deliveries.open(new_token())
            self._deliveries.cancel(delivery.id)
        return delivery

    def flush(self, timeout: float | None) -> bool:
        core = self._core
        if core.sender.pending:
            self._monitor.hint_before_wait(timeout)
        with self._lock:
            target, failed = core.sender.next_seq, self.failed
            with self._changing:
                core.queues.hurry()
                self._monitor.progressed()
            done = self._monitor.changed.wait_for(lambda: core.sender.floor >= target, patience(timeout))
            return done and self.failed == failed

    # The outbox. It calls back into the lock, so it is never used while that is held.

    def restore(self, outbox: "Outbox") -> None:
        """Queue the messages that earlier runs left, under the ids that they had."""
        now = clock.now()
        leftovers = outbox.leftovers(now)
        self._core.sender.restore(leftovers, now)
        for each in leftovers:
            delivery = self._deliveries.open(each.id)
            if (watcher := observer.current) is not None:
                delivery._follow(watcher.restored(each.event, each.headers))
        self.alarm.set(self._expire())

    def _queue_stored(
        self,
        bodies: list[bytes],
        event: str | None,
        deadline: float,
        headers: dict[str, str] | None,
        first: int,
    ) -> list[Delivery]:
        with self._lock:
            self._core.sender.continue_from(first)
            deliveries = self._queue_all(bodies, event, deadline, headers)
            if self._core.lifecycle.closed:
                self.give_up()
            return deliveries

    def _erase_later(self, ids: Iterable[str]) -> None:
        if self._writer is not None:
            self._writer.settle((id, None) for id in ids)

    def write_outbox(self) -> None:
        self._require_own_process()
        if self._writer is not None and not self._core.lifecycle.closed:
            self._writer.write()

    def send_again(self, failures: "list[FailedMessage]") -> None:
        assert self._outbox is not None
        while failures:
            some, failures = failures[: self._config.max_pending], failures[self._config.max_pending :]
            bodies = [each.body for each in some]
            stored = partial(self._queue_stored, bodies, some[0].event, math.inf, some[0].headers)
            store = partial(self._outbox.add_again, some, stored)
            self._room.reserve_for(len(bodies), sum(map(len, bodies)), store)

    def _require_own_process(self) -> None:
        if not self._deliveries.birthplace.here:
            raise Closed("this outbox belongs to the process that this one was forked from")

    def drop(self, id: str | None) -> int:
        assert self._outbox is not None
        self._require_own_process()
        with self._lock:
            self._monitor.require_open()
            sender = self._core.sender
            with self._changing:
                items = sender.remove([item for item in sender.pending.values() if id in (None, item.id)])
                self._fail([(item, Expired(f"{DROPPED}, {_fate(item)}")) for item in items], keep=False)
        self._afterwards.run()
        self.write_outbox()
        return len(items) + self._outbox.erase_failures(id)

    # Settling

    def settle(self, report: AttemptReport) -> None:
        """Settle what a request has confirmed, or what the server will never take. Needs the lock."""
        if report.confirmed:
            self.refused += len([ack for ack in report.confirmed if ack.error is not None])
            if self._writer is not None:
                self._writer.settle((ack.id, ack.error) for ack in report.confirmed)
            self._afterwards.keep(self._deliveries.confirm(report.confirmed))
        if report.refused:
            self._fail(report.refused, keep=True)

    def give_up(self) -> list[Delivery]:
        """Fail what a closed client still holds. It stays in the outbox, if there is one. Needs the lock."""
        items = self._core.give_up()
        kept = "" if self._outbox is None else f"in {self._outbox.path} for the next run"
        if items:
            text = "Closed with %d message(s) unconfirmed%s: %s"
            where = f", which stay {kept}" if kept else ""
            self._afterwards.log(logging.WARNING, text, len(items), where, self._monitor.explain()[0])

        def why(item: Outgoing) -> str:
            return "the client was closed" + (f"; the message stays {kept}" if kept else f", {_fate(item)}")

        return self._fail_deliveries([(item, Closed(why(item))) for item in items], told=True)

    def gather_strays(self, error: Error) -> None:
        """A fault can strike while messages are between two places. Strand none. Needs the lock."""
        self._core.sender.requeue_all()
        self._erase_later(self._fail_strays(error))

    def mend(self) -> None:
        """Likewise after an interrupt, once the core is mended. Needs the lock."""
        if self._core.lifecycle.closed:
            self.give_up()
            self._fail_strays(Closed("the client was closed"))
        else:
            self._erase_later(
                self._fail_strays(Error("the call that was adding or removing it was interrupted"))
            )

    def _fail_strays(self, error: Error) -> list[str]:
        """Fail the deliveries whose message is not pending, and return their ids."""
        strays = [each.id for each in self._deliveries.waiting() if each.id not in self._core.sender.pending]
        self.failed += len(strays)
        self._afterwards.keep(self._deliveries.fail([(id, True, error) for id in strays]))
        return strays

    def _fail(self, failures: list[tuple[Outgoing, Error]], *, keep: bool) -> None:
        """Settle messages that the core has given up for good. With ``keep``, an outbox keeps them."""
        if self._writer is not None:
            self._writer.settle((item.id, str(error) if keep else None) for item, error in failures)
        self._fail_deliveries(failures, told=False)

    def _fail_deliveries(self, failures: list[tuple[Outgoing, Error]], *, told: bool) -> list[Delivery]:
        self.failed += len(failures)
        verdicts = [(item.id, item.sends > 0, error) for item, error in failures]
        failed = self._deliveries.fail(verdicts, told=told)
        self._afterwards.keep(failed)
        self._monitor.progressed()
        return failed

    def _expire(self) -> float:
        with self._lock:
            self.expire_due(clock.now())
            next_expiry = self._core.sender.next_expiry
        self._afterwards.run()
        return next_expiry

    def expire_due(self, now: float) -> None:
        """Fail the messages whose ttl is over, and those that this server cannot take. Needs the lock."""
        if expired := self._core.sender.expire(now):
            text, why = "not confirmed within its ttl", self._monitor.explain()[0]
            self._fail([(item, Expired(f"{text}, {_fate(item)}: {why}")) for item in expired], keep=False)
        if self._core.outbound.has_unsendable:
            self._fail(self._core.outbound.refuse_unsendable(), keep=True)

    def _cancel(self, ids: Iterable[str]) -> list[Outgoing]:
        with self._lock, self._changing:
            unsent = self._core.sender.withdraw(ids)
            self._withdrawn([item.id for item in unsent])
        if unsent and self._writer is not None:
            self._writer.write()  # now: the server has no record that would stop the next run sending them
        return unsent

    def _withdrawn(self, ids: list[str]) -> None:
        self._erase_later(ids)
        for id in ids:
            self._deliveries.cancel(id)
        self._monitor.progressed()

    # For a Delivery

    def was_sent(self, id: str) -> bool:
        return self._core.sender.was_sent(id)

    def withdraw(self, id: str) -> None:
        self._cancel([id])

    def explain(self, id: str) -> tuple[str, BaseException | None]:
        return self._monitor.explain()

    # For the Multiplexer

    def queued(self) -> list[Any]:
        with self._lock:
            return [*self._core.queues.acks, *self._core.queues.messages]

    def cancel_queued(self) -> list[Any]:
        return self._cancel(self._core.sender.pending)

    def collect_for(self, duration: float) -> None:
        with self._lock:
            if self._core.phase is Phase.RUNNING:
                self._core.queues.collect_for(duration)


def _fate(item: Outgoing) -> str:
    return "outcome unknown" if item.sends else "never sent"

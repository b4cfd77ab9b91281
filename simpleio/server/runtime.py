"""A server as it runs in one process: it runs transactions on the store, and acts on their effects.

Whatever is known about a user is in the store, and changes only inside a transaction. The runtime holds
only what belongs to this process: its waiters, its running batches and its deliveries.
"""

import contextlib
import itertools
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from .. import observer
from .._system.echoes import Damper
from .._system.threads import Alarm, Dispatcher, in_handler, join
from ..errors import Closed, Error, StoreError, TransportError
from ..handlers import Handlers
from ..protocol.bodies.codec import Codec
from ..protocol.ids import new_token
from ..protocol.messages import Request
from ..signals import PeerSignals
from .http.admission import Admission
from .http.auth import Turns
from .http.waiters import Waiter, Waiters
from .inbound.batches import SLICE
from .inbound.heartbeat import Heartbeat
from .inbound.recorder import Recorder
from .log.transaction import Damaged, Transaction
from .mailbox import clients
from .mailbox.exchange import UNHELD_PAUSE, Exchange
from .mailbox.moves import POLLS, Effects, Mailbox, Sent
from .mailbox.presence import Presence
from .mailbox.sending import Sending
from .rules import Rules
from .staging import Staging
from .stores.contract import Opener

if TYPE_CHECKING:
    from .http.event_loop import Host, Pools

log = logging.getLogger("simpleio")

T = TypeVar("T")

BYSTANDER_LAG = 5.0  # seconds that a process which serves nobody leaves tidying, and its signals, to others
SWEEP_STEP = 100  # users that are tidied together
DAMAGED_PAUSE = 60.0  # seconds before a user whose data is damaged is tidied again


class Runtime:
    """``owner`` is the `Server`, for signals."""

    def __init__(
        self,
        owner: object,
        opener: Opener,
        rules: Rules,
        signals: PeerSignals,
        handlers: Handlers,
        codec: Codec,
    ) -> None:
        self.owner = owner
        self.rules = rules
        self.handlers = handlers
        self.origin = new_token()
        self.store = opener(self)
        self.waiters = Waiters()
        self.heartbeat = Heartbeat(partial(opener, self) if self.store.shared else None)
        self.recorder = Recorder(self.transact, self.heartbeat)
        self.isolation = threading.Lock()  # held by the request that is running an isolated suspect
        self.turns = Turns()
        self.hosts: weakref.WeakKeyDictionary[object, Host] = weakref.WeakKeyDictionary()  # by event loop
        self.admission = Admission(self.store, rules.max_anonymous, self._is_new)
        self._dispatcher = Dispatcher()
        self.sending = Sending(self, self._dispatcher, codec)
        self.staging = Staging(self)
        self.counts: Counter[str] = Counter()
        self.store_error: StoreError | None = None
        self.serving = False
        self.closed = False
        self._started = False
        self._damper = Damper()
        self._numbers = itertools.count()
        self._logged: set[object] = set()  # what is logged only once
        self._presence = Presence(owner, signals, self._dispatcher)
        self._sweeper = Alarm("sweep", self._sweep)
        observer.register(self)

    def levels(self) -> dict[str, int]:
        deliveries = self.sending.deliveries
        if self.closed or not deliveries.birthplace.here:
            return {}
        return {"server.unsettled": len(deliveries.pending), "server.held": self.waiters.count}

    def start(self) -> None:
        if self.closed:
            raise Closed("the server is closed")
        if not self._started:
            self.store.listen()
            self._started = True
            self._sweeper.set(time.monotonic() + self._tick)

    def serve(self) -> None:
        """A request has come."""
        self.serving = True
        self.start()

    def exchange(self, user: str, request: Request, anonymous: bool, can_stream: bool) -> Exchange:
        token = f"{self.origin}.{next(self._numbers)}"
        return Exchange(request, self.rules, token, self.heartbeat.running, anonymous, can_stream, user)

    def hold(self, user: str, exchange: Exchange, waiter: Waiter, limit: int) -> bool:
        """Start listening for news on a poll's behalf, unless ``limit`` others are held."""
        held = self.waiters.enter(user, exchange.key, waiter, limit)
        if held:
            self.store.listen()
        return held

    @cached_property
    def pools(self) -> "Pools":
        from .http.event_loop import Pools  # only now: a WSGI site has no need to import asyncio

        return Pools()

    def turned_away(self, max_held: int) -> None:
        if not self.closed and self._first("max_held"):
            log.warning(
                "More clients are polling than the %d that this process may hold, so their messages can be "
                "%s s late. Give the worker more threads, or use gevent; if the web server does not say how "
                "many it has, set Server(max_held=...) a little below that number.",
                max_held,
                UNHELD_PAUSE,
            )

    def _first(self, topic: object) -> bool:
        first = topic not in self._logged
        self._logged.add(topic)
        return first

    # Transactions

    def transact(self, user: str, action: Callable[[Mailbox], T]) -> T:
        """One transaction on one user's mailbox."""
        latest: dict[str, Effects] = {}
        try:
            result = self.store.update(user, partial(self._act, latest, action))
        except BaseException as error:
            self._not_committed(user, latest.get(user), error)
            raise
        self._committed(user, latest[user])
        return result

    def transact_each(self, users: list[str], action: Callable[[Mailbox], T]) -> list[T | Damaged]:
        """Likewise for each user. One whose data is damaged does not stop the others."""
        latest: dict[str, Effects] = {}
        try:
            results = self.store.update_each(users, partial(self._act, latest, action))
        except BaseException as error:
            for user, effects in latest.items():
                self._not_committed(user, effects, error)
            raise
        self._conclude(dict(zip(users, results, strict=True)), latest)
        return results

    def transact_together(self, actions: dict[str, Callable[[Mailbox], T]]) -> dict[str, T | Error]:
        """`Store.try_each` on a shared store, with an action for each user. A refusal is a result too."""

        def action(box: Mailbox) -> T | Error:
            try:
                return actions[box.transaction.user](box)
            except TransportError as refusal:
                return refusal

        latest: dict[str, Effects] = {}
        results: dict[str, T | Error] = {}
        try:
            results.update(self.store.try_each(list(actions), partial(self._act, latest, action)))
        finally:
            for user in latest.keys() - results.keys():
                self._not_committed(user, latest[user], None)
        self._conclude(results, latest)
        return results

    def _act(self, latest: dict[str, Effects], action: Callable[[Mailbox], T], transaction: Transaction) -> T:
        """``latest`` gets the effects of each user's latest run, since a store may run an action again."""
        user, box = transaction.user, Mailbox(transaction, self.rules, self.origin)
        if user in latest:
            self._not_committed(user, latest[user], None)
        effects = latest[user] = box.effects
        result = action(box)
        if effects.outcomes:
            self.sending.note_causes(effects.outcomes)
        if effects.presence:
            self._presence.expect(user, effects.presence)
        return result

    def _conclude(self, results: Mapping[str, object], latest: dict[str, Effects]) -> None:
        for user, result in results.items():
            if isinstance(result, StoreError):
                self._not_committed(user, latest.get(user), result)
            else:
                self._committed(user, latest[user])

    def _not_committed(self, user: str, effects: Effects | None, error: BaseException | None) -> None:
        """After a StoreError, it may have been committed all the same."""
        if effects is not None and effects.presence:
            self._presence.resolve(user, effects.presence, committed=False)
        if isinstance(error, StoreError):
            self.sending.settle_in_doubt([] if effects is None else effects.outcomes)
            self._failed(user, error)

    def _committed(self, user: str, effects: Effects) -> None:
        if effects.presence:
            self._presence.resolve(user, effects.presence, committed=True)
        if self.store_error is not None:
            self.store_error = None
            log.info("The store works again")
        if effects.outcomes:
            self.sending.settle(effects.outcomes)
        if effects.woken:
            self.waiters.wake(user)
        if effects.is_gone:
            with contextlib.suppress(StoreError):  # the commit stands, so its caller must not hear otherwise
                self.store.leave_channels(user)
        if effects.expired:
            self.counts["expired"] += effects.expired
        for event in effects.fatal:
            text = "Gave up a message with event %r: it kept killing the process that handled it"
            self._damper.log(text, logging.ERROR, text, event)

    def _failed(self, user: str, error: StoreError) -> None:
        if not isinstance(error, Damaged):
            self._store_failed(error)
            return
        if (watcher := observer.current) is not None:
            watcher.store_failed(damaged=True)
        if self._first(("damaged", user)):
            log.error("Refusing one user's requests and messages: %s", error)

    def _store_failed(self, error: StoreError) -> None:
        earlier, self.store_error = self.store_error, error  # first, for a logging handler may send
        if (watcher := observer.current) is not None and error is not earlier:
            watcher.store_failed(damaged=False)
        if earlier is None:
            log.error("The store is failing: %s", error)

    def _is_new(self, user: str) -> bool:
        return self.transact(user, lambda box: box.state.empty)

    def publish(self, users: list[str], sent: Sent) -> list[str]:
        """Returns the users whose mailbox is full or damaged."""
        try:
            stored = self.transact_each(users, sent.append_to)
        except StoreError:
            self.waiters.wake_all()  # some have theirs
            raise
        return [
            user for user, first in zip(users, stored, strict=True) if not first or isinstance(first, Damaged)
        ]

    # Background work

    def is_waiting(self) -> bool:
        return self.waiters.count > 0 or self.sending.is_waiting

    def announced(self, announcement: tuple[str, str] | None) -> None:
        if announcement is None:
            self.waiters.wake_all()
            self.sending.collect(None)
        elif announcement[1] == POLLS:
            self.waiters.wake(announcement[0])
        else:
            self.sending.collect(announcement[0])

    @property
    def _tick(self) -> float:
        return min(1.0, self.rules.offline_after / 4)

    def tidy(self) -> bool:
        """One step of the sweep. Returns whether any user was due. Raises StoreError."""
        is_bystander = self.store.shared and not self.serving
        self.staging.sweep()
        users = self.store.due(BYSTANDER_LAG if is_bystander else 0, SWEEP_STEP)
        for user, result in zip(users, self.transact_each(users, clients.tidy), strict=True):
            if isinstance(result, Damaged):
                self.store.postpone(user, DAMAGED_PAUSE)
        return bool(users)

    def _sweep(self) -> float:
        started, had_work = time.monotonic(), False
        try:
            had_work = self.tidy()
        except StoreError as error:
            self._store_failed(error)
        now = time.monotonic()
        if not had_work:
            return now + self._tick
        return now + min(self._tick, now - started + 0.001)  # others get a turn of the same length

    def close(self) -> None:
        """Release the polls, and give running batches a moment to be recorded."""
        self.closed = True
        self.waiters.close()
        self.recorder.close(0 if in_handler() else 2 * SLICE)
        self._sweeper.stop()
        join([self._sweeper.thread], 1)
        self.staging.close()
        self.sending.close()
        self.store.close()

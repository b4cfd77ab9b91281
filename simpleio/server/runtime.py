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
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar, cast

from .. import observer
from .._system.echoes import Damper
from .._system.threads import Alarm, Dispatcher, in_handler, join
from ..errors import Closed, Error, StoreError, TransportError
from ..handlers import Handlers
from ..protocol.bodies import Codec
from ..protocol.ids import new_token
from ..protocol.messages import Ack, Request
from ..signals import PeerSignals
from .anonymous_users import AnonymousUsers
from .auth import Turns
from .core import sessions
from .core.batches import SLICE
from .core.exchange import UNHELD_PAUSE, Exchange
from .core.mailbox import POLLS, Effects, Mailbox, Sent
from .core.rules import Rules
from .core.transaction import Damaged, Transaction
from .renewal import Renewal
from .sending import Sending
from .staging import Staging
from .stores.contract import Opener
from .waiters import Waiter, Waiters

if TYPE_CHECKING:
    from .event_loop import Host, Pools
    from .stores.buffered import BufferedTransaction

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
        self.renewal = Renewal(self.transact, self._another_handle if self.store.shared else None)
        self.isolation = threading.Lock()  # held by the request that is running a suspect
        self.turns = Turns()
        self.hosts: weakref.WeakKeyDictionary[object, Host] = weakref.WeakKeyDictionary()  # by event loop
        self.anonymous_users = AnonymousUsers(rules.max_anonymous, self.store.count, self._is_new)
        self._dispatcher = Dispatcher()
        self.sending = Sending(self, self._dispatcher, codec)
        self.staging = Staging(self)
        self.counts: Counter[str] = Counter()
        self.store_error: StoreError | None = None
        self.serving = False
        self.closed = False
        self._opener = opener
        self._signals = signals
        self._started = False
        self._damper = Damper()
        self._numbers = itertools.count()
        self._logged: set[object] = set()  # what is logged only once
        self._presence = threading.RLock()  # keeps the signals in the order of the changes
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
        return Exchange(request, self.rules, token, self.renewal, anonymous, can_stream, user)

    def hold(self, user: str, exchange: Exchange, waiter: Waiter, limit: int) -> bool:
        """Start listening for news on a poll's behalf, unless ``limit`` others are held."""
        held = self.waiters.enter(user, exchange.key, waiter, limit)
        if held:
            self.store.listen()
        return held

    @cached_property
    def pools(self) -> "Pools":
        from .event_loop import Pools  # only now: a WSGI site has no need to import asyncio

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
        latest = None

        def run(transaction: Transaction) -> T:
            nonlocal latest
            latest = Mailbox(transaction, self.rules, self.origin)
            return self._act(action, latest)

        try:
            result = self.store.update(user, run)
        except StoreError as error:
            if latest is not None:
                self.sending.settle_in_doubt(latest.effects.outcomes)
            self._failed(user, error)
            raise
        assert latest is not None
        self._committed(user, latest.effects)
        return result

    def transact_each(self, users: list[str], action: Callable[[Mailbox], T]) -> list[T | Damaged]:
        """Likewise for each user. One whose data is damaged does not stop the others."""
        found: list[Ack] = []

        def run(transaction: Transaction) -> tuple[T, Effects]:
            box = Mailbox(transaction, self.rules, self.origin)
            result = self._act(action, box)
            found.extend(box.effects.outcomes)
            return result, box.effects

        try:
            updates = self.store.update_each(users, run)
        except StoreError:
            self.sending.settle_in_doubt(found)
            raise
        results: list[T | Damaged] = []
        for user, outcome in zip(users, updates, strict=True):
            if isinstance(outcome, Damaged):
                self._failed(user, outcome)
                results.append(outcome)
            else:
                self._committed(user, outcome[1])
                results.append(outcome[0])
        return results

    def transact_together(self, actions: dict[str, Callable[[Mailbox], T]]) -> dict[str, T | Error]:
        """`Store.try_each` on a shared store, with an action for each user. A refusal is a result too."""
        latest: dict[str, Effects] = {}

        def run(transaction: Transaction) -> T | Error:
            user = cast("BufferedTransaction", transaction).user
            box = Mailbox(transaction, self.rules, self.origin)
            latest[user] = box.effects
            try:
                return self._act(actions[user], box)
            except TransportError as refusal:
                return refusal

        results: dict[str, T | Error] = {**self.store.try_each(list(actions), run)}
        for user, result in results.items():
            if isinstance(result, StoreError):
                self.sending.settle_in_doubt(latest.get(user, Effects()).outcomes)
                self._failed(user, result)
            else:
                self._committed(user, latest[user])
        return results

    def _act(self, action: Callable[[Mailbox], T], box: Mailbox) -> T:
        result = action(box)
        if box.effects.outcomes:
            self.sending.note_causes(box.effects.outcomes)
        return result

    def _committed(self, user: str, effects: Effects) -> None:
        if self.store_error is not None:
            self.store_error = None
            log.info("The store works again")
        if effects.outcomes:
            self.sending.settle(effects.outcomes)
        if effects.woken:
            self.waiters.wake(user)
        if effects.presence is not None:
            self._announce_presence(user, effects.presence)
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

    @contextlib.contextmanager
    def _another_handle(self) -> Iterator[Callable[[str, Callable[[Mailbox], T]], T]]:
        """Transactions that share no lock or connection with this runtime's, and have no effects."""
        with contextlib.closing(self._opener(self)) as store:
            yield lambda user, action: store.update(
                user, lambda t: action(Mailbox(t, self.rules, self.origin))
            )

    def transact_for(self, exchange: Exchange, user: str, action: Callable[[Mailbox], T]) -> T:
        """`transact`, for a request. A goodbye may take its user offline."""
        if not exchange.request.extra.bye:
            return self.transact(user, action)
        with self._presence:
            return self.transact(user, action)

    def _announce_presence(self, user: str, online: bool) -> None:
        signal = self._signals.connected if online else self._signals.disconnected
        if signal.receivers:
            with self._presence:
                self._dispatcher.submit(partial(signal.emit, self.owner, user=user))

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

    def _sweep(self) -> float:
        bystander = self.store.shared and not self.serving
        try:
            self.staging.sweep()
            users = self.store.due(BYSTANDER_LAG if bystander else 0, SWEEP_STEP)
            started = time.monotonic()
            with self._presence:
                results = self.transact_each(users, sessions.tidy) if users else []
            for user, result in zip(users, results, strict=True):
                if isinstance(result, Damaged):
                    self.store.postpone(user, DAMAGED_PAUSE)
        except StoreError as error:
            self._store_failed(error)
            users = []
        now = time.monotonic()
        if not users:
            return now + self._tick
        return now + min(self._tick, now - started + 0.001)  # others get a turn of the same length

    def close(self) -> None:
        """Release the polls, and give running batches a moment to be recorded."""
        self.closed = True
        self.waiters.close()
        self.renewal.close(0 if in_handler() else 2 * SLICE)
        self._sweeper.stop()
        join([self._sweeper.thread], 1)
        self.staging.close()
        self.sending.close()
        self.store.close()

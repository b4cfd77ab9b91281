"""A server as it runs in one process: runs transactions on the store, and acts on what they found."""

import contextlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .._system.threads import Alarm, Dispatcher, join
from ..delivery import Deliveries, Delivery
from ..errors import Closed, Expired, QueueFull, StoreError
from ..protocol.bodies import Codec
from ..protocol.ids import new_token
from ..signals import PeerSignals
from . import roster
from .holds import Holds
from .mailbox import POLLS, Mailbox
from .rules import Rules
from .stores.contract import Damaged, Opener, Shelf

log = logging.getLogger("simpleio")

T = TypeVar("T")

BYSTANDER_LAG = 5.0  # seconds that a process which serves nobody leaves tidying, and its signals, to others


class Hub:
    def __init__(
        self, owner: object, opener: Opener, rules: Rules, signals: PeerSignals, codec: Codec
    ) -> None:
        self.owner = owner
        self.rules = rules
        self.signals = signals
        self.origin = new_token()
        self.store = opener(self._heard)
        self.holds = Holds()
        self.dispatcher = Dispatcher()
        self.deliveries = Deliveries(self, self.dispatcher, codec)
        self.counts: Counter[str] = Counter()
        self.serving = False
        self.closed = False
        self._started = False
        self._store_error: StoreError | None = None
        self._damaged: set[str] = set()  # users for whom that has been logged
        self._presence = threading.RLock()  # keeps the signals in the order of the changes
        self._uncollected: set[str] = set()
        self._collector = Alarm("outcomes", self._collect)
        self._expiry = Alarm("expiry", self._expire)
        self._sweeper = Alarm("sweep", self._sweep)

    def start(self) -> None:
        if self.closed:
            raise Closed("the server is closed")
        if not self._started:
            self.store.listen()
            self._started = True
            self._sweeper.set(time.monotonic() + self._tick)

    def run(self, user: str, action: Callable[[Mailbox], T]) -> T:
        """One transaction on one user's mailbox."""
        boxes: list[Mailbox] = []

        def transact(shelf: Shelf) -> T:
            boxes.append(box := Mailbox(shelf, self.rules, self.origin))
            return action(box)

        try:
            result = self.store.update(user, transact)
        except Damaged as error:
            if user not in self._damaged:
                self._damaged.add(user)
                log.error("Refusing one user's requests and messages: %s", error)
            raise
        except StoreError as error:
            self._store_failed(error)
            raise
        finally:
            if boxes and boxes[0].outcomes:  # the client did say this, whether or not it was recorded
                self.deliveries.confirm(boxes[0].outcomes)
        if self._store_error is not None:
            self._store_error = None
            log.info("The store works again")
        box = boxes[0]
        if box.woken:
            self.holds.wake(user)
        if box.presence is not None:
            signal = self.signals.connected if box.presence else self.signals.disconnected
            if signal.receivers:
                with self._presence:
                    self.dispatcher.submit(partial(signal.emit, self.owner, user=user))
        return result

    def _store_failed(self, error: StoreError) -> None:
        earlier, self._store_error = self._store_error, error  # first, for a logging handler may send
        if earlier is None:
            log.error("The store is failing: %s", error)

    # Sending

    def send(self, user: str, bodies: list[bytes], event: str | None, ttl: float) -> list[Delivery]:
        deliveries: list[Delivery] = []

        def append(box: Mailbox) -> int:
            about = (user, time.monotonic() + ttl)  # not sooner than in the store, however long that took
            if first := box.append(bodies, event, ttl, self.origin):
                for seq in range(first, first + len(bodies)):  # now, before any client can answer
                    deliveries.append(self.deliveries.open(f"{box.state.stream}.{seq}", about))
            return first

        try:
            stored = self.run(user, append)
        except BaseException:
            for delivery in deliveries:
                self.deliveries.forget(delivery)
            raise
        if not stored:
            raise QueueFull("the user's mailbox has no room: see max_mailbox and max_mailbox_bytes")
        self._expiry.set(deliveries[0].about[1])
        if self.closed:
            self._give_up()
        return deliveries

    def publish(self, users: list[str], body: bytes, event: str | None, ttl: float) -> list[str]:
        def append(shelf: Shelf) -> int:
            return Mailbox(shelf, self.rules, self.origin).append([body], event, ttl, "")

        try:
            stored = self.store.update_each(users, append)
        finally:
            for user in users:
                self.holds.wake(user)
        return [user for user, first in zip(users, stored, strict=True) if not first]

    def was_sent(self, id: str) -> bool:
        return True  # once it is stored, any worker may hand it out

    def withdraw(self, id: str) -> None:
        """Too late: see `was_sent`."""

    def explain(self, id: str) -> tuple[str, BaseException | None]:
        if self._store_error is not None:
            return f"the store is failing: {self._store_error}", self._store_error
        why = "no client has answered yet"
        with contextlib.suppress(KeyError, StoreError):
            if not self.run(self.deliveries.pending[id].about[0], lambda box: len(box.state.peers)):
                why = "this user has no known client: check the name, and that the server uses this store"
        return f"it is in the user's mailbox in {self.store.name}, and {why}", None

    # Background work

    def _heard(self, announcement: tuple[str, str] | None) -> None:
        if announcement is None:
            self.holds.wake_all()
            self._uncollected.update({delivery.about[0] for delivery in self.deliveries.waiting()})
        elif announcement[1] == POLLS:
            self.holds.wake(announcement[0])
        elif announcement[1] == self.origin:
            self._uncollected.add(announcement[0])
        if self._uncollected:
            self._collector.set(0)

    def _collect(self) -> float:
        while self._uncollected:
            user = self._uncollected.pop()
            try:
                self.run(user, Mailbox.collect_outcomes)
            except StoreError:
                self._uncollected.add(user)
                return time.monotonic() + 0.5
        return time.monotonic() + 60 if self.deliveries.pending else math.inf  # more will follow: stay

    def _expire(self) -> float:
        now, waiting = time.monotonic(), self.deliveries.waiting()
        why = "no client confirmed it within its ttl; if one had fetched it, the outcome is unknown"
        self.deliveries.fail([(d.id, True, Expired(why)) for d in waiting if d.about[1] <= now])
        soonest: float = min((d.about[1] for d in waiting if d.about[1] > now), default=math.inf)
        return max(soonest, now + 1e-6 * len(waiting))  # a long table is scanned less often

    @property
    def _tick(self) -> float:
        return min(1.0, self.rules.offline_after / 4)

    def sweep(self) -> None:
        for user in self.store.due(0 if self.serving or not self.store.shared else BYSTANDER_LAG):
            if not self.closed:
                with contextlib.suppress(Damaged):
                    self.run_in_order(user, roster.tidy)

    def run_in_order(self, user: str, action: Callable[[Mailbox], T]) -> T:
        """`run`, for an action that may take the user offline."""
        with self._presence:
            return self.run(user, action)

    def _sweep(self) -> float:
        try:
            self.sweep()
        except StoreError as error:
            self._store_failed(error)
        return time.monotonic() + self._tick

    def close(self) -> None:
        self.closed = True
        self.holds.close()
        alarms = (self._collector, self._expiry, self._sweeper)
        for alarm in alarms:
            alarm.stop()
        join([alarm.thread for alarm in alarms], 1)
        self._give_up()
        self.store.close()

    def _give_up(self) -> None:
        fate = "it stays in the store" if self.store.shared else "it is lost with the memory store"
        why = f"the server was closed before a client confirmed the message; {fate}"
        left = self.deliveries.fail([(d.id, True, Closed(why)) for d in self.deliveries.waiting()], told=True)
        if left and not self.store.shared:
            log.warning("Closed with %d message(s) unconfirmed in the memory store", len(left))

"""The messages that this process has sent, from `send` until their deliveries settle.

A message's id is known only once it is stored, and by then a client may have answered it. So while a send is
under way, the outcomes that match no delivery are kept, and it looks through them when it has made its own.
"""

import contextlib
import logging
import math
import time
from typing import TYPE_CHECKING

from .._system.threads import Alarm, Dispatcher, join
from ..delivery import Deliveries, Delivery
from ..errors import Closed, Expired, QueueFull, StoreError
from ..protocol.bodies import Codec
from ..protocol.deadlines import Deadlines
from ..protocol.messages import Ack
from .core.mailbox import Mailbox

if TYPE_CHECKING:
    from .runtime import Runtime

log = logging.getLogger("simpleio")


class Sending:
    def __init__(self, runtime: "Runtime", dispatcher: Dispatcher, codec: Codec) -> None:
        self._runtime = runtime
        self.deliveries = Deliveries(self, dispatcher, codec)
        self._deadlines: Deadlines[str] = Deadlines(self.deliveries.pending)
        self._early: dict[object, tuple[str, list[Ack]]] = {}  # for each send that is under way
        self._uncollected: set[str] = set()
        self._collector = Alarm("outcomes", self._collect)
        self._expiry = Alarm("expiry", self._expire)

    def send(self, user: str, bodies: list[bytes], event: str | None, ttl: float) -> list[Delivery]:
        def append(box: Mailbox) -> tuple[str, int]:
            return box.state.stream, box.append(bodies, event, ttl, box.origin)

        runtime, early, ticket = self._runtime, list[Ack](), object()
        self._early[ticket] = user, early
        try:
            stream, first = runtime.transact(user, append)
            if not first:
                raise QueueFull("the user's mailbox has no room: see max_mailbox and max_mailbox_bytes")
            deadline = time.monotonic() + ttl  # not sooner than in the store, however long that took
            with self.deliveries.lock:
                made = [self.deliveries.open(f"{stream}.{first + n}", user) for n in range(len(bodies))]
                for delivery in made:
                    self._deadlines.add(delivery.id, deadline)
        finally:
            del self._early[ticket]
        if early:
            self.settle(user, early)
        self._expiry.set(deadline)
        if runtime.closed:
            self._give_up()
        return made

    def settle(self, user: str, outcomes: list[Ack]) -> None:
        with self.deliveries.lock:
            for recipient, early in list(self._early.values()):
                if recipient == user:
                    early += outcomes
        self.deliveries.confirm(outcomes)
        with self.deliveries.lock:
            self._deadlines.tidy()

    def collect(self, user: str | None) -> None:
        """Fetch the outcomes that other processes have left with this user, or with any."""
        users = {delivery.about for delivery in self.deliveries.waiting()} if user is None else {user}
        users.update(recipient for recipient, _ in list(self._early.values()))
        if users:
            self._uncollected.update(users)
            self._collector.set(0)

    def _collect(self) -> float:
        while self._uncollected:
            user = self._uncollected.pop()
            try:
                self._runtime.transact(user, Mailbox.collect_outcomes)
            except StoreError:
                self._uncollected.add(user)
                return time.monotonic() + 0.5
        return time.monotonic() + 60 if self.deliveries.pending else math.inf  # more will follow: stay

    def _expire(self) -> float:
        why = "no client confirmed it within its ttl; if one had fetched it, the outcome is unknown"
        with self.deliveries.lock:
            expired = self._deadlines.pop_expired(time.monotonic())
            soonest = self._deadlines.soonest
        self.deliveries.fail([(id, True, Expired(why)) for id in expired])
        return soonest

    # What a delivery asks

    def was_sent(self, id: str) -> bool:
        return True  # once it is stored, any worker may hand it out

    def withdraw(self, id: str) -> None:
        """Too late: see `was_sent`."""

    def explain(self, id: str) -> tuple[str, BaseException | None]:
        runtime = self._runtime
        if runtime.store_error is not None:
            return f"the store is failing: {runtime.store_error}", runtime.store_error
        why = "no client has answered yet"
        with contextlib.suppress(KeyError, StoreError):
            if not runtime.transact(self.deliveries.pending[id].about, lambda box: len(box.state.peers)):
                why = "this user has no known client: check the name, and that the server uses this store"
        return f"it is in the user's mailbox in {runtime.store.name}, and {why}", None

    def close(self) -> None:
        for alarm in (self._collector, self._expiry):
            alarm.stop()
        join([self._collector.thread, self._expiry.thread], 1)
        self._give_up()

    def _give_up(self) -> None:
        shared = self._runtime.store.shared
        fate = "it stays in the store" if shared else "it is lost with the memory store"
        why = f"the server was closed before a client confirmed the message; {fate}"
        left = self.deliveries.fail([(d.id, True, Closed(why)) for d in self.deliveries.waiting()], told=True)
        if left and not shared:
            log.warning("Closed with %d message(s) unconfirmed in the memory store", len(left))

"""The messages that this process has sent, from `send` until their deliveries settle.

A message's id ends in its entry's number, and a client may answer as soon as that entry is committed. So
deliveries are opened inside the transaction. Those of a run that did not count are dropped with it.

A delivery fails at its ttl by this process's own clock, whatever has become of the store. The store is asked
first, because it may know the cause. Another thread may have taken that from the store, and not yet have
settled the delivery. So every transaction notes the causes that it finds before it commits.

A transaction that fails may have been committed all the same, and then nothing would report its outcomes
again. A success holds either way, since the message did run. A refusal holds only if it is on record, or
another client could still succeed. So it is in doubt until the store has been asked.
"""

import contextlib
import logging
import math
import time
import weakref
from functools import partial

from ..._system.threads import Alarm, Dispatcher, join
from ..._system.turnstile import Turnstile
from ...delivery import Delivery, WeakDeliveries
from ...errors import Closed, Expired, QueueFull, StoreError
from ...protocol.bodies.codec import Codec
from ...protocol.deadlines import Deadlines
from ...protocol.ids import new_tokens
from ...protocol.messages import EXPIRED, Ack
from ..log import outcomes as stored_outcomes
from ..log.log import TOO_LATE
from ..log.records import ALIAS_MARK, Sent
from ..log.transaction import Damaged
from ..stores.contract import ASK_AGAIN_S
from ..transactor import Transactor
from .moves import UNKNOWN, Mailbox, hindrance
from .records import FAILED, UNSETTLED

log = logging.getLogger("simpleio")

MAILBOX_FULL = "the user's mailbox has no room: see max_mailbox and max_mailbox_bytes"
TOKENS_A_DRAW = 500
TOKENS_LAST_S = 0.01


class MailboxSender:
    def __init__(self, transactor: Transactor, dispatcher: Dispatcher, codec: Codec) -> None:
        self.closed = False
        self._transactor = transactor
        self.deliveries = WeakDeliveries(self, dispatcher, codec)
        self._deadlines: Deadlines[str] = Deadlines(self.deliveries.pending)
        self._causes: weakref.WeakKeyDictionary[Delivery, str | None] = weakref.WeakKeyDictionary()
        self._turnstile = Turnstile()
        self._tokens: list[str] = []
        self._drawn = -math.inf
        self._draw = 1
        self._uncollected: set[str] = set()
        self._doubted: dict[str, Ack] = {}  # refusals, by id; under the deliveries' lock
        self._collector = Alarm("outcomes", self._collect)
        self._expiry = Alarm("expiry", self._expire)

    def token(self) -> str:
        """For one append. Drawing random bytes gives up Python's lock, so a stream would run for each send.

        So in a burst they are drawn together, which saves over a quarter of a send's cost. None is kept long:
        a machine may be cloned with its memory.
        """
        now = time.time()
        in_burst = 0 <= now - self._drawn < TOKENS_LAST_S
        if in_burst:
            try:
                return self._tokens.pop()
            except IndexError:
                pass
        self._draw = min(2 * self._draw, TOKENS_A_DRAW) if in_burst else 1
        token, *self._tokens = new_tokens(self._draw)
        self._drawn = now
        return token

    @property
    def is_waiting(self) -> bool:
        return bool(self.deliveries.pending)

    def send(self, user: str, sent: Sent) -> list[Delivery]:
        opened: dict[int, Delivery] = {}  # by number, and by every run: a store may run the action again
        is_quick = not self._transactor.store.shared  # other senders share commits, so must not take turns
        if is_quick:
            self._turnstile.enter()
        try:
            if not (made := self._transactor.transact(user, partial(self._store, user, sent, opened))):
                raise QueueFull(MAILBOX_FULL)
            self.start_ttl(made, sent.ttl)
            return made
        finally:
            opened.clear()  # or a traceback would keep them pending
            if is_quick:
                self._turnstile.leave()

    def _store(self, user: str, sent: Sent, opened: dict[int, Delivery], box: Mailbox) -> list[Delivery]:
        made = []
        if seq := box.accept(sent):
            for _ in sent.bodies:
                if seq not in opened:
                    opened[seq] = self.deliveries.open(f"{sent.token}.{seq}", user)
                made.append(opened[seq])
                seq += 1
        return made

    def publish(self, channel: str, sent: Sent) -> list[str]:
        """Returns the members whose mailbox is full or damaged."""
        users = sorted(self._transactor.store.members(channel))
        stored = zip(users, self._transactor.transact_each(users, sent.offer_to), strict=True)
        return [user for user, first in stored if not first or isinstance(first, Damaged)]

    def promise(self, user: str, sent: Sent) -> list[Delivery]:
        """The deliveries of staged messages, which are not in the mailbox yet. `start_ttl` follows."""
        return [self.deliveries.open(id, user) for id in sent.aliases()]

    def start_ttl(self, made: list[Delivery], ttl: float) -> None:
        """Only once they are stored or staged, or a message could start after its ``Expired``."""
        deadline = time.monotonic() + ttl
        with self.deliveries.lock:
            self._deadlines.tidy()
            for delivery in made:
                self._deadlines.add(delivery.id, deadline)
        self._expiry.set(deadline)
        self._transactor.store.listen()
        if self.closed:
            self._give_up()

    def settle(self, outcomes: list[Ack]) -> None:
        self.deliveries.confirm(outcomes)
        with self.deliveries.lock:
            self._deadlines.tidy()

    def settle_in_doubt(self, outcomes: list[Ack]) -> None:
        """Their transaction has failed. Expiry needs no store, so it is left to our own clock."""
        self.settle([ack for ack in outcomes if ack.error is None])
        if refusals := {ack.id: ack for ack in outcomes if ack.error is not None and ack.outcome != EXPIRED}:
            self._doubt(refusals)

    def _doubt(self, refusals: dict[str, Ack]) -> None:
        with self.deliveries.lock:
            self._doubted.update(refusals)
        self._collector.set(time.monotonic() + ASK_AGAIN_S)

    def _resolve_doubts(self) -> None:
        with self.deliveries.lock:
            doubted, self._doubted = self._doubted, {}
        by_user: dict[str, dict[str, Ack]] = {}
        for delivery in self.deliveries.find(doubted):
            by_user.setdefault(delivery.user, {})[delivery.id] = doubted[delivery.id]
        for user, refusals in by_user.items():
            try:
                failed = self._transactor.transact(user, partial(_on_record, refusals))
            except Damaged:
                continue
            except StoreError:
                self._doubt(doubted)
                return
            self.settle([refusals[each.id] for each in self.deliveries.find(failed)])

    def note_causes(self, outcomes: list[Ack]) -> None:
        """For a transaction that has yet to commit. It takes no lock, and does no harm if that fails."""
        if causes := {ack.id: ack.error for ack in outcomes if ack.outcome == EXPIRED}:
            for delivery in self.deliveries.find(causes):
                self._causes[delivery] = causes[delivery.id]

    def collect(self, user: str | None) -> None:
        """Fetch the outcomes that other processes have left with this user, or with any."""
        if users := {each.user for each in self.deliveries.waiting()} if user is None else {user}:
            self._uncollected.update(users)
            self._collector.set(0)

    def _collect(self) -> float:
        self._resolve_doubts()
        while self._uncollected:
            user = self._uncollected.pop()
            try:
                self._transactor.transact(user, stored_outcomes.collect)
            except StoreError:
                self._uncollected.add(user)
                return time.monotonic() + ASK_AGAIN_S
        return time.monotonic() + 60 if self.deliveries.pending else math.inf  # more will follow: stay

    def _expire(self) -> float:
        with self.deliveries.lock:
            ids = self._deadlines.pop_expired(time.monotonic())
            users = {delivery.user for delivery in self.deliveries.find(ids)}
            soonest = self._deadlines.soonest
        for user in users:
            with contextlib.suppress(StoreError):
                while self._transactor.error is None and self._transactor.transact(user, _expire_and_collect):
                    pass
        why = f"{TOO_LATE}; {UNKNOWN}"
        overdue = self.deliveries.find(ids)
        self.deliveries.fail([(each.id, True, Expired(self._causes.get(each, why))) for each in overdue])
        return soonest

    # What a delivery asks

    def was_sent(self, id: str) -> bool:
        return True  # once it is stored, any worker may hand it out

    def withdraw(self, id: str) -> None:
        """Too late: see `was_sent`."""

    def explain(self, id: str) -> tuple[str, BaseException | None]:
        transactor = self._transactor
        if transactor.error is None:
            with contextlib.suppress(IndexError, StoreError):
                user = self.deliveries.find([id])[0].user
                return transactor.transact(
                    user, lambda box: _whereabouts(box, id, transactor.store.name)
                ), None
        if (error := transactor.error) is not None:
            return f"the store is failing: {error}", error
        return "no client has answered yet", None

    def close(self) -> None:
        for alarm in (self._collector, self._expiry):
            alarm.stop()
        join([self._collector.thread, self._expiry.thread], 1)
        self.deliveries.dispatcher.stay(False)
        self._give_up()
        store = self._transactor.store
        if not store.shared:
            counts = store.update_each(
                store.keys(""), lambda each: sum(each.state.counts[s] for s in UNSETTLED)
            )
            if left := sum(count for count in counts if isinstance(count, int)):
                log.warning("Closed with %d message(s) unconfirmed in the memory store", left)

    def _give_up(self) -> None:
        fate = (
            "it stays in the store" if self._transactor.store.shared else "it is lost with the memory store"
        )
        why = f"the server was closed before a client confirmed the message; {fate}"
        self.deliveries.fail([(each.id, True, Closed(why)) for each in self.deliveries.waiting()], told=True)


def _expire_and_collect(box: Mailbox) -> bool:
    stored_outcomes.collect(box)
    return box.expire()


def _on_record(refusals: dict[str, Ack], box: Mailbox) -> list[str]:
    """A later transaction may have refused the message anew. What that one left for us is told first."""
    stored_outcomes.collect(box)
    failed = [entry for entry in box.find(refusals) if entry.status == FAILED]
    return [entry.id for entry in failed if entry.error == refusals[entry.id].error]


def _whereabouts(box: Mailbox, id: str, store: str) -> str:
    entry = next(iter(box.find([id])), None)
    if entry is None and id.startswith(ALIAS_MARK):
        return "it is not in the user's mailbox: has the transaction that it was sent in committed?"
    if entry is None:
        return f"it is no longer in the user's mailbox in {store}, which may have been restored or wiped"
    why = hindrance(entry) or "no client has answered yet"
    if not box.state.known_clients:
        why = "this user has no known client: check the name, and that the server uses this store"
    elif entry.client and entry.client not in [each.id for each in box.receivers() + box.absent_receivers()]:
        why = "this user has no known client with the id that it is for"
    return f"it is in the user's mailbox in {store}, and {why}"

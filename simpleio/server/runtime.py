"""A server as it runs in one process: it holds the parts, acts on each transaction's effects, and sweeps.

Whatever is known of a mailbox, topic or queue is in the store, and changes only inside a transaction. The
runtime holds only what belongs to this process: its waiters, its running batches and its deliveries.
"""

import contextlib
import itertools
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from .. import observer
from .._system.log_limits import LogLimiter
from .._system.threads import Alarm, Dispatcher, in_handler, join
from ..errors import Closed, StoreError
from ..handlers import Handlers
from ..protocol.bodies.codec import Codec
from ..protocol.ids import new_token
from ..signals import PeerSignals
from . import kinds
from .http.admission import Admission
from .http.auth import HookTurns
from .http.waiters import Waiter, Waiters
from .inbound.heartbeat import Heartbeat
from .inbound.recorder import Recorder
from .jobs.results import Results
from .jobs.workers import own_key
from .log.log import Effects
from .log.transaction import CANCELS, RESULTS, WAKE, Damaged
from .mailbox.presence import Presence
from .mailbox.sending import MailboxSender
from .rules import Rules
from .staging import Staging
from .steps import UNHELD_PAUSE_S, Listen
from .stores.contract import Opener
from .topics.feeds import Feeds
from .transactor import CommitFollower, Transactor

if TYPE_CHECKING:
    from .http.event_loop import LoopHost
    from .http.work_pools import WorkPools

log = logging.getLogger("simpleio")

T = TypeVar("T")

SWEEP_STEP = 100  # records that are tidied together
DAMAGED_PAUSE_S = 60.0  # before a record that is damaged is tidied again


class ServerRuntime(CommitFollower):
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
        self.transactor = Transactor(self.store, rules, self.origin, self)
        self.transact = self.transactor.transact
        self.waiters = Waiters()
        self.feeds = Feeds(self.transactor, self.waiters)
        self.results = Results(self.transactor)
        self.heartbeat = Heartbeat(partial(opener, self) if self.store.shared else None, rules.timings)
        self.recorder = Recorder(self.transact, self.heartbeat)
        self.isolation = threading.Lock()  # held by the request that is running an isolated suspect
        self.turns = HookTurns()
        self.hosts: weakref.WeakKeyDictionary[object, LoopHost] = weakref.WeakKeyDictionary()  # by event loop
        self.admission = Admission(self.store, rules.max_anonymous, self._is_new)
        self._dispatcher = Dispatcher()
        self.sender = MailboxSender(self.transactor, self._dispatcher, codec)
        self.staging = Staging(self.transactor, self.sender)
        self.counts: Counter[str] = Counter()
        self.serving = False
        self.closed = False
        self._started = False
        self._log_limiter = LogLimiter()
        self._numbers = itertools.count()
        self._logged: set[object] = set()  # what is logged only once
        self._presence = Presence(owner, signals, self._dispatcher)
        self._tick = min(rules.timings.sweep, rules.offline_after / 4)
        self._sweeper = Alarm("sweep", self._sweep)
        observer.register(self)

    def levels(self) -> dict[str, int]:
        deliveries = self.sender.deliveries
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

    def request_token(self) -> str:
        return f"{self.origin}.{next(self._numbers)}"

    def hold(self, listen: Listen, waiter: Waiter, limit: int) -> bool:
        """Start listening for news on a request's behalf, unless ``limit`` others are held."""
        held = self.waiters.enter(listen.name, listen.keys, waiter, limit, listen.line)
        if held:
            self.store.listen()
        return held

    @cached_property
    def pools(self) -> "WorkPools":
        from .http.work_pools import WorkPools  # only now: a WSGI site has no need to import asyncio

        return WorkPools()

    async def use_store(self, job: Callable[[], T]) -> T:
        """For a short job. The memory store's lock is held for less time than a hop to a thread takes."""
        return await self.pools.store(job) if self.store.shared else job()

    def turned_away(self, max_held: int) -> None:
        if not self.closed and self._first("max_held"):
            log.warning(
                "More clients are polling than the %d that this process may hold, so their messages can be "
                "%s s late. Give the worker more threads, or use gevent; if the web server does not say how "
                "many it has, set Server(max_held=...) a little below that number.",
                max_held,
                UNHELD_PAUSE_S,
            )

    def _first(self, subject: object) -> bool:
        first = subject not in self._logged
        self._logged.add(subject)
        return first

    # What follows a transaction

    def ran(self, key: str, effects: Effects) -> None:
        if effects.outcomes:
            self.sender.note_causes(effects.outcomes)
        if effects.presence:
            self._presence.expect(key, effects.presence)

    def failed(self, key: str, effects: Effects, error: BaseException | None) -> None:
        if effects.presence:
            self._presence.resolve(key, effects.presence, committed=False)
        if isinstance(error, StoreError):
            self.sender.settle_in_doubt(effects.outcomes)
            for news in effects.news:
                self._pass_on(key, news)
            self._report(key, error)

    def committed(self, key: str, effects: Effects) -> None:
        if effects.presence:
            self._presence.resolve(key, effects.presence, committed=True)
        if self.transactor.error is not None:
            self.transactor.error = None
            log.info("The store works again")
        if effects.outcomes:
            self.sender.settle(effects.outcomes)
        for news in effects.news:
            self._pass_on(key, news)
        if effects.is_gone:
            with contextlib.suppress(StoreError):  # the commit stands, so its caller must not hear otherwise
                self.store.leave_channels(key)
        if effects.expired:
            self.counts["expired"] += effects.expired
        for event in effects.fatal:
            text = "Gave up a message with event %r: it kept killing the process that handled it"
            self._log_limiter.log(logging.ERROR, text, event)

    def _report(self, key: str, error: StoreError) -> None:
        if not isinstance(error, Damaged):
            self._store_failed(error)
            return
        if (watcher := observer.current) is not None:
            watcher.store_failed(damaged=True)
        if self._first(("damaged", key)):
            log.error("Refusing one user's requests and messages: %s", error)

    def _store_failed(self, error: StoreError) -> None:
        earlier, self.transactor.error = self.transactor.error, error  # first, for a logging handler may send
        if (watcher := observer.current) is not None and error is not earlier:
            watcher.store_failed(damaged=False)
        if earlier is None:
            log.error("The store is failing: %s", error)

    def _is_new(self, user: str) -> bool:
        return self.transact(user, lambda box: bool(box.state.empty))

    # Background work

    def is_waiting(self) -> bool:
        return self.waiters.count > 0 or self.sender.is_waiting or self.results.is_waiting

    def announced(self, announcement: tuple[str, str] | None) -> None:
        if announcement is None:
            self.feeds.note_news(None)
            self.waiters.wake_all()
            self.sender.collect(None)
            self.results.note_news(None)
        else:
            self._pass_on(*announcement)

    def _pass_on(self, key: str, news: str) -> None:
        """News of a record, from this process or another, goes to the part that waits for it."""
        if news == WAKE:
            if not self.feeds.note_news(key):  # a feed wakes its subscribers once it has read
                self.waiters.wake(key)
        elif news.startswith(CANCELS):
            self.waiters.wake(own_key(news))
        elif news == RESULTS:
            self.results.note_news(key)
        else:
            self.sender.collect(key)

    def tidy(self) -> bool:
        """One step of the sweep. Returns whether any record was due. Raises StoreError."""
        is_bystander = self.store.shared and not self.serving
        self.staging.sweep()
        keys = self.store.due(self.rules.timings.bystander_lag if is_bystander else 0, SWEEP_STEP)
        for key, result in zip(keys, self.transactor.transact_each(keys, kinds.tidy), strict=True):
            if isinstance(result, Damaged):
                self.store.postpone(key, DAMAGED_PAUSE_S)
        return bool(keys)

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
        self.closed = self.sender.closed = True
        self.waiters.close()
        self.recorder.close(0 if in_handler() else 2 * self.rules.timings.slice)
        self._sweeper.stop()
        join([self._sweeper.thread], 1)
        self.feeds.close()
        self.results.close()
        self.staging.close()
        self.sender.close()
        self.store.close()
        if "pools" in vars(self):  # they are made on first use
            self.pools.close()

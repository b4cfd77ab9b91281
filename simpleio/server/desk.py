"""Answers a request in its own thread: runs its handlers under a lease, or holds it for messages."""

import contextlib
import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from .._system.threads import Alarm, handling, in_handler, join
from ..errors import StoreError
from ..handlers import Handlers
from ..protocol.messages import Ack, Request, Response, ack_weight
from .auth import Login
from .gate import Gate
from .holds import Hold
from .hub import Hub
from .visit import Visit

log = logging.getLogger("simpleio")

SLICE = 1.0  # seconds of handling after which a batch is answered as far as it got
RENEW = 1.0  # seconds between renewals of a lease
UNHELD_PAUSE = 0.5  # seconds between the polls of a client that cannot be held
REPEAT_AFTER = 0.5  # seconds before a client with no cursor is sent the same messages again
CHECKS_AT_ONCE = 4  # a publish wakes every held poll, and each check may take a database connection
LOGINS_AT_ONCE = 16  # then each of those clients acks, and polls again


class Desk:
    def __init__(self, hub: Hub, handlers: Handlers) -> None:
        self.hub = hub
        self.gate = Gate(hub)
        self._handlers = handlers
        self._numbers = itertools.count()
        self._leases: dict[str, tuple[str, Visit]] = {}  # by token, with their users
        self._unrecorded: dict[Visit, list[Ack]] = {}
        self._idle = threading.Condition()
        self._renewer = Alarm("lease", self._renew)
        self._told_of_limit = False
        self._checks = threading.Semaphore(CHECKS_AT_ONCE)
        self._logins = threading.Semaphore(LOGINS_AT_ONCE)

    def identify(self, login: Login) -> str:
        """The request's user. Raises TransportError.

        Where ``authenticate`` borrows from the site, a crowd takes turns. A request that had to queue gives
        back what it borrowed before the next one starts, or the crowd could exhaust the site's database.
        """
        if login.release is None:
            return login.user()
        if self._logins.acquire(blocking=False):
            try:
                return login.user()
            finally:
                self._logins.release()
        with self._logins:
            try:
                return login.user()
            finally:
                login.release()

    def answer(
        self,
        user: str,
        request: Request,
        replies: bool,
        max_held: int,
        before_wait: Callable[[], object] | None,
    ) -> Response:
        hub = self.hub
        longest = hub.rules.longest_hold
        wanted = longest if request.wait is None else min(request.wait, longest)
        visit = Visit(request, f"{hub.origin}.{next(self._numbers)}", wanted, self._leases)
        started = time.monotonic()
        # The slot is taken first, so that a message stored just after `arrive` still wakes us.
        hold = hub.holds.enter(user, visit.key, max_held if visit.hold else 0) if visit.polls else None
        try:
            (hub.run_in_order if request.extra.bye else hub.run)(user, visit.arrive)
            if visit.todo:
                self._handle(user, visit, replies)
            elif visit.waiting and hold is not None:
                if before_wait is not None:
                    before_wait()
                self._hold(user, visit, hold, started)
            elif visit.waiting or (visit.polls and not longest and not visit.response.envelopes):
                self._turn_away(user, visit, max_held)
        finally:
            if hold is not None:
                hub.holds.leave(user, visit.key, hold)
        return visit.response

    def keep_fresh(self, login: Login, response: Response) -> None:
        """Empty the response of a request whose credentials have been revoked since it came."""
        if response.envelopes and login.stale:
            with self._checks:
                valid = login.still_valid()
            if not valid:
                response.envelopes, response.extra.cursor, response.extra.missed = [], None, False

    def _hold(self, user: str, visit: Visit, hold: Hold, started: float) -> None:
        while visit.waiting:
            limit = min(visit.hold, REPEAT_AFTER) if visit.only_repeats else visit.hold
            woken = hold.woken.wait(started + limit - time.monotonic())
            if hold.released or not (woken or visit.only_repeats):
                return
            hold.woken.clear()
            last = time.monotonic() >= started + limit or not woken
            self.hub.run(user, partial(visit.look, last=last))
            if last:
                return

    def _turn_away(self, user: str, visit: Visit, max_held: int) -> None:
        if visit.only_repeats:
            self.hub.run(user, partial(visit.look, last=True))
        answer = visit.response.extra
        answer.pause = answer.pause or min(UNHELD_PAUSE, self.hub.rules.offline_after / 2)
        if visit.hold and not self._told_of_limit and not self.hub.closed:
            self._told_of_limit = True
            log.warning(
                "More clients are polling than the %d that this process may hold, so their messages can be "
                "%s s late. Give the worker more threads, or use gevent; if the web server does not say how "
                "many it has, set Server(max_held=...) a little below that number.",
                max_held,
                UNHELD_PAUSE,
            )

    def _handle(self, user: str, visit: Visit, replies: bool) -> None:
        acks: list[Ack] = []
        self._leases[visit.token] = user, visit
        self._renewer.set(time.monotonic() + RENEW)
        inside = handling.set(os.getpid())
        try:
            self._run_handlers(user, visit, replies, acks)
        finally:  # even if the worker is being stopped, what ran must not run again
            handling.reset(inside)
            self.hub.counts["handled"] += len(acks)
            self._record(user, visit, acks)

    def _run_handlers(self, user: str, visit: Visit, replies: bool, acks: list[Ack]) -> None:
        run, owner, client = self._handlers.run, self.hub.owner, visit.request.client
        until = time.monotonic() + SLICE if visit.ledger.partial else math.inf
        room = self.hub.rules.response_budget
        for envelope in visit.todo:
            ack = run(owner, envelope, replies, visit.date, user, client)
            acks.append(ack)
            if (ack.body or ack.error) and visit.request.has_ids:
                room -= ack_weight(ack)
            if room < 0 or visit.lost or time.monotonic() > until:
                return

    def _record(self, user: str, visit: Visit, acks: list[Ack]) -> None:
        try:
            self.hub.run(user, partial(visit.record, acks=acks))
        except BaseException:  # an outage or an interruption: the renewer keeps trying, so nothing repeats
            self._unrecorded[visit] = acks
            raise
        self._unrecorded.pop(visit, None)
        del self._leases[visit.token]
        if self.hub.closed:
            with self._idle:
                self._idle.notify_all()

    def _renew(self) -> float:
        for user, visit in list(self._leases.values()):
            with contextlib.suppress(StoreError):
                if visit in self._unrecorded:
                    self._record(user, visit, self._unrecorded[visit])
                else:
                    self.hub.run(user, visit.renew)
        return time.monotonic() + RENEW if self._needs_renewer() else math.inf

    def _needs_renewer(self) -> bool:
        """A handler that outlasts `close` keeps its lease, or another worker would run its message too."""
        return len(self._leases) > (len(self._unrecorded) if self.hub.closed else 0)

    def close(self) -> None:
        """Release the polls, and give running batches a moment to be recorded."""
        self.hub.closed = True
        self.hub.holds.close()
        if not in_handler():
            with self._idle:
                self._idle.wait_for(lambda: not self._leases, 2 * SLICE)
        if not self._needs_renewer():
            self._renewer.stop()
            join([self._renewer.thread], 1)
        self.hub.close()

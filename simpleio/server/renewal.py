"""Keeps the leases of the batches that this process is running, until their acks are on record.

If a lease ran out before that, another worker would run the batch again. So it is renewed every second, and
a record that fails, through an outage or an interruption, is tried again here. That goes on after `close`
for as long as a handler runs.

Under gevent, a handler that blocks in C stops every greenlet. So there a real thread renews the leases too,
through a handle of its own on the store.
"""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from .._system import forks
from .._system.threads import Alarm, join, report
from ..errors import StoreError
from .core.mailbox import Mailbox

RENEW = 1.0  # seconds

Action = Callable[[Mailbox], Any]
Transact = Callable[[str, Action], Any]


@dataclass(eq=False, slots=True)
class _Lease:
    user: str
    renew: Action
    lost: bool = False
    unrecorded: Action | None = None


class Renewal:
    """``transact(user, action)`` runs a transaction. ``connect`` gives another such function."""

    def __init__(
        self, transact: Transact, connect: Callable[[], AbstractContextManager[Transact]] | None
    ) -> None:
        self._connect = connect
        self._has_real_thread = False
        self._transact = transact
        self._leases: dict[str, _Lease] = {}
        self._idle = threading.Condition()
        self._alarm = Alarm("lease", self._renew)
        self._closed = False

    def __contains__(self, token: object) -> bool:
        return token in self._leases

    def begin(self, token: str, user: str, renew: Action) -> _Lease:
        lease = self._leases[token] = _Lease(user, renew)
        self._alarm.set(time.monotonic() + RENEW)
        if self._connect is not None and not self._has_real_thread and forks.green():
            self._has_real_thread = True
            _unpatched("_thread", "start_new_thread")(self._renew_on_real_thread, (self._connect,))
        return lease

    def record(self, token: str, action: Action, later: Action) -> Any:
        lease = self._leases[token]
        try:
            result = self._transact(lease.user, action)
        except BaseException:
            lease.unrecorded = later
            raise
        del self._leases[token]
        if self._closed:
            with self._idle:
                self._idle.notify_all()
        return result

    def _renew(self) -> float:
        for token, lease in list(self._leases.items()):
            with contextlib.suppress(StoreError):
                if lease.unrecorded is not None:
                    self.record(token, lease.unrecorded, lease.unrecorded)
                else:
                    lease.lost = not self._transact(lease.user, lease.renew)
        return time.monotonic() + RENEW if self._has_work() else math.inf

    def _renew_on_real_thread(self, connect: Callable[[], AbstractContextManager[Transact]]) -> None:
        sleep, earlier = _unpatched("time", "sleep"), set[_Lease]()
        try:
            with connect() as transact:
                while self._has_work() or not self._closed:
                    sleep(RENEW / 2)
                    running = set(self._leases.copy().values())
                    for lease in running & earlier:
                        with contextlib.suppress(StoreError):
                            transact(lease.user, lease.renew)
                    earlier = running
        except Exception as error:
            report("Renewing leases failed, and will be tried again", error)
        self._has_real_thread = False

    def _has_work(self) -> bool:
        if self._closed:
            return any(lease.unrecorded is None for lease in list(self._leases.values()))
        return bool(self._leases)

    def close(self, timeout: float) -> None:
        """Give running batches ``timeout`` seconds to be recorded."""
        self._closed = True
        with self._idle:
            self._idle.wait_for(lambda: not self._leases, timeout)
        if not self._has_work():
            self._alarm.set(0)  # not `stop`: a request that crossed the close may yet begin a batch
            join([self._alarm.thread], 1)


def _unpatched(module: str, name: str) -> Any:
    return sys.modules["gevent.monkey"].get_original(module, name)

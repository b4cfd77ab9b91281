"""Keeps the leases of the batches that this process is running, until their acks are on record.

If a lease ran out before that, another worker would run the batch again. So it is renewed every second, and
a record that fails, through an outage or an interruption, is tried again here. That goes on after `close`
for as long as a handler runs.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._system.threads import Alarm, join
from ..errors import StoreError
from .core.mailbox import Mailbox

RENEW = 1.0  # seconds

Action = Callable[[Mailbox], Any]


@dataclass(eq=False, slots=True)
class _Lease:
    user: str
    renew: Action
    lost: bool = False
    unrecorded: Action | None = None


class Renewal:
    """``transact(user, action)`` runs a transaction. Leases go by their requests' tokens."""

    def __init__(self, transact: Callable[[str, Action], Any]) -> None:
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
        return lease

    def record(self, token: str, action: Action) -> Any:
        lease = self._leases[token]
        try:
            result = self._transact(lease.user, action)
        except BaseException:
            lease.unrecorded = action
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
                    self.record(token, lease.unrecorded)
                else:
                    lease.lost = not self._transact(lease.user, lease.renew)
        return time.monotonic() + RENEW if self._has_work() else math.inf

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
            self._alarm.stop()
            join([self._alarm.thread], 1)

"""Keeps the outbox up to date, in the background: what is settled, what has failed, and which acks are owed.

A commit for each change would slow the lanes, so changes collect for a moment. If the process dies meanwhile,
settled messages are sent again, and the server knows them as repeats. After a goodbye it may not.

Invariant: `erased` is true only when the file holds no settled message, and the goodbye waits for that.
The outbox calls back into the runtime's lock, so it is never used while that is held.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..._system.threads import RETRY_S, Alarm, join, log, new_lock
from ...errors import StoreError
from ..mailbox.answers import Journal

if TYPE_CHECKING:
    from .file import Outbox

WRITE_AFTER_S = 0.05  # for which changes collect


class OutboxWriter:
    def __init__(self, outbox: "Outbox", changed: threading.Condition) -> None:
        """``changed`` has the runtime's lock, and is notified after each write."""
        self.journal = Journal(outbox.login)
        self._outbox = outbox
        self._changed = changed
        self._settled: dict[str, str | None] = {}  # and still in the file; with the error of one to keep
        self._writing = new_lock()  # so that changes reach the file in their order
        self._alarm = Alarm("outbox", self._ring)

    @property
    def erased(self) -> bool:
        return not self._settled

    def settle(self, messages: Iterable[tuple[str, str | None]]) -> None:
        """Each is an id, and the error to keep it with or None. Needs the lock."""
        settled = dict(messages)
        self._settled.update(settled)
        # The server soon forgets an error, and would then confirm a repeat as a success.
        has_failure = any(error is not None for error in settled.values())
        self._alarm.set(0 if has_failure else time.monotonic() + WRITE_AFTER_S)

    def note_acks(self) -> None:
        """The journal may have changed. Needs the lock."""
        if self.journal.login != self._outbox.login:
            self._alarm.set(0)
        elif self.journal.changes:
            self._alarm.set(time.monotonic() + WRITE_AFTER_S)

    def hurry(self) -> None:
        if self._settled:
            self._alarm.set(0)

    def write(self, *, last: bool = False) -> None:
        """Write now, on this thread. Raises StoreError."""
        with self._writing:
            with self._changed:
                settled, acks, login = self._settled.copy(), self.journal.take(), self.journal.login
            try:
                if settled or acks or last or login != self._outbox.login:
                    self._outbox.update(settled, acks, last=last, login=login)
            except BaseException:
                with self._changed:
                    self.journal.put_back(acks)
                raise
            with self._changed:
                for id in settled:
                    self._settled.pop(id, None)
                self._changed.notify_all()

    def finish(self, patience: float) -> None:
        """Write for the last time, which frees the file for another client."""
        self._alarm.stop()
        join([self._alarm.thread], patience)
        if not self._outbox.closed:
            try:
                self.write(last=True)
            except StoreError as error:
                log.warning("Settled messages stay in the outbox, and are offered again next run: %s", error)

    def _ring(self) -> float:
        with contextlib.suppress(StoreError):
            self.write()
            return math.inf
        return time.monotonic() + RETRY_S

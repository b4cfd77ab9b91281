"""Takes settled messages out of the outbox, in the background.

A commit for each confirmation would slow the lanes, so settled messages collect for a moment. If the process
dies meanwhile they are sent again, and the server knows them as repeats. After a goodbye it may not.

Invariant: `erased` is true only when the file holds no settled message, and the goodbye waits for that.
The outbox calls back into the runtime's lock, so it is never used while that is held.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._system.threads import RETRY, Alarm, join, log
from ..errors import StoreError
from ..protocol.ids import sequence

if TYPE_CHECKING:
    from .outbox import Outbox

ERASE_AFTER = 0.05  # seconds for which settled messages collect


class Eraser:
    def __init__(self, outbox: "Outbox", changed: threading.Condition) -> None:
        """``changed`` has the runtime's lock, and is notified after each erasure."""
        self._outbox = outbox
        self._changed = changed
        self._settled: set[int] = set()  # and still in the file
        self._alarm = Alarm("outbox", self._ring)

    @property
    def erased(self) -> bool:
        return not self._settled

    def add(self, ids: Iterable[str]) -> None:
        """These messages are settled. Needs the lock."""
        self._settled.update([sequence(id, self._outbox.stream) for id in ids])
        self._alarm.set(time.monotonic() + ERASE_AFTER)

    def hurry(self) -> None:
        if self._settled:
            self._alarm.set(0)

    def erase(self, *, last: bool = False) -> None:
        """Erase now, on this thread. Raises StoreError."""
        with self._changed:
            seqs = sorted(self._settled)
        self._outbox.remove(seqs, last=last)
        with self._changed:
            self._settled.difference_update(seqs)
            self._changed.notify_all()

    def finish(self, patience: float) -> None:
        """Erase for the last time, which frees the file for another client."""
        self._alarm.stop()
        join([self._alarm.thread], patience)
        if not self._outbox.closed:
            try:
                self.erase(last=True)
            except StoreError as error:
                log.warning("Settled messages stay in the outbox, and are offered again next run: %s", error)

    def _ring(self) -> float:
        with contextlib.suppress(StoreError):
            self.erase()
            return math.inf
        return time.monotonic() + RETRY

"""How large a batch the link can carry in time.

A proxy or the kernel takes a whole request at once and passes it on slowly, so the client sees only
silence. A batch that needs longer than its timeout would be given up and sent again for ever. So batches
start small, and each is sized to take about half its timeout at the speed that earlier ones showed. A
single message cannot be cut, so one that is larger than a batch gets more time instead.

Invariant: this decides only where a batch ends. A batch still begins at the oldest message that is due,
and messages keep their numbers. So whichever copies of a long and a short batch arrive, in whichever
order, no message first arrives ahead of an earlier one, and a peer that can tell a repeat still can.

Sizes are weights, in bytes.
"""

from ...protocol.limits import BATCH
from ..timings import Timings
from .limits import Limit

FIRST = 64_000  # before anything is known: three seconds at 20 kB/s
LEAST = 4_000  # with less, a request is mostly headers, so its size is not why it failed
GROWTH = 16  # a short burst may pass a rate limit unslowed, so it vouches for only this many times its size


class BatchSize:
    def __init__(self, timeout: float, timings: Timings) -> None:
        self._target = timeout / 2
        self._fits = FIRST
        self.allowed = Limit(BATCH, shrink=1 / 2, relearn=timings.relearn)  # by whatever answers 413

    def budget(self, now: float) -> int:
        """The most that the next batch may weigh, unless it is a single message."""
        return min(self._fits, int(self.allowed.at(now)))

    def timeout(self, size: int, usual: float) -> float:
        """How long to wait for the answer to a batch of this size."""
        return usual * max(1, size / max(self._fits, FIRST))

    def answered(self, size: int, seconds: float) -> None:
        in_time = int(size * self._target / max(seconds, self._target / GROWTH))
        if seconds <= self._target:
            self._fits = min(max(self._fits, in_time), BATCH)
        elif size > FIRST:  # the time may have gone to a handler, so this alone never makes batches tiny
            self._fits = min(self._fits, max(in_time, FIRST))

    def unanswered(self, size: int, count: int) -> None:
        """A batch of ``count`` did not get through. If its size was not why, the next answer undoes this."""
        if size > LEAST:
            self._fits = min(self._fits, max(size // 4, LEAST))
            if count == 1:  # it can shrink no further, so it gets the time of a link of unknown speed
                self._fits = min(self._fits, FIRST)

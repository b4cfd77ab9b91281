"""Keeps clients that failed together from coming back together. Pure, given its source of chance.

An outage cuts every client off at the same moment. With equal delays they stay in step, and all hit the
server in the instant that it is back.

Invariant: the first five delays are exactly the backoff's, as the protocols publish them. Later ones are
never longer than the backoff's, nor below its ``min``. A ``Retry-After`` is never shortened.
"""

from collections.abc import Callable

from .backoff import Backoff

EXACT = 5  # delays: 0.1 to 1.6 s by default
LONG = 2.0  # seconds of Retry-After


class Spread:
    def __init__(self, chance: Callable[[], float]) -> None:
        """``chance`` gives a random number from 0 to 1."""
        self._chance = chance

    def delay(self, backoff: Backoff, attempts: int) -> float:
        """The backoff's delay, less up to half. One with a ``jitter`` of its own is left to it."""
        delay = backoff.delay(attempts)
        if attempts < EXACT or backoff.jitter:
            return delay
        spare = max(0.0, min(delay / 2, delay - backoff.min))
        return delay - spare * self._chance()

    def retry_after(self, seconds: float) -> float:
        """What the server asked for, and up to a quarter more."""
        return seconds if seconds < LONG else seconds * (1 + self._chance() / 4)

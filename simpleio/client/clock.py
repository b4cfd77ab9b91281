"""The client's one clock, which goes on while the machine is suspended.

``time.monotonic`` stops while a laptop sleeps, so a command with a ttl of a minute could start the next
morning. The wall clock does go on, but it can be stepped, which would expire messages that have time left.

Invariant: every moment that the client's core sees comes from `now`. The timers of threads also stop during
a suspension, so whoever acts on a deadline reads this clock first, and does not trust having been woken.
"""

import math
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from .._system import threads


def _choose() -> Callable[[], float]:
    name = "CLOCK_MONOTONIC" if sys.platform == "darwin" else "CLOCK_BOOTTIME"
    if hasattr(time, name):
        return partial(time.clock_gettime, getattr(time, name))
    return time.monotonic


now = _choose()


def sleep_until(condition: threading.Condition, moment: float) -> None:
    """Wait for a notification, or until `now` reaches ``moment``."""
    condition.wait(None if moment == math.inf else min(moment - now(), threading.TIMEOUT_MAX))


class ClockAlarm(threads.Alarm):
    """An alarm whose moments are those of `now`. It may ring early, and ``ring`` then names one again."""

    def __init__(self, name: str, ring: Callable[[], float], glance: float) -> None:
        super().__init__(name, ring)
        self._glance = glance

    def set(self, moment: float) -> None:
        if moment != math.inf:
            super().set(time.monotonic() + min(moment - now(), self._glance))

"""Gives a WSGI worker its threads back when it needs them more than our held requests do.

A held request can end at any time with no loss, as its client just asks again. So all of them end when the
worker is retiring, and some do when nothing else could run: a handler that waits for its caller's answer
needs a free thread to take that answer. Every `Server` in a process counts here, as they share its threads.
"""

import math
import time

from ..._foreign.web_servers import CHECK_EVERY_S, WebWorker
from ..._system.process import PerProcess
from ..._system.threads import Alarm
from .waiters import ThreadWaiter

LINGERS_AFTER_S = 0.05  # seconds; a quicker batch of handlers gives its thread back before a poll could


class HostThreads:
    """Make it on the thread of a request. It takes no lock, and a count that is off lasts for one check."""

    def __init__(self) -> None:
        self.worker = WebWorker()
        self.held: dict[ThreadWaiter, None] = {}  # oldest first
        self.handling: dict[object, float] = {}  # the requests that have run handlers, and since when
        self._capacity = math.inf
        self._was_backed_up = False
        self._alarm = Alarm("host", self._check)

    def free(self, capacity: float) -> float:
        """How many threads are left for short requests."""
        long_ago = time.monotonic() - LINGERS_AFTER_S
        return capacity - len(self.held) - sum([since < long_ago for since in list(self.handling.values())])

    def hold(self, waiter: ThreadWaiter, capacity: float) -> None:
        """Watch over a request, until its driver takes it out of ``held``."""
        self.held[waiter], self._capacity = None, capacity
        if self.worker.is_known or capacity < math.inf:
            self._alarm.set(time.monotonic() + CHECK_EVERY_S)

    def _check(self) -> float:
        held = list(self.held)
        backed_up = self.worker.is_backed_up()  # which shows the site's own slow views too
        if self.worker.is_retiring():
            wanted = len(held)
        else:
            wanted = int(max(1 - self.free(self._capacity), backed_up and self._was_backed_up))
        self._was_backed_up = backed_up
        # One that is released but still held is stuck, perhaps in a write, and so frees no thread.
        for waiter in [each for each in held if not each.released][:wanted]:
            waiter.release()
        return time.monotonic() + CHECK_EVERY_S if held else math.inf


host_threads = PerProcess(HostThreads)

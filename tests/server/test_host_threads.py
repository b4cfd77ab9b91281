"""Which held requests give way when a worker has no thread left."""

import time

from support import PATIENCE

from simpleio.server.http.host_threads import HostThreads
from simpleio.server.http.waiters import ThreadWaiter
from simpleio.server.steps import Woke


def test_a_request_that_cannot_give_way_does_not_shield_the_others():
    threads, stuck_writing, waiting = HostThreads(), ThreadWaiter(), ThreadWaiter()
    try:
        threads.hold(stuck_writing, 2)
        threads.hold(waiting, 2)
        assert waiting.wait(time.monotonic() + PATIENCE / 4) is Woke.RELEASED
    finally:
        threads.held.clear()

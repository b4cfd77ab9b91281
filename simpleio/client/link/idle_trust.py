"""Whether a kept-alive connection may be used again.

A NAT or a firewall forgets a connection that has been idle, and tells neither end. A request on it
vanishes, which costs a whole timeout, where a new connection costs a round trip or two.

Invariant: a connection is reused only after a pause that is shorter than a held poll, which the path has
to bear anyway. Once a reused one has gone silent, only half of that pause is trusted for a while.

Times should be the wall clock's, which also runs while the machine sleeps. If it is stepped, the worst
result is one needless connection.
"""

import math

from ..timings import Timings

BRIEF = 1.0  # seconds: no NAT forgets sooner, so silence after a shorter pause has another cause


class IdleTrust:
    def __init__(self, poll_timeout: float, timings: Timings) -> None:
        self._relearn = timings.relearn
        self._longest = poll_timeout * 4 / 7  # 20 of the default 35
        self._shortened = self._longest
        self._shortened_until = -math.inf
        self._idle_since = -math.inf
        self._pause = 0.0  # before the current request, if it reuses the connection

    def reuse(self, now: float) -> bool:
        """A request begins. Returns whether it may go on the old connection."""
        pause = now - self._idle_since
        trusted = 0 <= pause <= (self._shortened if now < self._shortened_until else self._longest)
        self._pause = pause if trusted else 0.0
        return trusted

    def went_silent(self, now: float) -> None:
        if self._pause > BRIEF:
            self._shortened, self._shortened_until = max(self._pause / 2, BRIEF), now + self._relearn

    def ended(self, now: float) -> None:
        self._idle_since = now

"""How long a poll asks to be held, and when the next may start.

Some proxies cut a request that is held too long, and some servers hold none. Unchecked, the first would make
every poll a failure and the second a busy loop. Invariant: a poll that brought news, or was held, never
delays the next, and a shortened hold is tried at full length again later.
"""

import math

from ..timings import Timings

FREE_POLLS = 3  # quick, empty polls in a row before pacing starts
SLOWEST = 1.0  # seconds between paced polls, at most


class Pace:
    def __init__(self, poll_timeout: float, timings: Timings) -> None:
        self._timings = timings
        self._longest = poll_timeout * 5 / 7  # 25 of the default 35: the rest is for a slow network
        self._shortened = self._longest
        self._shortened_until = -math.inf
        self._cut_after = 0.0
        self._empty = 0
        self.next_poll = -math.inf

    def hold(self, now: float) -> float:
        hold = self._shortened if now < self._shortened_until else self._longest
        return int(hold) if hold >= 1 else round(hold, 3)

    def cut(self, age: float, now: float) -> None:
        """A held poll failed. Twice running suggests a proxy with a shorter limit, so stay under it."""
        if age < 2 * self._timings.quick:
            return
        if self._cut_after:
            self._shortened = min(self._longest, 0.7 * max(age, self._cut_after))
            self._shortened_until = now + self._timings.relearn
        self._cut_after = age

    def answered(self, started: float, now: float, news: bool) -> None:
        if now - started > self._cut_after:
            self._cut_after = 0.0
        if news:
            self.reset()
        elif now - started >= self._timings.quick:
            self._empty = max(0, self._empty - 1)
        else:
            self._empty = min(self._empty + 1, FREE_POLLS + 10)
            if self._empty >= FREE_POLLS:
                self.next_poll = started + min(0.1 * 2 ** (self._empty - FREE_POLLS), SLOWEST)

    def reset(self) -> None:
        self._empty = 0
        self.next_poll = -math.inf

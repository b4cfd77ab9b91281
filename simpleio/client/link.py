"""Whether the server is reachable, and when it may next be tried. Pure."""

import math

from ..errors import Error, TransportError
from .backoff import Backoff, chance
from .spread import Spread

MAX_RETRY_AFTER = 300.0  # a mistaken header must not silence a client for a day


class Link:
    """The failure count that all of a client's connections share."""

    def __init__(self, backoff: Backoff, disconnected_after: int) -> None:
        self.backoff = backoff
        self._disconnected_after = disconnected_after
        self._spread = Spread(chance)
        self.connected = False
        self.ever_connected = False
        self.failures = 0  # in a row
        self.last_error: Error | None = None
        self.round = 0  # requests that began in the same round fail as one
        self._retry_at = -math.inf
        self._told_to_wait = -math.inf

    @property
    def retry_at(self) -> float:
        return max(self._retry_at, self._told_to_wait)

    @property
    def doubtful(self) -> bool:
        """Whether the next request should ask for an answer at once."""
        return self.failures > 0 or not self.connected

    def succeed(self) -> None:
        self.connected = self.ever_connected = True
        self.failures = 0
        self.retry_now()

    def fail(self, error: Error, round: int, now: float) -> None:
        self.last_error = error
        if isinstance(error, TransportError) and error.retry_after:
            wait = min(self._spread.retry_after(error.retry_after), MAX_RETRY_AFTER)
            self._told_to_wait = max(self._told_to_wait, now + wait)
        if round == self.round or self.failures == 0:
            self.round += 1
            self.delay(now)
            self.failures += 1
            if self.failures >= self._disconnected_after:
                self.connected = False

    def delay(self, now: float) -> None:
        self._retry_at = now + self._spread.delay(self.backoff, self.failures)

    def retry_now(self) -> None:
        self._retry_at = -math.inf

    def stop(self) -> None:
        self.connected = False
        self.failures = 0
        self.retry_now()

"""Whether the server is reachable, and when it may next be tried.

A client has several requests open, and one outage fails them all. Counting each would multiply the backoff
and declare a disconnection too soon. Invariant: requests that began in the same round fail as one, and
nothing but time ends a wait that the server asked for with ``Retry-After``.

A poll may fail only because its answer is too long for the link. That delays the next poll, and no message.

An outage cuts every client off at the same moment. With equal delays they would stay in step, and all hit the
server in the instant that it is back, so long delays are spread by chance.
"""

from ...errors import Error, TransportError
from .backoff import Backoff, chance
from .calls import NOW

MAX_RETRY_AFTER_S = 300.0  # a mistaken header must not silence a client for a day
EXACT_DELAYS = 5  # 0.1 to 1.6 s by default, as the protocols publish them
LONG_RETRY_AFTER_S = 2.0


def spread_delay(backoff: Backoff, attempts: int, luck: float) -> float:
    """The backoff's delay, less up to half as ``luck`` goes from 0 to 1, but never below its ``min``."""
    delay = backoff.delay(attempts)
    if attempts < EXACT_DELAYS or backoff.jitter:
        return delay
    return delay - luck * max(0.0, min(delay / 2, delay - backoff.min))


def spread_retry_after(seconds: float, luck: float) -> float:
    """What the server asked for, and up to a quarter more."""
    return seconds if seconds < LONG_RETRY_AFTER_S else seconds * (1 + luck / 4)


class RetryState:
    """The failure count that all of a core's lanes share."""

    def __init__(self, backoff: Backoff, disconnected_after: int) -> None:
        self._backoff = backoff
        self._disconnected_after = disconnected_after
        self.connected = False
        self.ever_connected = False
        self.failures = 0  # in a row
        self.last_error: Error | None = None
        self.round = 0  # requests that began in the same round fail as one
        self._retry_at = self._send_at = NOW
        self._told_to_wait = NOW

    @property
    def retry_at(self) -> float:
        return max(self._retry_at, self._told_to_wait)

    @property
    def send_at(self) -> float:
        """Like `retry_at`, for a request with messages."""
        return max(self._send_at, self._told_to_wait)

    @property
    def doubtful(self) -> bool:
        """Whether the next request should ask for an answer at once."""
        return self.failures > 0 or not self.connected

    @property
    def in_outage(self) -> bool:
        """A single cut that a retry mends is no outage."""
        return self.failures > (1 if self.connected else 0)

    @property
    def is_down(self) -> bool:
        """Whether enough requests have failed to count as a disconnection."""
        return self.failures >= self._disconnected_after

    def explain(self) -> tuple[str, Error | None]:
        """The state in words, and the failure behind it."""
        if not self.failures:
            return ("connected" if self.connected else "connecting, no answer yet"), None
        state = "disconnected" if self.ever_connected else "never connected"
        if self.connected:
            state = "retrying"
        return f"{state}, last error: {self.last_error}", self.last_error

    def break_down(self, error: Error, now: float) -> None:
        """A failure of our own, which ends every request at once."""
        self.fail(error, self.round, now)
        self.connected = False

    def succeed(self) -> None:
        self.connected = self.ever_connected = True
        self.failures = 0
        self.retry_now()

    def obey(self, error: Error, now: float) -> None:
        """Wait for as long as its ``Retry-After`` asks, if it has one."""
        if isinstance(error, TransportError) and error.retry_after:
            wait = min(spread_retry_after(error.retry_after, chance()), MAX_RETRY_AFTER_S)
            self._told_to_wait = max(self._told_to_wait, now + wait)

    def fail(self, error: Error, round: int, now: float, *, of_download: bool = False) -> None:
        self.last_error = error
        self.obey(error, now)
        if round == self.round or self.failures == 0:
            self.round += 1
            self.delay(now)
            self.failures += 1
            if self.is_down:
                self.connected = False
        if not of_download:
            self._send_at = self._retry_at

    def delay(self, now: float) -> None:
        """Put off the next poll."""
        self._retry_at = now + spread_delay(self._backoff, self.failures, chance())

    def retry_now(self) -> None:
        self._retry_at = self._send_at = NOW

    def stop(self) -> None:
        self.connected = False
        self.failures = 0
        self.retry_now()

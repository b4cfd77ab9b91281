"""When to do without event streams, and poll plainly.

A proxy may hold a stream back until it ends, or refuse it, and then messages would be late or never come.
A server sends the first event at once, so a stream that fails before that event is blamed, and plain polls
take over for a long while. But an outage fails streams too, and should not cost more than it must.

Invariant: a stream is blamed only if the ordinary request after it does not fail as well.
"""

from ...errors import Error, TransportError
from ..timings import Timings
from .calls import NOW


class StreamFallback:
    """Whether the way to the server lets streams through."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._pause = self._timings.stream_pause
        self._paused_until = NOW
        self._suspected_at: float | None = None  # a stream failed then, and no request has shown why yet
        self._drops = 0  # since a stream last opened

    def allows(self, now: float) -> bool:
        return now >= self._paused_until

    def stream_opened(self) -> None:
        self._pause, self._suspected_at, self._drops = self._timings.stream_pause, None, 0

    def stream_failed(self, now: float, error: Error | None = None) -> None:
        """Its first event never came or, with no ``error``, was late.

        One dropped connection is excused: a server may close an idle one just as a request goes out on it.
        """
        if isinstance(error, TransportError) and error.status is None:
            self._drops += 1
            if self._drops == 1:
                return
        self._suspected_at, self._paused_until = now, now + self._pause

    def request_succeeded(self, started: float) -> None:
        if self._suspected_at is not None and started >= self._suspected_at:
            self._pause, self._suspected_at = min(2 * self._pause, self._timings.relearn), None

    def request_failed(self) -> None:
        if self._suspected_at is not None:
            self._paused_until, self._suspected_at = NOW, None

"""Polls that are answered with a stream of events: when to ask for one, and what an open one may bring.

A proxy may hold a stream back until it ends, or refuse it, and then messages would be late or never come.
A server sends the first event at once, so a stream that fails before that event is blamed, and plain polls
take over for a long while. But an outage fails streams too, and should not cost more than it must.

Invariant: a stream is blamed only if the ordinary request after it does not fail as well. An open stream
brings no more than its poll asked for, or a server could fill the client's memory in one response.
"""

import math

from ...errors import Error, TransportError
from ...protocol.limits import WINDOW_BYTES
from ...protocol.messages import Response
from ..mailbox.attempts import Attempt
from ..timings import Timings

SLOW_UPLINK = 100_000  # bytes a second: the poll's acks get time to go up at this speed


class StreamTrust:
    """Whether the way to the server lets streams through."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._pause = self._timings.stream_pause
        self._paused_until = -math.inf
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
            self._paused_until, self._suspected_at = -math.inf, None


class EventStream:
    """A poll in flight that asked for a stream."""

    def __init__(self, poll: Attempt, timings: Timings) -> None:
        patience = min(timings.first_event + poll.size / SLOW_UPLINK, (poll.request.wait or 0) / 2)
        self.late_at = poll.started + patience  # never, once it has opened
        self.opened_at: float | None = None  # when the first event came
        self.arrived = 0  # messages that were new
        self.pause = 0.0  # before the next poll, as the latest event asked
        self._credit = poll.request.extra.window or 0
        self._room = WINDOW_BYTES // 2

    def admits(self, event: Response) -> bool:
        """Whether the event is within the credit. The last one may go past the limit on bytes."""
        return not event.envelopes or (len(event.envelopes) <= self._credit and self._room > 0)

    def count(self, event: Response, arrived: int, now: float) -> None:
        if self.opened_at is None:
            self.opened_at, self.late_at = now, math.inf
        self.arrived += arrived
        self.pause = event.extra.pause
        self._credit -= len(event.envelopes)
        self._room -= sum([len(envelope.body) for envelope in event.envelopes])

"""The poll lane's own state: the poll in flight, and what earlier ones say about the next.

Invariant: ``events`` is set exactly while the poll in flight is one that asked for a stream.
"""

import math

from ...errors import Error
from ...protocol.messages import Response
from ..mailbox.attempts import Attempt
from ..timings import Timings
from .event_streams import EventStream, StreamTrust
from .limits import Portion, may_be_for_size
from .pace import Pace
from .retry import MAX_RETRY_AFTER


class Polling:
    def __init__(self, poll_timeout: float, window: int, timings: Timings) -> None:
        self._timings = timings
        self.pace = Pace(poll_timeout, timings)
        self.portion = Portion(window)
        self.streams = StreamTrust(timings)
        self.events: EventStream | None = None
        self.nudged = False  # another request has gone out that may end the latest poll
        self.ended = -math.inf  # when the last poll did
        self._paused_until = -math.inf  # as the server has asked

    @property
    def next_at(self) -> float:
        return max(self.pace.next_poll, self._paused_until)

    def hurry(self) -> None:
        self.pace.reset()
        self._paused_until = self.ended = -math.inf

    def nudge(self) -> None:
        """Another request may release the poll, and need the next poll to release it in turn."""
        self.pace.reset()
        self.nudged = True

    def begin(self, poll: Attempt) -> None:
        self.nudged = False
        self.events = EventStream(poll, self._timings) if poll.request.accepts_stream else None

    def end(self, now: float) -> None:
        self.ended, self.events = now, None

    def answered(self, poll: Attempt, response: Response, arrived: int, now: float) -> None:
        """``arrived`` counts the messages in the response that were new."""
        self._pause(response.extra.pause, now)
        # Our server says so when it cannot hold a poll, and a short `hold` is its owner's choice.
        is_ours = response.extra.session is not None
        held = is_ours and now - poll.started > self._timings.held
        carried_acks = is_ours and bool(poll.request.acks) and not poll.request.wait
        had_cause_to_end = any((arrived, poll.items, held, carried_acks, self.nudged))
        self.pace.answered(poll.started, now, had_cause_to_end)

    def failed(self, attempt: Attempt, error: Error) -> None:
        if (window := attempt.request.extra.window) and may_be_for_size(error):
            self.portion.failed(window)

    def stream_ended(self, poll: Attempt, events: EventStream, now: float) -> None:
        assert events.opened_at is not None
        self._pause(events.pause, now)
        self.pace.answered(
            poll.started, now, events.arrived > 0 or now - events.opened_at > self._timings.held
        )

    def _pause(self, seconds: float, now: float) -> None:
        self._paused_until = now + min(seconds, MAX_RETRY_AFTER) if seconds else -math.inf

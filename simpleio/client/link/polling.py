"""A series of held requests: how long each asks to be held, whether for an event stream, and when it starts.

Some proxies cut a request that is held too long, some hold an event stream back, and some servers hold no
request. Unchecked, the first would make every poll a failure, the second every message late, and the third a
busy loop. A core that polls has one `Polling`, and tells it of each poll: `begin`, any `event`, `end`, and
then how it went.

Invariant: a poll that brought news, or was held, never delays the next, unless the server asks for a pause.
"""

from ...errors import Error
from ..timings import Timings
from .calls import NEVER, NOW, HttpCall
from .fallback import StreamFallback
from .limits import Limit
from .retry import MAX_RETRY_AFTER_S

FREE_POLLS = 3  # quick, empty polls in a row before pacing starts
SLOWEST_PACE_S = 1.0
SLOW_UPLINK = 100_000  # bytes a second: a poll gets time to go up before its first event is late


class Polling:
    def __init__(self, poll_timeout: float, timings: Timings) -> None:
        self._timings = timings
        # 25 s of the default 35: the rest is for a slow network. Two cuts running suggest a proxy's limit.
        self._hold = Limit(poll_timeout * 5 / 7, shrink=0.7, excused=1, relearn=timings.relearn)
        self._cut_after = 0.0  # the age of the last poll that was cut, until one outlasts it
        self._empty = 0  # quick polls that brought nothing
        self._paced_until = NOW
        self._paused_until = NOW  # as the server has asked
        self.fallback = StreamFallback(timings)
        self.ended = NOW  # when the last poll did
        # Of the poll in flight, or else of the last:
        self.streaming = False  # it is in flight, and has asked for an event stream
        self.late_at = NEVER  # when to give it up, because its first event has not come
        self.opened_at: float | None = None  # when that came
        self.nudged = False  # another request has gone out that may end it
        self._had_news = False
        self._pause = 0.0  # that its latest event asked for

    @property
    def next_at(self) -> float:
        return max(self._paced_until, self._paused_until)

    def hold(self, now: float, most: float = NEVER) -> float:
        """Seconds for which the next poll should ask to be held."""
        hold = min(self._hold.at(now), most)
        return int(hold) if hold >= 1 else round(hold, 3)

    def hurry(self) -> None:
        self._empty = 0
        self._paced_until = self._paused_until = self.ended = NOW

    def nudge(self) -> None:
        """Another request may release the poll, and need the next poll to release it in turn."""
        self._empty, self._paced_until, self.nudged = 0, NOW, True

    # The poll in flight

    def begin(self, poll: HttpCall) -> None:
        self.nudged = self._had_news = False
        self.streaming, self.opened_at = poll.accepts_stream, None
        if poll.accepts_stream:
            patience = self._timings.first_event + poll.size / SLOW_UPLINK
            self.late_at = poll.started + min(patience, poll.wait / 2)

    def event(self, now: float, *, has_news: bool, pause: float = 0) -> None:
        if self.opened_at is None:
            self.opened_at, self.late_at = now, NEVER
            self.fallback.stream_opened()
        self._had_news |= has_news
        self._pause = pause

    def abort(self, now: float) -> None:
        """It is being given up. `end` follows."""
        if now >= self.late_at:
            self.fallback.stream_failed(now)

    def end(self, now: float) -> None:
        self.ended, self.streaming, self.late_at = now, False, NEVER

    # How it went

    def answered(
        self, poll: HttpCall, now: float, *, had_cause: bool, is_ours: bool, pause: float = 0
    ) -> None:
        """It got a whole response. ``had_cause`` says that there was a reason not to hold it.

        Our own server says so when it cannot hold a poll, so there a short hold is its owner's choice.
        """
        was_held = is_ours and now - poll.started > self._timings.held
        self._pace(poll, now, had_cause or was_held or self.nudged, pause)

    def stream_ended(self, poll: HttpCall, now: float) -> None:
        """Cleanly, and after its first event."""
        assert self.opened_at is not None
        self._pace(poll, now, self._had_news or now - self.opened_at > self._timings.held, self._pause)

    def failed(self, call: HttpCall, error: Error, now: float, *, left: bool) -> None:
        """A poll or any other request has failed. ``left`` is false if no byte reached the server."""
        if not call.accepts_stream:
            self.fallback.request_failed()
        elif self.opened_at is None and left:
            self.fallback.stream_failed(now, error)

    def cut(self, poll: HttpCall, now: float) -> None:
        """It failed while it had nothing to do but be held."""
        if (age := now - poll.started) >= 2 * self._timings.quick:
            self._hold.failed(max(age, self._cut_after), now)
            self._cut_after = age

    def _pace(self, poll: HttpCall, now: float, had_cause: bool, pause: float) -> None:
        self._paused_until = now + min(pause, MAX_RETRY_AFTER_S) if pause else NOW
        age = now - poll.started
        if age > self._cut_after:
            self._cut_after = 0.0
            self._hold.passed()
        if had_cause:
            self._empty, self._paced_until = 0, NOW
        elif age >= self._timings.quick:
            self._empty = max(0, self._empty - 1)
        else:
            self._empty = min(self._empty + 1, FREE_POLLS + 10)
            if self._empty >= FREE_POLLS:
                self._paced_until = poll.started + min(0.1 * 2 ** (self._empty - FREE_POLLS), SLOWEST_PACE_S)

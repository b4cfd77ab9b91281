"""The subscriber's side of the conversation: one request at a time, for all of a client's subscriptions.

The server remembers nothing, so each request says where every subscription has got to. What comes back waits
in the inbox, in order, until the driver has handed it to the program.

Invariant: a reader's ``since`` moves only when all that comes before it has been put in the inbox, and what
comes of a request that has ended is ignored. So no cut or repeat can lose a message, or bring one twice.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ...errors import Error, ProtocolError, TransportError
from ...protocol.limits import BATCH, WINDOW_BYTES
from ...protocol.topics import MAX_SUBSCRIPTIONS, Published, SubscribeRequest, SubscribeResponse, Wanted
from ..link.batch_size import LEAST
from ..link.calls import NEVER, NOW, HttpCall
from ..link.failures import LASTING_STATUSES, may_be_for_size, status_of
from ..link.limits import answer_limit
from ..link.polling import Polling
from ..link.retry import RetryState
from ..timings import Timings

T = TypeVar("T")

INBOX_BYTES = WINDOW_BYTES // 2  # at which the reading stops. It goes on once half of that is handled
NEWS_BYTES = 500  # that a `News` takes besides its messages
MAX_NAME = 4096  # characters in a topic's name or a position, so that one cannot get all the others a 413
NO_TOPICS = "the server has no topics: it is too old, or is not simpleio's"


class TopicLane(Enum):
    POLL = "subscribe"
    WATCH = "subscribe-watch"  # it only aborts the other's request


@dataclass(eq=False)
class Reader(Generic[T]):
    """One subscription. ``owner`` is the driver's."""

    owner: T
    topic: str
    since: str | None
    history: int
    refusal: str | None = None  # the one that it has been told of, while that lasts


class SubscribeCall(HttpCall, frozen=True, eq=False):
    readers: tuple[Reader[Any], ...]
    request: SubscribeRequest


class Answer(Struct):
    response: SubscribeResponse
    size: int


class News(Struct, Generic[T]):
    """For one reader: an error, or else ``missed``, then the messages, then the position."""

    reader: Reader[T]
    error: Error | None = None
    missed: bool = False
    messages: list[Published] = []
    position: str | None = None
    received: float = 0
    size: int = NEWS_BYTES
    handled: int = 0  # how many of the messages. The driver counts them


class TopicsProtocol(Generic[T]):
    """An `http.lanes.Core`, which reports a request's error or None."""

    def __init__(
        self, run: str, retry: RetryState, poll_timeout: float, event_streams: bool, timings: Timings
    ) -> None:
        self.retry = retry
        self.flying: dict[TopicLane, SubscribeCall] = {}
        self.readers: tuple[Reader[T], ...] = ()  # replaced in one step, so an interrupt leaves it whole
        self.inbox: deque[News[T]] = deque()
        self.backlog = 0  # messages in the inbox
        self.is_over = False
        self._run = run
        self._polling = Polling(poll_timeout, timings)
        self._window = answer_limit(BATCH, LEAST)
        self._poll_timeout = poll_timeout
        self._event_streams = event_streams
        self._timings = timings
        self._bytes = 0  # in the inbox
        self._login: str | None = None
        self._outdated: SubscribeCall | None = None

    # The program's side

    def add(self, reader: Reader[T]) -> None:
        if len(self.readers) >= MAX_SUBSCRIPTIONS:
            raise Error(f"a client may have only {MAX_SUBSCRIPTIONS} subscriptions: close one first")
        if not self.readers:
            self._login = None
        self.readers = (*self.readers, reader)

    def remove(self, owner: T) -> None:
        self.readers = tuple(reader for reader in self.readers if reader.owner is not owner)

    def hurry(self) -> None:
        """Give up the request in flight, and drop every delay that is ours to drop."""
        self._outdated = self.flying.get(TopicLane.POLL)
        self.retry.retry_now()
        self._polling.hurry()

    def handed_over(self) -> None:
        """The driver has finished with the oldest news."""
        news = self.inbox.popleft()
        self._bytes -= news.size
        self.backlog -= len(news.messages)

    # Requests

    def ready_at(self, lane: TopicLane) -> float:
        is_wanted = lane is TopicLane.POLL and self.readers and not self.is_over
        if not is_wanted or self.flying or self._bytes > INBOX_BYTES // 2:
            return NEVER
        return max(self.retry.retry_at, self._polling.next_at)

    def abort_at(self) -> float:
        if (call := self.flying.get(TopicLane.POLL)) is None:
            return NEVER
        if self.is_over or call is self._outdated:
            return NOW
        if call.readers is not self.readers:
            # It first gets time to be answered, or a run of changes would starve the other subscriptions.
            return NOW if self._polling.opened_at is not None else call.started + self._timings.quick
        return self._polling.late_at

    def begin(self, lane: TopicLane, now: float) -> SubscribeCall:
        wanted = [Wanted(each.topic, each.since, each.history, bool(each.refusal)) for each in self.readers]
        wait = 0 if self.retry.doubtful else self._polling.hold(now)
        streams = wait > 0 and self._event_streams and self._polling.fallback.allows(now)
        size = sum(len(each.topic) + len(each.since or "") for each in wanted)
        window = int(self._window.at(now))
        request = SubscribeRequest(wanted, self._run, window if window < BATCH else None)
        call = SubscribeCall(
            now, self.retry.round, self._poll_timeout, wait, streams, size, self.readers, request
        )
        self.flying[lane] = call
        self._polling.begin(call)
        return call

    def succeeded(self, call: SubscribeCall, answer: Answer, now: float) -> Error | None:
        if answer.response.login is None:
            return self._fail(call, ProtocolError(NO_TOPICS), now, left=True, is_refusal=True)
        if self._end(call, now):
            self._polling.fallback.request_succeeded(call.started)
            had_cause = self._changes_user(answer.response) or self._take_in(call, answer, now)
            pause = answer.response.pause
            self._polling.answered(call, now, had_cause=had_cause or not call.wait, is_ours=True, pause=pause)
        return None

    def streamed(self, call: SubscribeCall, answer: Answer, now: float) -> Error | None:
        if self.flying.get(TopicLane.POLL) is call:
            is_void = self._changes_user(answer.response)
            has_news = is_void or self._take_in(call, answer, now)
            self._polling.event(now, has_news=has_news, pause=answer.response.pause)
            if is_void or self._bytes > INBOX_BYTES:  # rather than leave the server blocked in a write
                self.stream_ended(call, now)
        return None

    def stream_ended(self, call: SubscribeCall, now: float) -> Error | None:
        if self._end(call, now):
            self._polling.stream_ended(call, now)
        return None

    def failed(self, call: SubscribeCall, error: Error, now: float, *, left: bool = True) -> Error | None:
        status = status_of(error)
        if status == 400:  # we send nothing malformed, so it has taken this for a mailbox's request
            error = ProtocolError(f"{NO_TOPICS} ({error})")
        return self._fail(call, error, now, left=left, is_refusal=status in LASTING_STATUSES)

    timed_out = failed

    def _fail(
        self, call: SubscribeCall, error: Error, now: float, *, left: bool, is_refusal: bool
    ) -> Error | None:
        """An unreadable answer is no refusal: that is also how one looks that was cut in its headers."""
        if not self._end(call, now):
            return None
        self._polling.failed(call, error, now, left=left)
        if left and call.wait:
            self._polling.cut(call, now)
        if left and may_be_for_size(error):
            self._window.failed(self._window.at(now), now)
        self.retry.fail(error, call.round, now)
        # A proxy may refuse only streams, and the plain request that follows will show that.
        if is_refusal and not call.accepts_stream:
            for reader in self.readers:
                self._refuse(reader, error)
        return error

    def abort(self, call: SubscribeCall, now: float) -> None:
        if self.flying.get(TopicLane.POLL) is call:
            self._polling.abort(now)
            self._end(call, now)

    def _end(self, call: SubscribeCall, now: float) -> bool:
        """False if it had ended already."""
        if self.flying.get(TopicLane.POLL) is not call:
            return False
        self._polling.end(now)
        del self.flying[TopicLane.POLL]
        return True

    # What has come

    def _changes_user(self, response: SubscribeResponse) -> bool:
        """If it does, the response is void, and every reader that had a place starts afresh."""
        if response.login is None:
            return False
        before, self._login = self._login, response.login
        if before in (None, response.login):
            return False
        for reader in self.readers:
            if reader.since is not None:
                self._put(News(reader, missed=True))
                reader.since = None
        return True

    def _take_in(self, call: SubscribeCall, answer: Answer, now: float) -> bool:
        """Returns whether there was news, which a refusal is not."""
        self.retry.succeed()
        self._window.passed()
        readers, parts = call.readers, answer.response.parts
        refused = {part.at for part in parts if part.error is not None}
        if answer.response.login is not None:  # the request's first answer, which has its refusals
            for at, reader in enumerate(readers):
                if at not in refused:
                    reader.refusal = None
        for part in parts:
            reader = readers[part.at]
            if part.error is not None:
                self._refuse(reader, TransportError(part.error, part.status))
            else:
                size = NEWS_BYTES + answer.size // (len(parts) - len(refused))
                self._put(News(reader, None, part.missed, part.messages, part.position, now, size))
                reader.since = part.position
        return len(parts) > len(refused)

    def _refuse(self, reader: Reader[T], error: Error) -> None:
        if reader.refusal != str(error):
            reader.refusal = str(error)
            self._put(News(reader, error))

    def _put(self, news: News[T]) -> None:
        self.inbox.append(news)
        self._bytes += news.size
        self.backlog += len(news.messages)

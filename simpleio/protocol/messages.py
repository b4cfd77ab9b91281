"""What travels, whichever wire format carries it."""

from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Raw, Struct

from ..errors import Error
from .limits import MAX_COUNT, MAX_ERROR, MAX_EVENT, MAX_SEQUENCE, OVERHEAD

Id = Annotated[str, Meta(min_length=1)]
Token = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}\Z")]
Cursor = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}\.[0-9]{1,16}\Z")]
Count = Annotated[int, Meta(ge=0, le=MAX_SEQUENCE)]
EventName = Annotated[str, Meta(max_length=MAX_EVENT)]
ErrorText = Annotated[str, Meta(max_length=2 * MAX_ERROR)]
BOUNDED = Meta(max_length=MAX_COUNT)

NO_BODY = Raw()
FORGOTTEN = "the handler did run, but its reply is no longer kept"

# An ack with one of these as its ``outcome`` is no answer: the message stays.
PASSED = "passed"  # the client has no handler for it
UNCLAIMED = "unclaimed"  # the client takes no messages yet, but may, so it holds the sender back
STARTED = "started"  # its handler is about to run, so a death from now on counts against it
DEFERRED = "deferred"  # that run has ended in good order, with no answer
EXPIRED = "expired"  # between server processes only: the store has given the message up

OUTCOMES = "outcomes"
COPIES = "copies"
OFFERS = (OUTCOMES, COPIES)  # what our server can do, besides sessions
HEADERS = "headers"  # offered too, where the wire format has a place for them
STREAMS = "stream"  # offered too, where a poll can be answered with a stream of responses


class Message(Struct, dict=True):
    """A received message.

    ``id`` is the same on every repeat, ``event`` is its name or None, and ``date`` is the server's
    ISO 8601 time. On the server, ``user`` and ``client_id`` say who sent it. ``attempt`` is 1, and
    more after a ``Retry`` or a crash. ``headers`` has the sender's headers, and is empty if it gave none.
    """

    id: str
    event: str | None
    body: Any
    date: str | None = None
    user: str | None = None
    client_id: str | None = None
    attempt: int = 1
    headers: Mapping[str, str] = {}  # msgspec makes a new one for each message

    def ack(self, reply: Any = None, timeout: float = 10) -> None:
        """On a client, acknowledge this message now, as before a step that the process will not survive.

        It blocks until the server has this ack, with ``reply``, and all earlier ones. What the handler does
        afterwards is only logged. Raises ``TimeoutError`` after ``timeout`` seconds, and the ack then stays
        queued. Raises ``Closed``, what ``send`` does for a bad body, or ``Error`` on a server.
        """
        # Not a field, so that it takes no part in comparing, copying or encoding a message.
        acknowledge: Acknowledge | None = vars(self).get("_acknowledge")
        if acknowledge is None:
            raise Error("ack() is only for a client's own mail: a topic's or a server's handler just returns")
        acknowledge(self, reply, timeout)

    def __repr__(self) -> str:
        # A client id can be a secret, and on an anonymous server it is also the user.
        user = "" if self.user == self.client_id else f" user={self.user!r}"
        body = repr(self.body)
        return f"<Message {self.id} event={self.event!r}{user} body={body[:200]}{'...' * (len(body) > 200)}>"


class TopicMessage(Message):
    """A message of a topic. It has no ack, so `Message.ack` raises ``Error``.

    ``key`` is its key or None. ``position`` is just after it, for ``since=``. ``ttl`` is the seconds that it
    has left as it is handed over, or None if it has no end.
    """

    topic: str = ""
    key: str | None = None
    position: str = ""
    ttl: float | None = None


Acknowledge = Callable[[Message, Any, float], None]


class Envelope(Struct, tag_field="type", tag="user", omit_defaults=True, gc=False):
    """A user message in transit, its body still JSON."""

    id: Id
    body: Raw = NO_BODY
    event: EventName | None = None
    date: str | None = None
    headers: dict[str, str] | None = None
    ttl: float | None = None  # down: seconds that it had left when the server received the request
    attempt: Annotated[int, Meta(ge=1)] = 1  # down
    published: bool = False  # down: nobody waits for its ack
    expires: float | None = None  # up: by the clock in the server's responses


class Ack(Struct, tag_field="type", tag="ack", omit_defaults=True, gc=False):
    """Confirms one envelope, with its handler's reply or failure."""

    id: Id
    body: Raw = NO_BODY
    error: ErrorText | None = None
    data: Raw = NO_BODY  # goes with an error
    outcome: str | None = None


class Failure(Ack, dict=True, gc=True):
    """The ack of a message that failed in this process. It travels and is stored as any other does."""

    if TYPE_CHECKING:  # it is no field, so it is never encoded
        cause: type[BaseException] = Exception

    @classmethod
    def of(cls, id: str, text: str, error: BaseException) -> "Failure":
        failure = cls(id, error=text)
        failure.cause = type(error)
        return failure


class RequestAdditions(Struct, kw_only=True, omit_defaults=True):
    """What our client adds to a request. Without a ``stream``, the client is somebody else's."""

    stream: Token | None = None
    run: Token | None = None
    chosen: bool = False
    author: bool = False
    courier: bool = False
    session: Token | None = None
    floor: Count = 0
    cursor: Cursor | None = None
    window: Count | None = None
    rewinds: Count | None = None
    idle: bool = False
    poll: bool = True
    receive: bool = True
    bye: bool = False
    away: Count = 0


class ResponseAdditions(Struct, kw_only=True, omit_defaults=True):
    """What our server adds to a response."""

    overlap: bool = False
    session: Token | None = None
    cursor: Cursor | None = None
    missed: bool = False
    rewind: bool = False
    pause: Annotated[float, Meta(ge=0)] = 0  # a float default is left out only if it is the same object
    retry: Annotated[float, Meta(ge=0)] = 0
    clock: float | None = None
    offers: tuple[str, ...] = ()
    login: str | None = None
    account: str | None = None
    latest: int = 0


class Request(Struct):
    client: str
    envelopes: list[Envelope]
    acks: list[Ack]
    extra: RequestAdditions
    wait: float | None = None
    has_ids: bool = True  # otherwise the server made up the envelopes' ids, and cannot know a repeat
    probe: bool = False  # it is empty, and yet must be a POST, to show whether those pass
    accepts_stream: bool = False
    has_headers: bool = True  # its wire format has a place for a message's headers

    @property
    def takes_headers(self) -> bool:
        return self.has_headers and self.extra.run is not None


class Response(Struct):
    envelopes: list[Envelope]
    acks: list[Ack]
    extra: ResponseAdditions


def no_handler(event: str | None) -> str:
    return f"no handler for event {event!r}"


def weight(id: str, body: Raw | bytes, text: str | None) -> int:
    """At least the bytes that a message takes on the wire. An escaped character can take six."""
    return OVERHEAD + len(id) + len(body) + (6 * len(text) if text else 0)


@lru_cache(maxsize=64)
def date(milliseconds: int) -> str:
    """A Unix time as a message's ``date``."""
    moment = datetime.fromtimestamp(milliseconds / 1000, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def ack_weight(ack: Ack) -> int:
    return weight(ack.id, ack.body, ack.error) + len(ack.data)

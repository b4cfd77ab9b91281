"""What travels between a subscriber and the server. docs/protocols.rst describes it."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from .messages import Count, Token, TopicMessage

QUERY = "simpleio=subscribe"  # in the query of a subscriber's POST
MAX_SUBSCRIPTIONS = 100  # in one request
MAX_SUBSCRIPTIONS_WITHOUT_LOGIN = 10
MAX_KEY = 256  # characters
RESERVED_EVENTS = "simpleio:"  # the start of their names
MISSED_EVENT = f"{RESERVED_EVENTS}missed"  # on a plain event stream


class Wanted(Struct, omit_defaults=True, gc=False):
    """One subscription. ``history`` counts when it starts: without ``since``, and after ``missed``."""

    topic: str
    since: str | None = None
    history: Count = 0
    refused: bool = False  # last time, so another error is no reason to answer early


class SubscribeRequest(Struct, omit_defaults=True):
    subscribe: Annotated[list[Wanted], Meta(min_length=1, max_length=MAX_SUBSCRIPTIONS)]
    run: Token  # random for each client object, whose newer request releases its older one
    window: Annotated[int, Meta(ge=1)] | None = None  # bytes in one answer, on a link that bears few


class Published(Struct, omit_defaults=True, gc=False):
    """A topic's message in transit. ``position`` is just after it, and ``ttl`` is the seconds it has left."""

    position: str
    body: Raw
    date: str
    event: str | None = None
    key: str | None = None
    headers: dict[str, str] | None = None
    ttl: float | None = None
    id: str | None = None  # the same on every repeat; left out where it is the position


class Part(Struct, omit_defaults=True):
    """What is new for the request's subscription with index ``at``. ``missed`` comes before the messages.

    ``position`` is where to go on from, once they are all handled. With an ``error`` there is nothing else.
    """

    at: int = 0
    missed: bool = False
    position: str | None = None
    messages: list[Published] = []
    error: str | None = None
    status: int | None = None  # of the error: 400, 403 or 503


class SubscribeResponse(Struct, omit_defaults=True):
    parts: list[Part] = []
    login: str | None = None  # in the first response to each request: the same for as long as the user is
    pause: float = 0  # seconds to wait before the next request


def message_of(topic: str, each: Published, body: Any) -> TopicMessage:
    headers = dict(each.headers or ())
    return TopicMessage(
        each.id or each.position,
        each.event,
        body,
        each.date,
        None,
        None,
        1,
        headers,
        topic,
        each.key,
        each.position,
        each.ttl,
    )


_encode = msgspec.json.Encoder().encode


def encode_part(**fields: Any) -> bytes:
    """All of a part but its index and first brace, so that one encoding serves every subscriber."""
    return _encode(Part(**fields))[1:]


def encode_response(parts: list[tuple[int, bytes]], login: str | None = None, pause: float = 0) -> bytes:
    """Each part is its index, and what `encode_part` gave."""
    rest = b"}" if login is None and not pause else b"," + _encode(SubscribeResponse([], login, pause))[1:]
    return b'{"parts":[%b]%b' % (b",".join([b'{"at":%d,%b' % part for part in parts]), rest)

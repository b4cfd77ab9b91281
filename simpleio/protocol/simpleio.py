"""The ``simpleio`` wire format: bare messages up, and dated, named ones down.

Its requests have no place for our additions, so those travel in a header. They let our server number
our client's messages, which then run once although the protocol has no ids for them.
"""

import secrets
from typing import Annotated, Any
from urllib.parse import parse_qs

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import asdict

from .. import options
from ..errors import ProtocolError, TransportError
from .bodies.codec import parse
from .ids import new_token
from .limits import MAX_SEQUENCE
from .messages import (
    BOUNDED,
    NO_BODY,
    Ack,
    Count,
    Envelope,
    ErrorText,
    EventName,
    Id,
    Request,
    RequestAdditions,
    Response,
    ResponseAdditions,
)
from .wire import ADDITIONS_HEADER, Encoded


class _Request(Struct, omit_defaults=True):
    client: int | float
    delivered: Annotated[list[Id | int | float], BOUNDED] | None = None
    messages: Annotated[list[Raw], BOUNDED] | None = None


class _Named(Struct, forbid_unknown_fields=True, gc=False):
    """A client's message with a name. Any other key shows that it is a body which only looks like one."""

    event: EventName | None
    data: Raw = NO_BODY


class _Data(Struct, omit_defaults=True, gc=False):
    event: EventName | None = None
    data: Raw = NO_BODY


class _Message(Struct, omit_defaults=True, gc=False):
    id: Id | int | float
    date: Any = None
    data: Raw = NO_BODY
    ttl: Any = None  # only from our server, and only to our client
    published: Any = False  # likewise


class _Response(ResponseAdditions, kw_only=True):
    messages: list[_Message] | UnsetType = UNSET
    status: Any = None
    confirmed: Count | None = None
    failed: dict[int, ErrorText] = {}  # noqa: RUF012


class _Number(str):
    """An id that came as a JSON number, and must go back as one."""

    value: int | float


_encode = msgspec.json.Encoder().encode
_requests = msgspec.json.Decoder(_Request)
_additions = msgspec.json.Decoder(RequestAdditions)
_numbers: "msgspec.json.Decoder[int | float]" = msgspec.json.Decoder(int | float)
_responses = msgspec.json.Decoder(_Response)
_named = msgspec.json.Decoder(_Named).decode
_data = msgspec.json.Decoder(_Data).decode
_UNREADABLE = (ValueError, RecursionError, msgspec.MsgspecError)


class Simpleio:
    name = "simpleio"
    has_acks = False

    def client_id(self, given: str | int | None) -> int:
        if given is None:
            return 1 + secrets.randbelow(MAX_SEQUENCE - 1)
        if options.count("client_id, in the simpleio protocol,", given, least=0) >= MAX_SEQUENCE:  # type: ignore[arg-type]
            raise ValueError("client_id must be below 2**53, so that JavaScript can hold it")
        return int(given)

    def encode_request(self, request: Request) -> Encoded:
        additions = _encode(request.extra).decode()
        if not (request.envelopes or request.acks or request.probe):
            # Some proxies cache a GET despite `no-store`, so no two polls have the same URL.
            return Encoded(None, f"client={request.client}&_={new_token()}", additions)
        ours = request.extra.session is not None
        body = _Request(
            int(request.client),
            [getattr(ack.id, "value", ack.id) for ack in request.acks],
            [_wrap(envelope, ours) for envelope in request.envelopes],
        )
        return Encoded(_encode(body), "", additions)

    def decode_request(self, encoded: Encoded) -> Request:
        body = _Request(_client_in(encoded.query)) if encoded.body is None else parse(_requests, encoded.body)
        messages = body.messages or []
        extra = RequestAdditions(poll=not messages) if encoded.additions is None else _read(encoded.additions)
        stream = extra.stream or new_token()
        envelopes = [
            _unwrap(f"{stream}.{seq}", raw, extra.stream is not None)
            for seq, raw in enumerate(messages, extra.floor or 1)
        ]
        client = int(body.client) if body.client == int(body.client) else body.client
        acks = [Ack(str(id)) for id in body.delivered or ()]
        return Request(
            str(client), envelopes, acks, extra, has_ids=extra.stream is not None, has_headers=False
        )

    def encode_response(self, response: Response, request: Request) -> bytes:
        body = _Response(
            messages=[
                _Message(
                    envelope.id,
                    envelope.date,
                    Raw(_encode(_Data(envelope.event, envelope.body))),
                    envelope.ttl,
                    envelope.published,
                )
                for envelope in response.envelopes
            ],
            status="new messages" if response.envelopes else "polling timeout",
            **(asdict(response.extra) if request.has_ids else {"pause": response.extra.pause}),
        )
        if request.has_ids:
            body.confirmed = len(response.acks)
            body.failed = {n: ack.error for n, ack in enumerate(response.acks) if ack.error is not None}
        elif len(response.acks) < len(request.envelopes):  # a 200 would confirm them all
            raise TransportError("this client's earlier messages are still being handled", 429, 1)
        return _encode(body)

    def decode_response(self, data: bytes, request: Request) -> Response:
        body = parse(_responses, data)
        if body.messages is UNSET and body.status != "new connection":
            raise ProtocolError("Object missing required field `messages`")
        confirmed = request.envelopes[: body.confirmed]
        acks = [Ack(envelope.id, error=body.failed.get(n)) for n, envelope in enumerate(confirmed)]
        return Response([_open(message) for message in body.messages or ()], acks, body)


def _client_in(query: str) -> int | float:
    try:
        return _numbers.decode(parse_qs(query, max_num_fields=100)["client"][-1])
    except (KeyError, *_UNREADABLE):
        raise ProtocolError("a GET needs a number as `client` in its query") from None


def _read(header: str) -> RequestAdditions:
    try:
        return parse(_additions, header.encode(errors="replace"))
    except ProtocolError as error:
        raise ProtocolError(f"in the {ADDITIONS_HEADER} header: {error}") from None


def _wrap(envelope: Envelope, ours: bool) -> Raw:
    """For our server, a body that could be taken for a named message is wrapped too."""
    if envelope.event is None and not (ours and b'"event"' in bytes(envelope.body)):
        return envelope.body
    return Raw(_encode(_Named(envelope.event, envelope.body)))


def _unwrap(id: str, raw: Raw, ours: bool) -> Envelope:
    if b'"event"' in bytes(raw):
        try:
            named = _named(raw)
        except _UNREADABLE:
            return Envelope(id, raw)
        if named.event is not None or ours:
            return Envelope(id, named.data, named.event)
    return Envelope(id, raw)


def _open(message: _Message) -> Envelope:
    """``data`` of any other shape than ``{event, data}`` is the body itself."""
    id = message.id
    if not isinstance(id, str):
        number = _Number(id)
        number.value, id = id, number
    date = message.date if isinstance(message.date, str) else None
    ttl = message.ttl if isinstance(message.ttl, float) else None
    try:
        inner = _data(message.data)
    except _UNREADABLE:
        inner = _Data()
    body = inner.data if inner.data or inner.event is not None else message.data
    return Envelope(id, body, inner.event, date, ttl=ttl, published=message.published is True)

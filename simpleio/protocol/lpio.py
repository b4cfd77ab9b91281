"""The ``lpio`` wire format: user messages and acks in one list, each way."""

import secrets
from typing import Annotated

import msgspec
from msgspec.structs import asdict

from .. import options
from .bodies.codec import parse
from .limits import MAX_ID
from .messages import BOUNDED, Ack, Envelope, Id, Request, RequestAdditions, Response, ResponseAdditions
from .wire import Encoded


class _Request(RequestAdditions, kw_only=True):
    client: Id
    messages: Annotated[list[Envelope | Ack], BOUNDED] | None = None


class _Response(ResponseAdditions, kw_only=True):
    messages: list[Envelope | Ack]


_encode = msgspec.json.Encoder().encode
_requests = msgspec.json.Decoder(_Request)
_responses = msgspec.json.Decoder(_Response)


def _split(messages: list[Envelope | Ack]) -> tuple[list[Envelope], list[Ack]]:
    return [m for m in messages if type(m) is Envelope], [m for m in messages if type(m) is Ack]


class Lpio:
    name = "lpio"
    has_acks = True

    def client_id(self, given: str | int | None) -> str:
        if given is None:
            return secrets.token_hex(16)
        return options.text("client_id", given, MAX_ID)  # type: ignore[arg-type]

    def encode_request(self, request: Request) -> Encoded:
        messages: list[Envelope | Ack] = [*request.acks, *request.envelopes]
        return Encoded(_encode(_Request(client=request.client, messages=messages, **asdict(request.extra))))

    def decode_request(self, encoded: Encoded) -> Request:
        body = parse(_requests, encoded.body or b"")
        return Request(body.client, *_split(body.messages or []), body)

    def encode_response(self, response: Response, request: Request) -> bytes:
        return _encode(_Response(messages=[*response.acks, *response.envelopes], **asdict(response.extra)))

    def decode_response(self, data: bytes, request: Request) -> Response:
        body = parse(_responses, data)
        return Response(*_split(body.messages), body)

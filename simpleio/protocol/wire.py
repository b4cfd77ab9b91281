"""The contract that a wire format keeps, so that one client engine and one server serve every protocol."""

from typing import Protocol

from msgspec import Struct

from .messages import Request, Response

ADDITIONS_HEADER = "Simpleio-Additions"


class Encoded(Struct):
    """A request as HTTP carries it. Without a body it is a GET."""

    body: bytes | None
    query: str = ""
    additions: str | None = None


class Wire(Protocol):
    """Decoders raise ProtocolError."""

    name: str
    #: Messages have ids, and are confirmed by acks that may carry replies. Otherwise a 200 confirms
    #: the client's messages, the server's are confirmed as they arrive, and requests always overlap.
    has_acks: bool

    def client_id(self, given: str | int | None) -> str | int:
        """Check the id that the user gave, or make a random one."""

    def encode_request(self, request: Request) -> Encoded: ...

    def decode_request(self, encoded: Encoded) -> Request: ...

    def encode_response(self, response: Response, request: Request) -> bytes: ...

    def decode_response(self, data: bytes, request: Request) -> Response: ...

"""The wire formats by name, and which of them a request is in."""

import msgspec

from ..errors import ProtocolError
from .bodies.codec import parse
from .lpio import Lpio
from .messages import Request
from .simpleio import Simpleio
from .wire import Encoded, Wire

WIRES: dict[str, Wire] = {"lpio": Lpio(), "simpleio": Simpleio()}


class _Sender(msgspec.Struct):
    client: str | int | float


_senders = msgspec.json.Decoder(_Sender)


def decode_request(encoded: Encoded) -> tuple[Wire, Request]:
    """The type of ``client`` tells the formats apart. The usual one is read in a single pass."""
    if encoded.body is not None:
        try:
            return WIRES["lpio"], WIRES["lpio"].decode_request(encoded)
        except ProtocolError:
            if isinstance(parse(_senders, encoded.body).client, str):
                raise
    return WIRES["simpleio"], WIRES["simpleio"].decode_request(encoded)

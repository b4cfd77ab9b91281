"""The wire formats by name, and which of them a request is in."""

import msgspec

from .bodies import parse
from .lpio import Lpio
from .simpleio import Simpleio
from .wire import Encoded, Wire

WIRES: dict[str, Wire] = {"lpio": Lpio(), "simpleio": Simpleio()}


class _Sender(msgspec.Struct):
    client: str | int | float


_senders = msgspec.json.Decoder(_Sender)


def identify(encoded: Encoded) -> Wire:
    named = encoded.body is not None and isinstance(parse(_senders, encoded.body).client, str)
    return WIRES["lpio" if named else "simpleio"]

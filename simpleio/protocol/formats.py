"""The wire formats by name, and which of them a request is in."""

from .lpio import Lpio
from .wire import Encoded, Wire

WIRES: dict[str, Wire] = {"lpio": Lpio()}


def identify(encoded: Encoded) -> Wire:
    return WIRES["lpio"]

"""What the Redis store needs of redis-py and cannot get in a public way."""

import socket
from typing import Any


def socket_of(connection: Any) -> socket.socket | None:
    """None while it is not connected."""
    found: socket.socket | None = connection._sock
    return found

"""Reliable two-way messaging over plain HTTP, for synchronous Python."""

from . import server
from .client import Backoff, Client, Multiplexer
from .delivery import Delivery
from .errors import (
    Closed,
    Error,
    Expired,
    MessageTooLarge,
    ProtocolError,
    QueueFull,
    Reject,
    RemoteError,
    StoreError,
    TransportError,
)
from .protocol.messages import Message
from .server import Server, serve

__all__ = [
    "Backoff",
    "Client",
    "Closed",
    "Delivery",
    "Error",
    "Expired",
    "Message",
    "MessageTooLarge",
    "Multiplexer",
    "ProtocolError",
    "QueueFull",
    "Reject",
    "RemoteError",
    "Server",
    "StoreError",
    "TransportError",
    "serve",
    "server",
]

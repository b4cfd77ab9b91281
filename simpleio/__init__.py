"""Reliable two-way messaging over plain HTTP, for synchronous Python."""

import importlib
from typing import TYPE_CHECKING

from .client import Backoff, Client, Multiplexer, RunningJob, Subscription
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
    Retry,
    StoreError,
    TransportError,
)
from .protocol.messages import Message, TopicMessage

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
    "Retry",
    "RunningJob",
    "Server",
    "StoreError",
    "Subscription",
    "TopicMessage",
    "TransportError",
    "serve",
    "server",
]

if TYPE_CHECKING:
    from . import django as django
    from . import flask as flask
    from . import otel as otel
    from . import server as server
    from . import testing as testing
    from . import wrangler as wrangler
    from .server import Server, serve
else:

    def __getattr__(name: str) -> object:
        """These are imported when they are first asked for."""
        if name in ("Server", "serve"):
            return getattr(__getattr__("server"), name)
        if name in ("django", "flask", "otel", "server", "testing", "wrangler"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

"""Server-Sent Events on raw duplex streams, between clients and servers that are plain functions."""

from ..protocol.sse import SSEParser, SSEvent, encode_event
from .calls import app_connect, fire_and_forget, one_shot_command
from .listener import Listener
from .stream import SSE
from .wrangler import ClientWrangler, default_wrangler

__all__ = [
    "SSE",
    "ClientWrangler",
    "Listener",
    "SSEParser",
    "SSEvent",
    "app_connect",
    "default_wrangler",
    "encode_event",
    "fire_and_forget",
    "one_shot_command",
]

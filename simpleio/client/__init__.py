"""The long-polling client."""

from .api import Client
from .link.backoff import Backoff
from .multiplexer import Multiplexer

__all__ = ["Backoff", "Client", "Multiplexer"]

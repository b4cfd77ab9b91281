"""Help for testing programs that use simpleio."""

from .calls import call, clear
from .link import FaultyLink
from .pairs import pair

__all__ = ["FaultyLink", "call", "clear", "pair"]

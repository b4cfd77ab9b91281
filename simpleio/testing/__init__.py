"""Help for testing programs that use simpleio."""

from .link import FaultyLink
from .pairs import pair

__all__ = ["FaultyLink", "pair"]

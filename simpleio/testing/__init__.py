"""Help for testing programs that use simpleio."""

from .link import FaultyLink

__all__ = ["FaultyLink"]

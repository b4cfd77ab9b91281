"""Stores, chosen by URL."""

from . import memory
from .contract import Opener


def opener(url: str) -> Opener:
    if not isinstance(url, str):
        raise TypeError(f"store must be a URL such as 'memory://', not {type(url).__name__}")
    scheme, separator, rest = url.strip().partition("://")
    if scheme == "memory" and separator and not rest:
        return memory.opener()
    raise ValueError(f"unknown store {scheme[:20] + separator!r}: use memory://")

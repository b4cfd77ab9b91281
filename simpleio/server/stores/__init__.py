"""Stores, chosen by URL."""

from importlib.util import find_spec

from ...errors import Error
from .contract import Opener


def opener(url: str) -> Opener:
    if not isinstance(url, str):
        raise TypeError(f"store must be a URL such as 'memory://', not {type(url).__name__}")
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower() if separator else ""
    if scheme == "memory" and not rest:
        from . import memory

        return memory.opener()
    if scheme == "sqlite":
        from . import sqlite

        return sqlite.opener(rest)
    if scheme in ("redis", "rediss"):
        if find_spec("redis") is None:
            raise Error("a redis:// store needs redis-py: install this package with its [redis] extra")
        from . import redis

        return redis.opener(f"{scheme}://{rest}")
    problem = f"unknown store {scheme[:20] + separator!r}" if separator else "a store is a URL"
    raise ValueError(f"{problem}: use memory://, sqlite:///file.db or redis://host/0")

"""Stores, chosen by URL."""

from importlib.util import find_spec

from ..._system.access import Access
from ...errors import Error
from ..rules import Rules, Timings
from .contract import Opener


def scheme_of(url: str) -> str:
    if not isinstance(url, str):
        raise TypeError(f"store must be a URL such as 'memory://', not {type(url).__name__}")
    scheme, separator, _ = url.strip().partition("://")
    return scheme.lower() if separator else ""


def opener(url: str, access: Access = Access.OWN, timings: Timings = Rules.timings) -> Opener:
    scheme = scheme_of(url)
    _, separator, rest = url.strip().partition("://")
    if scheme == "memory" and not rest:
        from . import memory

        return memory.opener()
    if scheme == "sqlite":
        from .sqlite import store as sqlite

        return sqlite.opener(rest, access)
    if scheme in ("redis", "rediss", "redis+sentinel", "rediss+sentinel", "redis+cluster", "rediss+cluster"):
        if find_spec("redis") is None:
            raise Error("a redis:// store needs redis-py: install this package with its [redis] extra")
        from .redis import store as redis

        return redis.opener(f"{scheme}://{rest}", access, timings)
    if scheme in ("postgresql", "postgres"):
        if find_spec("psycopg") is None:
            raise Error("a postgresql:// store needs psycopg: install this package with its [postgres] extra")
        from .postgres import store as postgres

        return postgres.opener(f"postgresql://{rest}", access, timings)
    problem = f"unknown store {scheme[:20] + separator!r}" if separator else "a store is a URL"
    raise ValueError(f"{problem}: use memory://, sqlite:///file.db, postgresql://host/db or redis://host/0")

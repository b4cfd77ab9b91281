"""Empty durable stores, in a folder on the checkout's disk: a temporary folder may be in memory."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from redis import Redis

from .processes import CHECKOUT, HOST, free_port, program, wait_listening
from .trials import Unavailable


def folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix=".benchmark-", dir=CHECKOUT)


@contextmanager
def sqlite() -> Iterator[str]:
    with folder() as path:
        yield f"sqlite:///{path}/store.db"


@contextmanager
def redis() -> Iterator[str]:
    """It syncs every write, as the SQLite store does."""
    if not shutil.which("redis-server"):
        raise Unavailable("redis-server is not installed")
    port = free_port()
    command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", "", "--logfile", "redis.log"]
    with (
        folder() as path,
        program([*command, "--appendonly", "yes", "--appendfsync", "always", "--dir", path]) as process,
    ):
        wait_listening(process, port)
        yield f"redis://{HOST}:{port}/0"


def size(url: str) -> int:
    """The bytes that a durable store takes."""
    if url.startswith("sqlite"):
        path = url.removeprefix("sqlite:///")
        return sum(os.path.getsize(file) for file in (path, f"{path}-wal") if os.path.exists(file))
    if url.startswith("redis"):
        with Redis.from_url(url) as client:
            return sum(client.memory_usage(key, samples=0) for key in client.scan_iter())
    return 0


DURABLE = {"SQLite": sqlite, "Redis": redis}
ALL = {"memory": partial(nullcontext, "memory://"), **DURABLE}

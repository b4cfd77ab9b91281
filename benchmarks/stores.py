"""Empty durable stores, in a folder on the checkout's disk: a temporary folder may be in memory."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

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


DURABLE = {"SQLite": sqlite, "Redis": redis}

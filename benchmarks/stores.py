"""Empty durable stores, in a folder on the checkout's disk: a temporary folder may be in memory."""

import glob
import os
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

import psycopg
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


@contextmanager
def postgres() -> Iterator[str]:
    """With stock settings, which sync every commit. It refuses root, so `nobody` runs it for root."""
    places = os.pathsep.join([*os.get_exec_path(), *glob.glob("/usr/lib/postgresql/*/bin")])
    if not (initdb := shutil.which("initdb", path=places)):
        raise Unavailable("PostgreSQL is not installed")
    port, owner = free_port(), "nobody" if os.getuid() == 0 else None
    with folder() as path:
        if owner:
            shutil.chown(path, owner)
        run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL, user=owner, cwd=path)
        run([initdb, "-D", path, "--username=bench", "--auth=trust", "--no-locale", "-EUTF8", "--no-sync"])
        control = [os.path.join(os.path.dirname(initdb), "pg_ctl"), "-D", path, "-l", "postgres.log"]
        run([*control, "-o", f"-h {HOST} -p {port} -k ''", "start"])
        try:
            yield f"postgresql://bench@{HOST}:{port}/postgres"
        finally:
            run([*control, "--mode=immediate", "stop"])


@contextmanager
def bare_write(url: str, value: str) -> Iterator[Callable[[int], object]]:
    """The cheapest synced write to a store's database through its usual client, given a new number."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///") + ".bare", isolation_level=None)) as file:
            file.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE bare (number, value)"
            )
            yield lambda number: file.execute("INSERT INTO bare VALUES (?, ?)", (number, value))
    elif url.startswith("redis"):
        with Redis.from_url(url) as client:
            yield lambda number: client.hset("bare", str(number), value)
    else:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("CREATE TABLE bare (id bigserial PRIMARY KEY, number int, value text)")
            insert = "INSERT INTO bare (number, value) VALUES (%s, %s)"
            yield lambda number: connection.execute(insert, (number, value))


def size(url: str) -> int:
    """The bytes that a durable store takes."""
    if url.startswith("sqlite"):
        path = url.removeprefix("sqlite:///")
        return sum(os.path.getsize(file) for file in (path, f"{path}-wal") if os.path.exists(file))
    if url.startswith("redis"):
        with Redis.from_url(url) as client:
            return sum(client.memory_usage(key, samples=0) for key in client.scan_iter())
    if url.startswith("postgresql"):
        with psycopg.connect(url) as connection:
            return int(connection.execute("SELECT pg_database_size(current_database())").fetchall()[0][0])
    return 0


def processes(url: str) -> list[int]:
    """The ids of those of a store's server."""
    if url.startswith("redis"):
        with Redis.from_url(url) as client:
            return [client.info("server")["process_id"]]
    if url.startswith("postgresql"):
        with psycopg.connect(url) as connection:
            others = connection.execute("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()")
            return [pid for (pid,) in others]
    return []


DURABLE = {"SQLite": sqlite, "Redis": redis, "PostgreSQL": postgres}
ALL = {"memory": partial(nullcontext, "memory://"), **DURABLE}

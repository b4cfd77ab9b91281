"""The file in which a client's identity and unsettled messages outlive its process.

Invariant: a message is on disk, with its number, before it is queued, and one client at a time has the file.
Otherwise a crash could lose a message that `send` had accepted, or two messages could get one number, and
the server would take the second for a repeat.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from .._system.database import Database, Format, connect_private, patiently
from ..errors import Closed, StoreError
from ..protocol.ids import new_token
from ..protocol.limits import MAX_SEQUENCE
from ..protocol.wire import Wire

T = TypeVar("T")

FORMAT = Format(
    "outbox",
    0x53494F4F,
    1,
    (
        "CREATE TABLE identity (protocol TEXT, client, stream TEXT, next INT)",
        "CREATE TABLE messages (seq INTEGER PRIMARY KEY, expires REAL, event TEXT, body BLOB)",
    ),
)
LOCK_WAIT = 1.0  # seconds for the process before us to finish closing


class Outbox:
    """Owns the file until the last `remove`. Every method is thread-safe, and may raise StoreError."""

    def __init__(self, path: str | os.PathLike[str], wire: Wire, client_id: str | int | None) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("outbox must be the path of a file")
        self.path = Path(path).expanduser().resolve()
        self._database = Database(self.path, FORMAT)
        self.closed = False
        with contextlib.ExitStack() as undo:
            undo.callback(self._database.close)
            self._database.check()
            self._lock = undo.enter_context(contextlib.closing(self._take_lock()))
            identity = self._database.write(lambda connection: self._identify(connection, wire, client_id))
            undo.pop_all()
        self.client_id: str | int = identity[0]
        self.stream: str = identity[1]
        self.first: int = identity[2]  # the number of this run's first message

    def _take_lock(self) -> sqlite3.Connection:
        """A file of its own, because the database is closed for a moment at each fork."""
        path = Path(f"{self.path}-lock")
        try:
            lock = connect_private(path)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot lock the outbox {self.path}: {error}") from error
        try:
            patiently(lambda: lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE"), LOCK_WAIT)
        except sqlite3.Error as error:
            lock.close()
            raise StoreError(
                f"the outbox {self.path} is in use by another client: give each its own"
            ) from error
        return lock

    def _identify(
        self, connection: sqlite3.Connection, wire: Wire, given: str | int | None
    ) -> tuple[str | int, str, int]:
        rows = connection.execute("SELECT * FROM identity").fetchall()
        protocol, client, stream, next = (
            rows[0] if rows else (wire.name, wire.client_id(given), new_token(), 1)
        )
        if protocol != wire.name or given not in (None, client):
            other = f"protocol={protocol!r}" if protocol != wire.name else "another client_id"
            raise StoreError(f"the outbox {self.path} belongs to a client with {other}")
        # A file that is put back from a backup must not use its numbers again: the server would skip them.
        next = max(next, min(time.time_ns() // 1000, MAX_SEQUENCE // 2))
        connection.execute("DELETE FROM identity")
        connection.execute("INSERT INTO identity VALUES (?, ?, ?, ?)", (protocol, client, stream, next))
        return client, stream, next

    def stored(self) -> list[tuple[int, float, str | None, bytes]]:
        """Each message's number, expiry by the wall clock, event and body."""
        return self._database.read("SELECT * FROM messages ORDER BY seq")

    def add(self, bodies: list[bytes], event: str | None, expires: float, then: Callable[[int], T]) -> T:
        """``then`` gets the first one's number once they are on disk, in the order of the numbers."""

        def insert(connection: sqlite3.Connection) -> int:
            if self.closed:
                raise Closed("the client is closed")
            first: int = connection.execute("SELECT next FROM identity").fetchall()[0][0]
            connection.execute("UPDATE identity SET next = ?", (first + len(bodies),))
            rows = [(seq, expires, event, body) for seq, body in enumerate(bodies, first)]
            connection.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
            return first

        result: T = self._write(insert, then)
        return result

    def remove(self, seqs: list[int], *, last: bool = False) -> None:
        """After the ``last`` removal nothing more is written, and the file is free for another client."""

        def delete(connection: sqlite3.Connection) -> None:
            if not self.closed:
                self.closed = last
                connection.executemany("DELETE FROM messages WHERE seq = ?", zip(seqs))

        try:
            self._write(delete, None)
        finally:
            if last:
                self.closed = True
                self._database.close()
                self._lock.close()

    def _write(self, action: Callable[[sqlite3.Connection], T], then: Callable[[T], object] | None) -> Any:
        try:
            return self._database.write(action, then)
        finally:
            if self.closed:  # a write that crossed the last one has opened the file again
                self._database.close()

"""The file in which a client's id, unsettled messages, failures and owed acks outlive its process.

Invariant: a message is on disk, with its id, before it is queued, and one client at a time has the file.
Otherwise a crash could lose a message that `send` had accepted. This run's stream is random, and is never
read from the file: a restored or cloned one would reuse ids, and the server would take them for repeats.
"""

import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from ..._system.database import Database, cause_of, connect_private, patiently
from ...errors import Closed, StoreError
from ...protocol.ids import new_token, split
from ...protocol.messages import NO_BODY, Ack
from ...protocol.wire import Wire
from ...queues import KEEP_FAILED_S
from ..mailbox.replay import Leftover
from .format import FORMAT

T = TypeVar("T")

LOCK_WAIT_S = 1.0  # for the process before us to finish closing


class InUse(StoreError):
    """Another client has the outbox."""


class FailedMessage(Struct, frozen=True):
    """A message that failed. ``number`` is its place among the failures, and ``body`` is its JSON."""

    number: int
    id: str
    event: str | None
    headers: dict[str, str] | None
    body: bytes


class Outbox:
    """Owns the file until the last `update`. Every method is thread-safe, and may raise StoreError.

    It keeps the latest ``max_failed`` failures, as far as their bodies fit in ``max_failed_bytes``.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        wire: Wire,
        client_id: str | int | None,
        max_failed: int,
        max_failed_bytes: int,
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("outbox must be the path of a file")
        self.path = Path(path).expanduser().resolve()
        self._database = Database(self.path, FORMAT)
        self.closed = False
        self.stream = new_token()
        self.login: str | None = None
        self._next = 1
        self._offsets: dict[str, int] = {}  # by stream: a message's position, less its number
        self._max_failed = max_failed
        self._max_failed_bytes = max_failed_bytes
        with contextlib.ExitStack() as undo:
            undo.callback(self._database.close)
            # First, because opening may migrate the file, which an older client may still be using.
            self._lock = undo.enter_context(contextlib.closing(self._take_lock()))
            self._database.check()
            self.client_id: str | int = self._database.write(lambda file: self._open(file, wire, client_id))
            undo.pop_all()

    def _take_lock(self) -> sqlite3.Connection:
        """A file of its own, because the database is closed for a moment at each fork."""
        path = Path(f"{self.path}-lock")
        try:
            lock = connect_private(path)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot lock the outbox {self.path}: {error}", cause_of(error)) from error
        try:
            patiently(lambda: lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE"), LOCK_WAIT_S)
        except sqlite3.Error as error:
            lock.close()
            raise InUse(
                f"the outbox {self.path} is in use by another client: give each its own. "
                "Under a reloader, make the client only in the process that serves",
                "locked",
            ) from error
        return lock

    def _open(self, connection: sqlite3.Connection, wire: Wire, given: str | int | None) -> str | int:
        run = connection.execute
        rows = run("SELECT protocol, client, login FROM identity").fetchall()
        client: str | int
        protocol, client, self.login = rows[0] if rows else (wire.name, wire.client_id(given), None)
        if protocol != wire.name or given not in (None, client):
            other = f"protocol={protocol!r}" if protocol != wire.name else "another client_id"
            raise StoreError(f"the outbox {self.path} belongs to a client with {other}")
        if not rows:
            run("INSERT INTO identity VALUES (?, ?, NULL)", (protocol, client))
        self._offsets.update(run("SELECT DISTINCT stream, position - seq FROM messages").fetchall())
        self._offsets[self.stream] = run("SELECT coalesce(max(position), 0) FROM messages").fetchall()[0][0]
        self._trim_failures(connection)
        return client

    def leftovers(self, now: float) -> list[Leftover]:
        """What earlier runs left, oldest first, with deadlines on the clock that ``now`` is from."""
        query = "SELECT stream, seq, body, event, expires, headers FROM messages ORDER BY position"
        offset = now - time.time()
        return [
            Leftover(f"{stream}.{seq}", body, event, at + offset, msgspec.json.decode(headers or "null"))
            for stream, seq, body, event, at, headers in self._database.read(query)
        ]

    def owed_acks(self) -> list[Ack]:
        rows = self._database.read("SELECT id, body, error, data FROM acks ORDER BY rowid")
        return [Ack(id, _raw(body), error, _raw(data)) for id, body, error, data in rows]

    def add(
        self,
        bodies: list[bytes],
        event: str | None,
        expires: float,
        then: Callable[[int], T],
        headers: dict[str, str] | None = None,
        replaced: Sequence[FailedMessage] = (),
    ) -> T:
        """``then`` gets the first one's number once they are on disk, in the order of the numbers.

        The ``replaced`` failures are erased in the same commit.
        """
        as_json = msgspec.json.encode(headers).decode() if headers else None

        def insert(connection: sqlite3.Connection) -> int:
            self._require_open()
            stream, first, offset = self.stream, self._next, self._offsets[self.stream]
            self._next += len(bodies)
            rows = [
                (offset + seq, stream, seq, expires, event, as_json, body)
                for seq, body in enumerate(bodies, first)
            ]
            connection.executemany(_ADD, rows)
            if replaced:
                connection.executemany(_ERASE_FAILURE, [(each.number, each.id) for each in replaced])
            return first

        try:
            result: T = self._database.write(insert, then, grows=True)
        finally:
            self._close_if_finished()
        return result

    def add_again(self, failures: list[FailedMessage], then: Callable[[int], T]) -> T:
        """`add` new messages, with no ttl, in place of failures that have the same event and headers."""
        first = failures[0]
        return self.add(
            [each.body for each in failures], first.event, math.inf, then, first.headers, failures
        )

    def erase_failures(self, id: str | None) -> int:
        """The one with this id, or all. Returns how many."""

        def erase(connection: sqlite3.Connection) -> int:
            self._require_open()
            self._trim_failures(connection)  # those that are too old to be seen do not count
            return connection.execute("DELETE FROM failures WHERE id = coalesce(?, id)", (id,)).rowcount

        try:
            return int(self._database.write(erase))
        finally:
            self._close_if_finished()

    def update(
        self,
        settled: dict[str, str | None],
        acks: dict[str, Ack | None],
        *,
        last: bool,
        login: str | None = None,
    ) -> None:
        """Erase the ``settled`` messages, keeping those that have an error, write or erase ``acks``,
        and note the ``login`` if one is given.

        After the ``last`` update nothing more is written, and the file is free for another client.
        """

        def change(connection: sqlite3.Connection) -> None:
            if not self.closed:
                self.closed = last
                self._settle(connection, settled)
                _update_acks(connection, acks)
                if login not in (None, self.login):
                    connection.execute("UPDATE identity SET login = ?", (login,))

        try:
            self._database.write(change)
            self.login = login or self.login
        finally:
            if last:
                self.closed = True
            self._close_if_finished()
            if last:
                self._lock.close()

    def _position(self, id: str) -> int:
        stream, seq = split(id)
        return self._offsets[stream] + seq

    def _settle(self, connection: sqlite3.Connection, settled: dict[str, str | None]) -> None:
        erased = [(self._position(id),) for id, error in settled.items() if error is None]
        connection.executemany(_ERASE, erased)
        if len(erased) == len(settled):
            return
        size, now = _last_failure(connection)[1], time.time()
        for id, error in settled.items():
            if error is None:
                continue
            at = (self._position(id),)
            for event, headers, body in connection.execute(_READ, at).fetchall():
                connection.execute(_ERASE, at)  # first, so that a full disk has room for the failure
                row = size, now, id, error, event, headers, body
                connection.execute("INSERT INTO failures VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
                size += len(body)
        self._trim_failures(connection)

    def _trim_failures(self, connection: sqlite3.Connection) -> None:
        last, size = _last_failure(connection)
        limits = last - self._max_failed, size - self._max_failed_bytes, kept_since()
        kept = connection.execute(_FIRST_TO_KEEP, limits).fetchall()
        connection.execute("DELETE FROM failures WHERE number < ?", kept[0] if kept else (last + 1,))

    def _require_open(self) -> None:
        if self.closed:
            raise Closed("the client is closed")

    def _close_if_finished(self) -> None:
        if self.closed:  # whatever crossed the last update has opened the file again
            self._database.close()


_ADD = """
    INSERT INTO messages (position, stream, seq, expires, event, headers, body) VALUES (?, ?, ?, ?, ?, ?, ?)
"""
_ERASE_FAILURE = "DELETE FROM failures WHERE number = ? AND id = ?"
_READ = "SELECT event, headers, body FROM messages WHERE position = ?"
_ERASE = "DELETE FROM messages WHERE position = ?"
_FIRST_TO_KEEP = """
    SELECT number FROM failures WHERE number > ? AND bytes_before >= ? AND time > ? ORDER BY number LIMIT 1
"""


def kept_since() -> float:
    """The Unix time before which a failure is too old to keep."""
    return time.time() - KEEP_FAILED_S


def _last_failure(connection: sqlite3.Connection) -> tuple[int, int]:
    """Its number, and the size of all failures up to its end."""
    query = "SELECT number, bytes_before + length(body) FROM failures ORDER BY number DESC LIMIT 1"
    [(number, size)] = connection.execute(query).fetchall() or [(0, 0)]
    return number, size


def _update_acks(connection: sqlite3.Connection, acks: dict[str, Ack | None]) -> None:
    confirmed = [(str(id),) for id, ack in acks.items() if ack is None]
    connection.executemany("DELETE FROM acks WHERE id = ?", confirmed)
    owed = [(str(id), ack.error, bytes(ack.data), bytes(ack.body)) for id, ack in acks.items() if ack]
    connection.executemany("INSERT OR REPLACE INTO acks VALUES (?, ?, ?, ?)", owed)


def _raw(json: bytes) -> Raw:
    return Raw(json) if json else NO_BODY

"""The ``sqlite:///path`` store: any number of processes on one machine."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from ..._system.database import Database, Format
from ..._system.threads import Alarm, join
from ...errors import StoreError
from ..core.spans import Spans
from ..core.transaction import Transaction
from .buffered import BufferedTransaction
from .contract import Listener, Opener, T

FORMAT = Format(
    "store",
    0x53494F53,
    1,
    (
        "CREATE TABLE users (name TEXT PRIMARY KEY, due REAL NOT NULL, online INT NOT NULL, state BLOB)",
        "CREATE INDEX users_due ON users (due)",
        "CREATE INDEX users_online ON users (name) WHERE online",
        "CREATE TABLE messages (user TEXT, seq INT, head BLOB, entry BLOB, PRIMARY KEY (user, seq))",
        "CREATE TABLE notes (user TEXT, key TEXT, value BLOB, PRIMARY KEY (user, key))",
        "CREATE TABLE members (channel TEXT, user TEXT, PRIMARY KEY (channel, user)) WITHOUT ROWID",
        "CREATE TABLE news (id INTEGER PRIMARY KEY, user TEXT, topic TEXT)",
    ),
)
NEWS_KEPT = 4096  # announcements; a watcher that falls further behind wakes everything
WATCH_IDLE = 0.008  # seconds between looks for news
WATCH_BUSY = 0.001  # the same, for a second after there was some
USERS_A_COMMIT = 500  # so that a large channel does not lock other processes out

_SAVE = """
    INSERT INTO users VALUES (?, ?, ?, ?)
    ON CONFLICT (name) DO UPDATE SET due = excluded.due, online = excluded.online, state = excluded.state
"""
_SPAN = "FROM messages WHERE user = ? AND seq >= ? AND seq < ?"


class _Transaction(BufferedTransaction):
    def __init__(self, connection: Connection, user: str) -> None:
        self._connection = connection
        rows = connection.execute("SELECT state FROM users WHERE name = ?", (user,)).fetchall()
        super().__init__(user, time.time(), rows[0][0] if rows else None)

    def fetch(self, seqs: Spans, whole: bool) -> bytes:
        query, run = f"SELECT {'entry' if whole else 'head'} {_SPAN} ORDER BY seq", self._connection.execute
        return b"".join([row[0] for span in seqs for row in run(query, (self.user, *span)).fetchall()])

    def fetch_note(self, key: str) -> bytes | None:
        query = "SELECT value FROM notes WHERE user = ? AND key = ?"
        rows = self._connection.execute(query, (self.user, key)).fetchall()
        return rows[0][0] if rows else None

    def save(self) -> None:
        user, run, packed = self.user, self._connection.execute, self.packed()
        if self.added:
            rows = [(user, *row) for row in self.added]
            self._connection.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        for span in self.dropped:
            run(f"DELETE {_SPAN}", (user, *span))
        for key, value in self.notes.items():
            if value is None:
                run("DELETE FROM notes WHERE user = ? AND key = ?", (user, key))
            else:
                run("REPLACE INTO notes VALUES (?, ?, ?)", (user, key, value))
        if packed is None:
            run("DELETE FROM users WHERE name = ?", (user,))
        elif packed != self.saved:
            run(_SAVE, (user, self.state.due, self.state.online, packed))
        for topic in self.topics:
            id = run("INSERT INTO news (user, topic) VALUES (?, ?)", (user, topic)).lastrowid or 0
            if id % 256 == 0:
                run("DELETE FROM news WHERE id <= ?", (id - NEWS_KEPT,))


def _transact(users: Sequence[str], action: Callable[[Transaction], T], connection: Connection) -> list[T]:
    users_data = [_Transaction(connection, user) for user in users]
    results = [action(transaction) for transaction in users_data]
    for transaction in users_data:
        transaction.save()
    return results


class SqliteStore:
    shared = True

    def __init__(self, path: Path, synced: bool, listener: Listener) -> None:
        self.name = str(path)
        self._writer = Database(path, FORMAT, synced)
        self._reader = Database(path, FORMAT, synced)  # never waits for a commit
        self._listener = listener
        self._watcher = Alarm("watch", self._watch)
        self._seen: int | None = None
        self._heard_at = -math.inf

    def update(self, user: str, action: Callable[[Transaction], T]) -> T:
        result: T = self._writer.write(partial(_transact, [user], action))[0]
        return result

    def update_each(self, users: Sequence[str], action: Callable[[Transaction], T]) -> list[T]:
        results: list[T] = []
        for start in range(0, len(users), USERS_A_COMMIT):
            results += self._writer.write(partial(_transact, users[start : start + USERS_A_COMMIT], action))
        return results

    def listen(self) -> None:
        self._watcher.set(0)

    def _watch(self) -> float:
        try:
            self._hear()
        except StoreError:
            self._seen = None
            return time.monotonic() + 0.5
        now = time.monotonic()
        return now + (WATCH_BUSY if now < self._heard_at + 1 else WATCH_IDLE)

    def _hear(self) -> None:
        if self._seen is None:
            self._seen = self._reader.read("SELECT max(id) FROM news")[0][0] or 0
            self._listener(None)
        elif news := self._reader.read("SELECT * FROM news WHERE id > ? ORDER BY id", self._seen):
            if news[0][0] > self._seen + 1:
                self._listener(None)
            self._seen, self._heard_at = news[-1][0], time.monotonic()
            for announcement in dict.fromkeys(row[1:] for row in news):
                self._listener(announcement)

    def _names(self, query: str, *values: object) -> list[str]:
        return [row[0] for row in self._reader.read(query, *values)]

    def due(self, lag: float) -> list[str]:
        return self._names("SELECT name FROM users WHERE due <= ?", time.time() - lag)

    def count(self) -> int:
        return int(self._reader.read("SELECT count(*) FROM users")[0][0])

    def online(self) -> list[str]:
        return self._names("SELECT name FROM users WHERE online")

    def set_member(self, channel: str, user: str, member: bool) -> None:
        change = "REPLACE INTO members VALUES (?, ?)"
        if not member:
            change = "DELETE FROM members WHERE channel = ? AND user = ?"
        self._writer.write(lambda connection: connection.execute(change, (channel, user)).close())

    def members(self, channel: str) -> list[str]:
        return self._names("SELECT user FROM members WHERE channel = ?", channel)

    def close(self) -> None:
        self._watcher.stop()
        join([self._watcher.thread], 1)
        self._reader.close()
        self._writer.close()


def locate(location: str) -> tuple[Path, bool]:
    """The file, and whether to sync it. ``location`` follows ``sqlite://``."""
    name, _, option = location.partition("?")
    if not name.startswith("/") or name in ("/", "/:memory:"):
        raise ValueError("write sqlite:///relative/file.db or sqlite:////absolute/file.db")
    if option not in ("", "sync=on", "sync=off"):
        raise ValueError(f"the only option of a sqlite:/// store is ?sync=off, not ?{option}")
    return Path(name[1:]).expanduser().resolve(), option != "sync=off"


def opener(location: str) -> Opener:
    path, synced = locate(location)
    Database(path, FORMAT).check()
    return partial(SqliteStore, path, synced)

"""The ``sqlite:///path`` store: any number of processes on one machine.

SQLite cannot tell one process of another's commit. So an announcement is a row in the table ``news``, which a
watcher polls, but only while its process is waiting for something. The watcher reads on from the last row
that it saw. If that row is gone or different, the table was trimmed or the file restored from a backup, and
the listener is told that anything may have happened.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from sqlite3 import Connection

from ...._system.access import Access
from ...._system.database import Database, Format
from ...._system.threads import Alarm, join
from ....errors import StoreError
from ...kinds import is_listed
from ...log.records import RESERVED
from ...log.transaction import Damaged, Transaction
from ..buffered import bounds_of, heartbeat_text
from ..contract import ASK_AGAIN_S, HEARTBEAT_KEPT_S, Opener, StoreListener, T
from .migration import from_version_1, from_version_2
from .tables import SCHEMA, SqliteTransaction

FORMAT = Format("store", 0x53494F53, 3, SCHEMA, {1: from_version_1, 2: from_version_2})
WATCH_IDLE_S = 0.008  # between looks for news
WATCH_BUSY_S = 0.001  # the same, for a second after there was some
DOZE_AFTER_S = 0.25  # with nothing waiting, so that the watcher stays up between one poll and the next
RECORDS_A_COMMIT = 500  # so that a large channel does not lock other processes out
ENTRIES_A_COMMIT = 500  # likewise; a commit that has changed this many takes no more records

_BETWEEN = "name BETWEEN CAST(? AS TEXT) AND CAST(? AS TEXT)"


def _run_some(
    keys: Sequence[str], action: Callable[[Transaction], T], connection: Connection
) -> tuple[list[T | Damaged], list[SqliteTransaction]]:
    """The results for the first of these records, and the transactions to save."""
    results: list[T | Damaged] = []
    transactions, changes = [], 0
    for key in keys:
        try:
            transaction = SqliteTransaction.read(connection, key)
            results.append(action(transaction))
        except Damaged as error:
            results.append(error)
            continue
        transactions.append(transaction)
        changes += len(transaction.changed)
        if changes >= ENTRIES_A_COMMIT:
            break
    return results, transactions


def _transact_some(
    keys: Sequence[str], action: Callable[[Transaction], T], connection: Connection
) -> tuple[list[T | Damaged], bool]:
    """Also says whether the file has grown. Nothing is written until the actions have all run."""
    results, transactions = _run_some(keys, action, connection)
    grown = [transaction.save() for transaction in transactions]
    return results, any(grown)


class SqliteWatcher:
    def __init__(self, database: Database, listener: StoreListener) -> None:
        self._database = database
        self._listener = listener
        self._alarm = Alarm("watch", self._watch)
        self._dozing = True
        self._last: tuple[int, int, str, str] | None = None  # a row of news
        self._heard_at = self._needed_at = -math.inf

    def wake(self) -> None:
        if self._dozing:
            self._dozing = False
            self._alarm.set(0)

    def _watch(self) -> float:
        now = time.monotonic()
        self._dozing = True  # before asking, or a wait that began just after the answer would not wake us
        if self._listener.is_waiting():
            self._needed_at = now
        elif now > self._needed_at + DOZE_AFTER_S and self._last is not None:
            return math.inf
        self._dozing = False
        try:
            self._hear()
        except StoreError:
            self._last = None
            return now + ASK_AGAIN_S
        return time.monotonic() + (WATCH_BUSY_S if now < self._heard_at + 1 else WATCH_IDLE_S)

    def _hear(self) -> None:
        last, read = self._last, self._database.read
        news = read("SELECT * FROM news WHERE id >= ? ORDER BY id", last[0]) if last else []
        if not news or news[0] != last:
            self._last = next(iter(read("SELECT * FROM news WHERE id = (SELECT max(id) FROM news)")), None)
            self._listener.announced(None)
        elif len(news) > 1:
            self._last, self._heard_at = news[-1], time.monotonic()
            for key, addressed in dict.fromkeys(row[2:] for row in news[1:]):
                origin, _, what = addressed.partition(" ")
                if origin == self._listener.origin:
                    self._listener.announced((key, what))

    def stop(self) -> None:
        self._alarm.stop()
        join([self._alarm.thread], 1)


class SqliteStore:
    shared = True

    def __init__(
        self, path: Path, synced: bool, listener: StoreListener, access: Access = Access.OWN
    ) -> None:
        self.name = str(path)
        self._origin = listener.origin
        self._writer = Database(path, FORMAT, synced, access)
        self._reader = Database(path, FORMAT, synced, access)  # never waits for a commit
        self._watcher = SqliteWatcher(self._reader, listener)

    def update(self, key: str, action: Callable[[Transaction], T]) -> T:
        [result] = self._update_some([key], action)
        if isinstance(result, Damaged):
            raise result
        return result

    def update_each(
        self, keys: Sequence[str], action: Callable[[Transaction], T], wait: bool = True
    ) -> list[T | StoreError]:
        """No single record can be locked here, so there is none to skip."""
        results: list[T | StoreError] = []
        while some := keys[len(results) : len(results) + RECORDS_A_COMMIT]:
            if results:
                time.sleep(0.001)  # another process gets its turn at the file only while nobody holds it
            try:
                results += self._update_some(some, action)
            except StoreError as error:
                if wait:
                    raise
                results += [error] * len(some)
        return results

    def _update_some(self, keys: Sequence[str], action: Callable[[Transaction], T]) -> list[T | Damaged]:
        return list(self._writer.write(partial(_transact_some, keys, action), grows=itemgetter(1))[0])

    def listen(self) -> None:
        self._watcher.wake()

    def _names(self, query: str, *values: object) -> list[str]:
        return [row[0] for row in self._reader.read(query, *values)]

    def _change(self, statement: str, *values: object, grows: bool = False) -> None:
        self._writer.write(lambda connection: connection.execute(statement, values).close(), grows=grows)

    def due(self, lag: float, limit: int) -> list[str]:
        query = "SELECT name FROM records WHERE due <= ? ORDER BY due LIMIT ?"
        return self._names(query, time.time() - lag, limit)

    def postpone(self, key: str, seconds: float) -> None:
        self._change("UPDATE records SET due = ? WHERE name = ?", time.time() + seconds, key)

    def count(self) -> int:
        query = f"SELECT (SELECT count(*) FROM records) - count(*) FROM records WHERE {_BETWEEN}"
        return int(self._reader.read(query, *bounds_of(RESERVED))[0][0])

    def keys(self, prefix: str) -> list[str]:
        found = self._names(f"SELECT name FROM records WHERE {_BETWEEN}", *bounds_of(prefix))
        return [key for key in found if is_listed(key, prefix)]

    def online(self) -> list[str]:
        return self._names("SELECT name FROM records WHERE online AND online_until > ?", time.time())

    def set_member(self, channel: str, user: str, member: bool) -> None:
        if member:
            self._change("INSERT OR IGNORE INTO channels VALUES (?, ?)", channel, user, grows=True)
        else:
            self._change("DELETE FROM channels WHERE channel = ? AND user = ?", channel, user)

    def members(self, channel: str) -> list[str]:
        return self._names("SELECT user FROM channels WHERE channel = ?", channel)

    def leave_channels(self, user: str) -> None:
        self._change("DELETE FROM channels WHERE user = ?", user)

    def heartbeat(self, tokens: list[str]) -> None:
        origin, requests = self._origin, heartbeat_text(tokens)

        def write(connection: Connection) -> None:
            run, now = connection.execute, time.time()
            run("DELETE FROM heartbeats WHERE origin = ? OR at <= ?", (origin, now - HEARTBEAT_KEPT_S))
            if tokens:
                run("INSERT INTO heartbeats VALUES (?, ?, ?)", (origin, now, requests))

        self._writer.write(write)

    def close(self) -> None:
        self._watcher.stop()
        self._reader.close()
        self._writer.close()


class ReadOnlyStore(SqliteStore):
    """Runs actions on a snapshot and saves nothing, so it takes no lock that a server needs."""

    def _update_some(self, keys: Sequence[str], action: Callable[[Transaction], T]) -> list[T | Damaged]:
        return self._reader.look(partial(_run_some, keys, action))[0]


def locate(location: str) -> tuple[Path, bool]:
    """The file, and whether to sync it. ``location`` follows ``sqlite://``."""
    name, _, option = location.partition("?")
    if not name.startswith("/") or name in ("/", "/:memory:"):
        raise ValueError("write sqlite:///relative/file.db or sqlite:////absolute/file.db")
    if option not in ("", "sync=on", "sync=off"):
        raise ValueError(f"the only option of a sqlite:/// store is ?sync=off, not ?{option}")
    return Path(name[1:]).expanduser().resolve(), option != "sync=off"


def opener(location: str, access: Access = Access.OWN) -> Opener:
    path, synced = locate(location)
    Database(path, FORMAT, access=access).check()
    return partial(ReadOnlyStore if access is Access.LOOK else SqliteStore, path, synced, access=access)

"""The tables of the SQLite store, and one record's transaction on them.

Every query goes through an index, so none costs more for the entries that it leaves alone. A commit costs
mostly the pages that it writes, one for each index that it touches. So entries have no index by number alone
(a search by number looks under each status), and a column with an index is set only when it changes.
"""

import math
import time
from sqlite3 import Connection

from ...log.records import STATUSES, Entry
from ...log.transaction import damaged
from ..buffered import BufferedTransaction, heartbeat_text, pack, ranges_of, unpack

#: A migration runs this too, to add whatever an older file lacks.
SCHEMA = (
    """CREATE TABLE IF NOT EXISTS records (
        name TEXT PRIMARY KEY, due REAL NOT NULL, online INT NOT NULL, online_until REAL NOT NULL,
        state BLOB NOT NULL
    )""",
    "CREATE INDEX IF NOT EXISTS records_due ON records (due)",
    "CREATE INDEX IF NOT EXISTS records_online ON records (name) WHERE online",
    """CREATE TABLE IF NOT EXISTS entries (
        record TEXT NOT NULL, status INT NOT NULL, seq INT NOT NULL, expires REAL NOT NULL, body_key TEXT,
        entry BLOB NOT NULL
    )""",
    "CREATE INDEX IF NOT EXISTS entries_status ON entries (record, status, seq)",
    "CREATE INDEX IF NOT EXISTS entries_expires ON entries (record, expires)",
    "CREATE INDEX IF NOT EXISTS entries_body ON entries (body_key) WHERE body_key IS NOT NULL",
    "CREATE TABLE IF NOT EXISTS bodies (key TEXT PRIMARY KEY, body BLOB NOT NULL)",
    "CREATE TABLE IF NOT EXISTS notes (record TEXT, key TEXT, value BLOB, PRIMARY KEY (record, key))",
    """CREATE TABLE IF NOT EXISTS channels (
        channel TEXT, user TEXT, PRIMARY KEY (channel, user)
    ) WITHOUT ROWID""",
    "CREATE INDEX IF NOT EXISTS channels_user ON channels (user)",
    "CREATE TABLE IF NOT EXISTS heartbeats (origin TEXT PRIMARY KEY, at REAL NOT NULL, requests TEXT)",
    "CREATE INDEX IF NOT EXISTS heartbeats_at ON heartbeats (at)",
    # The random mark tells a row from one that had its id before a restore. The table is never empty.
    "CREATE TABLE IF NOT EXISTS news (id INTEGER PRIMARY KEY, mark INT, record TEXT, news TEXT)",
    "INSERT OR IGNORE INTO news VALUES (0, random(), '', '')",
)
NEWS_KEPT = 4096  # announcements; a watcher that falls further behind wakes everything

_ENTRIES = "SELECT CAST(entry AS BLOB) FROM entries WHERE record = ?"
_BY_NUMBER = f"{_ENTRIES} AND status = ? AND seq BETWEEN ? AND ? ORDER BY seq"
_BY_STATUS = f"{_ENTRIES} AND status = ? AND seq > ? ORDER BY seq LIMIT ?"
_BY_EXPIRY = f"{_ENTRIES} AND expires <= ? ORDER BY expires LIMIT ?"
_REWRITE = "UPDATE entries SET status = ?, expires = ?, entry = ? WHERE record = ? AND status = ? AND seq = ?"
_DELETE = "DELETE FROM entries WHERE record = ? AND status = ? AND seq BETWEEN ? AND ?"
_FREE_BODY = (
    "DELETE FROM bodies WHERE key = :key AND NOT EXISTS (SELECT 1 FROM entries WHERE body_key = :key)"
)

Indexed = tuple[float, bool]  # a record's ``due`` and ``online``


class SqliteTransaction(BufferedTransaction):
    def __init__(
        self, connection: Connection, key: str, saved: bytes | None = None, indexed: Indexed | None = None
    ) -> None:
        super().__init__(key, time.time(), saved)
        self._connection = connection
        self._indexed = indexed
        self._counts = self.state.counts.copy()  # of the entries in the file

    @classmethod
    def read(cls, connection: Connection, key: str) -> "SqliteTransaction":
        query = "SELECT CAST(state AS BLOB), due, online FROM records WHERE name = ?"
        for state, due, online in connection.execute(query, (key,)).fetchall():
            return cls(connection, key, state, (due, online))
        return cls(connection, key)

    def _column(self, query: str, *values: object) -> list[bytes]:
        return [row[0] for row in self._connection.execute(query, values).fetchall()]

    def fetch(self, seqs: list[int]) -> list[Entry]:
        found: list[bytes] = []
        ranges = ranges_of(seqs)
        for status in STATUSES:
            if self._counts[status] and len(found) < len(seqs):
                for first, last in ranges:
                    found += self._column(_BY_NUMBER, self.key, status, first, last)
        return sorted(unpack(found), key=lambda entry: entry.seq)

    def fetch_status(self, status: int, after: int, limit: int) -> list[Entry]:
        if not (self._counts[status] and limit):
            return []
        found = self._column(_BY_STATUS, self.key, status, after, limit)
        if not found and not self._column(_BY_STATUS, self.key, status, 0, 1):
            raise damaged()
        return unpack(found)

    def fetch_expiring(self, until: float, limit: int) -> list[Entry]:
        found = self._column(_BY_EXPIRY, self.key, until, limit)
        if until == math.inf and len(found) < min(limit, sum(self._counts)):
            raise damaged()
        return unpack(found)

    def fetch_bodies(self, keys: list[str]) -> list[bytes | None]:
        query = "SELECT CAST(body AS BLOB) FROM bodies WHERE key = ?"
        return [next(iter(self._column(query, key)), None) for key in keys]

    def fetch_notes(self, keys: list[str]) -> list[bytes | None]:
        query = "SELECT CAST(value AS BLOB) FROM notes WHERE record = ? AND key = ?"
        return [next(iter(self._column(query, self.key, key)), None) for key in keys]

    def since_heartbeat(self, token: str) -> float:
        query = "SELECT at FROM heartbeats WHERE origin = ? AND instr(requests, ?)"
        rows = self._connection.execute(query, (token.rpartition(".")[0], heartbeat_text([token]))).fetchall()
        return abs(self.now - float(rows[0][0])) if rows else math.inf  # the clock may have stepped back

    def save(self) -> bool:
        """Write what has changed. Returns whether that adds messages."""
        added = self.save_entries() if self.changed else False
        if self.changed_notes:
            self._save_notes()
        self._save_state()
        for origin, news in self.announcements:
            self._save_news(f"{origin} {news}")
        return added

    def save_entries(self) -> bool:
        key, run_many = self.key, self._connection.executemany
        added, rewritten, deleted = self.entry_changes()
        if deleted:
            for status in {entry.status for entry in deleted}:
                seqs = sorted([entry.seq for entry in deleted if entry.status == status])
                run_many(_DELETE, [(key, status, *each) for each in ranges_of(seqs)])
        if rewritten:
            changes = [
                (new.status, new.expires, pack(new), key, old.status, old.seq) for old, new in rewritten
            ]
            run_many(_REWRITE, changes)
        if added:
            rows = ((key, new.status, new.seq, new.expires, new.body_key or None, pack(new)) for new in added)
            run_many("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", rows)
        if self.new_bodies:
            self._save_bodies(added)
        if deleted:
            run_many(_FREE_BODY, [{"key": body} for body in {entry.body_key for entry in deleted} if body])
        return bool(added)

    def _save_bodies(self, added: list[Entry]) -> None:
        """Looks first, because merely to offer SQLite a published body would copy it for each member."""
        for key in dict.fromkeys(entry.body_key for entry in added):
            if key in self.new_bodies and not self._column("SELECT 1 FROM bodies WHERE key = ?", key):
                self._connection.execute("INSERT INTO bodies VALUES (?, ?)", (key, self.new_bodies[key]))

    def _save_notes(self) -> None:
        run = self._connection.execute
        for note, value in self.changed_notes.items():
            if value is None:
                run("DELETE FROM notes WHERE record = ? AND key = ?", (self.key, note))
            else:
                run("REPLACE INTO notes VALUES (?, ?, ?)", (self.key, note, value))

    def _save_state(self) -> None:
        key, state, packed, run = self.key, self.state, self.packed(), self._connection.execute
        if packed is None:
            if self.saved is not None or self.changed_notes:
                run("DELETE FROM records WHERE name = ?", (key,))
                run("DELETE FROM notes WHERE record = ?", (key,))
        elif self.saved is None:
            row = key, state.due, state.online, state.online_until, packed
            run("INSERT INTO records VALUES (?, ?, ?, ?, ?)", row)
        elif (state.due, state.online) != self._indexed:
            change = "UPDATE records SET due = ?, online = ?, online_until = ?, state = ? WHERE name = ?"
            run(change, (state.due, state.online, state.online_until, packed, key))
        elif packed != self.saved:
            change = "UPDATE records SET online_until = ?, state = ? WHERE name = ?"
            run(change, (state.online_until, packed, key))

    def _save_news(self, news: str) -> None:
        run = self._connection.execute
        id = run("INSERT INTO news VALUES (NULL, random(), ?, ?)", (self.key, news)).lastrowid or 0
        if id % 256 == 0:
            run("DELETE FROM news WHERE id <= ?", (id - NEWS_KEPT,))

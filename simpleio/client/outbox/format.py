"""The outbox's tables, and how a file of an earlier version becomes one of this.

A message's ``position`` is its place in the order of sending, across all runs. A failure's ``bytes_before``
is the size of all that failed before it, so the total of those that are kept is one subtraction. ``queued``
is a Unix time, which for a migrated message is that of the migration. The ``login`` is the server's token for
the user as whom the client last connected.
"""

import sqlite3

from ..._system.database import Format

_SCHEMA = (
    "CREATE TABLE identity (protocol TEXT, client, login TEXT)",
    """CREATE TABLE messages (
        position INTEGER PRIMARY KEY, stream TEXT, seq INT, expires REAL, event TEXT, headers TEXT,
        queued REAL DEFAULT ((julianday('now') - 2440587.5) * 86400), body BLOB
    )""",
    """CREATE TABLE failures (
        number INTEGER PRIMARY KEY, bytes_before INT, time REAL, id TEXT, error TEXT,
        event TEXT, headers TEXT, body BLOB
    )""",
    "CREATE TABLE acks (id TEXT PRIMARY KEY, error TEXT, data BLOB, body BLOB)",
)


def _from_version_1(connection: sqlite3.Connection) -> None:
    """It had one stream for all runs, which becomes that of its leftovers."""
    for statement in (
        "ALTER TABLE identity RENAME TO old_identity",
        "ALTER TABLE messages RENAME TO old_messages",
        *_SCHEMA,
        "INSERT INTO identity SELECT protocol, client, NULL FROM old_identity",
        """INSERT INTO messages (position, stream, seq, expires, event, headers, body)
            SELECT seq, stream, seq, expires, event, NULL, body FROM old_messages, old_identity""",
        "DROP TABLE old_identity",
        "DROP TABLE old_messages",
    ):
        connection.execute(statement)


FORMAT = Format("outbox", 0x53494F4F, 2, _SCHEMA, migrations={1: _from_version_1})

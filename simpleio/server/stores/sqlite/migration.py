"""Takes a SQLite store from an older format to the current one.

A worker of version 1 or 2 checks the format only when it connects, so it may still have the file open. Each
of its writes begins at the table ``users`` or ``members``, or else at ``mailboxes`` or ``memberships``. None
of those names exists afterwards, so it can commit nothing. Since version 3, each use checks the format.
"""

from collections.abc import Iterator
from sqlite3 import Connection

from ...log.transaction import Damaged
from .. import version1
from .tables import SCHEMA, SqliteTransaction

_UNREADABLE = b"\xc1"  # no MessagePack value starts with this


def from_version_2(connection: Connection) -> None:
    for statement in (
        "ALTER TABLE mailboxes RENAME TO records",
        "ALTER TABLE memberships RENAME TO channels",
        "ALTER TABLE entries RENAME COLUMN user TO record",
        "ALTER TABLE notes RENAME COLUMN user TO record",
        "ALTER TABLE news RENAME COLUMN user TO record",
        "ALTER TABLE news RENAME COLUMN topic TO news",
        "DROP INDEX mailboxes_due",
        "DROP INDEX mailboxes_online",
        *SCHEMA,
    ):
        connection.execute(statement)


def from_version_1(connection: Connection) -> None:
    run = connection.execute
    run("DROP TABLE news")
    run("ALTER TABLE notes RENAME TO old_notes")
    for statement in SCHEMA:
        run(statement)
    run("INSERT INTO channels SELECT channel, user FROM members")
    for user, state in _users(connection):
        run("SAVEPOINT one_user")
        try:
            _convert(connection, user, state)
        except Damaged:
            run("ROLLBACK TO one_user")
            _keep_damaged(connection, user, state)
        run("RELEASE one_user")
        run("DELETE FROM messages WHERE user = ?", (user,))  # so that the next user can have its pages
    for table in ("users", "members", "messages", "old_notes"):
        run(f"DROP TABLE {table}")


def _users(connection: Connection) -> Iterator[tuple[str, bytes]]:
    """One query for each, because to roll one user back would abort a query that was still open."""
    query = (
        "SELECT rowid, name, CAST(ifnull(state, '') AS BLOB) FROM users WHERE rowid > ? ORDER BY 1 LIMIT 1"
    )
    after = 0
    while rows := connection.execute(query, (after,)).fetchall():
        [(after, user, state)] = rows
        yield user, state


def _convert(connection: Connection, user: str, state: bytes) -> None:
    run, transaction = connection.execute, SqliteTransaction(connection, user)
    notes = dict(run("SELECT key, CAST(value AS BLOB) FROM old_notes WHERE user = ?", (user,)))
    rows = run("SELECT CAST(entry AS BLOB) FROM messages WHERE user = ? ORDER BY seq", (user,))
    try:
        version1.convert(transaction, state, (row[0] for row in rows), notes, transaction.save_entries)
    finally:
        rows.close()
    transaction.save()


def _keep_damaged(connection: Connection, user: str, state: bytes) -> None:
    """The user stays damaged. The old bytes are kept as notes, for whoever wants to rescue them."""
    run = connection.execute
    run("INSERT INTO records VALUES (?, 0, 0, 0, ?)", (user, _UNREADABLE + state))
    run("INSERT INTO notes SELECT user, 'version 1 ' || key, value FROM old_notes WHERE user = ?", (user,))
    run(
        "INSERT INTO notes SELECT user, 'version 1 message ' || seq, entry FROM messages WHERE user = ?",
        (user,),
    )

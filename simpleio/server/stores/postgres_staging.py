"""The `Stage` on PostgreSQL: what callers write in their own transactions.

A staged row is only inserted, and nobody else sees it before its commit, so it holds no lock that others
need. The store's ``commit`` deletes it in the step that appends its messages, and refuses any other append
that would overtake it. Rows are always looked for afresh, because their numbers become visible out of order.

A publish stages its message once, and a small row for each member, so that members are kept in order and
moved one by one, just as the users of a send are.

Statements for the caller's connection have ``%s`` for their values. Those for ours have ``$1``.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from ..core.mailbox import Sent
from .buffered import pack
from .contract import Execute
from .postgres_connections import Run
from .postgres_schema import Schema, key_of

HANDLED_KEPT = 30 * 86_400  # seconds

# A copy of a database has its name and its tables, but not its server's moment of starting.
# Neither is given as text, which a caller's connection may decode in another way than ours, or not at all.
_IDENTITY = """SELECT pg_catalog.convert_to(pg_catalog.current_database(), 'UTF8'),
(extract(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1000000)::bigint"""

# A transaction that is too old to have a status has long ended. If it left rows, they are moved.
# One that is newer than the snapshot has not, and after a failover it would be an error to ask about it.
_FATES = """SELECT id::bigint, status <> 'aborted' FROM jsonb_array_elements_text($1) AS id,
coalesce(CASE WHEN id::xid8 < pg_snapshot_xmax(pg_current_snapshot()) THEN pg_xact_status(id::xid8)
ELSE 'in progress' END, 'committed') AS status WHERE status <> 'in progress'"""


def _json(value: Sequence[object]) -> str:
    return msgspec.json.encode(value).decode()


def _identity_in(rows: Sequence[Sequence[Any]]) -> tuple[str, int]:
    [(name, started)] = rows
    return bytes(name).decode(), started


class PostgresStage:
    def __init__(self, run: Run, schema: Schema) -> None:
        self._run = run
        self._schema = schema
        self._identity = ("", 0)

    def require_same_database(self, execute: Execute) -> None:
        theirs = _identity_in(execute(_IDENTITY, ()))
        if theirs != self._identity:  # the server may have restarted
            self._identity = ours = _identity_in(self._run(_IDENTITY))
            if theirs != ours:
                place = f"{theirs[0]!r}" if theirs[0] != ours[0] else "one of that name on another server"
                raise ValueError(f"the connection must be to the store's database {ours[0]!r}, not {place}")

    def totals(self, execute: Execute, users: list[str]) -> dict[str, tuple[int, int]]:
        owners = _json(list(map(key_of, users)))
        rows = execute(f"SELECT * FROM {self._schema}.staged_totals(%s::text::jsonb)", [owners])
        return {users[place - 1]: (count, size) for place, count, size in rows}

    def put(self, execute: Execute, users: list[str], sent: Sent) -> int:
        owners = _json([(key_of(user), user.encode()) for user in users])
        call = f"SELECT * FROM {self._schema}.stage(%s::text::jsonb, %s::bigint, %s::bigint, %s)"
        [(whole, writer)] = execute(call, [owners, len(sent.bodies), sent.size(), pack(sent)])
        # A row has only the low 32 bits of its writer, and a savepoint's number is above its transaction's.
        return int(whole + (writer - whole) % 2**32)

    def fates(self, transactions: list[int]) -> dict[int, bool]:
        return dict(self._run(_FATES, _json(transactions)))

    def users(self, limit: int) -> list[str]:
        rows = self._run(f"SELECT * FROM {self._schema}.staged_users($1)", limit)
        return [name.decode() for (name,) in rows]

    def first_time(self, execute: Execute, key: bytes) -> bool:
        insert = f"INSERT INTO {self._schema}.handled VALUES (%s, now()) ON CONFLICT DO NOTHING RETURNING 1"
        return bool(execute(insert, [key]))

    def prune(self) -> None:
        self._run(f"SELECT FROM {self._schema}.prune($1)", HANDLED_KEPT)

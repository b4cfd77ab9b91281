"""The `Stage` on PostgreSQL: what callers write in their own transactions.

A staged row is only inserted, and nobody else sees it before its commit, so it holds no lock that others
need. The store's ``commit`` deletes it in the step that appends its messages, and refuses any other append
that would overtake it. Rows are always looked for afresh, because their numbers become visible out of order.

Rows are moved in the order of their ranks. A deferred trigger draws one for each call as its transaction
commits, while that still holds its locks, so a transaction that waited for one of them draws later. Ranks
have a table that no caller reads, because an update of the staged row could fail serializable transactions.

A publish stages its message once, and a small row for each member, so that members are kept in order and
moved one by one, just as the users of a send are.

What a caller's call reads, it reads on the caller's connection too. Behind a pooler, a transaction that waits
for a second connection may be waiting for one that only such transactions hold.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...log.records import Sent
from ...log.transaction import Damaged, Transaction
from ..buffered import pack
from ..contract import Execute, T
from ..remote.optimistic import Conflict, StoreClock
from ..remote.queries import fetch_alone
from .backend import PostgresBackend, json_of, snapshot_of
from .connections import TRIES, Json, Rows, RunStatement
from .schema import VERSION, Schema, indexable

FIRST_TIMES_KEPT_S = 30 * 86_400

# A copy of a database has its name and its tables, but not its server's moment of starting.
# Neither is given as text, which a caller's connection may decode in another way than ours, or not at all.
_IDENTITY = """pg_catalog.convert_to(pg_catalog.current_database(), 'UTF8'),
(extract(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1000000)::bigint"""

# To find this out by calling a function would abort the caller's transaction.
_HAS_OUR_FORMAT = """EXISTS (SELECT FROM pg_catalog.pg_proc WHERE proname = 'v{version}_stage'
AND pronamespace = (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = '{name}'))"""

_KEEPS_A_SNAPSHOT = "SELECT current_setting('transaction_isolation') IN ('repeatable read', 'serializable')"

# A transaction that is too old to have a status has long ended. If it left rows, they are moved.
# One that is newer than the snapshot has not, and after a failover it would be an error to ask about it.
_FATES = """SELECT id::bigint, status <> 'aborted' FROM jsonb_array_elements_text($1) AS id,
coalesce(CASE WHEN id::xid8 < pg_snapshot_xmax(pg_current_snapshot()) THEN pg_xact_status(id::xid8)
ELSE 'in progress' END, 'committed') AS status WHERE status <> 'in progress'"""


def _plain(row: Sequence[Any]) -> tuple[Any, ...]:
    """psycopg 2 gives a view where the others give bytes."""
    return tuple([bytes(value) if isinstance(value, memoryview) else value for value in row])


class PostgresStage:
    """``address`` is the store's own, as `Caller.address` would give it."""

    def __init__(self, run: RunStatement, schema: Schema, address: tuple[str, ...]) -> None:
        self._run = run
        self._call = partial(schema.call, run)
        self._schema = schema
        self._address = address
        self._identity = (b"", 0)

    def _call_in(self, execute: Execute, function: str, /, *values: object) -> Rows:
        """A `Call` in the caller's transaction."""
        places = ", ".join(["%s::text::jsonb" if isinstance(value, Json) else "%s" for value in values])
        given = [value.decode() if isinstance(value, Json) else value for value in values]
        return list(map(_plain, execute(f"SELECT * FROM {self._schema.prefix}{function}({places})", given)))

    def identify(self, run: RunStatement) -> None:
        """Note which database the store is in. ``run`` is on a connection of its own."""
        [self._identity] = run(f"SELECT {_IDENTITY}")

    def require_same_database(self, execute: Execute, address: Callable[[], tuple[str, ...]]) -> None:
        has_our_format = _HAS_OUR_FORMAT.format(version=VERSION, name=self._schema.name)
        [(name, started, is_ready)] = map(_plain, execute(f"SELECT {_IDENTITY}, {has_our_format}", ()))
        if is_ready and ((name, started) == self._identity or address() == self._address):
            return
        self._call("clock")  # which makes or migrates the schema, or refuses it
        self.identify(self._run)  # the server may have restarted
        if (name, started) != self._identity:
            theirs, ours = name.decode(), self._identity[0].decode()
            place = repr(theirs) if theirs != ours else "one of that name on another server"
            raise ValueError(f"the connection must be to the store's database {ours!r}, not {place}")

    def members(self, execute: Execute, channel: str) -> list[str]:
        """A snapshot would show those who have left since it was taken, so then the store is asked."""
        [(is_stale,)] = execute(_KEEPS_A_SNAPSHOT, ())
        call = self._call if is_stale else partial(self._call_in, execute)
        return [name.decode() for (name,) in call("members", indexable(channel))]

    def look(
        self, execute: Execute, keys: list[str], action: Callable[[Transaction, int, int], T]
    ) -> dict[str, T | Damaged]:
        call = partial(self._call_in, execute)
        backend = PostgresBackend(call, StoreClock())
        fetch = partial(fetch_alone, backend.fetch)
        results: dict[str, T | Damaged] = {}
        for _ in range(TRIES):
            if not (left := [key for key in keys if key not in results]):
                break
            rows = call("read_with_staged", json_of(list(map(indexable, left))))
            for key, (now, version, state, count, size) in zip(left, rows, strict=True):
                try:
                    with contextlib.suppress(Conflict):
                        transaction = backend.begin(key, snapshot_of(version, state), now, fetch)
                        results[key] = action(transaction, count, size)
                except Damaged as error:
                    results[key] = error
        return results

    def put(self, execute: Execute, keys: list[str], sent: Sent) -> int:
        owners = json_of([(indexable(key), key.encode()) for key in keys])
        [(whole, writer)] = self._call_in(execute, "stage", owners, len(sent.bodies), sent.size(), pack(sent))
        # A row has only the low 32 bits of its writer, and a savepoint's number is above its transaction's.
        return int(whole + (writer - whole) % 2**32)

    def fates(self, transactions: list[int]) -> dict[int, bool]:
        return dict(self._run(_FATES, json_of(transactions)))

    def keys(self, limit: int) -> list[str]:
        return [name.decode() for (name,) in self._call("staged_keys", limit)]

    def first_time(self, execute: Execute, key: bytes) -> bool:
        return bool(self._call_in(execute, "first_time", key))

    def prune(self) -> None:
        self._call("prune", FIRST_TIMES_KEPT_S)

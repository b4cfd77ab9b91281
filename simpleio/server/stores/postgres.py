"""The ``postgresql://`` store: any number of processes on any number of machines.

Its tables are in a schema of their own, so it can share the application's database. It holds a connection
only for the length of one statement.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..._system.access import Access
from ...errors import StoreError
from ...protocol.ids import new_token
from ..core.transaction import Damaged, Transaction
from .contract import Listener, Opener, T
from .optimistic import Clock, Optimistic
from .postgres_backend import PostgresBackend
from .postgres_connections import Pool, settings_of
from .postgres_news import Watcher
from .postgres_schema import Schema, key_of
from .postgres_staging import PostgresStage

_SCHEMA_OPTION = re.compile(r"(?<=[?&])schema=([^&]*)(?:&|$)")
_SCHEMA_NAME = re.compile(r"(?!pg_|public$)[a-z_][a-z0-9_]{0,62}")


class PostgresStore:
    shared = True

    def __init__(self, settings: dict[str, Any], schema: Schema, listener: Listener) -> None:
        self.name = _name_of(settings, schema)
        self.schema = schema
        self._pool = Pool(settings, schema.prepare)
        self._run = self._pool.run
        self.stage = PostgresStage(self._run, schema)
        clock = Clock()
        self._transactions = Optimistic("PostgreSQL", PostgresBackend(self._run, clock, schema), clock)
        self._watcher = Watcher(settings, schema, self._run, listener)
        self._sweeper = new_token()
        self._origin = listener.origin

    def update(self, user: str, action: Callable[[Transaction], T]) -> T:
        return self._transactions.update(user, action)

    def update_each(self, users: Sequence[str], action: Callable[[Transaction], T]) -> list[T | Damaged]:
        return self._transactions.update_each(users, action)

    def try_each(self, users: Sequence[str], action: Callable[[Transaction], T]) -> dict[str, T | StoreError]:
        return self._transactions.try_each(users, action)

    def listen(self) -> None:
        self._watcher.wake()

    def _names(self, query: str, *values: object) -> list[str]:
        return [row[0].decode() for row in self._run(query, *values)]

    def due(self, lag: float, limit: int) -> list[str]:
        """Leaves out the users whom another process has just been given."""
        return self._names(f"SELECT * FROM {self.schema}.claim_due($1, $2, $3)", self._sweeper, lag, limit)

    def postpone(self, user: str, seconds: float) -> None:
        change = f"UPDATE {self.schema}.mailboxes SET due = {self.schema}.clock() + $1 WHERE owner = $2"
        self._run(change, seconds, key_of(user))

    def count(self) -> int:
        return int(self._run(f"SELECT count(*) FROM {self.schema}.mailboxes WHERE state IS NOT NULL")[0][0])

    def users(self) -> list[str]:
        return self._names(f"SELECT name FROM {self.schema}.mailboxes WHERE state IS NOT NULL")

    def online(self) -> list[str]:
        return self._names(
            f"SELECT name FROM {self.schema}.mailboxes WHERE online AND online_until > {self.schema}.clock()"
        )

    def set_member(self, channel: str, user: str, member: bool) -> None:
        table, keys = f"{self.schema}.memberships", (key_of(channel), key_of(user))
        if member:
            self._run(f"INSERT INTO {table} VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", *keys, user.encode())
        else:
            self._run(f"DELETE FROM {table} WHERE channel = $1 AND owner = $2", *keys)

    def members(self, channel: str) -> list[str]:
        return self._names(f"SELECT name FROM {self.schema}.memberships WHERE channel = $1", key_of(channel))

    def leave_channels(self, user: str) -> None:
        self._run(f"DELETE FROM {self.schema}.memberships WHERE owner = $1", key_of(user))

    def heartbeat(self, tokens: list[str]) -> None:
        self._run(f"SELECT FROM {self.schema}.heartbeat($1, $2)", self._origin, json.dumps(tokens))

    def close(self) -> None:
        self._watcher.stop()
        self._pool.close()


def _name_of(settings: dict[str, Any], schema: Schema) -> str:
    user = f"{settings['user']}@" if "user" in settings else ""
    port = f":{settings['port']}" if "port" in settings else ""
    host, database = settings.get("host", ""), settings.get("dbname", "")
    return f"postgresql://{user}{host}{port}/{database}?schema={schema.name}"


def _is_misread(settings: dict[str, Any]) -> bool:
    """Whether an unescaped ``@`` or ``/``, or a missing ``?``, has put a password where errors show it."""
    if any("password=" in settings.get(part, "") for part in ("user", "host", "dbname")):
        return True
    has_stray_at = "@" in settings.get("host", "").lstrip("@") + settings.get("dbname", "")
    return has_stray_at or not re.fullmatch(r"[\d,]*", settings.get("port", ""))


def opener(url: str, access: Access = Access.OWN) -> Opener:
    """The URL may hold a password, so no error repeats it."""
    name = ["simpleio", *_SCHEMA_OPTION.findall(url)][-1]
    if not _SCHEMA_NAME.fullmatch(name):
        raise ValueError(
            "?schema= names a schema for simpleio alone, in at most 63 small letters, digits and underscores"
        )
    settings = settings_of(_SCHEMA_OPTION.sub("", url).rstrip("?&"))
    if settings is None or _is_misread(settings):
        raise ValueError(
            "write postgresql://[user[:password]@]host[:port]/database, percent-encoded, "
            "with only schema= and libpq's options after it"
        )
    return partial(PostgresStore, settings, Schema(name, may_create=access is Access.OWN))

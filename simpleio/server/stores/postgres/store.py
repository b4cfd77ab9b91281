"""The ``postgresql://`` store: any number of processes on any number of machines.

Its tables are in a schema of their own, so it can share the application's database. It holds a connection
only for the length of one statement.
"""

import re
from functools import partial
from typing import Any

from ...._system.access import Access
from ....protocol.ids import new_token
from ...kinds import is_listed
from ...log.records import RESERVED
from ...rules import Timings
from ..buffered import bounds_of
from ..contract import Opener, StoreListener
from ..remote.optimistic import OptimisticStore, StoreClock
from .backend import PostgresBackend, PostgresTransaction, json_of
from .connections import PostgresConnection, PostgresPool, address_of, settings_of
from .news import PostgresWatcher
from .schema import Schema, indexable
from .staging import PostgresStage

_SCHEMA_OPTION = re.compile(r"(?<=[?&])schema=([^&]*)(?:&|$)")
_SCHEMA_NAME = re.compile(r"(?!pg_|public$)[a-z_][a-z0-9_]{0,62}")


class PostgresStore(OptimisticStore[PostgresTransaction]):
    def __init__(
        self, settings: dict[str, Any], schema: Schema, timings: Timings, listener: StoreListener
    ) -> None:
        self.name = _name_of(settings, schema)
        self._schema = schema
        self._pool = PostgresPool(settings, self._check)
        self._call = partial(schema.call, self._pool.run)
        self.stage = PostgresStage(self._pool.run, schema, address_of(settings))
        clock = StoreClock()
        super().__init__("PostgreSQL", PostgresBackend(self._call, clock), lambda key: clock, timings)
        self._watcher = PostgresWatcher(settings, schema, self._pool.run, listener)
        self._sweeper = new_token()
        self._origin = listener.origin

    def _check(self, connection: PostgresConnection) -> None:
        self._schema.prepare(connection)
        self.stage.identify(connection.run)

    def listen(self) -> None:
        self._watcher.wake()

    def _names(self, function: str, *values: object) -> list[str]:
        return [name.decode() for (name,) in self._call(function, *values)]

    def due(self, lag: float, limit: int) -> list[str]:
        """Leaves out the records that another process has just been given."""
        return self._names("claim_due", self._sweeper, lag, limit)

    def postpone(self, key: str, seconds: float) -> None:
        self._call("postpone", indexable(key), seconds)

    def count(self) -> int:
        return int(self._call("count_outside", *bounds_of(RESERVED))[0][0])

    def keys(self, prefix: str) -> list[str]:
        return [key for key in self._names("keys", *bounds_of(prefix)) if is_listed(key, prefix)]

    def online(self) -> list[str]:
        return self._names("online")

    def set_member(self, channel: str, user: str, member: bool) -> None:
        if member:
            self._call("join", indexable(channel), indexable(user), user.encode())
        else:
            self._call("leave", indexable(channel), indexable(user))

    def members(self, channel: str) -> list[str]:
        return self._names("members", indexable(channel))

    def leave_channels(self, user: str) -> None:
        self._call("leave_channels", indexable(user))

    def heartbeat(self, tokens: list[str]) -> None:
        self._call("heartbeat", self._origin, json_of(tokens))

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


def opener(url: str, access: Access, timings: Timings) -> Opener:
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
    return partial(PostgresStore, settings, Schema(name, may_migrate=access is Access.OWN), timings)

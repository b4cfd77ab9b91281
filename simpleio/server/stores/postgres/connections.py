"""Connections to PostgreSQL: the only module of the store that knows psycopg.

No statement is ever sent twice unless PostgreSQL has said that it did not commit, because a write whose
answer is lost may have been made. So a connection that has died while idle has to be found out beforehand:
the server's goodbye makes its socket readable, and one that has been idle for long is tried first.

Statements go through `psycopg.pq`, its thin layer over libpq, because a cursor cannot give up on a server
that has gone silent. Waiting on the socket here also yields to gevent, whenever it did its patching.
Nothing is prepared and no session is set up, so a pooler may give each statement to another backend.
"""

import contextlib
import re
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict

from ...._system.forks import keep_from_children
from ....errors import StoreError
from ..remote import PATIENCE_S, RECHECK_S

POOLED = 6  # with one for announcements and one for the heartbeat, a process has eight
ANSWER_PATIENCE_S = 10.0  # of silence before a statement is given up; longer than any wait for a lock
TRUSTED_IDLE_S = 5.0  # after longer, a firewall may have forgotten the connection
PING_PATIENCE_S = 1.0
TLS_LOOK_S = 0.005  # between looks for bytes that the socket does not show
TRIES = 10  # of a statement that the database's own isolation level keeps rolling back

Rows = list[tuple[Any, ...]]

# By SQLSTATE.
_CAUSES = {
    "25006": "read-only",
    "53100": "full",
    "53200": "full",
    "55P03": "locked",
    "40001": "locked",
    "40P01": "locked",
    "42501": "login refused",
    "XX001": "damaged",
    "XX002": "damaged",
}
_ROLLED_BACK = ("40001", "40P01")
_MISPLACED = ("25006", "3F000", "42883")  # the server has been demoted, or the schema dropped or migrated
# libpq gives no SQLSTATE for a failure to connect, only its own words and those of the server or pooler.
_LOGIN_REFUSED = re.compile(
    "authentication failed|no password supplied|pg_hba.conf|not permitted to log in|permission denied for"
    '|role "" does not exist|no such user'
)


class RunStatement(Protocol):
    def __call__(self, statement: str, /, *values: object) -> Rows:
        """One trip. ``values`` are for $1, $2 and so on: bytes for a bytea, and anything else as text."""


class Call(Protocol):
    def __call__(self, function: str, /, *values: object) -> Rows:
        """Likewise, for one of the schema's functions."""


class Json(bytes):
    """A value that is text, and already encoded."""


class PostgresRefusal(StoreError):
    """PostgreSQL has answered with an error, whose SQLSTATE is ``code``."""

    code = ""


def settings_of(url: str) -> dict[str, Any] | None:
    """libpq's settings, or None if it cannot read the URL."""
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):
        return None
    defaults = {"connect_timeout": int(PATIENCE_S), "fallback_application_name": "simpleio"}
    return {**defaults, **given, "client_encoding": "UTF8"}


def address_of(settings: dict[str, Any]) -> tuple[str, ...]:
    """As `Caller.address`, with libpq's defaults for what the settings leave out."""
    defaults = {each.keyword.decode(): (each.val or b"").decode() for each in pq.Conninfo.get_defaults()}
    return tuple({**defaults, **settings}[part] for part in ("host", "port", "dbname", "user", "options"))


def _failure(why: object, cause: str = "down") -> StoreError:
    return StoreError(f"PostgreSQL: {' '.join(str(why).split())}", cause)


def _rows(result: pq.abc.PGresult) -> Rows:
    if result.status == pq.ExecStatus.FATAL_ERROR:
        code = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode()
        text = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        error = PostgresRefusal(
            f"PostgreSQL: {text.decode(errors='replace').strip()}", _CAUSES.get(code, "down")
        )
        error.code = code
        raise error
    loader = Transformer()
    loader.set_pgresult(result)
    return loader.load_rows(0, result.ntuples, tuple)


class PostgresConnection:
    """For one thread at a time. After any error but `PostgresRefusal`, it is only good for closing."""

    def __init__(self, settings: dict[str, Any]) -> None:
        try:
            self._owner = psycopg.connect(autocommit=True, **settings)
        except psycopg.Error as error:
            without_names = re.sub('"[^"]*"', '""', str(error))
            raise _failure(
                error, "login refused" if _LOGIN_REFUSED.search(without_names) else "down"
            ) from None
        self._pq = self._owner.pgconn
        self._number = self._pq.socket
        self.backend = self._pq.backend_pid  # as the other end gave it; a pooler makes one up
        self.used_at = time.monotonic()
        self.check_at = 0.0
        borrowed = socket.socket(fileno=self._number)  # libpq closes it
        keep_from_children(borrowed)
        self._give_back = weakref.finalize(self, borrowed.detach)

    def _ready(self, timeout: float, to_write: bool = False) -> bool:
        if not hasattr(select, "poll"):
            return any(select.select([self._number], [self._number] if to_write else [], [], timeout))
        poll = select.poll()
        poll.register(self._number, select.POLLIN | select.POLLOUT if to_write else select.POLLIN)
        return bool(poll.poll(timeout * 1000))

    def _await(self, is_waiting: Callable[[], object], patience: float, to_write: bool = False) -> None:
        """libpq can leave the end of a TLS record in OpenSSL's buffer, so a quiet socket is read too."""
        heard = time.monotonic()
        while is_waiting():
            if self._ready(TLS_LOOK_S, to_write):
                heard = time.monotonic()
            elif time.monotonic() - heard > patience:
                raise _failure(f"no answer for {patience:g} s")
            self._pq.consume_input()

    def run(self, statement: str, /, *values: object, patience: float = ANSWER_PATIENCE_S) -> Rows:
        data = [value if isinstance(value, bytes) else str(value).encode() for value in values]
        formats = [int(type(value) is bytes) for value in values]
        results = []
        try:
            self._pq.send_query_params(statement.encode(), data, None, formats, pq.Format.BINARY)
            self._await(self._pq.flush, patience, to_write=True)
            while True:  # until the server is ready again: a commit can fail after the rows have come
                self._await(self._pq.is_busy, patience)
                if (result := self._pq.get_result()) is None:
                    break
                results.append(result)
        except psycopg.Error as error:
            raise _failure(error) from None
        self.used_at = time.monotonic()
        return _rows(results[-1])

    def is_alive(self) -> bool:
        if time.monotonic() - self.used_at < TRUSTED_IDLE_S and not self._ready(0):
            return True
        try:
            self.run("SELECT", patience=PING_PATIENCE_S)
        except StoreError:
            return False
        return True

    def notifications(self, timeout: float) -> list[str]:
        """The payloads that have come, after waiting for one at most this long."""
        try:
            if not (found := list(iter(self._pq.notifies, None))):
                self._ready(timeout)  # whatever it says: see `_await`
                self._pq.consume_input()
                found = list(iter(self._pq.notifies, None))
        except psycopg.Error as error:
            raise _failure(error) from None
        return [notification.extra.decode(errors="replace") for notification in found]

    def close(self) -> None:
        self._give_back()
        self._owner.close()


class PostgresPool:
    """``check`` is given each connection now and then, and raises StoreError if that database will not do."""

    def __init__(self, settings: dict[str, Any], check: Callable[[PostgresConnection], None]) -> None:
        self._settings = settings
        self._check = check
        self._idle: list[PostgresConnection] = []
        self._free = threading.Semaphore(POOLED)
        self._closed = False

    def run(self, statement: str, /, *values: object) -> Rows:
        has_moved = False
        for _ in range(TRIES - 1):
            try:
                return self._run(statement, values)
            except PostgresRefusal as error:
                if error.code in _MISPLACED and not has_moved:
                    has_moved = True
                    self._close_idle()
                elif error.code not in _ROLLED_BACK:
                    raise
        return self._run(statement, values)

    def _run(self, statement: str, values: tuple[object, ...]) -> Rows:
        if not self._free.acquire(timeout=PATIENCE_S):
            raise _failure(f"no connection came free in {PATIENCE_S:g} s")
        try:
            with self._borrowed() as connection:
                if connection.check_at <= time.monotonic():
                    self._check(connection)
                    connection.check_at = time.monotonic() + RECHECK_S
                return connection.run(statement, *values)
        finally:
            self._free.release()

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[PostgresConnection]:
        connection = self._take_idle()
        if connection is not None and not connection.is_alive():
            connection.close()
            self._close_idle()  # they have been idle for longer still
            connection = None
        if connection is None:
            connection = PostgresConnection(self._settings)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        if self._closed:
            self._close_idle()

    def _take_idle(self) -> PostgresConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _close_idle(self) -> None:
        for connection in iter(self._take_idle, None):
            connection.close()

    def close(self) -> None:
        """A statement that is under way, or comes later, closes its connection when it is done."""
        self._closed = True
        self._close_idle()

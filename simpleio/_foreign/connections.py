"""The caller's database connection, whichever library it comes from.

We ask two things of it: to run a statement inside its transaction, or to say how that transaction ends. We
never commit it or roll it back. No library is imported here: one whose object we are given is loaded already.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

#: Is told once whether a transaction committed. It does not raise.
Ended = Callable[[bool], None]
Rows = Sequence[Sequence[Any]]


class Caller:
    """Each statement given to `execute` returns rows, and has ``%s`` for its parameters."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def is_postgres(self) -> bool:
        raise NotImplementedError

    def commits_each_statement(self) -> bool:
        raise NotImplementedError

    def address(self) -> tuple[str, ...]:
        """Its host, port, database, user and ``options``: all that a pooler may choose a database by."""
        raise NotImplementedError

    def execute(self, statement: str, parameters: Sequence[Any]) -> Rows:
        raise NotImplementedError

    def at_end(self, ended: Ended) -> None:
        raise TypeError(
            "this kind of connection does not say when it commits, so it needs a postgresql:// store; "
            "with other stores, transaction= takes a Django connection or a SQLAlchemy session"
        )


def caller_of(connection: Any) -> Caller:
    if _is_a(connection, "sqlalchemy.orm", "scoped_session"):
        connection = connection()
    for module, name, kind in [
        ("psycopg", "Connection", _Psycopg),
        ("django.utils.connection", "ConnectionProxy", _Django),
        ("django.db.backends.base.base", "BaseDatabaseWrapper", _Django),
        ("sqlalchemy.orm", "Session", _AlchemySession),
        ("sqlalchemy.engine", "Connection", _Alchemy),
    ]:
        if _is_a(connection, module, name):
            return kind(connection)
    raise TypeError(
        "expected a psycopg 3 or Django connection, or a SQLAlchemy session or connection, "
        f"and not an async one (for SQLAlchemy's, use run_sync); got {type(connection).__name__}"
    )


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _has_begun(driver: Any) -> bool:
    """Whether a connection of psycopg 2 or 3, or of sqlite3, is in a transaction, even if in autocommit."""
    status = getattr(getattr(driver, "info", None), "transaction_status", 0)  # which means idle
    return bool(status) or getattr(driver, "in_transaction", None) is True


def _address_of(driver: Any) -> tuple[str, ...]:
    """For a connection of psycopg 2 or 3."""
    info = driver.info
    return info.host, str(info.port), info.dbname, info.user, info.options or ""


def _fetch(cursor: Any, statement: str, parameters: Sequence[Any]) -> Rows:
    with cursor:
        cursor.execute(statement, parameters)
        return list(cursor.fetchall())


class _Psycopg(Caller):
    def is_postgres(self) -> bool:
        return True

    def commits_each_statement(self) -> bool:
        return self._connection.autocommit and not _has_begun(self._connection)

    def address(self) -> tuple[str, ...]:
        return _address_of(self._connection)

    def execute(self, statement: str, parameters: Sequence[Any]) -> Rows:
        psycopg = sys.modules["psycopg"]  # the connection's own cursors may have other placeholders or rows
        cursor = psycopg.Cursor(self._connection, row_factory=psycopg.rows.tuple_row)
        return _fetch(cursor, statement, parameters)


class _Django(Caller):
    def is_postgres(self) -> bool:
        return bool(self._connection.vendor == "postgresql")

    def commits_each_statement(self) -> bool:
        return bool(self._connection.get_autocommit())

    def address(self) -> tuple[str, ...]:
        return _address_of(self._connection.connection)

    def execute(self, statement: str, parameters: Sequence[Any]) -> Rows:
        return _fetch(self._connection.cursor(), statement, parameters)

    def at_end(self, ended: Ended) -> None:
        """Django has no hook for a rollback. But it then drops its hooks for the commit, which we can see."""

        def committed() -> None:
            dropped.detach()
            ended(True)

        dropped: Any = weakref.finalize(committed, ended, False)
        dropped.atexit = False
        self._connection.on_commit(committed)


class _Alchemy(Caller):
    def _core(self) -> Any:
        return _require_usable(self._connection)

    def is_postgres(self) -> bool:
        return bool(self._core().dialect.name == "postgresql")

    def commits_each_statement(self) -> bool:
        core = self._core()
        # No public name tells of an engine's AUTOCOMMIT, whichever way it was set and whatever the driver.
        is_set = core._is_autocommit_isolation() or getattr(core.connection, "autocommit", None) is True
        return is_set and not _has_begun(core.connection.driver_connection)

    def address(self) -> tuple[str, ...]:
        core = self._core()
        if hasattr(driver := core.connection.driver_connection, "info"):
            return _address_of(driver)
        url = core.engine.url
        return url.host, str(url.port or 5432), url.database, url.username, ""

    def execute(self, statement: str, parameters: Sequence[Any]) -> Rows:
        named = {f"p{place}": value for place, value in enumerate(parameters)}
        text = sys.modules["sqlalchemy"].text(statement % tuple(f"(:{name})" for name in named))
        return list(self._core().execute(text, named))  # which knows each driver's own placeholders


def _require_usable(bind: Any) -> Any:
    """An engine or connection with an async driver works only in the greenlet that ``run_sync`` makes."""
    if bind.dialect.is_async and sys.modules["greenlet"].getcurrent().parent is None:
        raise TypeError("with an async driver, make this call inside the session's or connection's run_sync")
    return bind


class _AlchemySession(_Alchemy):
    def _binds(self) -> set[Any]:
        try:
            return {self._connection.get_bind()}
        except Exception:  # it chooses by model, and a subclass may say so in any way
            fields = vars(self._connection)  # the name is private before SQLAlchemy 2.1
            return set(
                (getattr(self._connection, "binds", None) or fields.get("_Session__binds", {})).values()
            )

    def _core_of(self, bind: Any) -> Any:
        return self._connection.connection(bind_arguments={"bind": _require_usable(bind)})

    def _core(self) -> Any:
        if len(binds := self._binds()) != 1:
            raise TypeError(
                "this session has no single database, so pass its connection to the store's: "
                'session.connection(bind_arguments={"mapper": Model})'
            )
        return self._core_of(*binds)

    def commits_each_statement(self) -> bool:
        binds = self._binds()
        return bool(binds) and all(_Alchemy(self._core_of(bind)).commits_each_statement() for bind in binds)

    def at_end(self, ended: Ended) -> None:
        if self.commits_each_statement():
            ended(True)
            return
        session = self._connection
        if "simpleio" not in session.info:
            session.info["simpleio"] = _SessionHooks(session)
        if not session.in_transaction():
            session.begin()
        session.info["simpleio"].waiting.setdefault(_innermost(session), []).append(ended)


def _innermost(session: Any) -> Any:
    return session.get_nested_transaction() or session.get_transaction()


class _SessionHooks:
    """SQLAlchemy reports the release of a savepoint as a commit. Its hooks then pass to its parent."""

    def __init__(self, session: Any) -> None:
        self.waiting: dict[object, list[Ended]] = {}  # by transaction or savepoint
        self._committed = None
        listen = sys.modules["sqlalchemy.event"].listen
        listen(session, "after_commit", self._after_commit, insert=True)
        listen(session, "after_transaction_end", self._after_end)

    def _after_commit(self, session: Any) -> None:
        self._committed = _innermost(session)

    def _after_end(self, session: Any, transaction: Any) -> None:
        hooks, committed = self.waiting.pop(transaction, []), transaction is self._committed
        if committed and transaction.nested:
            self.waiting.setdefault(_innermost(session), []).extend(hooks)
            return
        for ended in hooks:
            ended(committed)

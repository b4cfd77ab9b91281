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
    """Each statement given to `execute` returns rows."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def is_postgres(self) -> bool:
        raise NotImplementedError

    def commits_each_statement(self) -> bool:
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
        f"and not an async one; got {type(connection).__name__}"
    )


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_outside_transaction(driver: Any) -> bool:
    """For a connection of psycopg 2 or 3, where the status 0 means idle."""
    return bool(driver.autocommit and driver.info.transaction_status == 0)


def _fetch(cursor: Any, statement: str, parameters: Sequence[Any]) -> Rows:
    with cursor:
        cursor.execute(statement, parameters)
        return list(cursor.fetchall())


class _Psycopg(Caller):
    def is_postgres(self) -> bool:
        return True

    def commits_each_statement(self) -> bool:
        return _is_outside_transaction(self._connection)

    def execute(self, statement: str, parameters: Sequence[Any]) -> Rows:
        psycopg = sys.modules["psycopg"]  # the connection's own cursors may have other placeholders or rows
        cursor = psycopg.Cursor(self._connection, row_factory=psycopg.rows.tuple_row)
        return _fetch(cursor, statement, parameters)


class _Django(Caller):
    def is_postgres(self) -> bool:
        return bool(self._connection.vendor == "postgresql")

    def commits_each_statement(self) -> bool:
        return bool(self._connection.get_autocommit())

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
        return self._connection

    def is_postgres(self) -> bool:
        return bool(self._core().dialect.name == "postgresql")

    def commits_each_statement(self) -> bool:
        return _is_outside_transaction(self._core().connection.driver_connection)

    def execute(self, statement: str, parameters: Sequence[Any]) -> Rows:
        return list(self._core().exec_driver_sql(statement, tuple(parameters)))


class _AlchemySession(_Alchemy):
    def _core(self) -> Any:
        return self._connection.connection()

    def at_end(self, ended: Ended) -> None:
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

"""A SQLite file of ours: owner-only, versioned, safe across forks, with commits that writers share."""

import contextlib
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..errors import Error, StoreError
from . import forks
from .process import PerProcess

T = TypeVar("T")

BUSY = 5.0  # seconds to wait while another process writes
WAL_KEPT = 8 << 20  # bytes to which the write-ahead log shrinks after a burst

_IDENTITY = """
    SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version
"""


@dataclass(frozen=True)
class Format:
    name: str
    application_id: int
    version: int
    schema: tuple[str, ...]


@dataclass(eq=False, slots=True)
class _Job:
    action: Callable[[sqlite3.Connection], Any]
    then: Callable[[Any], Any] | None
    done: bool = False
    result: Any = None
    error: Error | None = None


def connect_private(path: Path) -> sqlite3.Connection:
    """Only SQLite opens a file that exists: our closing it would drop this process's locks on it."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except FileExistsError:
        if path.is_file() and not path.stat().st_size:
            path.chmod(0o600)
    return sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)


def patiently(attempt: Callable[[], T], seconds: float = BUSY) -> T:
    """SQLite's own waiting would block every greenlet, and sleeps too long to get a turn at a busy file."""
    started = time.monotonic()
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            waited = time.monotonic() - started
            if "locked" not in str(error) or waited > seconds:
                raise
            time.sleep(random.uniform(0, 0.0005 if waited < 0.5 else 0.01))


class Database:
    """One connection, opened when it is needed. Every method is thread-safe, and may raise StoreError."""

    def __init__(self, path: Path, format: Format, synced: bool = True) -> None:
        self.path = path
        self._format = format
        self._synced = synced
        self._pid = os.getpid()
        self._connection: sqlite3.Connection | None = None
        self._in_use = threading.RLock()
        self._turn = threading.Condition()
        self._jobs: list[_Job] = []
        self._leader: int | None = None
        with _gate.get():
            _databases.add(self)

    def check(self) -> None:
        """Create the file, or refuse one that is foreign, newer or damaged."""
        with self._in_use, self._translated():
            self._connect(thorough=True).close()

    def read(self, query: str, *values: object) -> list[Any]:
        with self._in_use, self._translated():
            connection = self._connected()
            return patiently(lambda: connection.execute(query, values).fetchall())

    def write(self, action: Callable[[sqlite3.Connection], T], then: Callable[[T], Any] | None = None) -> Any:
        """Run ``action`` once and commit, together with the actions of all the threads that are waiting.

        It may raise a simpleio Error only before it writes. ``then`` gets its result after the commit, in
        the order of the actions, and what it returns takes that result's place. Both run on any thread.
        """
        job, me = _Job(action, then), threading.get_ident()
        if self._leader == me:
            raise self._failure("it was used from a signal handler or finaliser, in the middle of a write")
        try:
            with self._turn:
                self._jobs.append(job)
                while self._leader is not None and not job.done:
                    self._turn.wait()
                if not job.done:
                    self._leader = me
            if not job.done:
                self._lead()
        finally:
            with self._turn:
                if not job.done and job in self._jobs:
                    self._jobs.remove(job)
                if self._leader == me:
                    self._leader = None
                    self._turn.notify_all()
        if job.error is not None:
            raise job.error
        return job.result

    def close(self) -> None:
        with self._in_use:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def _lead(self) -> None:
        if forks.green():
            time.sleep(0)  # nothing below gives other greenlets a turn to join in
        jobs: list[_Job] = []
        finished = 0
        failure: Error | None = None
        try:
            with self._in_use, self._translated():
                self._commit(jobs)
            for job in jobs:
                if job.then is not None and job.error is None:
                    job.result = job.then(job.result)
                finished += 1
        except StoreError as error:
            failure = error
        finally:
            for job in jobs[finished:]:
                job.error = StoreError(str(failure or self._failure("the write was interrupted")))
            for job in jobs:
                job.done = True

    def _commit(self, jobs: list[_Job]) -> None:
        try:
            connection = self._connected()
            patiently(lambda: connection.execute("BEGIN IMMEDIATE"))
        finally:  # on a failure too, so that nobody waits twice for a locked file
            with self._turn:
                jobs += self._jobs
                self._jobs.clear()
        for job in jobs:
            try:
                job.result = job.action(connection)
            except Error as error:
                job.error = error
        connection.execute("COMMIT")

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()  # which rolls back
            if isinstance(error, sqlite3.Error | OSError):
                raise self._failure(getattr(error, "strerror", None) or str(error)) from error
            raise

    def _failure(self, why: str) -> StoreError:
        return StoreError(f"cannot use {self.path} as a simpleio {self._format.name}: {why}")

    def _connected(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = self._connect(thorough=False)
        return self._connection

    def _connect(self, thorough: bool) -> sqlite3.Connection:
        if any(db._connection and db._pid != self._pid and db.path == self.path for db in _all()):
            raise self._failure(
                "it was open when this process was forked without Python's hooks: "
                f"give uWSGI {forks.UWSGI_FORK_OPTIONS}"
            )
        connection = connect_private(self.path)
        try:
            patiently(lambda: self._prepare(connection, thorough))
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: sqlite3.Connection, thorough: bool) -> None:
        run = connection.execute
        connection.rollback()
        new = self._is_new(connection)
        if thorough and (found := run("PRAGMA quick_check(1)").fetchall()[0][0]) != "ok":
            raise self._failure(f"it is damaged: {' '.join(found.split())}")
        run("PRAGMA journal_mode = WAL")
        run(f"PRAGMA synchronous = {'FULL' if self._synced else 'NORMAL'}")
        run(f"PRAGMA fullfsync = {self._synced}")  # on macOS a plain sync stops at the drive's cache
        run(f"PRAGMA journal_size_limit = {WAL_KEPT}")
        if new:
            run("BEGIN IMMEDIATE")
            if self._is_new(connection):
                for statement in self._format.schema:
                    run(statement)
                run(f"PRAGMA application_id = {self._format.application_id}")
                run(f"PRAGMA user_version = {self._format.version}")
            run("COMMIT")

    def _is_new(self, connection: sqlite3.Connection) -> bool:
        [(application, version, tables)] = connection.execute(_IDENTITY).fetchall()
        if not (application or version or tables):
            return True
        if application != self._format.application_id:
            raise self._failure("it is some other database")
        if version != self._format.version:
            raise self._failure(
                f"its format is version {version}; this simpleio reads {self._format.version}"
            )
        return False


# A connection that is open across a fork can lose committed rows, even if the child opens its own. So all
# are closed first, and stay closed until the fork is over.
_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_gate = PerProcess(threading.RLock)
_held = threading.local()


def _all() -> list[Database]:
    while True:
        with contextlib.suppress(RuntimeError):  # another thread added one
            return list(_databases)


def _before_fork() -> None:
    stack = _held.stack = contextlib.ExitStack()
    stack.enter_context(_gate.get())
    for database in _all():
        if database._pid == os.getpid():
            stack.enter_context(database._in_use)
            database.close()


forks.around_fork(before=_before_fork, after_in_parent=lambda: _held.stack.close())

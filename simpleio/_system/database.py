"""A SQLite file of ours: owner-only, versioned, safe across forks, with commits that writers share.

A file in an older format is migrated as it is opened, in one transaction that also sets its version. So it is
wholly in one format or the other, whenever a process is killed, and of several processes only one migrates.
Each transaction checks the version, so a process that is left behind by a migration fails at once.

A commit goes to the write-ahead log, but people copy the file alone. So the log is moved into the file once
writes pause, on closing and at exit. The pause is short because a web server may end without running exit
hooks: uvicorn kills itself with SIGTERM, a tenth of a second after it stops taking requests.
"""

import atexit
import contextlib
import errno
import math
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..errors import Error, StoreError
from . import forks
from .access import Access, needs_migrating
from .disk_space import LOG_KEPT, LOG_PAGES, PLENTY, TIGHT, DiskSpace, empty_log, pages
from .process import PerProcess
from .threads import RETRY_S, Alarm, Condition, join, new_lock

T = TypeVar("T")

BUSY_S = 5.0  # to wait while another process writes
GROUP_BYTES = 1 << 20  # a commit that has added this much takes no more writes
GROUP_STEP = 4  # writes between looks at that
MIGRATION_PAUSE_S = 0.02  # between looks at a file that another process is migrating
CHECKPOINT_PAUSE_S = 0.05  # without a write, after which the log is moved into the file

#: SQLite's result codes. Python 3.10 does not give the code, only the fixed text that SQLite has for it.
_SQLITE_CAUSES = (
    (5, "database is locked", "locked"),
    (6, "database table is locked", "locked"),
    (8, "attempt to write a readonly database", "read-only"),
    (11, "database disk image is malformed", "damaged"),
    (13, "database or disk is full", "full"),
    (26, "file is not a database", "damaged"),
)
_SYSTEM_CAUSES = {errno.ENOSPC: "full", errno.EDQUOT: "full", errno.EROFS: "read-only"}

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
    #: Each leads from its key to this version. It must not commit, as `executescript` does.
    migrations: Mapping[int, Callable[[sqlite3.Connection], None]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class _Write:
    action: Callable[[sqlite3.Connection], Any]
    then: Callable[[Any], Any] | None
    grows: bool | Callable[[Any], bool]
    done: bool = False
    result: Any = None
    error: Error | None = None

    def has_grown(self) -> bool:
        if self.error is not None:
            return False
        return self.grows(self.result) if callable(self.grows) else self.grows


def connect_private(path: Path) -> sqlite3.Connection:
    """Only SQLite opens a file that exists: our closing it would drop this process's locks on it."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except FileExistsError:
        if path.is_file() and not path.stat().st_size:
            path.chmod(0o600)
    return sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)


def _connect_existing(path: Path, read_only: bool) -> sqlite3.Connection:
    """Creates nothing that outlasts the connection.

    SQLite's read-only mode would leave a new log behind, and its other mode would move an old log into the
    file as it closed. So a reader uses the first only if there is a log.
    """
    path.stat()  # SQLite's own error does not say that the file is missing
    mode = "ro" if read_only and Path(f"{path}-wal").exists() else "rw"
    uri = f"{path.as_uri()}?mode={mode}"
    connection = sqlite3.connect(uri, timeout=0, isolation_level=None, check_same_thread=False, uri=True)
    connection.execute(f"PRAGMA query_only = {read_only}")
    return connection


def application_of(path: Path) -> int:
    """The `Format.application_id` of an existing file. Raises StoreError."""
    try:
        with contextlib.closing(_connect_existing(path, read_only=True)) as connection:
            return int(patiently(lambda: connection.execute(_IDENTITY).fetchall())[0][0])
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"cannot read {path}: {_text(error)}", cause_of(error)) from error


def cause_of(error: sqlite3.Error | OSError) -> str:
    """Its `StoreError.cause`."""
    if isinstance(error, OSError):
        return _SYSTEM_CAUSES.get(error.errno or 0, "down")
    found = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the higher bits only refine it
    return next(
        (cause for code, text, cause in _SQLITE_CAUSES if code == found or text == str(error)), "down"
    )


def _text(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _used(connection: sqlite3.Connection) -> int:
    total, unused = pages(connection)
    return total - unused


def patiently(attempt: Callable[[], T], seconds: float = BUSY_S) -> T:
    """SQLite's own waiting would block every greenlet, and sleeps too long to get a turn at a busy file."""
    started = time.monotonic()
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            waited = time.monotonic() - started
            if cause_of(error) != "locked" or waited > seconds:
                raise
            time.sleep(random.uniform(0, 0.0005 if waited < 0.5 else 0.01))


class Database:
    """One connection, opened when it is needed. Every method is thread-safe, and may raise StoreError."""

    def __init__(self, path: Path, format: Format, synced: bool = True, access: Access = Access.OWN) -> None:
        self.path = path
        self._access = access
        self._format = format
        self._synced = synced
        self._space = DiskSpace(path)
        self._pid = os.getpid()
        self._connection: sqlite3.Connection | None = None
        self._in_use = new_lock()
        self._turn = Condition()
        self._writes: list[_Write] = []
        self._leader: int | None = None
        self._checkpoint_at = math.inf  # infinite while the file itself has all our commits
        self._alarm = Alarm("checkpoint", self._checkpoint_if_due)
        with _gate.get():
            _databases.add(self)

    def check(self) -> None:
        """Create or migrate the file, or refuse one that is foreign, newer or damaged."""
        with self._in_use, self._translated():
            self._connect(thorough=True).close()

    def read(self, query: str, *values: object) -> list[Any]:
        return self.look(lambda connection: connection.execute(query, values).fetchall())

    def look(self, action: Callable[[sqlite3.Connection], T]) -> T:
        """Run ``action`` on one snapshot of the file, which keeps no writer waiting."""

        def attempt() -> T:
            connection.execute("BEGIN")
            try:
                self._require_format(connection)
                return action(connection)
            finally:
                connection.rollback()

        with self._in_use, self._translated():
            connection = self._connected()
            return patiently(attempt)

    def write(
        self,
        action: Callable[[sqlite3.Connection], T],
        then: Callable[[T], Any] | None = None,
        grows: bool | Callable[[T], bool] = False,
    ) -> Any:
        """Run ``action`` once and commit, together with the actions of all the threads that are waiting.

        It may raise a simpleio Error only before it writes. ``then`` gets its result after the commit, in
        the order of the actions, and what it returns takes that result's place. Both run on any thread.

        A write that ``grows`` is rolled back and refused when the disk is nearly full, so that the others
        still work. If only the action can tell, pass a function of its result.
        """
        write, me = _Write(action, then, grows), threading.get_ident()
        if self._leader == me:
            raise self._failure("it was used from a signal handler or finaliser, in the middle of a write")
        try:
            with self._turn:
                self._writes.append(write)
                while self._leader is not None and not write.done:
                    self._turn.wait(RETRY_S)  # an interrupted leader may wake nobody
                if not write.done:
                    self._leader = me
            while not write.done:
                self._lead()
        finally:
            if has_led := self._leader == me:
                self._leader = None  # first, because an interrupt can land while the lock is being taken
            with self._turn:
                if not write.done and write in self._writes:
                    self._writes.remove(write)
                if has_led:
                    self._turn.notify_all()
        if write.error is not None:
            raise write.error
        return write.result

    def close(self) -> None:
        """A later use opens it again."""
        with self._in_use:
            self._disconnect()
            alarm, self._alarm = self._alarm, Alarm("checkpoint", self._checkpoint_if_due)
        alarm.stop()
        join([alarm.thread], 1)

    def _disconnect(self) -> None:
        """SQLite itself moves the log only when the last connection of all processes closes."""
        self._checkpoint()
        connection, self._connection, self._checkpoint_at = self._connection, None, math.inf
        if connection is not None:
            connection.close()

    def _checkpoint_if_due(self) -> float:
        with self._in_use:
            if time.monotonic() >= self._checkpoint_at:
                self._checkpoint()
            return self._checkpoint_at

    def _checkpoint(self) -> None:
        """If another connection is in the way, it is due again. If it fails, the log keeps the commits."""
        if self._connection is None or self._checkpoint_at == math.inf:
            return
        self._checkpoint_at = math.inf
        with contextlib.suppress(sqlite3.Error):
            self._connection.rollback()
            [(is_busy, _, _)] = self._connection.execute("PRAGMA wal_checkpoint(FULL)").fetchall()
            if is_busy:
                self._checkpoint_at = time.monotonic() + CHECKPOINT_PAUSE_S

    def _lead(self) -> None:
        if forks.green():
            time.sleep(0)  # nothing below gives other greenlets a turn to join in
        writes: list[_Write] = []
        finished = 0
        failure: StoreError | None = None
        try:
            with self._in_use, self._translated():
                self._commit(writes)
            for write in writes:
                if write.then is not None and write.error is None:
                    write.result = write.then(write.result)
                finished += 1
        except StoreError as error:
            failure = error
        finally:
            for write in writes[finished:]:
                failure = failure or self._failure("the write was interrupted")
                write.error = StoreError(str(failure), failure.cause)
            for write in writes:
                write.done = True

    def _commit(self, writes: list[_Write]) -> None:
        """Moves the writes that share this commit's fate into ``writes``."""
        try:
            connection = self._connected()
            free = self._space.before_write(connection)
            patiently(lambda: connection.execute("BEGIN IMMEDIATE"))
            self._require_format(connection)
        except BaseException:  # they all fail, so that nobody waits twice for a locked file
            self._take(writes, None)
            raise
        self._take(writes, 1 if free < TIGHT else None)  # so that a refusal takes no removal with it
        changes = connection.total_changes
        self._run(connection, writes)
        if free < PLENTY and any(map(_Write.has_grown, writes)) and not self._space.allows_growth(connection):
            connection.execute("ROLLBACK")
            for write in writes:
                write.error = self._failure("its disk is full, or nearly", "full")
        else:
            connection.execute("COMMIT")
            if connection.total_changes != changes:
                self._checkpoint_at = time.monotonic() + CHECKPOINT_PAUSE_S
                with contextlib.suppress(RuntimeError):  # no thread can start, but the commit stands
                    self._alarm.set(self._checkpoint_at)
        self._space.after_write(connection, free)

    def _take(self, writes: list[_Write], most: int | None) -> None:
        with self._turn:
            writes += self._writes[:most]
            del self._writes[:most]

    def _run(self, connection: sqlite3.Connection, writes: list[_Write]) -> None:
        """Writes beyond `GROUP_BYTES` go back to the head of the queue."""
        limit = _used(connection) + GROUP_BYTES if len(writes) > GROUP_STEP else 0
        for count, write in enumerate(writes):
            if count and count % GROUP_STEP == 0 and _used(connection) > limit:
                with self._turn:
                    self._writes[:0] = writes[count:]
                    del writes[count:]
                return
            try:
                write.result = write.action(connection)
            except Error as error:
                write.error = error

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._disconnect()  # which rolls back
            is_full = isinstance(error, sqlite3.OperationalError) and "disk" in str(error)
            if is_full and self._access is not Access.LOOK:
                self._space.lend()  # a quota, say, which the free space does not show
            if isinstance(error, sqlite3.Error | OSError):
                raise self._failure(_text(error), cause_of(error)) from error
            raise

    def _failure(self, why: str, cause: str = "down") -> StoreError:
        return StoreError(f"cannot use {self.path} as a simpleio {self._format.name}: {why}", cause)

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
        if self._access is not Access.LOOK:
            self._space.before_opening()
        if self._access is Access.OWN:
            connection = connect_private(self.path)
        else:
            connection = _connect_existing(self.path, read_only=self._access is Access.LOOK)
        try:
            patiently(lambda: self._prepare(connection, thorough))
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: sqlite3.Connection, thorough: bool) -> None:
        run = connection.execute
        connection.rollback()
        version = self._version(connection)
        if version != self._format.version and self._access is not Access.OWN:
            raise self._failure(needs_migrating(self._format.name) if version else "it is empty")
        if self._access is Access.LOOK:
            return
        if thorough and (found := run("PRAGMA quick_check(1)").fetchall()[0][0]) != "ok":
            raise self._failure(f"it is damaged: {' '.join(found.split())}", "damaged")
        run("PRAGMA journal_mode = WAL")
        run(f"PRAGMA synchronous = {'FULL' if self._synced else 'NORMAL'}")
        run(f"PRAGMA fullfsync = {self._synced}")  # on macOS a plain sync stops at the drive's cache
        run(f"PRAGMA journal_size_limit = {LOG_KEPT}")
        run(f"PRAGMA wal_autocheckpoint = {LOG_PAGES}")
        run("PRAGMA secure_delete = FAST")  # some builds would write all that is deleted to the log, as zeros
        while version != self._format.version:
            try:
                run("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                if cause_of(error) != "locked" or not version:
                    raise
                time.sleep(MIGRATION_PAUSE_S)  # with no limit, for a migration takes as long as it takes
            else:
                self._bring_up_to_date(connection)
                run("COMMIT")
                if version:
                    empty_log(connection)
            version = patiently(lambda: self._version(connection))

    def _bring_up_to_date(self, connection: sqlite3.Connection) -> None:
        version = self._version(connection)  # another process may have got there first
        if version == self._format.version:
            return
        if version:
            self._format.migrations[version](connection)
        else:
            for statement in self._format.schema:
                connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {self._format.application_id}")
        connection.execute(f"PRAGMA user_version = {self._format.version}")

    def _require_format(self, connection: sqlite3.Connection) -> None:
        """Another program may have migrated or restored the file since it was opened."""
        [(version,)] = connection.execute("PRAGMA user_version").fetchall()
        if version != self._format.version:
            raise self._other_format(version)

    def _other_format(self, version: int) -> StoreError:
        return self._failure(f"its format is version {version}; this simpleio reads {self._format.version}")

    def _version(self, connection: sqlite3.Connection) -> int:
        """0 for a new file."""
        [(application, version, tables)] = connection.execute(_IDENTITY).fetchall()
        if not (application or version or tables):
            return 0
        if application != self._format.application_id:
            raise self._failure("it is some other database")
        if version != self._format.version and version not in self._format.migrations:
            raise self._other_format(version)
        return int(version)


# A connection that is open across a fork can lose committed rows, even if the child opens its own. So all
# are closed first, and stay closed until the fork is over.
_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_gate = PerProcess(new_lock)
_held = threading.local()


def _all() -> list[Database]:
    while True:
        with contextlib.suppress(RuntimeError):  # another thread added one
            return list(_databases)


def _ours() -> list[Database]:
    return [database for database in _all() if database._pid == os.getpid()]


def _before_fork() -> None:
    stack = _held.stack = contextlib.ExitStack()
    stack.enter_context(_gate.get())
    for database in _ours():
        stack.enter_context(database._in_use)
        database._disconnect()


@atexit.register
def _close_all() -> None:
    for database in _ours():
        database.close()


forks.around_fork(before=_before_fork, after_in_parent=lambda: _held.stack.close())

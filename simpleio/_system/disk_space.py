"""Keeps enough of a disk for a SQLite file to be emptied.

SQLite needs space even to delete: a change goes to the write-ahead log, and from there to the file. So on a
full disk, messages that were all confirmed could never be removed. A reserve file holds that space against
other programs. It is lent to each write while the disk is nearly full, and taken back afterwards. A write
that adds data is refused if it would leave too little for the reserve.
"""

import contextlib
import os
import shutil
import sqlite3
import time
from pathlib import Path

RESERVE = 4 << 20  # bytes: enough to empty the log into the file, and then for the largest removal
LOG_PAGES = 256  # the log is emptied into the file when it has this many
LOG_KEPT = 5 << 18  # bytes to which it shrinks after a burst
SPARE = 1 << 18  # bytes left for what a removal itself adds, and for opening the file
TIGHT = 32 << 20  # with less free than this, each write is committed alone
PLENTY = 1 << 30  # with more, nothing is checked for `TRUSTED_S`
TRUSTED_S = 1.0


def pages(connection: sqlite3.Connection) -> tuple[int, int]:
    """The bytes of all the file's pages, and of those that are unused, as this transaction sees them."""
    size, count, unused = (
        connection.execute(f"PRAGMA {name}").fetchall()[0][0]
        for name in ("page_size", "page_count", "freelist_count")
    )
    return size * count, size * unused


def empty_log(connection: sqlite3.Connection) -> None:
    """If another connection is in the way, or there is no space, a later call does it."""
    with contextlib.suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


class DiskSpace:
    """For one thread at a time. Processes share the reserve with no lock: a race can only fail one write."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reserve = Path(f"{path}-reserve")
        self._log = Path(f"{path}-wal")
        self._plenty_until = 0.0

    def _free(self) -> int:
        usage = shutil.disk_usage(self._path.parent)
        return usage.free if usage.total else PLENTY  # some file systems do not say

    def before_opening(self) -> None:
        if self._free() < SPARE:
            self.lend()

    def before_write(self, connection: sqlite3.Connection) -> int:
        """Returns the bytes that are free, or `PLENTY`."""
        if time.monotonic() < self._plenty_until:
            return PLENTY
        free = self._free()
        if free < RESERVE:
            self.lend()
            empty_log(connection)
        return free

    def allows_growth(self, connection: sqlite3.Connection) -> bool:
        """Whether the open transaction, which adds data, may be committed."""
        total, unused = pages(connection)
        growth = total - _size(self._path)
        if growth <= 0 and unused >= SPARE:  # the file never shrinks, so this is where drained space is
            return True
        return self._free() + _size(self._reserve) - max(growth, 0) >= RESERVE + SPARE

    def after_write(self, connection: sqlite3.Connection, free: int) -> None:
        """``free`` is what `before_write` returned."""
        now = time.monotonic()
        if now < self._plenty_until:
            return
        if free >= PLENTY:
            self._plenty_until = now + TRUSTED_S
        with contextlib.suppress(OSError):  # the write stands, and the next one tries again
            if free < RESERVE or (free < TIGHT and _size(self._log) > LOG_KEPT):
                empty_log(connection)
            self._take_back()

    def lend(self) -> None:
        self._plenty_until = 0.0
        with contextlib.suppress(OSError):
            os.truncate(self._reserve, 0)

    def _take_back(self) -> None:
        held = _size(self._reserve)
        if held >= RESERVE or (more := min(RESERVE - held, self._free() - SPARE)) <= 0:
            return
        with open(os.open(self._reserve, os.O_CREAT | os.O_WRONLY, 0o600), "wb") as file:
            if hasattr(os, "posix_fallocate"):
                with contextlib.suppress(OSError):
                    return os.posix_fallocate(file.fileno(), held, more)
            file.seek(held)
            file.write(os.urandom(more))  # zeros might be compressed to nothing

"""Locks that Ctrl-C cannot leak, and the inside of ``threading.Condition``: its lock, and who has it."""

import _thread
import sys
import threading
from operator import attrgetter


class _GuardedLock(_thread.RLock):  # type: ignore[misc]
    """CPython 3.14 can run a signal handler between a C ``__enter__`` and the block, and skip ``__exit__``.

    It runs none on the way back from a Python one. See https://github.com/python/cpython/issues/148874.
    """

    __slots__ = ()

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            try:  # noqa: SIM105 (a second interrupt could land in `suppress`, before the release)
                self.release()
            except RuntimeError:  # it was still waiting for another thread, so it has nothing to release
                pass
            raise


def new_lock() -> "threading.RLock":
    """A reentrant lock, for any ``with`` that a client's caller can reach."""
    lock = threading.RLock()
    if sys.version_info >= (3, 14) and type(lock) is _GuardedLock.__base__:  # gevent's must stay its own
        return _GuardedLock()
    return lock


class Condition(threading.Condition):
    """One whose lock an interrupt can neither leak nor lose. Use `notify_all`, which may be repeated.

    The standard one enters and leaves ``with`` through Python code, which Ctrl-C can cut short.
    """

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))

    def __init__(self, lock: "threading.RLock | None" = None) -> None:
        super().__init__(new_lock() if lock is None else lock)

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()
            raise

"""The inside of ``threading.Condition``: its lock, and whether this thread has it."""

import threading
from operator import attrgetter


class Condition(threading.Condition):
    """One whose lock an interrupt can neither leak nor lose. Use `notify_all`, which may be repeated.

    The standard one enters and leaves ``with`` through Python code, which Ctrl-C can cut short.
    """

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()
            raise

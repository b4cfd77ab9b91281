"""The first step of Python's exit, which has no public hook.

When the main thread ends, Python shuts down the executors of ``concurrent.futures``, waits for other threads,
and only then calls ``atexit``. The executors use a private hook of ``threading``, whose functions run in the
reverse of the order in which they were added.
"""

import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any


def _executors() -> tuple[Any, Any]:
    """Importing them adds their functions to the hook."""
    return import_module("concurrent.futures.thread"), import_module("concurrent.futures.process")


def before_executors_stop(function: Callable[[], None]) -> None:
    """Have it called when the main thread ends. Raises RuntimeError if that has happened already."""
    _executors()
    threading._register_atexit(function)  # type: ignore[attr-defined]


def after_all_threads(function: Callable[[], None]) -> None:
    """Have it called once all other threads have ended, the main one too, and make Python wait for it."""

    def outlast_them() -> None:
        while threading.main_thread().is_alive() or other_threads():
            time.sleep(0.05)  # a thread's own `join` may do more than wait
        function()

    waiter = threading.Thread(target=outlast_them, name="simpleio-exit", daemon=False)
    waiter.start()
    # Python has noted by now that it must wait. Any other thread that waits for all must pass over this one.
    waiter._daemonic = True  # type: ignore[attr-defined]


def other_threads() -> set[threading.Thread]:
    """Those that Python waits for, besides this one."""
    # gevent leaves some on the list. It is read again, since one may have started another as it ended.
    ended = {thread for thread in threading.enumerate() if thread.ident and not thread.is_alive()}
    waited_for = {thread for thread in threading.enumerate() if not thread.daemon}
    return waited_for - ended - {threading.current_thread(), threading.main_thread()}


def executor_threads() -> set[threading.Thread]:
    """Python waits for these at its exit, but also tells them to end."""
    on_threads, on_processes = _executors()
    return {*on_threads._threads_queues, *on_processes._threads_wakeups}

"""The first step of Python's exit, which has no public hook.

When the main thread ends, Python shuts down the executors of ``concurrent.futures``, waits for other threads,
and only then calls ``atexit``. The executors use a private hook of ``threading``, whose functions run in the
reverse of the order in which they were added.
"""

import threading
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


def wait_for_threads() -> None:
    """Take that step now, on the main thread. Python then skips it."""
    threading._shutdown()  # type: ignore[attr-defined]


def other_threads() -> set[threading.Thread]:
    """Those that Python waits for, besides this one."""
    waited_for = {thread for thread in threading.enumerate() if not thread.daemon}
    return waited_for - {threading.current_thread(), threading.main_thread()}


def executor_threads() -> set[threading.Thread]:
    """Python waits for these at its exit, but also tells them to end."""
    on_threads, on_processes = _executors()
    return {*on_threads._threads_queues, *on_processes._threads_wakeups}

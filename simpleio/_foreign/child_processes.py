"""What multiprocessing, and billiard, which is Celery's fork of it, do not document about their children.

They are looked up, not imported: one that is not loaded does not run us.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType

from . import interpreter_exit


def at_child_exit(owner: object, function: Callable[[], None]) -> None:
    """Have it called once a child's own threads have ended. ``owner`` must stay alive.

    A child skips ``atexit``, and forgets the finalisers of its own imports. Before Python 3.13 it may run its
    finalisers first and wait for its threads afterwards, so such a thread can come too late to add one.
    """
    if (util := sys.modules.get("multiprocessing.util")) is None:
        return

    def finalise() -> None:
        if interpreter_exit.other_threads():
            interpreter_exit.after_all_threads(function)
        else:
            function()

    def add_finaliser(_: object) -> None:
        util.Finalize(None, finalise, exitpriority=-100)

    util.register_after_fork(owner, add_finaliser)
    if util.process.parent_process() is not None:
        add_finaliser(owner)
        if util.is_exiting() and threading.current_thread() is not threading.main_thread():
            interpreter_exit.after_all_threads(function)


def is_pool_worker() -> bool:
    if (process := sys.modules.get("multiprocessing.process")) is None:
        return False
    current = process.current_process()
    # While a worker that was not forked imports the main module, it has its name but is not yet a daemon.
    return bool(current.daemon) or "PoolWorker-" in current.name


def starts_a_child(frame: FrameType) -> bool:
    """Whether a child began in this frame. The stack beyond it is left from the parent."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("multiprocessing", "billiard") and frame.f_code.co_name == "_bootstrap"

"""What multiprocessing, and billiard, which is Celery's fork of it, do not document about their children.

They are looked up, not imported: one that is not loaded does not run us.
"""

import sys
from collections.abc import Callable
from types import FrameType


def at_child_exit(owner: object, function: Callable[[], None]) -> None:
    """A child skips ``atexit``, and forgets the finalisers of its own imports. ``owner`` must stay alive."""
    if (util := sys.modules.get("multiprocessing.util")) is None:
        return

    def add_finaliser(_: object) -> None:
        util.Finalize(None, function, exitpriority=-100)

    util.register_after_fork(owner, add_finaliser)
    if util.process.parent_process() is not None:
        add_finaliser(owner)


def is_ending() -> bool:
    """Whether it is too late for `at_child_exit`. Before Python 3.13 a child's threads may still run then."""
    if (util := sys.modules.get("multiprocessing.util")) is None:
        return False
    return util.process.parent_process() is not None and bool(util.is_exiting())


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

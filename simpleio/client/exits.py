"""The ways in which a process can end, and a last call before each of them.

`send` only queues, so a process that ends takes its queue with it. ``atexit`` covers a normal exit and no
other: a child of multiprocessing skips it, Celery's pool calls ``os._exit``, and SIGTERM, which is also how
``with Pool()`` ends its workers, kills on the spot.

The invariant: in a process that has called `watch`, the functions given to `at_end` run before it ends in any
of these ways, and it still ends as it would have. SIGTERM is caught only while nobody else handles it, and
the process dies of it within ``SIGTERM_FLUSH_S + SIGTERM_GRACE_S``, whatever those functions are waiting for.

Our ``atexit`` function runs late, so that the program's own can still send. By then Python has shut its
executors down, and has removed temporary folders. `watch_the_program` adds an earlier call, for jobs.

This module knows nothing of clients. Its interface is `at_end`, `watch`, `watch_the_program`,
`catch_sigterm` and `release_sigterm`.
"""

import _thread
import atexit
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from enum import Enum
from functools import cache
from types import FrameType
from typing import Any, NoReturn

from .._foreign import child_processes, interpreter_exit
from .._system import forks
from .._system.process import PerProcess
from .._system.threads import join, spawn

log = logging.getLogger("simpleio")

SIGTERM_FLUSH_S = 5.0  # that the functions may take after SIGTERM
SIGTERM_GRACE_S = 1.0  # after that, for them to log what is left

_LOCK_HOLDERS = {"simpleio", "concurrent", "logging", "threading"}  # packages whose locks a flush needs


class Ending(Enum):
    TARGET = "target"  # a child's has returned, but other threads go on, and may never be waited for
    PROGRAM = "program"  # its own threads have ended, and no exit function has run yet
    EXIT = "exit"
    SIGTERM = "SIGTERM"


_functions: list[Callable[[Ending], None]] = []


def at_end(function: Callable[[Ending], None]) -> None:
    """Have ``function`` called as this process ends, or one forked from it.

    It may be called more than once, on any thread, and on two at a time.
    """
    _functions.append(function)


def watch() -> None:
    """Hook into whatever runs this process. Call it in each process that has something to lose."""
    _hooks.get()


@cache
def watch_the_program() -> None:
    """Add `Ending.PROGRAM`, in this process and those that are forked from it."""
    with contextlib.suppress(RuntimeError):  # the main thread has ended already
        interpreter_exit.before_executors_stop(_main_thread_ended)


def catch_sigterm() -> None:
    """Catch SIGTERM, unless it is handled or ignored already. Python lets only the main thread do so."""
    if not _sigterm_is_free():
        return
    try:
        forks.handle_sigterm(_on_sigterm)
    except ValueError:
        if child_processes.is_pool_worker():
            log.warning(
                "A client was first used off the main thread of a daemonic process, so it cannot flush when "
                "the parent ends it (as `with Pool()` does): call client.connect() on the main thread first"
            )
    else:
        if child_processes.is_pool_worker() and not forks.green():
            _hooks.get().overhear_signals()


def release_sigterm() -> None:
    """Undo `catch_sigterm`, if this is the main thread and the handler is still ours."""
    if _sigterm_is_ours():
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _Hooks:
    """Those of one process. Libraries are looked up, not imported: one that is not loaded does not run us."""

    def __init__(self) -> None:
        self.terminating = threading.Lock()  # taken at SIGTERM, and never released
        self._overhearing = False
        child_processes.at_child_exit(self, _target_returned)
        if child_processes.is_ending() and threading.current_thread() is not threading.main_thread():
            interpreter_exit.after_all_threads(_exit)
        if (celery := sys.modules.get("celery.signals")) is not None:
            # Move behind the program's own receivers, so that they can still send.
            celery.worker_process_shutdown.disconnect(_on_celery_shutdown)
            celery.worker_process_shutdown.connect(_on_celery_shutdown)

    def overhear_signals(self) -> None:
        """Hear of SIGTERM on a thread too, in case the main thread never runs the handler.

        Python misses a signal that comes just before the main thread blocks. A pool sends only one, to a
        worker that blocks for good, and then waits for it. Other processes keep their wakeup descriptor,
        which event loops want.
        """
        if self._overhearing:
            return
        self._overhearing = True
        source, sink = os.pipe()
        os.set_blocking(sink, False)
        if (taken := signal.set_wakeup_fd(sink, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)
            os.close(source)
            os.close(sink)
            return

        def listen() -> None:
            while numbers := os.read(source, 64):
                if signal.SIGTERM in numbers and _sigterm_is_ours():
                    _begin_termination()

        def stop_in_child() -> None:
            if (current := signal.set_wakeup_fd(-1)) != sink:
                signal.set_wakeup_fd(current)

        forks.around_fork(after_in_child=stop_in_child)
        threading.Thread(target=listen, name="simpleio-signals", daemon=True).start()


# Exits


def _run(ending: Ending) -> None:
    for function in _functions:
        function(ending)


def _exit(ending: Ending = Ending.EXIT) -> None:
    if (hooks := _hooks.peek()) is not None:
        if not hooks.terminating.locked():
            _run(ending)
        if hooks.terminating.locked():
            _await_death()


def _main_thread_ended() -> None:
    if interpreter_exit.other_threads() - interpreter_exit.executor_threads():  # the program goes on in those
        atexit.register(_exit, Ending.PROGRAM)  # the last to be added is the first to run
    else:
        with contextlib.suppress(KeyboardInterrupt):  # or Python would wait for executors it never stops
            _exit(Ending.PROGRAM)


def _target_returned() -> None:
    if interpreter_exit.other_threads():
        interpreter_exit.after_all_threads(_exit)
        _exit(Ending.TARGET)
    else:
        _exit()


def _on_celery_shutdown(**_: object) -> None:
    _exit()


# SIGTERM


def _sigterm_is_ours() -> bool:
    return signal.getsignal(signal.SIGTERM) is _on_sigterm


def _sigterm_is_free() -> bool:
    """`signal.getsignal` does not know of a handler that C code has set, so the system is asked too."""
    if os.name != "posix" or forks.uwsgi() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return False
    try:
        import ctypes

        ask = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    except (ImportError, AttributeError):
        return True
    return ask(signal.SIGTERM) is None


def _on_sigterm(_: int, frame: FrameType | None) -> None:
    if not _sigterm_is_ours():
        return  # the program's handler calls the one that it replaced, and decides for itself what follows
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one kills at once
    _begin_termination()
    _halt_program(frame)


def _begin_termination() -> None:
    if _hooks.get().terminating.acquire(blocking=False):
        try:
            # Starting a Thread waits for locks that the interrupted code may hold.
            _thread.start_new_thread(_flush_and_die, ())
        except RuntimeError:
            _die()


def _flush_and_die() -> None:
    try:
        join([spawn("sigterm", lambda: _run(Ending.SIGTERM))], SIGTERM_FLUSH_S + SIGTERM_GRACE_S)
    finally:
        _die()


def _die() -> NoReturn:
    if not _sigterm_is_ours():
        os.kill(os.getpid(), signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # a container's first process cannot be killed by its own signal


def _halt_program(interrupted: FrameType | None) -> None:
    """Stop the main thread for good, since the program expects to be dead by now.

    Stopped inside `send` or a log call, it would keep a lock that the flush needs. So there it runs on until
    that call returns, which a profile function is told of at no cost to any other call.
    """
    program = _main_greenlet()
    if program is not None and program.gr_frame is not None:
        interrupted = program.gr_frame  # it is suspended, and is halted when it next runs
    call = _outermost_lock_holder(interrupted)

    def may_halt(frame: FrameType | None, event: str) -> bool:
        if call is not None:
            return frame is call and event == "return"
        return program is None or program is sys.modules["gevent"].getcurrent()

    def halt(frame: FrameType | None, event: str, _: object) -> None:
        if may_halt(frame, event):
            _await_death()

    halt(interrupted, "signal", None)
    sys.setprofile(halt)


def _main_greenlet() -> Any:
    """Under gevent a handler runs in any greenlet, often the event loop's, which has to run the flush."""
    return sys.modules["gevent"].get_hub().parent if forks.green() else None


def _outermost_lock_holder(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame is not None and not child_processes.starts_a_child(frame):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _LOCK_HOLDERS:
            found = frame
        frame = frame.f_back
    return found


def _await_death() -> NoReturn:
    try:
        time.sleep(SIGTERM_FLUSH_S + 2 * SIGTERM_GRACE_S)
    finally:  # Ctrl-C cuts the flush short
        _die()


_hooks = PerProcess(_Hooks)
forks.last_words.append(_exit)
atexit.register(_exit)  # now, so that the program's own exit functions run first and can still send

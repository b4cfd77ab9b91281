"""What a forked child inherits from us, and hosts that fork or run threads in their own way.

A fork copies our threads' state, our sockets and our SIGTERM handler. They are the parent's, and the
invariant is that a child neither uses nor holds any of them. Otherwise it would do the parent's work twice,
keep its address taken and its peers waiting after the parent has died, and be slow to die itself.

uWSGI forks from C and, unless it is told to, runs none of Python's hooks. Nothing can be put right in its
children then, so we start no thread before its fork if we can help it, and name the option if we cannot.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any, NoReturn

log = logging.getLogger("simpleio")

UWSGI_FORK_OPTIONS = "--lazy-apps or --py-call-uwsgi-fork-hooks"

#: Called when a child ends that was forked on one of our threads, and so has no main thread to run `atexit`.
last_words: list[Callable[[], None]] = []

#: How many forks lie behind this process, as far as Python made them. A loop that runs users' code compares
#: it after each call, to learn that the code has forked: `os.getpid` would add a tenth to a small message.
generation = 0

_greenlets: set[Any] = set()
_inherited: set[Any] = set()  # those that a fork has copied, and that have yet to end
_forker: list[Any] = []  # the greenlet that is ending the inherited ones
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
_sigterm_handlers: set[object] = set()
_deferring_sigterm: set[int] = set()  # threads that have blocked it for the length of a fork
_warned: set[int] = set()  # processes


def green() -> bool:
    """Whether gevent has turned threads into greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def unpatched(module: str, name: str) -> Any:
    """A name of the standard library, as it was before gevent."""
    if green():
        return sys.modules["gevent.monkey"].get_original(module, name)
    return getattr(import_module(module), name)


def in_this_process(target: Callable[[], object]) -> None:
    """Run a thread's work. In a forked child it has to return, or raise, when it finds itself there."""
    pid, failure = os.getpid(), None
    greenlet = sys.modules["gevent"].getcurrent() if green() else None
    _greenlets.add(greenlet)
    try:
        warn_if_threads_are_unsafe()
        target()
    except BaseException as error:
        if os.getpid() == pid:
            raise
        failure = error
    finally:
        _greenlets.discard(greenlet)
    if greenlet in _inherited:
        _inherited.discard(greenlet)
        # For good: `threading` has forgotten this thread.
        (_forker[0] if _forker else sys.modules["gevent"].get_hub()).switch()
    elif os.getpid() != pid:
        _end_child(failure)


def _end_child(failure: BaseException | None) -> NoReturn:
    status = failure.code if isinstance(failure, SystemExit) else failure
    try:
        if isinstance(status, BaseException):
            traceback.print_exception(status)
        for function in last_words:
            function()
        with contextlib.suppress(Exception):
            sys.stdout.flush()
    finally:
        os._exit(status if isinstance(status, int) else int(status is not None))


def _end_inherited_greenlets() -> None:
    """A fork ends other threads, but not greenlets. Ours would read from the parent's connections.

    They end here and now: the event loop may already have picked one of them to run next.
    """
    if green():
        gevent = sys.modules["gevent"]
        _inherited.update(_greenlets - {None, gevent.getcurrent()})  # all first: one may let another run
        for greenlet in filter(_inherited.__contains__, list(_inherited)):
            _forker[:] = [gevent.getcurrent()]
            way_back = gevent.get_hub().loop.run_callback(_forker[0].switch)  # if it blocks on its way out
            try:
                greenlet.throw()
            finally:
                way_back.stop()
                _forker.clear()


def _count_fork() -> None:
    global generation
    generation += 1


def around_fork(**hooks: Callable[[], object]) -> None:
    """``os.register_at_fork``, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


# Sockets


def keep_from_children(connection: object) -> None:
    """Have every forked child let go of this socket. In the child it is then connected to nothing."""
    if isinstance(connection, socket.socket):  # not a wrapper, such as TLS within TLS, nor a test's stand-in
        _sockets.add(connection)


def _drop_inherited_sockets() -> None:
    """They are replaced, not closed: their owners still have the numbers, which another file could get."""
    if numbers := {connection.fileno() for connection in _sockets} - {-1}:
        with socket.socket(socket.AF_UNIX) as unconnected:
            for number in numbers:
                os.dup2(unconnected.fileno(), number, inheritable=False)
    _sockets.clear()


# SIGTERM


def handle_sigterm(handler: Callable[[int, FrameType | None], object]) -> Any:
    """``signal.signal`` for SIGTERM in this process only: a forked child starts with the default."""
    _sigterm_handlers.add(handler)
    return signal.signal(signal.SIGTERM, handler)


def _handling_sigterm() -> bool:
    current = signal.getsignal(signal.SIGTERM)
    return any(current is handler for handler in list(_sigterm_handlers))


def _defer_sigterm() -> None:
    """Python discards signals that a new child has caught, so ``start(); terminate()`` would not end it."""
    if _handling_sigterm() and signal.SIGTERM not in signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM]
    ):
        _deferring_sigterm.add(threading.get_ident())


def _resume_sigterm() -> None:
    if threading.get_ident() in _deferring_sigterm:
        _deferring_sigterm.discard(threading.get_ident())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _restore_sigterm() -> None:
    if _handling_sigterm():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _resume_sigterm()
    _deferring_sigterm.clear()


# uWSGI


def uwsgi() -> Any:
    """uWSGI's module, if this is one of its processes, or None."""
    module = sys.modules.get("uwsgi")
    if module is None and "uwsgi" in sys.builtin_module_names:
        module = __import__("uwsgi")
    return module if hasattr(module, "worker_id") else None


def will_fork_unsafely() -> bool:
    """Whether uWSGI is yet to fork its workers from this process, without Python's hooks.

    A worker that is forked while another thread holds the interpreter's lock hangs for good.
    """
    host = uwsgi()
    if host is None or host.worker_id() != 0:
        return False
    will_fork = host.masterpid() == os.getpid() if host.masterpid() else host.numproc > 1
    return bool(will_fork) and not _is_on(host.opt.get("py-call-uwsgi-fork-hooks", False))


def _is_on(option: object) -> bool:
    if isinstance(option, list):  # it was given more than once
        return _is_on(option[-1])
    return (
        option.lower() not in (b"false", b"off", b"no", b"0") if isinstance(option, bytes) else bool(option)
    )


def warn_if_threads_are_unsafe() -> None:
    """Name the option that uWSGI needs for our threads, once in each process. Call it with no lock held.

    It does not raise, because a program that waits for each reply, or closes before the fork, works anyway.
    """
    host = uwsgi()
    if host is None or os.getpid() in _warned:
        return
    problems = []
    if not getattr(host, "has_threads", True):
        problems.append(
            "uWSGI stops threads between requests, so messages will wait: give it --enable-threads"
        )
    if will_fork_unsafely():
        problems.append(
            "simpleio is starting threads before uWSGI forks, so workers may hang: "
            f"give uWSGI {UWSGI_FORK_OPTIONS}"
        )
    for problem in problems:
        _warned.add(os.getpid())
        log.error(problem)


around_fork(after_in_child=_count_fork)
around_fork(before=_defer_sigterm, after_in_parent=_resume_sigterm, after_in_child=_restore_sigterm)
around_fork(after_in_child=_drop_inherited_sockets)  # before greenlets end, and shut sockets down as they go
around_fork(after_in_child=_end_inherited_greenlets)

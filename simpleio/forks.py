"""What becomes of our threads in a forked child. They are the parent's, and must not do its work twice."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

#: Called when a child ends that was forked on one of our threads, and so has no main thread to run `atexit`.
last_words: list[Callable[[], None]] = []

_greenlets: set[Any] = set()
_forker: list[Any] = []  # the greenlet that is ending the inherited ones


def green() -> bool:
    """Whether gevent has turned threads into greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def in_this_process(target: Callable[[], object]) -> None:
    """Run a thread's work. In a forked child it has to return, or raise, when it finds itself there."""
    pid, failure = os.getpid(), None
    greenlet = sys.modules["gevent"].getcurrent() if green() else None
    _greenlets.add(greenlet)
    try:
        target()
    except BaseException as error:
        if os.getpid() == pid:
            raise
        failure = error
    finally:
        inherited = greenlet is not None and greenlet not in _greenlets
        _greenlets.discard(greenlet)
    if inherited:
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
        for greenlet in _greenlets - {None, gevent.getcurrent()}:
            _greenlets.discard(greenlet)
            _forker[:] = [gevent.getcurrent()]
            way_back = gevent.get_hub().loop.run_callback(_forker[0].switch)  # if it blocks on its way out
            try:
                greenlet.throw()
            finally:
                way_back.stop()
                _forker.clear()


def around_fork(**hooks: Callable[[], object]) -> None:
    """``os.register_at_fork``, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


around_fork(after_in_child=_end_inherited_greenlets)

"""What the web server that hosts us can spare.

A held poll occupies one of the host's threads. If polls took them all, the site would freeze, so some are
always left free. WSGI does not say how many there are, and its ``multiprocess`` flag is always true under
some adapters. So both are read from the servers that we know, whose objects stand in the call stack. Where
nothing can be learned, the answer is the careful one.
"""

import contextlib
import math
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from .._system import forks
from .._system.process import PerProcess

MAX_HELD_KEY = "simpleio.max_held"  # in the environ of a server that starts threads as they are needed
HELD_ON_THREADS = 1000
HELD_ON_GREENLETS = 10_000
HELD_SHARE = 0.75  # of the requests that a process can run at once
FEWEST_THREADS = 2  # in a server that says only that it has several

_ALWAYS_CLAIM_MULTIPROCESS = ("a2wsgi", "asgiref", "django.test", "starlette", "uvicorn")
_THREAD_STARTERS = ("threading", "gevent.thread", "gevent.threading")
_SERVERS_WITH_WORKERS = ("gunicorn", "hypercorn", "uvicorn")


def max_held(environ: Mapping[str, Any], chosen: int | None, held_elsewhere: int) -> int:
    """How many polls one `Server` may hold. Even a ``chosen`` number leaves one thread to the site."""
    most = HELD_ON_GREENLETS if forks.green() else HELD_ON_THREADS
    if MAX_HELD_KEY in environ:
        return most if chosen is None else chosen
    capacity = _capacity(environ)
    if capacity is None and chosen is not None:
        return chosen
    available = max(1, (capacity or FEWEST_THREADS) - held_elsewhere)
    if chosen is not None:
        return int(min(chosen, available - 1))
    return int(min(most, available * HELD_SHARE))


def _capacity(environ: Mapping[str, Any]) -> float | None:
    """How many requests this process can run at once, if that can be learned."""
    threaded = environ.get("wsgi.multithread")
    if "uwsgi.version" in environ:  # its cores are threads, or else coroutines, which only gevent switches
        return int(sys.modules["uwsgi"].cores) if threaded or forks.green() else 1
    module, frame = _outermost(sys._getframe())
    if module.startswith("gevent.") and forks.green():
        return _setting(sys._getframe(), "worker_connections") or math.inf
    if not threaded:
        return 1
    if "waitress.client_disconnected" in environ:
        settings = environ["waitress.client_disconnected"].__self__.adj
        return int(min(settings.threads, settings.connection_limit))
    if "wsgi.version" not in environ:  # Django under ASGI, where each request has a thread of its own
        return math.inf
    if module == "socketserver":  # the development servers, likewise
        return math.inf
    if module == "concurrent.futures.thread":  # gunicorn's gthread worker, a2wsgi and asgiref
        pool = frame.f_locals.get("executor_reference", lambda: None)()
        return getattr(pool, "_max_workers", None)
    return None


@contextlib.contextmanager
def limited_stalls(environ: Mapping[str, Any], seconds: float) -> Iterator[None]:
    """Have a write fail once the client has taken nothing for this long. Only Linux has the option.

    gunicorn and Werkzeug would block a thread for as long as TCP retries, which is a quarter of an hour,
    and each time that the client came back on a dying path it would cost another. The limit is lifted
    afterwards, because the connection may go on to carry the site's own downloads.
    """
    connection: Any = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    before = _swap_stall_limit(connection, int(min(seconds, 86_400) * 1000))
    try:
        yield
    finally:
        _swap_stall_limit(connection, before)


def _swap_stall_limit(connection: Any, milliseconds: int) -> int:
    """Returns the earlier one. Does nothing where there is no TCP socket, or it is closed."""
    with contextlib.suppress(AttributeError, OSError):
        option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
        before: int = connection.getsockopt(*option)
        connection.setsockopt(*option, milliseconds)
        return before
    return 0


def has_several_workers(environ: Mapping[str, Any]) -> bool:
    if not environ.get("wsgi.multiprocess"):
        return False
    adapted = any(module.startswith(_ALWAYS_CLAIM_MULTIPROCESS) for module, _ in _stack(sys._getframe()))
    return worker_count() > 1 if adapted else True


def worker_count() -> int:
    """The number of workers that the server in this process's main thread was started with."""
    return _worker_count.get()


def _count_workers() -> int:
    return _setting(sys._current_frames().get(threading.main_thread().ident or 0), "workers") or 1


_worker_count = PerProcess(_count_workers)


def _setting(frame: FrameType | None, name: str) -> int | None:
    """The outermost server's setting: a uvicorn inside a gunicorn worker believes that it is alone."""
    found = None
    for module, each in _stack(frame):
        if module.startswith(_SERVERS_WITH_WORKERS):
            names = each.f_locals
            settings = names.get("config") or getattr(names.get("self"), "cfg", None)
            if isinstance(value := getattr(settings, name, None), int):
                found = value
    return found


def _outermost(frame: FrameType) -> tuple[str, FrameType]:
    """The module's name and the frame of what this thread was started to run."""
    frames = [frame]
    while (caller := frames[-1].f_back) is not None:
        frames.append(caller)
    while (module := frames[-1].f_globals.get("__name__", "")) in _THREAD_STARTERS:
        frames.pop()
    return module, frames[-1]


def _stack(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    """Each frame with its module's name, from the innermost outward."""
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back

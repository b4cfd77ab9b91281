"""What the web server that hosts us can spare.

A held poll occupies one of the host's threads. If polls took them all, the site would freeze, so some are
always left free. WSGI does not say how many there are, and its ``multiprocess`` flag is always true under
some adapters. So both are read from the servers that we know, whose objects stand in the call stack. Where
nothing can be learned, the answer is the careful one.
"""

import math
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from functools import cache
from types import FrameType
from typing import Any

from .. import forks

MAX_HELD_KEY = "simpleio.max_held"  # in the environ of a server that starts threads as they are needed
HELD_ON_THREADS = 1000
HELD_ON_GREENLETS = 10_000

_ALWAYS_CLAIM_MULTIPROCESS = ("a2wsgi", "asgiref", "django.test", "starlette", "uvicorn")
_SERVERS_WITH_WORKERS = ("gunicorn", "hypercorn", "uvicorn")


def max_held(environ: Mapping[str, Any], chosen: int | None) -> int:
    """How many polls this process may hold. Even a ``chosen`` number leaves one thread to the site."""
    capacity = environ.get(MAX_HELD_KEY) or _capacity(environ)
    if capacity is None:
        return 1 if chosen is None else chosen  # a threaded server has at least two threads
    if chosen is not None:
        return chosen if MAX_HELD_KEY in environ else int(min(chosen, capacity - 1))
    most = HELD_ON_GREENLETS if forks.green() else HELD_ON_THREADS
    if MAX_HELD_KEY in environ or capacity == math.inf:
        return most
    return min(most, int(capacity) - math.ceil(capacity / 4))


def _capacity(environ: Mapping[str, Any]) -> float | None:
    """How many requests this process can run at once, if that can be learned."""
    if "uwsgi.version" in environ:
        return int(sys.modules["uwsgi"].cores)
    if forks.green():
        return _setting(sys._getframe(), "worker_connections") or math.inf
    if not environ.get("wsgi.multithread"):
        return 1
    if "waitress.client_disconnected" in environ:
        settings = environ["waitress.client_disconnected"].__self__.adj
        return int(min(settings.threads, settings.connection_limit))
    if "wsgi.version" not in environ:  # Django under ASGI, where each request has a thread of its own
        return math.inf
    *_, (module, frame) = (each for each in _stack(sys._getframe()) if each[0] != "threading")
    if module == "socketserver":  # the development servers, likewise
        return math.inf
    if module == "concurrent.futures.thread":  # gunicorn's gthread worker, a2wsgi and asgiref
        pool = frame.f_locals.get("executor_reference", lambda: None)()
        return getattr(pool, "_max_workers", None)
    return None


def has_several_workers(environ: Mapping[str, Any]) -> bool:
    if not environ.get("wsgi.multiprocess"):
        return False
    adapted = any(module.startswith(_ALWAYS_CLAIM_MULTIPROCESS) for module, _ in _stack(sys._getframe()))
    return worker_count(os.getpid()) > 1 if adapted else True


@cache
def worker_count(pid: int) -> int:
    """The number of workers that the server in this process's main thread was started with."""
    return _setting(sys._current_frames().get(threading.main_thread().ident or 0), "workers") or 1


def _setting(frame: FrameType | None, name: str) -> int | None:
    for module, each in _stack(frame):
        if module.startswith(_SERVERS_WITH_WORKERS):
            names = each.f_locals
            settings = names.get("config") or getattr(names.get("self"), "cfg", None)
            if isinstance(value := getattr(settings, name, None), int):
                return value
    return None


def _stack(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    """Each frame with its module's name, from the innermost outward."""
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back

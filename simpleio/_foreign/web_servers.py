"""What we know of the web server that hosts us. No other module reads a web server's internals.

Neither WSGI nor ASGI says how many threads or workers there are, or that a worker is retiring. WSGI's
``multiprocess`` flag is always true under some adapters, and never under granian. So these are read from the
servers that we know, whose objects stand in the call stack. Where nothing can be learned, the answer is the
careful one.
"""

import contextlib
import math
import os
import re
import select
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import CoroutineType, FrameType
from typing import Any

from .._system import forks
from .._system.process import PerProcess

MAX_HELD_KEY = "simpleio.max_held"  # in the environ of a server that starts threads as they are needed
HELD_ON_THREADS = 1000
HELD_ON_GREENLETS = 10_000
HELD_SHARE = 0.75  # of the requests that a process can run at once
FEWEST_THREADS = 2  # in a server that says only that it has several
CHECK_EVERY_S = 0.2  # seconds between looks at a `WebWorker`, while it has requests held

_ALWAYS_CLAIM_MULTIPROCESS = ("a2wsgi", "asgiref", "django.test", "starlette", "uvicorn")
_THREAD_STARTERS = ("threading", "gevent.thread", "gevent.threading")
_SERVERS_WITH_WORKERS = ("gunicorn", "hypercorn", "uvicorn")
_LOOP_RUNNERS = ("asyncio.runners", "uvloop", "uvicorn._compat")


class WebWorker:
    """The web server that runs this thread or the main one, or else one of ``coroutines``.

    A retiring worker takes no new connections, and is not replaced until its open requests have ended. Its
    application is told only after that, if at all. So each server's own state is watched instead.
    """

    def __init__(self, coroutines: Iterable[object] = ()) -> None:
        self._signs: dict[str, Callable[[], object]] = {}  # of retiring, by server: one may run in another
        self._backlog: Callable[[], int] = lambda: 0
        self._uvicorn: Any = None
        self._daphne: Any = None
        for module, frame in _server_frames(coroutines):
            with contextlib.suppress(AttributeError, LookupError, TypeError, OSError):  # another version
                self._recognise(module, frame)
        if (pipe := _uwsgi_stop_pipe()) is not None:
            self._signs["uwsgi"] = lambda: _is_closed(pipe)

    def _recognise(self, module: str, frame: FrameType) -> None:
        match module.split("."), frame.f_code.co_name:
            case ["gunicorn", "workers", _], "run" | "handle":
                worker = frame.f_locals["self"]
                self._signs["gunicorn"] = lambda: not worker.alive or worker.ppid != os.getppid()
                if queue := getattr(getattr(worker, "tpool", None), "_work_queue", None):
                    self._backlog = queue.qsize
            case ["uvicorn", "server"], "serve" if self._uvicorn is None:
                self._uvicorn = server = frame.f_locals["self"]
                limit = getattr(server, "limit_max_requests", server.config.limit_max_requests) or math.inf
                state = server.server_state
                self._signs["uvicorn"] = lambda: server.should_exit or state.total_requests >= limit
            case ["hypercorn", "asyncio", "run"], "worker_serve":
                self._signs["hypercorn"] = frame.f_locals["context"].terminated.is_set
            case ["granian", "server", "mp"], "wrapped":
                if listeners := _granian_listeners(*frame.f_locals["sock"]):
                    self._signs["granian"] = lambda: any(_inode(fd) != was for fd, was in listeners.items())
            case ["daphne", "server"], "run":
                self._daphne = frame.f_locals["self"]
            case ["waitress", "server"], "run":
                self._backlog = frame.f_locals["self"].task_dispatcher.queue.__len__

    @property
    def is_known(self) -> bool:
        """Whether `is_retiring` can ever be true."""
        return bool(self._signs)

    def is_retiring(self) -> bool:
        return any(sign() for sign in self._signs.values())

    def is_backed_up(self) -> bool:
        """Whether a request is waiting for a thread."""
        return self._backlog() > 0

    def before_loop_stops(self, finish: Callable[[float], Awaitable[None]]) -> None:
        """Have daphne await ``finish(patience)``. Other servers wait for open requests; it does not."""
        if self._daphne is not None:
            import asyncio  # only now: a WSGI site has no need of it

            daphne, seconds = sys.modules["daphne.server"], self._daphne.application_close_timeout
            wait_for, loop = daphne.defer.Deferred.fromFuture, asyncio.get_running_loop()
            daphne.reactor.addSystemEventTrigger(
                "before", "shutdown", lambda: wait_for(asyncio.ensure_future(finish(seconds), loop=loop))
            )

    def unsent(self) -> dict[int, Any]:
        """uvicorn's transports that have bytes to write, by the ``id`` of their latest request's state."""
        found = {}
        for connection in () if self._uvicorn is None else self._uvicorn.server_state.connections:
            cycle = getattr(connection, "cycle", None)  # a WebSocket has none
            if cycle is not None and "state" in cycle.scope and connection.transport.get_write_buffer_size():
                found[id(cycle.scope["state"])] = connection.transport
        return found


def _server_frames(coroutines: Iterable[object]) -> Iterator[tuple[str, FrameType]]:
    """The frames of this thread and the main one, and of the coroutines that they were started to run."""
    suspended = list(coroutines)
    for module, frame in (*_stack(sys._getframe()), *_stack(_main_frame())):
        yield module, frame
        if module in _LOOP_RUNNERS:
            suspended += frame.f_locals.values()
    for each in suspended:
        while isinstance(each, CoroutineType) and each.cr_frame is not None:
            yield each.cr_frame.f_globals.get("__name__", ""), each.cr_frame
            each = each.cr_await


def _granian_listeners(address: Any, inherited: Any) -> dict[int, int | None]:
    """The inode of each listening descriptor. Closing one is all that a retiring granian worker shows."""
    if inherited is not None:
        return {inherited.get_fd(): _inode(inherited.get_fd())}
    port = f":{address.__getstate__()[1]:04X}"  # on Linux, each worker binds for itself
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    listening = {int(row[9]) for row in rows if row[1].endswith(port) and row[3] == "0A"}
    ours = [int(each.name) for each in Path("/proc/self/fd").glob("*")]
    return {fd: inode for fd in ours if (inode := _inode(fd)) in listening}


def _inode(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.fstat(descriptor).st_ino
    return None


def _uwsgi_stop_pipe() -> int | None:
    """uWSGI stops a worker's threads by closing a pipe, which each watches along with the listening sockets.

    Its API does not tell of that, but Linux lists what each epoll watches.
    """
    listening = set(getattr(sys.modules.get("uwsgi"), "sockets", ()))
    for description in Path("/proc/self/fdinfo").glob("*") if listening else ():
        with contextlib.suppress(OSError):  # it has been closed meanwhile
            watched = set(map(int, re.findall(r"^tfd: *(\d+)", description.read_text(), re.MULTILINE)))
            for each in watched if watched & listening else ():
                if Path(f"/proc/self/fd/{each}").is_fifo():
                    return each
    return None


def _is_closed(pipe: int) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLHUP)
    return bool(poll.poll(0))


def max_held(threads: float | None, chosen: int | None, held_elsewhere: int) -> int:
    """How many polls one `Server` may hold. Even a ``chosen`` number leaves one thread to the site."""
    if threads is None and chosen is not None:
        return chosen
    available = max(1, (threads or FEWEST_THREADS) - held_elsewhere)
    if chosen is not None:
        return int(min(chosen, available - 1))
    return int(min(HELD_ON_GREENLETS if forks.green() else HELD_ON_THREADS, available * HELD_SHARE))


def capacity(environ: Mapping[str, Any]) -> float | None:
    """How many requests this process can run at once, if that can be learned."""
    if MAX_HELD_KEY in environ:
        return math.inf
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


def has_hung_up(environ: Mapping[str, Any]) -> bool:
    """False where that cannot be known: off Linux, or if the web server does not show its socket."""
    connection: Any = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    with contextlib.suppress(AttributeError, TypeError, ValueError, OSError):
        poll = forks.unpatched("select", "poll")()  # gevent's own ignores this event
        poll.register(connection, select.POLLRDHUP)
        return bool(poll.poll(0))
    return False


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
        return environ.get("SERVER_SOFTWARE") == "Granian" and worker_count() > 1
    adapted = any(module.startswith(_ALWAYS_CLAIM_MULTIPROCESS) for module, _ in _stack(sys._getframe()))
    return worker_count() > 1 if adapted else True


def worker_count() -> int:
    """The number of workers that the server in this process's main thread was started with."""
    return _worker_count.get()


def _count_workers() -> int:
    return _setting(_main_frame(), "workers") or _granian_workers()


def _granian_workers() -> int:
    """A forked worker has its parent's stack. A spawned one has only its number and the parent's options."""
    number = None
    for module, frame in _stack(_main_frame()):
        if module.startswith("granian.server."):
            if workers := getattr(frame.f_locals.get("self"), "workers", None):
                return 1 if number is None else int(workers)  # without a number, its workers are threads
            if module == "granian.server.mp":
                number = frame.f_locals.get("worker_id", number)
    if number is None:
        return 1
    option = re.search(r" --workers[ =](\d+)", " ".join(sys.argv))
    return max(int(number), int(option[1] if option else os.environ.get("GRANIAN_WORKERS") or 1))


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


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

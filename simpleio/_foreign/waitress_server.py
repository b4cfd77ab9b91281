"""waitress, with two things that it has no public way to do: grow its pool of threads, and stop wholly."""

import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

from .._system import forks
from .._system.threads import join, spawn
from .web_servers import HELD_ON_THREADS, MAX_HELD_KEY

SPARE_THREADS = 4

WsgiApplication = Callable[[dict[str, Any], Callable[..., object]], Iterable[bytes]]


class _Channels(dict[int, Any]):
    """waitress's table of what it has open: the listening socket, each connection, and a pipe."""

    def __setitem__(self, number: int, channel: Any) -> None:
        forks.keep_from_children(channel.socket)
        super().__setitem__(number, channel)


class Waitress:
    """Serves from a background thread, at ``port``. Raises ImportError without waitress, and OSError."""

    def __init__(self, application: WsgiApplication, host: str, port: int, max_body: int) -> None:
        from waitress.server import create_server

        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
        self.port: int = listener.getsockname()[1]
        self.stopped = False
        self._application = application
        self._lock = threading.Lock()
        self._active = 0
        self._threads = 2 * SPARE_THREADS
        self._sockets = _Channels()
        self._server: Any = create_server(
            self._serve,
            map=self._sockets,
            sockets=[listener],
            threads=self._threads,
            connection_limit=4 * HELD_ON_THREADS,
            asyncore_use_poll=True,
            max_request_body_size=max_body,
        )
        self._loop = spawn("http", self._server.run)

    def _serve(self, environ: dict[str, Any], start_response: Callable[..., object]) -> Iterable[bytes]:
        environ[MAX_HELD_KEY] = HELD_ON_THREADS
        with self._lock:
            self._active += 1
            if self._active + SPARE_THREADS > self._threads and not self.stopped:
                self._threads += SPARE_THREADS
                self._server.task_dispatcher.set_thread_count(self._threads)
        try:
            yield from self._application(environ, start_response)
        finally:
            with self._lock:
                self._active -= 1

    def stop(self, release_requests: Callable[[], object]) -> None:
        """End the threads and the connections. A second call does nothing."""
        with self._lock:
            if self.stopped:
                return
            self.stopped = True
        release_requests()
        self._server.task_dispatcher.shutdown(timeout=2)
        with self._lock:
            self._server.trigger.pull_trigger(self._close_sockets)
        join([self._loop], 2)

    def _close_sockets(self) -> None:
        """Runs in waitress's own loop, which ends when it has no sockets."""
        with self._lock:  # not before `stop` has finished pulling the trigger, which this closes
            self._server.close()
        for channel in list(self._sockets.values()):
            channel.handle_close()

"""Serves a WSGI application from a background thread, with waitress."""

import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

from ..._foreign.web_servers import HELD_ON_THREADS, MAX_HELD_KEY
from ..._system import forks
from ..._system.threads import join, spawn
from ...errors import Error
from ..api import Server
from .auth import AUTHENTICATE_KEY, Authenticate

SPARE_THREADS = 4


class _Channels(dict[int, Any]):
    """waitress's table of what it has open: the listening socket, each connection, and a pipe."""

    def __setitem__(self, number: int, channel: Any) -> None:
        forks.keep_from_children(channel.socket)
        super().__setitem__(number, channel)


class Running:
    """A server that is listening at ``url``. Closing it closes the `Server` too."""

    def __init__(
        self, server: Server, host: str, port: int, authenticate: Authenticate | None = None
    ) -> None:
        try:
            from waitress.server import create_server
        except ImportError:
            raise Error("simpleio.serve needs waitress: install this package with its [cli] extra") from None
        self.server = server
        self._authenticate = authenticate or server._authenticate
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        self.port: int = listener.getsockname()[1]
        reachable = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{reachable}]' if ':' in host else reachable}:{self.port}/"
        self._lock = threading.Lock()
        self._active = 0
        self._threads = 2 * SPARE_THREADS
        self._closed = False
        self._sockets = _Channels()
        self._waitress: Any = create_server(
            self._application,
            map=self._sockets,
            sockets=[listener],
            threads=self._threads,
            connection_limit=4 * HELD_ON_THREADS,
            asyncore_use_poll=True,
            # waitress spools a body before we see it
            max_request_body_size=2 * server._rules.max_request_size,
        )
        self._loop = spawn("http", self._waitress.run)

    def _application(self, environ: dict[str, Any], start_response: Callable[..., object]) -> Iterable[bytes]:
        environ[MAX_HELD_KEY] = HELD_ON_THREADS
        environ[AUTHENTICATE_KEY] = self._authenticate
        with self._lock:
            self._active += 1
            if self._active + SPARE_THREADS > self._threads and not self._closed:
                self._threads += SPARE_THREADS
                self._waitress.task_dispatcher.set_thread_count(self._threads)
        try:
            yield from self.server(environ, start_response)
        finally:
            with self._lock:
                self._active -= 1

    def close(self) -> None:
        """Stop listening, and end the threads and connections. Blocks briefly for running handlers."""
        self.server.close()
        self.stop()

    def stop(self) -> None:
        """Like `close`, but leave the `Server` open, so that it can be served again."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self.server._runtimes.get().waiters.release_all()
        self._waitress.task_dispatcher.shutdown(timeout=2)
        with self._lock:
            self._waitress.trigger.pull_trigger(self._close_sockets)
        join([self._loop], 2)

    def _close_sockets(self) -> None:
        """Runs in waitress's own loop, which ends when it has no sockets."""
        with self._lock:  # not before `close` has finished pulling the trigger, which this closes
            self._waitress.close()
        for channel in list(self._sockets.values()):
            channel.handle_close()

    def __repr__(self) -> str:
        return f"<Running {self.url}, {'stopped' if self._closed else 'listening'}>"

    def __enter__(self) -> "Running":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(server: Server, host: str = "127.0.0.1", port: int = 0) -> Running:
    """Start serving in the background, and return at once. Port 0 takes a free one. Raises ``OSError``."""
    return Running(server, host, port)

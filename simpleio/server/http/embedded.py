"""Serves a WSGI application from a background thread, with waitress."""

from collections.abc import Callable, Iterable

from ..._foreign.waitress_server import Waitress
from ...errors import Error
from ..api import Server


class Running:
    """A server that is listening at ``url``. Closing it closes the `Server` too."""

    def __init__(
        self, server: Server, host: str, port: int, application: Callable[..., Iterable[bytes]] | None = None
    ) -> None:
        self.server = server
        max_body = 2 * server._rules.max_request_size  # waitress spools a body before we see it
        try:
            self._waitress = Waitress(application or server, host, port, max_body)
        except ImportError:
            raise Error("simpleio.serve needs waitress: install this package with its [cli] extra") from None
        self.port = self._waitress.port
        reachable = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{reachable}]' if ':' in host else reachable}:{self.port}/"

    def close(self) -> None:
        """Stop listening, and end the threads and connections. Blocks briefly for running handlers."""
        self.server.close()
        self.stop()

    def stop(self) -> None:
        """Like `close`, but leave the `Server` open, so that it can be served again."""
        self._waitress.stop(lambda: self.server._gateway.runtime().waiters.release_all())

    def __repr__(self) -> str:
        return f"<Running {self.url}, {'stopped' if self._waitress.stopped else 'listening'}>"

    def __enter__(self) -> "Running":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(server: Server, host: str = "127.0.0.1", port: int = 0) -> Running:
    """Start serving in the background, and return at once. Port 0 takes a free one. Raises ``OSError``."""
    return Running(server, host, port)

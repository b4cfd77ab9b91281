"""A server and a client that are ready to talk."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import Client, Server, serve
from ..server import anonymous


@contextmanager
def pair(server: Server | None = None, **client_options: Any) -> Iterator[tuple[Server, Client]]:
    """Serve on loopback, and yield ``(server, client)`` once the client is connected. Closes both.

    The default server is anonymous, on ``memory://``. Raises ``TimeoutError`` after 10 seconds.
    """
    server = server or Server("memory://", authenticate=anonymous)
    client_options.setdefault("proxies", {"no_proxy": "127.0.0.1"})
    with serve(server) as running, Client(running.url, **client_options) as client:
        client.wait_connected(10)
        yield server, client

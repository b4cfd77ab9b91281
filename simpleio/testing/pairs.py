"""A server and a client that are ready to talk."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from .. import Client, Server
from ..server import Running, anonymous


@contextmanager
def pair(
    server: Server | None = None, *, user: str | int | None = None, **client_options: Any
) -> Iterator[tuple[Server, Client]]:
    """Serve on loopback, and yield ``(server, client)`` once the client is connected.

    With ``user``, the client is that user and needs no login. The default server is anonymous, on
    ``memory://``, and is closed at the end; one that you give stays open. Raises ``TimeoutError`` after
    10 seconds.
    """
    client_options.setdefault("proxies", {"no_proxy": "127.0.0.1"})
    with ExitStack() as stack:
        if server is None:
            server = stack.enter_context(closing(Server("memory://", authenticate=anonymous)))
        running = Running(server, "127.0.0.1", 0, None if user is None else lambda request: user)
        stack.callback(running.stop)
        client = stack.enter_context(Client(running.url, **client_options))
        client.wait_connected(10)
        yield server, client

"""A server and a client that are ready to talk."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from .. import Client, Server
from .._foreign import django_orm
from ..server import Running, anonymous
from ..server.http.auth import AUTHENTICATE_KEY
from ..server.http.wsgi import AWAIT_KEY
from ..server.steps import Await


@contextmanager
def pair(
    server: Server | None = None, *, user: str | int | None = None, **client_options: Any
) -> Iterator[tuple[Server, Client]]:
    """Serve on loopback, and yield ``(server, client)`` once the client is connected.

    With ``user``, the client is that user, and ``authenticate`` does not run. The default server is
    anonymous, on ``memory://``, and is closed at the end; one that you give stays open. Async handlers and
    hooks share an event loop, which lasts as long as the pair. Raises ``TimeoutError`` after 10 seconds.
    """
    client_options.setdefault("proxies", {"no_proxy": "127.0.0.1"})
    with ExitStack() as stack:
        if server is None:
            server = stack.enter_context(closing(Server("memory://", authenticate=anonymous)))
        server._runtimes.get().staging.keep_first_times_here()
        extras = {
            AUTHENTICATE_KEY: None if user is None else lambda request: user,
            AWAIT_KEY: stack.enter_context(_event_loop()),
        }
        running = Running(server, "127.0.0.1", 0, _application(server, extras))
        stack.callback(running.stop)
        client = stack.enter_context(Client(running.url, **client_options))
        client.wait_connected(10)
        yield server, client


def _application(server: Server, extras: dict[str, Any]) -> Callable[..., Iterable[bytes]]:
    """Django never sees these requests, and a connection left open would keep a test database from going."""

    def application(environ: dict[str, Any], start_response: Callable[..., object]) -> Iterator[bytes]:
        try:
            yield from server({**environ, **extras}, start_response)
        finally:
            django_orm.release_connections()

    return application


@contextmanager
def _event_loop() -> Iterator[Await]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="simpleio-pair", daemon=True)

    def wait_for(coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    thread.start()
    try:
        yield wait_for
    finally:
        futures.wait([asyncio.run_coroutine_threadsafe(_end_other_tasks(), loop)], 2)  # one may be stuck
        loop.call_soon_threadsafe(loop.stop)
        thread.join(2)
        if not thread.is_alive():
            loop.close()


async def _end_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await django_orm.release_async_connections()

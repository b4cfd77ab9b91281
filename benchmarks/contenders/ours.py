"""simpleio, with anonymous authentication and otherwise the defaults."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import simpleio

from ..processes import gunicorn, uvicorn
from ..trials import PATIENCE, CheckFailed
from .interface import End, Pair, Route
from .remote import App, AsgiApp, RemoteEnd, controlled, controlled_asgi


class ClientEnd(End):
    def __init__(self, client: simpleio.Client, many: bool = False, handler: bool = True) -> None:
        super().__init__()
        self.client = client
        self.many = many
        if handler:
            client.on("data")(lambda message: self.arrived(message.body))
        else:
            threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self) -> None:
        for message in self.client:
            self.arrived(message.body)

    def send_all(self, bodies: Sequence[Any]) -> None:
        client = self.client
        confirm(client.send_many(bodies, "data") if self.many else [client.send(b, "data") for b in bodies])

    def request(self, body: Any) -> Any:
        return self.client.send(body, "echo").result(PATIENCE)


class ServerEnd(End):
    def __init__(self, server: simpleio.Server) -> None:
        super().__init__()
        self.server = server
        server.on("data")(lambda message: self.arrived(message.body))
        server.on("echo")(lambda message: message.body)

    def address(self, user: str, many: bool) -> None:
        self.user, self.many = user, many

    def send_all(self, bodies: Sequence[Any]) -> None:
        server, user = self.server, self.user
        confirm(
            server.send_many(user, bodies, "data")
            if self.many
            else [server.send(user, b, "data") for b in bodies]
        )


def confirm(deliveries: Iterable[simpleio.Delivery]) -> None:
    try:
        for delivery in deliveries:
            delivery.result(PATIENCE)
    except (simpleio.Error, TimeoutError) as error:
        raise CheckFailed(f"a message was not confirmed: {error!r}") from error


def application(framework: str = "", max_held: int | None = None) -> App:
    store = os.environ.get("BENCHMARK_STORE", "memory://")
    server = simpleio.Server(store, authenticate=simpleio.server.anonymous, max_held=max_held)
    return controlled(ServerEnd(server), FRAMEWORKS[framework](server) if framework else server)


def asgi_application() -> AsgiApp:
    """The handlers are the same plain ones, so each batch takes a hop to a thread."""
    server = simpleio.Server(os.environ["BENCHMARK_STORE"], authenticate=simpleio.server.anonymous)
    return controlled_asgi(ServerEnd(server), server.asgi)


def _flask(server: simpleio.Server) -> App:
    import flask

    app = flask.Flask(__name__)
    app.add_url_rule("/", view_func=simpleio.flask.view(server))
    return app


urlpatterns: list[Any] = []


def _django(server: simpleio.Server) -> App:
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.urls import path

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
    urlpatterns.append(path("", simpleio.django.view(server)))
    return get_wsgi_application()


FRAMEWORKS = {"Flask": _flask, "Django": _django}


@contextmanager
def connect(url: str, many: bool = False, handler: bool = True, **options: Any) -> Iterator[ClientEnd]:
    near = ClientEnd(simpleio.Client(url, **options), many, handler)
    with near.client:
        near.client.wait_connected(PATIENCE)
        yield near


@contextmanager
def start(
    store: str = "memory://",
    many: bool = False,
    framework: str = "",
    route: Route = str,
    asgi: bool = False,
    **options: Any,
) -> Iterator[Pair]:
    """With ``many``, each burst is one ``send_many``. With ``asgi``, the server is uvicorn, not gunicorn."""
    env = {"BENCHMARK_STORE": store}
    host = (
        uvicorn(f"{__name__}:asgi_application", env)
        if asgi
        else gunicorn(f"{__name__}:application({framework!r})", env)
    )
    with (
        host as served,
        connect(route(served.url), many, **options) as near,
    ):
        far = RemoteEnd(served.url)
        far.call("address", str(near.client.id), many)
        yield Pair(near, far, near.request)

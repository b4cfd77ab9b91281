"""simpleio, with anonymous authentication and otherwise the defaults."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import simpleio

from ..processes import gunicorn, uvicorn
from ..trials import PATIENCE, CheckFailed
from .interface import Countdown, End, Pair, Route
from .remote import App, AsgiApp, RemoteEnd, controlled, controlled_asgi


class Confirmations(Countdown):
    """The callback of each delivery, which also looks at how it ended."""

    error: Exception | None = None

    def settled(self, delivery: simpleio.Delivery) -> None:
        try:
            delivery.result()
        except Exception as error:
            self.error = error
        self.tick()

    def wait(self) -> None:
        super().wait()
        if self.error:
            raise CheckFailed(f"a message was not confirmed: {self.error!r}")


class OurEnd(End):
    """``model`` names the type of its bodies, if they are not plain JSON."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self.model: Any = None
        if model:
            from .models import MODELS

            self.model = MODELS[model]

    def typed(self, bodies: list[Any]) -> list[Any]:
        return [self.model(**body) for body in bodies] if self.model else bodies

    def trace(self, sample: float | None) -> None:
        """Trace this share of the messages in this end's whole process. None turns tracing off."""
        from . import tracing

        tracing.switch(sample)


class ClientEnd(OurEnd):
    def __init__(self, client: simpleio.Client, many: bool = False, model: str = "") -> None:
        super().__init__(model)
        self.client = client
        self.many = many
        client.on("data", body=self.model)(lambda message: self.arrived(message.body))

    def send_all(self, bodies: Sequence[Any]) -> None:
        confirmations = Confirmations(len(bodies))
        if self.many:
            for delivery in self.client.send_many(bodies, "data"):
                delivery.add_done_callback(confirmations.settled)
        else:
            for body in bodies:
                self.client.send(body, "data", callback=confirmations.settled)
        confirmations.wait()

    def ask_all(self, bodies: Sequence[Any]) -> list[Any]:
        confirmations, replies = Countdown(len(bodies)), []

        def answered(delivery: simpleio.Delivery) -> None:
            try:
                replies.append(delivery.result())
            finally:
                confirmations.tick()

        for body in bodies:
            self.client.send(body, "echo", callback=answered)
        confirmations.wait()
        return replies

    def request(self, body: Any) -> Any:
        return self.client.send(body, "echo").result(PATIENCE)


class ServerEnd(OurEnd):
    def __init__(self, server: simpleio.Server, coroutines: bool = False) -> None:
        super().__init__(os.environ.get("BENCHMARK_MODEL", ""))
        self.server = server

        async def data(message: simpleio.Message) -> None:
            self.arrived(message.body)

        async def echo(message: simpleio.Message) -> Any:
            return message.body

        server.on("data", body=self.model)(data if coroutines else lambda message: self.arrived(message.body))
        server.on("echo")(echo if coroutines else lambda message: message.body)

    def address(self, user: str, many: bool) -> None:
        self.user, self.many = user, many

    def send_all(self, bodies: Sequence[Any]) -> None:
        confirmations = Confirmations(len(bodies))
        if self.many:
            for delivery in self.server.send_many(self.user, bodies, "data"):
                delivery.add_done_callback(confirmations.settled)
        else:
            for body in bodies:
                self.server.send(self.user, body, "data").add_done_callback(confirmations.settled)
        confirmations.wait()


def application(framework: str = "", max_held: int | None = None) -> App:
    store = os.environ.get("BENCHMARK_STORE", "memory://")
    server = simpleio.Server(store, authenticate=simpleio.server.anonymous, max_held=max_held)
    return controlled(ServerEnd(server), FRAMEWORKS[framework](server) if framework else server)


def asgi_application() -> AsgiApp:
    """With plain handlers, each batch takes a hop to a thread."""
    server = simpleio.Server(os.environ["BENCHMARK_STORE"], authenticate=simpleio.server.anonymous)
    return controlled_asgi(ServerEnd(server, bool(os.environ["BENCHMARK_COROUTINES"])), server.asgi)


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
def connect(url: str, many: bool = False, model: str = "", **options: Any) -> Iterator[ClientEnd]:
    near = ClientEnd(simpleio.Client(url, **options), many, model)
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
    coroutines: bool = False,
    model: str = "",
    worker_class: str = "gthread",
    **options: Any,
) -> Iterator[Pair]:
    """With ``many``, each burst is one ``send_many``. With ``asgi``, the server is uvicorn, not gunicorn.

    With ``coroutines`` too, its handlers are async. ``model`` is a key of ``MODELS``.
    """
    env = {"BENCHMARK_STORE": store, "BENCHMARK_MODEL": model, "BENCHMARK_COROUTINES": "1" * coroutines}
    host = (
        uvicorn(f"{__name__}:asgi_application", env)
        if asgi
        else gunicorn(f"{__name__}:application({framework!r})", env, worker_class)
    )
    with (
        host as served,
        connect(route(served.url), many, model, **options) as near,
    ):
        far = RemoteEnd(served.url)
        far.call("address", str(near.client.id), many)
        yield Pair(near, far, near.request)

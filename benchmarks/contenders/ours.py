"""simpleio, with anonymous authentication and otherwise the defaults."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import simpleio

from ..processes import gunicorn
from ..trials import PATIENCE, CheckFailed
from .interface import End, Pair
from .remote import App, RemoteEnd, controlled


class ClientEnd(End):
    def __init__(self, client: simpleio.Client, many: bool) -> None:
        super().__init__()
        self.many = many
        self.client = client
        client.on("data")(lambda message: self.arrived(message.body))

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


def application() -> App:
    server = simpleio.Server(os.environ["BENCHMARK_STORE"], authenticate=simpleio.server.anonymous)
    return controlled(ServerEnd(server), server)


@contextmanager
def start(store: str = "memory://", many: bool = False, **client_options: Any) -> Iterator[Pair]:
    """With ``many``, each burst is one ``send_many``."""
    with gunicorn(f"{__name__}:application()", {"BENCHMARK_STORE": store}) as served:
        client = simpleio.Client(served.url, **client_options)
        near, far = ClientEnd(client, many), RemoteEnd(served.url)
        far.call("address", str(client.id), many)
        with client:
            client.wait_connected(PATIENCE)
            yield Pair(near, far, near.request)

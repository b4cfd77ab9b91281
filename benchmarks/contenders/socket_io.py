"""python-socketio in threading mode, with every setting that we know to help it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import engineio.payload
import requests
import socketio

from ..processes import gunicorn
from ..trials import PATIENCE
from .interface import Countdown, End, Pair, Route
from .remote import App, RemoteEnd, controlled

UNLIMITED = 2**31 - 1

# By default it drops any burst of over 16 packets. Both processes import this module.
engineio.payload.Payload.max_decode_packets = UNLIMITED


class ClientEnd(End):
    keeps_order = False  # it starts a thread for each message, and has no option not to

    def __init__(self, client: socketio.Client) -> None:
        super().__init__()
        self.client = client
        client.on("data", self.arrived)

    def send_all(self, bodies: Sequence[Any]) -> None:
        confirmations = Countdown(len(bodies))
        for body in bodies:
            self.client.emit("data", body, callback=confirmations.tick)
        confirmations.wait()

    def ask_all(self, bodies: Sequence[Any]) -> list[Any]:
        confirmations, replies = Countdown(len(bodies)), []

        def answered(reply: Any) -> None:
            replies.append(reply)
            confirmations.tick()

        for body in bodies:
            self.client.emit("echo", body, callback=answered)
        confirmations.wait()
        return replies

    def request(self, body: Any) -> Any:
        return self.client.call("echo", body, timeout=PATIENCE)


class ServerEnd(End):
    def __init__(self, server: socketio.Server) -> None:
        super().__init__()
        self.server = server
        server.on("data", lambda sid, body: self.arrived(body))
        server.on("echo", lambda sid, body: body)

    def address(self, sid: str) -> None:
        self.sid = sid

    def send_all(self, bodies: Sequence[Any]) -> None:
        confirmations = Countdown(len(bodies))
        for body in bodies:
            self.server.emit("data", body, to=self.sid, callback=confirmations.tick)
        confirmations.wait()


def application() -> App:
    server = socketio.Server(
        async_mode="threading",
        async_handlers=False,
        max_http_buffer_size=UNLIMITED,
        cors_allowed_origins="*",  # a proxy changes the origin
        http_compression=False,  # on loopback it only costs time
    )
    return controlled(ServerEnd(server), socketio.WSGIApp(server))


@contextmanager
def connect(url: str, transport: str, verify: bool | str = True) -> Iterator[ClientEnd]:
    """``transport`` is ``"polling"`` or ``"websocket"``."""
    with requests.Session() as http:
        http.trust_env = False  # or each request searches the environment for proxies
        http.verify = verify
        client = socketio.Client(
            reconnection=False,
            handle_sigint=False,
            request_timeout=PATIENCE,
            http_session=http,
            websocket_extra_options={"skip_utf8_validation": True},  # a loop in Python over every byte
        )
        near = ClientEnd(client)
        client.connect(url, transports=[transport], wait_timeout=PATIENCE)
        try:
            yield near
        finally:
            client.eio.disconnect(abort=True)  # or it may wait for a held poll to end


@contextmanager
def start(transport: str, route: Route = str, verify: bool | str = True) -> Iterator[Pair]:
    with (
        gunicorn(f"{__name__}:application()") as served,
        connect(route(served.url), transport, verify) as near,
    ):
        far = RemoteEnd(served.url)
        far.call("address", near.client.get_sid())
        yield Pair(near, far, near.request)

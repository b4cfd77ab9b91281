"""Thousands of idle clients on one gevent worker. Each is a bare socket that speaks its server's protocol."""

import asyncio
import json
from typing import Any
from urllib.parse import urlsplit

from ..trials import CheckFailed
from .remote import App, controlled

FOR_EVER = 900  # seconds: no poll ends, and no ping is due, during a run


class Line:
    """One kept-alive HTTP connection."""

    def __init__(self, url: str, number: int) -> None:
        self._url = urlsplit(url)
        self.number = number

    async def open(self) -> None:
        self._reader, self.writer = await asyncio.open_connection(self._url.hostname, self._url.port)

    def ask(self, method: str, path: str, body: str = "") -> None:
        head = f"{method} {path} HTTP/1.1\r\nHost: {self._url.netloc}\r\nContent-Type: application/json\r\n"
        self.writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())

    async def answer(self) -> bytes:
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        if not head.startswith(b"http/1.1 200"):
            raise CheckFailed(f"a request got {head[:40]!r}")
        if b"content-length:" in head:
            return await self._reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        return await self._reader.readuntil(b"0\r\n\r\n")

    async def greet(self) -> None:
        """What comes before the first poll."""

    def poll(self, last: bytes) -> None:
        self.ask("GET", "/")


class Ours(Line):
    async def greet(self) -> None:
        self._fields = {"client": f"user-{self.number}", "stream": f"stream-{self.number}"}
        self.ask("POST", "/", json.dumps(self._fields))
        self._fields["session"] = json.loads(await self.answer())["session"]

    def poll(self, last: bytes) -> None:
        answer = json.loads(last or '{"messages": []}')
        acks = [{"type": "ack", "id": message["id"]} for message in answer["messages"]]
        self.ask("POST", "/", json.dumps({**self._fields, "cursor": answer.get("cursor"), "messages": acks}))


class SocketIO(Line):
    async def greet(self) -> None:
        self._path = "/socket.io/?transport=polling&EIO=4"
        self.ask("GET", self._path)
        self._path += "&sid=" + (await self.answer()).split(b'"')[3].decode()
        for method, body in (("POST", "40"), ("GET", "")):
            self.ask(method, self._path, body)
            await self.answer()

    def poll(self, last: bytes) -> None:
        self.ask("GET", self._path)


class _Control:
    def __init__(self, publish: Any) -> None:
        self.publish = publish


def ours() -> App:
    import simpleio

    server = simpleio.Server(
        "memory://", authenticate=simpleio.server.anonymous, hold=FOR_EVER, offline_after=2 * FOR_EVER
    )
    server.signals.connected.connect(lambda _, user: server.join(user, "all"))
    return controlled(_Control(lambda body: server.publish("all", body, "data")), server)


def socket_io() -> App:
    import socketio

    server = socketio.Server(
        async_mode="gevent", async_handlers=False, ping_interval=FOR_EVER, http_compression=False
    )
    return controlled(_Control(lambda body: server.emit("data", body)), socketio.WSGIApp(server))


def floor() -> App:
    """Holds each request on an event, and has no protocol."""
    import threading

    waiting: list[threading.Event] = []
    latest = [b""]

    def publish(body: str) -> None:
        latest[0] = body.encode()
        for _ in range(len(waiting)):
            waiting.pop().set()

    def application(environ: dict[str, Any], start_response: Any) -> list[bytes]:
        waiting.append(event := threading.Event())
        event.wait(FOR_EVER)
        start_response("200 OK", [("Content-Length", str(len(latest[0])))])
        return latest

    return controlled(_Control(publish), application)

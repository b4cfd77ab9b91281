"""Thousands of idle clients on one uvicorn worker. Each is a bare socket, speaking its server's protocol."""

import json
import os
import resource
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import psutil

from ..bodies import TEXT
from ..processes import HOST, Served, uvicorn
from ..trials import PATIENCE, CheckFailed
from .remote import AsgiApp, RemoteEnd, controlled_asgi

FOR_EVER = 900  # seconds: no stream ends, and no ping is due, during a run
AT_ONCE = 100  # clients that connect, or acknowledge, together
SPARE_FILES = 100


class Line:
    """One kept-alive connection, with an event stream that has no protocol."""

    application = "crowds:floor"
    login = ""  # a header of every request

    def __init__(self, port: int, number: int) -> None:
        self.socket = socket.create_connection((HOST, port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.number = number
        self.unread = b""

    def ask(self, method: str, path: str = "/", body: str = "", headers: str = "") -> None:
        head = f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\n{headers}{self.login}"
        if body:
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        self.socket.sendall(f"{head}\r\n{body}".encode())

    def _fill(self) -> None:
        if not (data := self.socket.recv(4096)):
            raise CheckFailed("the server hung up")
        self.unread += data

    def take(self, size: int) -> bytes:
        while len(self.unread) < size:
            self._fill()
        taken, self.unread = self.unread[:size], self.unread[size:]
        return taken

    def until(self, end: bytes) -> bytes:
        while end not in self.unread:
            self._fill()
        taken, _, self.unread = self.unread.partition(end)
        return taken

    def head(self, status: bytes = b"200") -> bytes:
        if not (head := self.until(b"\r\n\r\n").lower()).startswith(b"http/1.1 " + status):
            raise CheckFailed(f"a request got {head[:40]!r}")
        return head

    def answer(self) -> Any:
        return json.loads(self.take(int(self.head().partition(b"content-length:")[2].split()[0])))

    def event(self) -> bytes:
        """The next one, or nothing at the end of the stream."""
        return self.take(int(self.until(b"\r\n"), 16) + 2)[:-2]

    def greet(self) -> Iterator[None]:
        """Get ready for events. It yields before each wait, so that many can do this together."""
        self.ask("GET")
        yield
        self.head()

    def note(self, event: bytes) -> object:
        """Keep what is needed to resume after this event."""

    def stay(self) -> None:
        """Do what an idle client does when its server has written to it."""
        raise NotImplementedError


class Ours(Line):
    application = "crowds:ours"

    def greet(self) -> Iterator[None]:
        number = self.number
        self.fields = {"client": f"user-{number}", "stream": f"stream-{number}", "run": f"stream-{number}"}
        self.ask("POST", body=json.dumps(self.fields))
        yield
        self.fields["session"] = self.answer()["session"]
        self._poll()
        yield
        self._begin()

    def _poll(self) -> None:
        self._polling = True
        accept = "Accept: text/event-stream, application/json\r\n"
        self.ask("POST", body=json.dumps(self.fields), headers=accept)

    def _begin(self) -> None:
        self._polling = False
        if b"text/event-stream" not in self.head():
            raise CheckFailed("a poll was not held as a stream")
        first = json.loads(self.event().removeprefix(b"data:"))
        if first["session"] != self.fields["session"]:
            raise CheckFailed("an idle client lost its session")
        self.fields["cursor"] = first["cursor"]

    def stay(self) -> None:
        if self._polling:
            self._begin()
        elif not self.event():
            self._poll()

    def acks(self, event: bytes) -> str:
        messages = json.loads(event.removeprefix(b"data:"))["messages"]
        acks = [{"type": "ack", "id": message["id"]} for message in messages]
        return json.dumps({**self.fields, "poll": False, "messages": acks})


class SocketIO(Line):
    application = "crowds:socket_io"

    def greet(self) -> Iterator[None]:
        headers = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        headers += f"Sec-WebSocket-Key: {'A' * 22}==\r\n"
        self.ask("GET", "/socket.io/?transport=websocket&EIO=4", headers=headers)
        yield
        self.head(b"101")
        self.event()
        self._write(b"40")
        yield
        if not self.event().startswith(b"40"):
            raise CheckFailed("a client was not let in")

    def _write(self, text: bytes) -> None:
        self.socket.sendall(bytes([0x81, 0x80 | len(text), 0, 0, 0, 0]) + text)

    def event(self) -> bytes:
        size = self.take(2)[1]
        return self.take(size if size < 126 else int.from_bytes(self.take(2), "big"))

    def stay(self) -> None:
        if self.event() != b"2":
            raise CheckFailed("an idle client got something other than a ping")
        self._write(b"3")


def greet(lines: list[Any]) -> None:
    """All at once."""
    greetings = [line.greet() for line in lines]
    while greetings:
        greetings = [each for each in greetings if next(each, False) is None]


class Crowd:
    """``memory`` is the kB by which each client has grown the worker."""

    def __init__(self, served: Served, kind: type[Line], count: int, stack: ExitStack) -> None:
        self._stack = stack
        self._port = urlsplit(served.url).port or 80
        self.control = RemoteEnd(served.url)
        self.worker = psutil.Process(served.pid)
        self._published = 0
        self._ack_lines: list[Line] = []
        self.control.call("publish", "")
        before = self.worker.memory_info().rss
        self.control.call("enrol", count)
        self.lines: list[Any] = []
        for first in range(0, count, AT_ONCE):
            group = [self.open(kind, number) for number in range(first, min(first + AT_ONCE, count))]
            greet(group)
            self.lines += group
        self.memory = (self.worker.memory_info().rss - before) / max(count, 1) / 1000

    def open(self, kind: type[Line], number: int) -> Line:
        line = kind(self._port, number)
        self._stack.callback(line.socket.close)
        return line

    def publish(self) -> tuple[float, float]:
        """The milliseconds until every client has a message, and until the server has any acks too.

        Acks are sent once all have it, so that they do not slow the clients, which share one thread.
        """
        self._published += 1
        body = f"{self._published:08}{TEXT[8:]}"
        caller = self.open(Line, 0)
        while self.worker.cpu_percent(0.1) > 20:
            pass
        start = time.perf_counter()
        caller.ask("POST", "/control", json.dumps(["publish", [body]]))
        events = [line.event() for line in self.lines]
        outcome = caller.answer()
        reached = time.perf_counter()
        if "error" in outcome or not all(event.count(body.encode()) == 1 for event in events):
            raise CheckFailed(f"a client did not get the message once: {outcome}")
        for line, event in zip(self.lines, events, strict=True):
            line.note(event)
        if isinstance(self.lines[0], Ours):
            self._acknowledge([line.acks(event) for line, event in zip(self.lines, events, strict=True)])
        return (reached - start) * 1000, (time.perf_counter() - start) * 1000

    def _acknowledge(self, requests: list[str]) -> None:
        """Each in a request of its own, on a pool of connections such as a reverse proxy keeps."""
        pool = self._ack_lines = self._ack_lines or [self.open(Line, 0) for _ in requests[:AT_ONCE]]
        for number in range(len(requests) + len(pool)):
            line = pool[number % len(pool)]
            if number >= len(pool) and "session" not in line.answer():
                raise CheckFailed("an ack was not taken")
            if number < len(requests):
                line.ask("POST", body=requests[number])

    def idle(self, seconds: float) -> float:
        """Renew streams and answer pings for this long. Returns the percentage of a core that it took."""
        with selectors.DefaultSelector() as selector:
            for line in self.lines:
                selector.register(line.socket, selectors.EVENT_READ, line)
            self.worker.cpu_percent()
            deadline = time.monotonic() + seconds
            while (left := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(left):
                    key.data.stay()
            share = float(self.worker.cpu_percent())
        if (held := self.control.call("held")) != len(self.lines):
            raise CheckFailed(f"only {held} of {len(self.lines)} clients were still connected")
        return share


def room_for(count: int) -> int:
    """Raise our limit on open files, which servers inherit. Returns how many of ``count`` clients fit."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    files = count + SPARE_FILES if hard == resource.RLIM_INFINITY else min(count + SPARE_FILES, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return files - SPARE_FILES


@contextmanager
def gather(
    kind: type[Line], count: int, store: str = "memory://", period: float = FOR_EVER
) -> Iterator[Crowd]:
    """``period`` is the seconds that a stream lasts, or between pings."""
    env = {"BENCHMARK_STORE": store, "BENCHMARK_PERIOD": str(period)}
    with uvicorn(f"{__package__}.{kind.application}", env) as served, ExitStack() as stack:
        yield Crowd(served, kind, count, stack)


class _Control:
    def __init__(self, publish: Any, enrol: Any = lambda count: None, held: Any = None) -> None:
        self.publish, self.enrol, self.held = publish, enrol, held


def ours() -> AsgiApp:
    import simpleio

    hold = float(os.environ["BENCHMARK_PERIOD"])
    server = simpleio.Server(
        os.environ["BENCHMARK_STORE"],
        authenticate=simpleio.server.anonymous,
        hold=hold,
        offline_after=hold + 15,  # as with the defaults
    )

    async def publish(body: str) -> None:
        await server.apublish("all", body, "data")

    def enrol(count: int) -> None:
        for number in range(count):
            server.join(f"user-{number}", "all")

    return controlled_asgi(_Control(publish, enrol, lambda: len(server.online())), server.asgi)


def socket_io() -> AsgiApp:
    import socketio

    interval = float(os.environ["BENCHMARK_PERIOD"])
    server = socketio.AsyncServer(async_mode="asgi", async_handlers=False, ping_interval=interval)

    async def publish(body: str) -> None:
        await server.emit("data", body)

    return controlled_asgi(_Control(publish, held=lambda: len(server.eio.sockets)), socketio.ASGIApp(server))


def floor() -> AsgiApp:
    """Writes to each open response in a plain loop."""
    sends: list[Any] = []

    async def publish(body: str) -> None:
        event = {"type": "http.response.body", "body": f"data: {body}\n\n".encode(), "more_body": True}
        for send in sends:
            await send(event)

    async def application(scope: Any, receive: Any, send: Any) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"", "more_body": True})
        sends.append(send)
        while (await receive())["type"] != "http.disconnect":
            pass

    return controlled_asgi(_Control(publish), application)

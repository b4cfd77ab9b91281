"""Things to wait on, and a server that answers only what a test tells it to."""

import asyncio
import contextlib
import json
import queue
import select
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import uvicorn

import simpleio
from simpleio.client.timings import Timings

PATIENCE = 20
QUICK = simpleio.Backoff(min=0.005, max=0.05)
# A client gives its greeting and its goodbye half a second each, which a busy machine may not keep to.
# After that it takes the greeting for held, and makes another request.
PATIENT_GREETING = Timings(greeting=PATIENCE)
PATIENT_CLIENT = Timings(greeting=PATIENCE, goodbye=PATIENCE)

on_every_store = pytest.mark.parametrize("store", ["memory", "sqlite", "redis", "postgres"], indirect=True)
on_every_store_and_driver = pytest.mark.parametrize(
    ("store", "driver"),
    [("memory", "wsgi"), ("sqlite", "wsgi"), ("redis", "wsgi"), ("memory", "asgi")],
    indirect=True,
)
on_every_store_and_mode = pytest.mark.parametrize(
    ("store", "mode"),
    [
        *[(store, "overlap") for store in ("memory", "sqlite", "redis", "postgres")],
        *[("memory", mode) for mode in ("no-streams", "one-at-a-time")],
    ],
    indirect=True,
)
on_shared_stores = pytest.mark.parametrize("store", ["sqlite", "redis", "postgres"], indirect=True)


def eventually(check, timeout=PATIENCE):
    """For state that has no event to wait on."""
    deadline = time.monotonic() + timeout
    while not (found := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return found


def skip_client_time(monkeypatch, seconds):
    """Put the clients' clock forward, as a suspension does."""
    now = simpleio.client.clock.now
    monkeypatch.setattr(simpleio.client.clock, "now", lambda: now() + seconds)


def reply(mode, value):
    """What a delivery gives: the simpleio protocol has no replies."""
    return None if mode.get("protocol") == "simpleio" else value


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith(("simpleio", "waitress"))}


def free_port():
    """A port that refuses connections, and that the system gives to nobody else for the next minute.

    One that was merely closed may go to another test's server at once. The end that closes a connection
    first keeps its port in TIME_WAIT, where only a server that names it (with SO_REUSEADDR) can have it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as caller:
            listener.accept()[0].close()
            caller.recv(1)
        return listener.getsockname()[1]


class OnUvicorn:
    """Like `simpleio.serve`, but through the ASGI driver."""

    def __init__(self, server, port=0):
        listener = socket.create_server(("127.0.0.1", port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server, self.port = server, listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/"
        self._uvicorn = uvicorn.Server(uvicorn.Config(server.asgi, log_config=None, ws="none"))
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._uvicorn.serve([listener])], daemon=True
        )
        self._thread.start()
        eventually(lambda: self._uvicorn.started)

    def close(self):
        self.server.close()
        self._uvicorn.should_exit = True
        self._thread.join(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Seen(list):
    """A list that threads add to, and that a test can wait on."""

    def __init__(self):
        super().__init__()
        self._grew = threading.Condition()

    def add(self, item):
        with self._grew:
            self.append(item)
            self._grew.notify_all()

    def body(self, message):
        self.add(message.body)

    def wait(self, count, timeout=PATIENCE):
        with self._grew:
            assert self._grew.wait_for(lambda: len(self) >= count, timeout), (
                f"{len(self)} of {count}: {self[-5:]}"
            )
            return list(self)


def watch(peer, *names):
    """Record signals: the name, or the value of the one keyword argument."""
    seen = Seen()
    for name in names:
        getattr(peer.signals, name).connect(
            lambda sender, name=name, **arguments: seen.add(next(iter(arguments.values()), name))
        )
    return seen


class Exchange:
    """A request that is held until the test answers it."""

    def __init__(self, handler):
        self.at = time.monotonic()
        self.method, self.path, self.headers = handler.command, handler.path, handler.headers
        self.data = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        self.json = json.loads(self.data) if self.data else {}
        self.socket = handler.connection
        self.answered = threading.Event()

    def of_type(self, kind):
        return [message for message in self.json["messages"] if message["type"] == kind]

    @property
    def bodies(self):
        return [message.get("body") for message in self.of_type("user")]

    @property
    def acked(self):
        return [message["id"] for message in self.of_type("ack")]

    @property
    def abandoned(self):
        """Whether the client has hung up."""
        try:
            return bool(select.select([self.socket], [], [], 0)[0]) and not self.socket.recv(
                1, socket.MSG_PEEK
            )
        except (OSError, ValueError):
            return True

    def raw(self, status, data=b"", headers=None):
        lines = [f"HTTP/1.1 {status} Scripted", f"Content-Length: {len(data)}"]
        lines += [f"{name}: {value}" for name, value in (headers or {}).items()]
        with contextlib.suppress(OSError):
            self.socket.sendall("\r\n".join([*lines, "", ""]).encode() + data)
        self.answered.set()

    def reply(self, *messages, headers=None, **fields):
        self.raw(200, json.dumps({"messages": messages, **fields}).encode(), headers)

    def ack(self, *messages):
        self.reply(*({"type": "ack", "id": message["id"]} for message in self.of_type("user")), *messages)

    def hang_up(self):
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.answered.set()


class Scripted:
    """Requests wait in `next`, unless ``script`` is set to a function that takes each."""

    def __init__(self, tls=None):
        self.requests = Seen()
        self._waiting = queue.Queue()
        self.script = self._waiting.put
        scripted = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                exchange = Exchange(self)
                scripted.requests.add(exchange)
                scripted.script(exchange)
                exchange.answered.wait(60)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # clients abort requests on purpose
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}/messages"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def next(self, where=lambda exchange: True, timeout=PATIENCE):
        while not where(exchange := self._waiting.get(timeout=timeout)):
            pass
        return exchange

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for exchange in self.requests:
            exchange.hang_up()


def user(id, body=None, **fields):
    return {"type": "user", "id": id, "body": body, **fields}

"""Many users of one uvicorn worker, who each send or get a message now and then, so that nothing batches.

Each is a `Line` that makes the requests of a real client. They keep to a timetable, whatever the server does.
"""

import asyncio
import json
import os
import random
import selectors
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil

from ..bodies import SMALL
from ..processes import uvicorn
from ..trials import PATIENCE, CheckFailed
from . import crowds
from .crowds import FOR_EVER, Line
from .remote import AsgiApp, controlled_asgi

HEADERS = "User-Agent: simpleio\r\nAccept-Encoding: gzip\r\nAccept: application/json\r\nPrefer: wait=0\r\n"


def timetable(users: int, rate: float, seconds: float) -> list[tuple[float, int]]:
    """Each user has the same period, and a phase that is drawn at random."""
    period, draw = users / rate, random.Random(users).random
    phases = [draw() * period for _ in range(users)]
    turns = range(int(seconds / period) + 1)
    moments = [(phase + turn * period, user) for user, phase in enumerate(phases) for turn in turns]
    return sorted(each for each in moments if each[0] < seconds)


class User(Line):
    """An echo with no protocol. Like our client, it has one request out at a time, and batches what waits."""

    application = "users:floor"

    def __init__(self, port: int, number: int) -> None:
        super().__init__(port, number)
        self.sent = 0
        self.waiting: deque[tuple[float, Any]] = deque()  # unanswered bodies, each with its time
        self.out = 0  # how many of them have left

    def greet(self) -> Iterator[None]:
        yield from ()

    def readers(self) -> dict[Line, Callable[[], list[Any]]]:
        """For each connection, what reads from it and returns the replies."""
        return {self: self.answer}

    def send(self, moment: float) -> None:
        self.sent += 1
        self.waiting.append((moment, {"n": self.sent, "from": self.number, **SMALL}))
        self.flush()

    def flush(self) -> None:
        if self.waiting and not self.out:
            self.out = len(self.waiting)
            self.post([body for _, body in self.waiting])

    def post(self, bodies: list[Any]) -> None:
        self.ask("POST", body=json.dumps(bodies), headers=HEADERS)

    def answered(self, replies: list[Any]) -> list[float]:
        """Returns their ages."""
        now, answered = time.monotonic(), [self.waiting.popleft() for _ in replies]
        if replies != [body for _, body in answered]:
            raise CheckFailed("a reply was changed, repeated or out of order")
        if replies:
            self.out = 0
            self.flush()
        return [now - moment for moment, _ in answered]


class Ours(User, crowds.Ours):
    """It holds a stream, and has a second connection for messages and acks."""

    application = "users:ours"

    def __init__(self, port: int, number: int) -> None:
        super().__init__(port, number)
        self.second = Line(port, number)
        self.login = self.second.login = f"User: user-{number}\r\n"

    greet = crowds.Ours.greet

    def readers(self) -> dict[Line, Callable[[], list[Any]]]:
        return {self: self._acknowledge, self.second: self._replies}

    def _request(self, messages: list[Any]) -> None:
        floor = self.sent - len(self.waiting) + 1
        fields = {**self.fields, "floor": floor, "rewinds": 0, "poll": False, "messages": messages}
        del fields["cursor"]
        self.second.ask("POST", body=json.dumps(fields), headers=HEADERS)

    def post(self, bodies: list[Any]) -> None:
        stream = self.fields["stream"]
        self._request(
            [{"type": "user", "id": f"{stream}.{b['n']}", "body": b, "event": "echo"} for b in bodies]
        )

    def _replies(self) -> list[Any]:
        acks = self.second.answer()["messages"]
        if self.out and not acks:
            raise CheckFailed("a request was put off")
        return [ack["body"] for ack in acks]

    def _acknowledge(self) -> list[Any]:
        messages = json.loads(self.event().removeprefix(b"data:"))["messages"]
        self._request([{"type": "ack", "id": message["id"]} for message in messages])
        return []


class SocketIO(User, crowds.SocketIO):
    application = "users:socket_io"
    greet = crowds.SocketIO.greet

    def readers(self) -> dict[Line, Callable[[], list[Any]]]:
        return {self: self._read}

    written = 0

    def flush(self) -> None:
        """A WebSocket need not wait for an answer."""
        if self.written < self.sent:
            self.written, body = self.sent, self.waiting[-1][1]
            self._write(f"42{body['n']}{json.dumps(['echo', body], separators=(',', ':'))}".encode())

    def _read(self) -> list[Any]:
        head, _, rest = self.event().partition(b"[")
        if head.startswith(b"43"):
            return list(json.loads(b"[" + rest))
        self._write(b"43" + head[2:] + b"[]")
        return []


class Site:
    """``store`` has the processes of the store's server."""

    def __init__(self, crowd: crowds.Crowd, store: Callable[[], list[int]], stack: ExitStack) -> None:
        self._crowd, self._store = crowd, store
        self._users: list[User] = crowd.lines
        self._selector = stack.enter_context(selectors.DefaultSelector())
        for user in self._users:
            for line, read in user.readers().items():
                self._selector.register(line.socket, selectors.EVENT_READ, (user, line, read))
                stack.callback(line.socket.close)

    def up(self, rate: float, seconds: float) -> list[float]:
        """Returns the seconds from when each message was due until its reply, in the order of the replies."""
        start, ages = time.monotonic(), list[float]()
        due = timetable(len(self._users), rate, seconds)
        for moment, user in due:
            while (left := start + moment - time.monotonic()) > 0:
                ages += self._listen(left)
            self._users[user].send(start + moment)
        while len(ages) < len(due):
            ages += self._listen(PATIENCE)
            if time.monotonic() > start + seconds + PATIENCE:
                raise CheckFailed(f"{len(due) - len(ages)} messages were never answered")
        return ages

    def down(self, rate: float, seconds: float) -> list[float]:
        """Returns the seconds from when each message was due until the server had its confirmation."""
        caller = self._crowd.open(Line, 0)
        caller.ask("POST", "/control", json.dumps(["flow", [len(self._users), rate, seconds]]))
        self._selector.register(caller.socket, selectors.EVENT_READ)
        deadline = time.monotonic() + seconds + PATIENCE
        while caller.socket in self._selector.get_map() and time.monotonic() < deadline:
            self._listen(1)
        if "error" in (outcome := caller.answer()):
            raise CheckFailed(outcome["error"])
        return list(outcome["result"])

    def _listen(self, seconds: float) -> list[float]:
        ages = []
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                self._selector.unregister(key.fileobj)
                continue
            user, line, read = key.data
            while True:
                ages += user.answered(read())
                if not line.unread:
                    break
        return ages

    def cost(self, way: str, rate: float, seconds: float) -> tuple[float, float]:
        """The milliseconds of processor time that a message takes in the worker, and in the store."""
        groups = [self._crowd.worker.pid], self._store()
        before = [_processor_time(pids) for pids in groups]
        count = len(getattr(self, way)(rate, seconds))
        groups = groups[0], self._store()
        worker, store = [
            1000 * (_processor_time(pids) - was) / count for pids, was in zip(groups, before, strict=True)
        ]
        return worker, store

    def check_each_ran_once(self) -> None:
        if self._crowd.control.call("runs") != {"1": sum(user.sent for user in self._users)}:
            raise CheckFailed("a handler ran twice, or not at all")


def _processor_time(pids: list[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


@contextmanager
def gather(
    kind: type[User], count: int, url: str = "memory://", plain: bool = False, store: Any = list
) -> Iterator[Site]:
    """With ``plain``, our handler and our login are plain functions, which each take a thread."""
    env = {"BENCHMARK_STORE": url, "BENCHMARK_PLAIN": "1" * plain}
    with uvicorn(f"{__package__}.{kind.application}", env) as served, ExitStack() as stack:
        yield Site(crowds.Crowd(served, kind, count, stack), store, stack)


class _Control:
    """``send`` gets a user's number, a body, and what to call once the user has confirmed it."""

    def __init__(self, send: Any = None) -> None:
        self._send = send
        self._runs: Counter[tuple[int, int]] = Counter()

    def publish(self, body: str) -> None: ...

    def enrol(self, count: int) -> None: ...

    def echo(self, body: Any) -> Any:
        self._runs[body["from"], body["n"]] += 1
        return body

    def runs(self) -> dict[int, int]:
        return Counter(self._runs.values())

    async def flow(self, users: int, rate: float, seconds: float) -> list[float]:
        loop, due, ages = asyncio.get_running_loop(), timetable(users, rate, seconds), list[float]()
        start, done, tasks = time.monotonic(), loop.create_future(), []

        def send(moment: float, user: int) -> None:
            def confirmed() -> None:
                ages.append(time.monotonic() - start - moment)
                if len(ages) == len(due):
                    done.set_result(None)

            tasks.append(loop.create_task(self._send(user, SMALL, confirmed)))

        for moment, user in due:
            loop.call_later(moment, send, moment, user)
        await asyncio.wait_for(done, seconds + PATIENCE / 2)
        return ages


def ours() -> AsgiApp:
    import simpleio

    def login(request: Any) -> Any:
        return request.headers["User"]

    async def async_login(request: Any) -> Any:
        return login(request)

    async def echo(message: simpleio.Message) -> Any:
        return control.echo(message.body)

    async def send(user: int, body: Any, confirmed: Callable[[], None]) -> None:
        await (await server.asend(f"user-{user}", body, "data"))
        confirmed()

    plain, control = os.environ["BENCHMARK_PLAIN"], _Control(send)
    authenticate = login if plain else async_login
    times = {"hold": FOR_EVER, "offline_after": 2 * FOR_EVER}
    server = simpleio.Server(os.environ["BENCHMARK_STORE"], authenticate=authenticate, **times)
    server.on("echo")((lambda message: control.echo(message.body)) if plain else echo)
    return controlled_asgi(control, server.asgi)


def socket_io() -> AsgiApp:
    import socketio

    server = socketio.AsyncServer(async_mode="asgi", async_handlers=False, ping_interval=FOR_EVER)
    sids: list[str] = []

    async def send(user: int, body: Any, confirmed: Callable[[], None]) -> None:
        await server.emit("data", body, to=sids[user], callback=confirmed)

    control = _Control(send)
    server.on("connect", lambda sid, environ: sids.append(sid))
    server.on("echo", lambda sid, body: control.echo(body))
    return controlled_asgi(control, socketio.ASGIApp(server))


def floor() -> AsgiApp:
    async def application(scope: Any, receive: Any, send: Any) -> None:
        body = (await receive())["body"]
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return controlled_asgi(_Control(), application)

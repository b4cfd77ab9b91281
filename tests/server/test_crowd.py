"""Load with no fault: thousands of slow handlers on two busy workers, whose store is slow to reach.

The test moves on when every client has got as far, so a slower machine only makes it longer.
"""

import asyncio
import contextlib
import json
import resource
from collections import Counter
from urllib.parse import urlsplit

import pytest
from support import PATIENCE, free_port, on_shared_stores

CLIENTS = 2000
SILENCES = 3.5, 2.5  # seconds before each repeat: longer than a lease, and then than its grace

APP = """
import asyncio, os, simpleio, time

async def authenticate(request):
    return request.headers["X-User"]

server = simpleio.Server(os.environ["STORE"], authenticate=authenticate)
log, site = open("log", "a", buffering=1), []

async def keep_busy():
    while not os.path.exists("finish"):
        until = time.monotonic() + 0.01
        while time.monotonic() < until:
            pass
        await asyncio.sleep(0.01)

@server.on()
async def handle(message):
    log.write(f"{message.user}\\n")
    if not site:
        site.append(asyncio.create_task(keep_busy()))
    if message.attempt == 1:  # a second run must not hang the test
        await asyncio.shield(site[0])
    return message.user
"""

FAR_AWAY = """
import asyncio, contextlib, sys

async def pump(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            await asyncio.sleep(0.01)
            writer.write(data)

async def join(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", sys.argv[2])
    await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

async def main():
    await (await asyncio.start_server(join, "127.0.0.1", sys.argv[1])).serve_forever()

asyncio.run(main())
"""

BUSY_FILE = """
import sqlite3, sys, time

connection = sqlite3.connect(sys.argv[1], timeout=600, isolation_level=None)
while True:
    connection.execute("BEGIN IMMEDIATE")
    time.sleep(0.02)
    connection.execute("COMMIT")
    time.sleep(0.02)
"""


class Caller:
    """An lpio client in a session, with one message. It starts on one worker, and knows of the other."""

    def __init__(self, name, home, other):
        self.name, self.home, self.other = name, home, other
        self.fields = {"client": "c", "stream": "s", "poll": False}

    async def post(self, port, **fields):
        """Ask until the answer is a 200."""
        body = json.dumps({**self.fields, **fields})
        request = (
            f"POST / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nX-User: {self.name}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        )
        while True:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(request.encode())
                head, _, answer = (await reader.read()).partition(b"\r\n\r\n")
            if head.startswith(b"HTTP/1.1 200"):
                return json.loads(answer)
            assert head.startswith(b"HTTP/1.1 503"), (head, answer)
            await asyncio.sleep(1)

    async def greet(self):
        self.fields["session"] = (await self.post(self.home))["session"]

    async def send(self, port):
        return await self.post(port, floor=1, messages=[{"type": "user", "id": "s.1"}])

    async def deliver(self, port):
        while not (answer := await self.send(port))["messages"]:
            await asyncio.sleep(answer.get("pause", 0.1))
        return answer["messages"]


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 3 * CLIENTS:
        pytest.skip(f"needs {3 * CLIENTS} open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 3 * CLIENTS), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def slow_store(programs, store, new_server):
    new_server().online()  # which creates it
    if store.startswith("sqlite"):
        programs.python(BUSY_FILE, store.removeprefix("sqlite:///"))
        return store
    near, far = free_port(), urlsplit(store).port
    programs.serving(programs.python(FAR_AWAY, near, far), near)
    return store.replace(f":{far}/", f":{near}/")


@pytest.mark.slow
@on_shared_stores
def test_a_crowd_of_slow_handlers_runs_once_and_is_answered(many_files, programs, slow_store, tmp_path):
    programs.write("app.py", APP)
    a, b = (programs.uvicorn("app:server.asgi", env={"STORE": slow_store}).port for _ in range(2))
    callers = [Caller(f"user{n}", *((a, b) if n % 2 else (b, a))) for n in range(CLIENTS)]
    repeats = [*((each, a) for each in callers[::13]), *((each, b) for each in callers[::15])]

    def started():
        runs = Counter((tmp_path / "log").read_text().split())
        assert runs.total() - len(runs) == 0, "messages ran twice"
        return len(runs)

    async def crowd():
        await asyncio.gather(*(each.greet() for each in callers))
        deliveries = [asyncio.create_task(each.deliver(each.home)) for each in callers]
        while started() < CLIENTS:
            await asyncio.sleep(0.1)
        for delivery in deliveries[::9]:  # these hang up, and will ask the other worker for their answer
            delivery.cancel()
        for silence in SILENCES:
            await asyncio.sleep(silence)
            await asyncio.gather(*(each.send(port) for each, port in repeats))
            started()
        (tmp_path / "finish").touch()
        deliveries[::9] = [each.deliver(each.other) for each in callers[::9]]
        return await asyncio.gather(*deliveries)

    answers = asyncio.run(asyncio.wait_for(crowd(), 10 * PATIENCE))
    assert answers == [[{"type": "ack", "id": "s.1", "body": each.name}] for each in callers]
    assert started() == CLIENTS

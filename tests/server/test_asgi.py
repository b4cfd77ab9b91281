"""The ASGI driver on a real uvicorn, alone and inside FastAPI."""

import asyncio
import contextlib
import functools
import inspect
import json
import signal
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fastapi
import pytest
import requests
import uvicorn
from raw_streams import bodies, events, is_stream, open_stream
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.sessions import SessionMiddleware
from support import PATIENCE, Seen, eventually, our_threads, watch

import simpleio
from simpleio._system.database import patiently
from simpleio.server.rules import Timings

PROMPT = 8  # seconds; what waits for a hold takes 25
LARGE = ["x" * 1_000_000] * 30  # more than a stream's window, which is more than the sockets take

on_both_stores = pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)
on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


class Uvicorn:
    """On a thread of this process."""

    def __init__(self, app, **options):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/"
        self.http = uvicorn.Server(uvicorn.Config(app, log_config=None, **options))
        self._thread = threading.Thread(target=self.http.run, args=[[listener]], daemon=True)
        self._thread.start()
        eventually(lambda: self.http.started)

    def close(self):
        self.http.should_exit = True
        self._thread.join(PROMPT)
        assert not self._thread.is_alive()


@pytest.fixture
def host(stack, caplog):
    yield lambda app, **options: stack.enter_context(contextlib.closing(Uvicorn(app, **options)))
    assert not [
        record.getMessage()
        for record in caplog.get_records("call")
        if record.name in ("asyncio", "uvicorn.error") and record.levelname == "ERROR"
    ]


def site_with(server):
    app = fastapi.FastAPI()
    app.mount("/messages", server.asgi)
    app.get("/page")(lambda: "plain")  # on Starlette's pool

    @app.get("/default-pool")
    async def default_pool():
        return await asyncio.to_thread(str, "default")

    @app.middleware("http")
    async def note_team(request, call_next):
        request.state.team = "red"
        return await call_next(request)

    return app


def post(url, client, *messages):
    body = {"client": client, "messages": messages}
    return requests.post(url, json=body, headers={"Prefer": "wait=0"}, timeout=PATIENCE)


def raw_post(port, body, path="/"):
    data, connection = json.dumps(body), socket.create_connection(("127.0.0.1", port))
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    connection.sendall(f"{head}\r\n\r\n{data}".encode())
    return connection


@on_both_stores
def test_async_and_plain_handlers_run_in_order(host, new_server, new_client, mode):
    server, ran = new_server(), []

    @server.on("async")
    async def on_loop(message):
        await asyncio.sleep(0)
        ran.append(message.body)
        return message.body

    @server.on("plain")
    def on_thread(message):
        assert threading.current_thread().name.startswith("simpleio-handler")
        ran.append(message.body)
        return message.body

    client = new_client(host(server.asgi).url, **mode)
    sent = [client.send(n, "async" if n % 5 < 2 else "plain") for n in range(50)]
    client.connect()
    assert [each.result(PATIENCE) for each in sent] == ran == list(range(50))


def test_an_async_handler_retries_rejects_and_fails(host, new_server, new_client):
    server = new_server()

    @server.on()
    async def handle(message):
        if message.event == "retry" and message.attempt == 1:
            raise simpleio.Retry(after=0.01)
        if message.event == "reject":
            raise simpleio.Reject("no", data=[1])
        if message.event == "cancelled":
            raise asyncio.CancelledError
        return message.attempt

    client = new_client(host(server.asgi).url).connect()
    retried, rejected = client.send(event="retry"), client.send(event="reject")
    assert retried.result(PATIENCE) == 2 and rejected.exception(PATIENCE).data == [1]
    if hasattr(asyncio.Task, "cancelling"):
        assert "the handler failed" in str(client.send(event="cancelled").exception(PATIENCE))


@on_both_stores
def test_async_sends_and_awaited_deliveries(host, new_server, new_client):
    server, got = new_server(), Seen()
    client = new_client(host(server.asgi).url)
    client.on()(lambda message: got.body(message) or message.body * 2)

    @server.on()
    async def ask_back(message):
        return await (await server.asend(message.user, message.body, client=message.client_id))

    async def main():
        first = await server.asend(client.id, 1)
        for _ in range(3):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(first, 0.01)
        assert not first.done() and not first._wakers
        with pytest.raises(simpleio.Expired):
            await (await server.asend("nobody", ttl=0.01))
        client.connect()
        assert await first == 2
        assert await asyncio.gather(*await server.asend_many(client.id, [2, 3])) == [4, 6]
        assert await client.send(4) == 8
        server.join(client.id, "room")
        assert await server.apublish("room", 5) == []

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert got.wait(5) == [1, 2, 3, 4, 5]


def test_an_await_inside_a_handler_has_a_limit(host, new_server, new_client, monkeypatch):
    monkeypatch.setattr("simpleio._system.threads.HANDLER_WAIT_S", 0.01)
    server = new_server()
    errors = watch(server, "error")

    @server.on()
    async def wait(message):
        await (await server.asend("nobody"))

    new_client(host(server.asgi).url).connect().send()
    assert "inside a handler" in str(errors.wait(1)[0])


@pytest.mark.parametrize("name", ["send", "send_many", "publish"])
def test_async_twins_have_the_same_signature(name):
    """But for ``transaction``, which is a blocking connection."""
    plain, twin = (inspect.signature(getattr(simpleio.Server, each)) for each in (name, f"a{name}"))
    shared = [each for each in plain.parameters.values() if each.name != "transaction"]
    assert plain.replace(parameters=shared) == twin


def test_fastapi_middleware_and_cookies_reach_authenticate(host, new_server, new_client):
    async def authenticate(request):
        return "user" in request.cookies and f"{request.scope['state']['team']} {request.cookies['user']}"

    server = new_server(authenticate=authenticate)
    server.on()(lambda message: message.user)
    url = host(site_with(server)).url + "messages"
    assert post(url, "c").status_code == 401
    assert new_client(url, cookies={"user": "alice"}).connect().send().result(PATIENCE) == "red alice"


def test_a_wrapped_authenticate_stays_off_the_loop(host, new_server):
    @functools.wraps(simpleio.server.anonymous)
    def authenticate(request):
        return threading.current_thread().name

    server = new_server(authenticate=authenticate)
    assert post(host(server.asgi).url, "c").ok and server.online()[0].startswith("simpleio-login")


def test_held_requests_take_no_thread_and_end_at_a_hang_up(host, new_server):
    server = new_server()
    site = host(server.asgi)
    post(site.url, "first")
    before = threading.active_count()
    with contextlib.ExitStack() as connections:
        for n in range(100):
            connections.enter_context(raw_post(site.port, {"client": f"c{n}"}))
        connections.enter_context(open_stream(site.url))
        eventually(lambda: server.stats()["held"] == 101)
        assert threading.active_count() < before + 5
    eventually(lambda: server.stats()["held"] == 0, PROMPT)


@pytest.mark.parametrize("kind", ["async", "plain"])
def test_a_cancelled_request_still_runs_and_records_its_handler(host, new_server, kind):
    server, started, cancelled, ran = new_server(), threading.Event(), threading.Event(), Seen()

    def plain(message):
        started.set()
        assert cancelled.wait(PATIENCE)
        ran.add(message.id)
        return "done"

    async def on_loop(message):
        return await asyncio.to_thread(plain, message)

    async def impatient(scope, receive, send):
        request = asyncio.create_task(server.asgi(scope, receive, send))
        if not cancelled.is_set():
            await asyncio.to_thread(started.wait, PATIENCE)
            request.cancel()
            await asyncio.wait([request])
            cancelled.set()
            return await fastapi.Response()(scope, receive, send)
        await request

    server.on()(plain if kind == "plain" else on_loop)
    url, message = host(impatient, lifespan="off").url, {"type": "user", "id": "1"}
    post(url, "c", message)
    acks = eventually(lambda: post(url, "c", message).json()["messages"])
    assert acks[0]["body"] == "done" and ran == ["1"]


def test_a_loop_that_ends_waits_to_record_a_plain_handler(host, new_server):
    server, started, go, ran = new_server(), threading.Event(), threading.Event(), []
    message = {"type": "user", "id": "1"}

    @server.on()
    def handle(message):
        started.set()
        assert go.wait(PATIENCE)
        ran.append(message.id)

    async def receive():
        return {"type": "http.request", "body": json.dumps({"client": "c", "messages": [message]}).encode()}

    async def main():
        headers = [(b"Content-Type", b"application/json")]
        scope = {"type": "http", "method": "POST", "query_string": b"", "headers": headers}
        request = asyncio.create_task(server.asgi(scope, receive, None))
        assert await asyncio.to_thread(started.wait, PATIENCE)
        request.add_done_callback(lambda _: threading.Timer(0.1, go.set).start())

    asyncio.run(main())  # which cancels every task at its end
    assert ran == ["1"]
    assert post(host(server.asgi).url, "c", message).json()["messages"] and ran == ["1"]


@pytest.mark.parametrize("mounted", [False, True])
@pytest.mark.parametrize("engine", [("asyncio", "h11"), ("uvloop", "httptools")], ids="-".join)
def test_shutdown_waits_for_no_stream_even_one_that_is_not_read(host, new_server, mounted, engine):
    server = new_server()
    site = host(site_with(server) if mounted else server.asgi, loop=engine[0], http=engine[1])
    url = site.url + "messages/"
    server.send_many("poll", LARGE)
    with (
        open_stream(url, "reads") as reads,
        open_stream(url, "stuck"),
        raw_post(site.port, {"client": "poll"}, "/messages/"),
    ):
        server.send_many("stuck", LARGE)
        eventually(lambda: sum(map(bool, buffered(site))) >= 1)
        site.close()
        assert is_stream(reads) and [bodies(event) for event in events(reads)] == [[]]


def buffered(site):
    return [each.transport.get_write_buffer_size() for each in list(site.http.server_state.connections)]


@pytest.mark.slow
def test_a_client_that_stops_reading_is_cut_and_loses_nothing(host, new_server, new_client):
    server = new_server(hold=2, timings=Timings(stall=0.5))
    site = host(server.asgi)
    sent = server.send_many("stuck", LARGE)
    with open_stream(site.url, "stuck"):
        assert eventually(lambda: sum(buffered(site))) < 17 << 20
        eventually(lambda: server.stats()["held"] == 0 and not any(buffered(site)), PROMPT)
    client = new_client(site.url, client_id="stuck")
    client.on()(lambda message: len(message.body))
    client.connect()
    assert [each.result(PATIENCE) for each in sent] == [1_000_000] * len(LARGE)


def test_under_another_server_a_send_that_never_returns_ends_at_release(host, new_server):
    server, stuck, ended = new_server(), threading.Event(), threading.Event()

    async def app(scope, receive, send):
        async def stall(event):
            if len(event.get("body", b"")) > 100_000:
                stuck.set()
                await asyncio.Future()
            await send(event)

        try:
            await server.asgi(scope, receive, stall)
        except asyncio.CancelledError:
            ended.set()
            await send({"type": "http.response.body"})

    with open_stream(host(app, lifespan="off").url, "stuck"):
        server.send("stuck", LARGE[0])
        assert stuck.wait(PATIENCE)
        server.close()
        assert ended.wait(PROMPT)


def test_async_code_under_wsgi_is_a_clear_error(host, new_server, caplog):
    async def anything(_):
        return "alice"

    def call(server):
        body = json.dumps({"client": "c", "messages": [{"type": "user", "id": "1"}]}).encode()
        environ = {"REQUEST_METHOD": "POST", "CONTENT_TYPE": "application/json"}
        return server.respond({**environ, "CONTENT_LENGTH": str(len(body))}, None, lambda size: body)

    server = new_server()
    server.on()(anything)
    assert b"needs ASGI" in call(server)[2]
    assert call(new_server(authenticate=anything))[0] == 500
    assert "an async hook needs ASGI" in caplog.text


@on_sqlite
@pytest.mark.parametrize("obstacle", ["slow handler", "locked store", "locked before any request"])
def test_the_site_goes_on_while_we_are_stuck(host, new_server, store, obstacle, monkeypatch):
    monkeypatch.setattr(patiently, "__defaults__", (PATIENCE,))  # no request gives up on the locked store
    if obstacle == "locked before any request":
        new_server().join("alice", "room")  # makes the file
    server, go, crowd = new_server(), threading.Event(), 50  # Starlette's pool has 40 threads
    server.on()(lambda message: go.wait(PATIENCE))
    url = host(site_with(server)).url
    if obstacle != "locked before any request":
        post(url + "messages/", "first")
    earlier = 0 if obstacle == "locked before any request" else 1
    database = sqlite3.connect(store.removeprefix("sqlite:///"), isolation_level=None, timeout=PATIENCE)
    with ThreadPoolExecutor(crowd) as pool, contextlib.closing(database):
        if obstacle != "slow handler":
            database.execute("begin immediate")
        message = {"type": "user", "id": "1"}
        posts = [pool.submit(post, url + "messages/", f"c{n}", message) for n in range(crowd)]
        eventually(lambda: server.stats()["requests"] == earlier + crowd)
        assert requests.get(url + "page", timeout=PROMPT).json() == "plain"
        assert requests.get(url + "default-pool", timeout=PROMPT).json() == "default"
        assert not any(each.done() for each in posts)
        go.set()
    assert all(each.result().ok for each in posts)


@on_sqlite
def test_close_ends_the_pools_threads(host, new_server):
    before, server = our_threads(), new_server(authenticate=lambda request: "alice")
    server.on()(lambda message: None)
    url = host(server.asgi).url
    assert post(url, "c", {"type": "user", "id": "1"}).ok
    server.close()
    eventually(lambda: our_threads() <= before)
    assert post(url, "c").status_code == 503


WORKERS = """
    import os, simpleio
    server = simpleio.Server(os.environ["STORE"], authenticate=simpleio.server.anonymous)

    @server.on()
    async def ask_back(message):
        return await (await server.asend(message.user, message.body))
"""


@on_sqlite
def test_several_workers_share_a_store_and_stop_promptly(programs, store, new_client):
    programs.write("app.py", WORKERS)
    process = programs.uvicorn("app:server.asgi", "--workers=2", "--lifespan=on", env={"STORE": store})
    clients = [new_client(process.url) for _ in range(4)]
    for client in clients:
        client.on()(lambda message: message.body + 1)
        client.connect()
    assert [client.send(1).result(PATIENCE) for client in clients] == [2] * 4
    process.send_signal(signal.SIGTERM)
    assert process.wait(PROMPT) in (0, -signal.SIGTERM)


def test_memory_refuses_several_workers(programs):
    programs.write("app.py", WORKERS)
    response = post(programs.uvicorn("app:server.asgi", "--workers=2", env={"STORE": "memory://"}).url, "c")
    assert response.status_code == 500 and "several processes" in response.text


def test_a_task_that_outlives_its_handler_waits_without_a_limit(host, new_server, new_client, monkeypatch):
    monkeypatch.setattr("simpleio._system.threads.HANDLER_WAIT_S", 0.01)
    server, replies, tasks = new_server(), Seen(), []
    confirmed = threading.Event()

    async def ask_later(user):
        await asyncio.to_thread(confirmed.wait, PATIENCE)
        replies.add(await (await server.asend(user)))

    @server.on()
    async def handle(message):
        tasks.append(asyncio.create_task(ask_later(message.user)))

    client = new_client(host(server.asgi).url)
    client.on()(lambda message: time.sleep(0.1) or "late")
    client.connect().send().result(PATIENCE)
    confirmed.set()
    assert replies.wait(1) == ["late"]


@pytest.mark.parametrize("front", ["nothing", "gzip", "nginx"])
def test_a_held_poll_cannot_undo_a_logout(host, new_server, programs, front):
    def authenticate(request):
        request.scope["session"]["seen"] = time.time()  # newer Starlettes write only a changed session
        return request.scope["session"].get("user")

    server, app = new_server(authenticate=authenticate), fastapi.FastAPI()
    app.add_route("/messages", server.asgi)
    app.add_route("/login", lambda request: request.session.update(user="alice") or fastapi.Response())
    app.add_route("/logout", lambda request: request.session.clear() or fastapi.Response())
    if front == "gzip":
        app.add_middleware(GZipMiddleware)
    app.add_middleware(SessionMiddleware, secret_key="key")
    url = programs.nginx(host(app).url) if front == "nginx" else host(app).url
    with requests.Session() as browser:
        browser.get(url + "login")
        poll = browser.post(url + "messages", json={"client": "tab"}, stream=True, timeout=PROMPT)
        assert browser.cookies and server.stats()["held"] == 1
        browser.get(url + "logout")
        server.send("alice", "news")
        assert bodies(poll.json()) == ["news"] and not browser.cookies


@on_sqlite
def test_a_store_that_fails_during_a_hold_ends_it_with_an_empty_answer(host, new_server, store):
    server = new_server()
    url, body = host(server.asgi).url, {"client": "c", "stream": "s", "run": "r"}
    body["session"] = requests.post(url, json=body, timeout=PATIENCE).json()["session"]
    poll = requests.post(url, json=body, stream=True, timeout=PROMPT)
    with contextlib.closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as database:
        database.execute("alter table records rename to lost")
    server._runtime().announced(None)  # as a store does when it may have missed news
    answer = poll.json()
    assert (answer["messages"], answer["session"]) == ([], body["session"])
    assert post(url, "c").status_code == 503

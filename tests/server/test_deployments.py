"""Several processes on one store, and what happens when they are killed."""

import itertools
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import requests
from support import PATIENCE, Seen, eventually, on_shared_stores, watch

import simpleio
from simpleio.server.rules import Timings

APP = """
    import json, os, time, simpleio
    server = simpleio.Server(os.environ["STORE"], authenticate=simpleio.server.anonymous, max_held=4)
    server.online()  # with --preload, the store is in use at the fork
    log = os.open("handled", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @server.on()
    def handle(message):
        os.write(log, json.dumps([os.getpid(), message.id, message.body]).encode() + b"\\n")
        while message.event == "slow" and not os.path.exists("killed"):
            time.sleep(0.01)
        return -message.body
"""


@pytest.fixture
def site(programs, store):
    def site(*options, workers=4, app=APP, **more):
        programs.write("app.py", app)
        options = ("--threads=8", *options)
        return programs.gunicorn("app:server", *options, workers=workers, env={"STORE": store}, **more)

    return site


def handled(programs):
    return [json.loads(line) for line in (programs.folder / "handled").read_text().splitlines()]


def exchange(client, sender, count, step=20, each_step=lambda start: None):
    """Send numbers both ways, and check the replies. Gives what the client handled."""
    down, deliveries = [], []
    client.on()(lambda message: down.append(message.body) or -message.body)
    client.connect()
    for start in range(0, count, step):
        numbers = range(start, start + step)
        deliveries += zip(client.send_many(numbers), sender.send_many(client.id, numbers), strict=True)
        each_step(start)
        for delivery in deliveries[-1]:
            delivery.result(PATIENCE)
    assert [(up.result(0), down.result(PATIENCE)) for up, down in deliveries] == [
        (-n, -n) for n in range(count)
    ]
    return down


@pytest.mark.parametrize(
    ("store", "options"),
    [
        ("sqlite", []),
        ("redis", ["--worker-class=gevent"]),
        *[(store, ["--preload"]) for store in ("sqlite", "redis", "postgres")],  # each has its way to fork
    ],
    indirect=["store"],
    ids=str,
)
@pytest.mark.slow
def test_four_workers_behind_a_link_that_cuts(site, programs, new_server, new_link, new_client, options):
    link = new_link(site(*options).url, cut_after=(1, 10_000), late_copies=0.2, seed=5)
    down = exchange(new_client(link.url), new_server(), 2000)
    pids, _, up = zip(*handled(programs), strict=True)
    assert list(up) == down == list(range(2000))
    assert len(set(pids)) > 1 and link.cuts > 20


@pytest.mark.parametrize(
    ("store", "mode"),
    [("sqlite", "one-at-a-time"), ("redis", "no-streams"), ("postgres", "overlap")],
    indirect=True,
)
def test_two_servers_with_requests_alternating(serve, new_server, new_client, scripted, mode):
    servers, up = [serve(), serve()], []
    for running in servers:
        running.server.on()(lambda message: up.append(message.body) or -message.body)
    turns = itertools.cycle(servers)

    def forward(request):
        headers = {name: request.headers[name] for name in ("Content-Type", "Prefer")}
        answer = requests.post(next(turns).url, request.data, headers=headers, timeout=60)
        request.raw(answer.status_code, answer.content)

    scripted.script = forward
    assert exchange(new_client(scripted.url, **mode), new_server(), 400) == up == list(range(400))
    assert all(running.server.stats()["requests"] > 10 for running in servers)


@on_shared_stores
@pytest.mark.slow
def test_every_worker_is_killed_in_the_middle_of_a_batch(site, programs, new_server, new_client):
    master = site(workers=2)
    client = new_client(master.url)

    def kill_once(start):
        if start == 100:
            client.flush(PATIENCE)
            slow.append(client.send(1000, "slow"))
            eventually(lambda: handled(programs)[-1][2] == 1000)
            for worker in psutil.Process(master.pid).children():
                os.kill(worker.pid, signal.SIGKILL)
            (programs.folder / "killed").touch()

    slow = []
    assert exchange(client, new_server(), 200, each_step=kill_once) == list(range(200))
    _, ids, up = zip(*handled(programs), strict=True)
    assert list(up) == [*range(120), 1000, 1000, *range(120, 200)]
    assert ids[120] == ids[121] and slow[0].result(0) == -1000


@pytest.mark.parametrize("store", ["redis"], indirect=True)
@pytest.mark.slow
def test_redis_is_killed_while_a_handler_runs(site, programs, redis_server, new_server, new_client):
    longer_grace = "timings=simpleio.server.rules.Timings(lease_grace=3), max_held"  # for a late heartbeat
    url, sender = site(workers=2, app=APP.replace("max_held", longer_grace)).url, new_server()
    client = new_client(url)

    def kill_once(start):
        if start == 100:
            client.flush(PATIENCE)
            client.send(1000, "slow")
            eventually(lambda: handled(programs)[-1][2] == 1000)
            programs.kill(redis_server)
            (programs.folder / "killed").touch()
            with pytest.raises(simpleio.StoreError):
                sender.send(client.id, "refused")
            answer = requests.post(url, json={"client": "c"}, timeout=PATIENCE)
            assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
            time.sleep(3.5)  # past the lease
            assert client.stats()["pending"] == 1
            programs.redis("--appendfsync", "always", port=redis_server.port)

    assert exchange(client, sender, 200, each_step=kill_once) == list(range(200))
    assert [body for _, _, body in handled(programs)] == [*range(120), 1000, *range(120, 200)]


@on_shared_stores
def test_a_restart_keeps_messages_channels_and_what_was_handled(serve, new_client, new_link):
    first, calls = serve(), []
    link = new_link(first.url)
    client = new_client(link.url)
    first.server.on()(lambda message: calls.append(link.refuse()) or "first")
    first.server.join(client.id, "room")
    missed = watch(client, "missed")
    delivery = client.connect().send()
    eventually(lambda: calls)
    kept = first.server.send(client.id, "kept")
    first.close()
    assert "stays in the store" in str(kept.exception(0))
    second = serve(first.port).server
    second.on()(lambda message: "second")
    second.publish("room", "published")
    link.restore()
    assert delivery.result(PATIENCE) == "first"
    assert [client.receive(PATIENCE).body for _ in range(2)] == ["kept", "published"] and not missed


@on_shared_stores
def test_presence_fires_once_for_each_change_across_servers(serve):
    serve = partial(serve, timings=Timings(sweep=0.05))
    servers, brief, seen = [serve() for _ in range(3)], serve(offline_after=0.2), Seen()
    for running in [*servers, brief]:
        running.server.signals.connected.connect(lambda _, user: seen.add(f"+{user}"))
        running.server.signals.disconnected.connect(lambda _, user: seen.add(f"-{user}"))
    with ThreadPoolExecutor() as pool:
        for name in "ab":
            body = {"json": {"client": name}, "headers": {"Prefer": "wait=0"}, "timeout": PATIENCE}
            assert all(pool.map(lambda running, body=body: requests.post(running.url, **body).ok, servers))
            assert requests.post(brief.url, **body).ok  # so that no user can lapse before the last request
    seen.wait(4)
    assert [running.server.online() for running in servers] == [[], [], []]
    assert sorted(seen) == ["+a", "+b", "-a", "-b"]


def test_a_goodbye_from_a_user_who_is_already_offline_fires_nothing(serve, monkeypatch):
    running, seen = serve(offline_after=2 * PATIENCE, timings=Timings(sweep=0.05)), Seen()
    running.server.signals.connected.connect(lambda _, user: seen.add(f"+{user}"))
    running.server.signals.disconnected.connect(lambda _, user: seen.add(f"-{user}"))

    def post(client, **fields):
        body = {"client": client, "stream": "s", **fields}
        return requests.post(running.url, json=body, headers={"Prefer": "wait=0"}, timeout=PATIENCE).json()

    session = post("a")["session"]
    post("a", session=session)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 2 * PATIENCE)
    assert seen.wait(2) == ["+a", "-a"] and not running.server.online()
    post("a", session=session, bye=True)
    post("b")
    assert seen.wait(3) == ["+a", "-a", "+b"]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_handler_that_outlasts_its_server_keeps_its_lease(serve):
    serve = partial(serve, timings=Timings(lease=0.5, lease_grace=0.5, heartbeat=0.02, slice=0.05))
    first, second, calls, finish = serve(), serve(), Seen(), threading.Event()
    first.server.on()(lambda message: calls.add("first") or finish.wait(PATIENCE))
    second.server.on()(lambda message: calls.add("second"))

    def post(running):
        body = {"client": "c", "messages": [{"type": "user", "id": "1"}]}
        return requests.post(running.url, json=body, timeout=PATIENCE).json()["messages"]

    with ThreadPoolExecutor() as pool:
        pool.submit(post, first)
        calls.wait(1)
        first.server.close()
        past_the_lease = time.monotonic() + 1.5
        while time.monotonic() < past_the_lease and not post(second):
            time.sleep(0.1)
        finish.set()
    assert post(second) == [{"type": "ack", "id": "1", "body": True}] and calls == ["first"]


@on_shared_stores
@pytest.mark.slow
def test_senders_in_many_threads_and_forked_processes(programs, store, running, new_client):
    got = Seen()
    client = new_client(running.url, client_id="c")
    client.on()(lambda message: got.body(message) or message.body)
    client.connect()
    script = """
        import multiprocessing, sys, simpleio
        from concurrent.futures import ThreadPoolExecutor
        server = simpleio.Server(sys.argv[1], authenticate=simpleio.server.anonymous)
        def send(name):
            deliveries = [server.send("c", [name, n]) for n in range(100)]
            assert [delivery.result(20) for delivery in deliveries] == [[name, n] for n in range(100)]
        with ThreadPoolExecutor(4) as pool:
            sending = pool.map(send, "abcd")
            children = [multiprocessing.get_context("fork").Process(target=send, args=[x]) for x in "xyz"]
            for child in children:
                child.start()
            list(sending)
        assert [child.join() or child.exitcode for child in children] == [0, 0, 0]
    """
    programs.run(script, store)
    for name in "abcdxyz":
        assert [n for sender, n in got if sender == name] == list(range(100))


def test_memory_refuses_several_workers(site, new_client):
    client = new_client(site(workers=2).url).connect()
    assert "sqlite" in str(eventually(lambda: client.stats()["last_error"]))


@on_shared_stores
def test_more_polling_clients_than_threads(programs, store, new_server, new_client):
    site = """
        import os, simpleio
        server = simpleio.Server(os.environ["STORE"], authenticate=simpleio.server.anonymous)
        server.on()(lambda message: "heard")
        def app(environ, start_response):
            if environ["PATH_INFO"] == "/":
                return server(environ, start_response)
            start_response("200 OK", [])
            return [b"a page"]
    """
    programs.write("app.py", site)
    url = programs.gunicorn("app:app", "--threads=4", env={"STORE": store}).url
    clients, sender = [new_client(url).connect() for _ in range(12)], new_server()
    for client in clients:
        client.on()(lambda message: threading.current_thread().name)
        client.wait_connected(PATIENCE)
    assert requests.get(url + "page", timeout=5).text == "a page"
    assert {client.send().result(5) for client in clients} == {"heard"}
    assert all(delivery.result(5) for delivery in [sender.send(client.id) for client in clients])

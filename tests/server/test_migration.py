"""A store that a released simpleio wrote opens whole, whatever happens while it is migrated."""

import contextlib
import json
import sqlite3
import sys

import pytest
import redis
import requests
from support import PATIENCE, Seen, free_port, user
from test_redis_topologies import Cluster
from test_store_contract import Listener

import simpleio
from simpleio.server import stores

on_both_stores = pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
from_both_releases = pytest.mark.parametrize("released", ["0.1", "0.2"], indirect=True)
from_the_last_release = pytest.mark.parametrize("released", ["0.2"], indirect=True)
on_redis = pytest.mark.parametrize("store", ["redis"], indirect=True)

LARGE = "x" * 200_000
USERS, EACH = 30, 100

PRELUDE = """
import json, os, sys, requests, simpleio
assert simpleio.__file__.startswith(os.environ["PYTHONPATH"])
server = simpleio.Server(sys.argv[1], authenticate=lambda request: request.headers["X-User"])

def finish(value=None):
    print(json.dumps(value), flush=True)
    os._exit(0)
"""

EVERY_STATE = """
running = simpleio.serve(server).__enter__()
server.on()(lambda message: f"old reply to {message.body}")

def post(user, client, *messages, **fields):
    body = {"client": client, "messages": messages, **fields}
    answer = requests.post(running.url, json=body, headers={"X-User": user, "Prefer": "wait=0"})
    answer.raise_for_status()
    return answer.json()

ids = {"waiting": [each.id for each in server.send_many("waiting", [1, "x" * 200_000, 3], "event")]}
for name, answer in ("confirmed", {}), ("refused", {"error": "no"}):
    post(name, "first"), post(name, "second")
    ids[name] = server.send(name, name).id
    post(name, "first")
    post(name, "first", {"type": "ack", "id": ids[name], **answer})
if hasattr(server, "mailbox"):  # release 0.1 has neither state
    for name, answer in ("failed", {"error": "no"}), ("passed", {"outcome": "passed"}):
        ids[name] = server.send(name, name, "event").id
        run = {"stream": "s", "run": "r"}
        run["session"] = post(name, "first", **run)["session"]
        post(name, "first", **run)
        post(name, "first", {"type": "ack", "id": ids[name], **answer}, **run)
    assert server._runtime().store.update("passed", lambda transaction: transaction.state.counts[1])
    server.join("ann", "a {b} c")
for member in "ann", "bob":
    server.join(member, "news")
server.publish("news", "small"), server.publish("news", "x" * 200_000)
post("plain", "plain", {"type": "user", "id": "a", "body": 1})
finish(ids)
"""

BACKLOG = f"""
for number in range({USERS}):
    server.join(f"u{{number}}", "all")
finish([[each.id for each in server.send_many(f"u{{n}}", range({EACH}))] for n in range({USERS})])
"""

OPENER = """
import sys, simpleio
print("ready")
input()
server = simpleio.Server(sys.argv[1], authenticate=simpleio.server.anonymous)
server.send("u0", "new")
server.close()
"""

#: Each child is killed a little later than the last, before some SQL statement or trip to Redis.
KILLED_AGAIN_AND_AGAIN = """
import itertools, os, signal, socket, sqlite3, sys, redis, simpleio, simpleio.server.api
steps, connect, send = itertools.count(), sqlite3.connect, socket.socket.sendall

def step(*_):
    if next(steps) == 3 * kills:
        os.kill(os.getpid(), signal.SIGKILL)

def traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(step)
    return connection

sqlite3.connect, socket.socket.sendall = traced, lambda *arguments: step() or send(*arguments)
for kills in itertools.count():
    if not os.fork():
        simpleio.Server(sys.argv[1], authenticate=lambda request: None).online()
        os._exit(0)
    if (status := os.wait()[1]) != signal.SIGKILL:
        print(kills)
        sys.exit(bool(status))
"""


def by_header(request):
    return request.headers["X-User"]


def post(url, name, client, *messages):
    headers = {"X-User": name, "Prefer": "wait=0"}
    return requests.post(
        url, json={"client": client, "messages": messages}, headers=headers, timeout=PATIENCE
    )


def fetch(url, name, client="new"):
    answer = post(url, name, client)
    answer.raise_for_status()
    return [(message["id"], message.get("body")) for message in answer.json()["messages"]]


def members(server, channel):
    return sorted(server._runtime().store.members(channel))


@pytest.fixture
def write_released(programs, released, store):
    return lambda script: json.loads(programs.run(PRELUDE + script, store, env=released)[0])


def assert_backlog_is_whole(running, ids, added):
    for number, expected in enumerate(ids):
        got = fetch(running.url, f"u{number}")
        assert got[:EACH] == list(zip(expected, range(EACH), strict=True))
        assert len(got) - EACH in (added if number == 0 else [0])
    assert len(members(running.server, "all")) == USERS


def assert_every_state_is_whole(running, ids):
    url, server, ran = running.url, running.server, []
    server.on()(lambda message: ran.append(message.body) or "new reply")

    assert fetch(url, "refused", "second") == [(ids["refused"], "refused")]
    assert fetch(url, "refused", "first") == []
    assert fetch(url, "confirmed", "first") == fetch(url, "confirmed", "newcomer") == []
    assert fetch(url, "confirmed", "second") == [(ids["confirmed"], "confirmed")]
    assert fetch(url, "waiting") == list(zip(ids["waiting"], [1, LARGE, 3], strict=True))
    assert post(url, "waiting", "new").json()["messages"][0]["event"] == "event"
    assert server.send("waiting").id not in ids["waiting"]

    if "failed" in ids:
        assert [message.id for message in server.mailbox("failed").failed()] == [ids["failed"]]
        assert fetch(url, "failed") == [] and fetch(url, "passed") == [(ids["passed"], "passed")]
        assert members(server, "a {b} c") == ["ann"]

    assert members(server, "news") == ["ann", "bob"]
    for member in "ann", "bob":  # the second still has the body once the first is done with it
        got = fetch(url, member)
        assert [body for _, body in got] == ["small", LARGE]
        acks = [{"type": "ack", "id": id} for id, _ in got]
        assert post(url, member, "new", *acks).json()["messages"] == []

    acks = post(url, "plain", "plain", user("a", 1), user("b", 2)).json()["messages"]
    assert [ack["body"] for ack in acks] == ["old reply to 1", "new reply"] and ran == [2]

    server._runtime().store.leave_channels("ann")
    assert members(server, "news") == ["bob"]


@on_both_stores
@from_both_releases
def test_messages_in_every_state_keep_their_ids(write_released, serve):
    ids = write_released(EVERY_STATE)
    assert_every_state_is_whole(serve(authenticate=by_header), ids)


@on_redis
@from_both_releases
def test_a_full_redis_is_migrated(write_released, serve, store):
    ids, running = write_released(EVERY_STATE), serve(authenticate=by_header)
    with redis.Redis.from_url(store) as admin:
        admin.config_set("maxmemory", 1)
        assert members(running.server, "news") == ["ann", "bob"]
        admin.config_set("maxmemory", 0)
    assert_every_state_is_whole(running, ids)


@pytest.mark.slow
@from_the_last_release
def test_a_cluster_is_migrated_through_kills(programs, stack, released):
    url, channels = Cluster(programs, stack).url, [f"room {number}" for number in range(9)]
    joins = f"for channel in {channels}: server.join('cat', channel)"
    ids = json.loads(programs.run(PRELUDE + joins + EVERY_STATE, url, env=released)[0])
    assert int(programs.run(KILLED_AGAIN_AND_AGAIN, url)[0]) > 10
    running = stack.enter_context(simpleio.serve(simpleio.Server(url, authenticate=by_header), port=0))
    assert_every_state_is_whole(running, ids)
    assert [members(running.server, channel) for channel in channels] == [["cat"]] * 9


@on_both_stores
@from_both_releases
def test_a_visitor_leaves_an_older_format_to_its_server(write_released, programs, store, serve):
    def inspect():
        process = programs.piped(sys.executable, "-m", "simpleio", "inspect", store)
        return "".join(process.communicate(timeout=PATIENCE))

    write_released('finish(server.send("ann", 1).id)')
    assert "upgrade its server" in inspect()
    serve().server.online()
    assert json.loads(inspect())["waiting"] == 1


@on_both_stores
def test_a_released_client_carries_on_across_the_upgrade(programs, released, store, serve):
    """The old server records a batch and dies before it answers, so the client sends that batch again."""
    old_server = """
import threading
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server

server.on()(lambda message: "old reply")

def app(environ, start):
    status, headers, body = server.respond(environ, Request, environ["wsgi.input"].read)
    if b"old reply" in body:
        server.send("ann", "waiting")
        finish()
    start(f"{status} Answer", list(headers))
    return [body]

class Request:
    headers = {"X-User": "ann"}

class Threaded(ThreadingMixIn, WSGIServer):
    pass

web = make_server("127.0.0.1", int(sys.argv[2]), app, Threaded)
threading.Thread(target=web.serve_forever).start()
print("serving")
for delivery in server.send_many("ann", range(5)):
    delivery.result(20)
print("confirmed")
threading.Event().wait()
"""
    old_client = """
        import json, sys, simpleio
        client = simpleio.Client(sys.argv[1], headers={"X-User": "ann"}, backoff=simpleio.Backoff(0.01, 0.05))
        got, missed = [], []
        client.signals.missed.connect(lambda sender: missed.append(True))
        client.on()(lambda message: got.append(message.body))
        with client:
            input()
            replies = [client.send(body).result(20) for body in ("before", "after")]
            input()
        print(json.dumps([got, missed, replies]))
    """
    port = free_port()
    old = programs.python(PRELUDE + old_server, store, port, env=released)
    assert old.stdout.readline() == "serving\n", old.stderr.read()
    client = programs.python(old_client, f"http://127.0.0.1:{port}/", env=released)
    assert old.stdout.readline() == "confirmed\n", old.stderr.read()
    print(file=client.stdin, flush=True)
    assert old.wait(PATIENCE) == 0

    server, ran = simpleio.Server(store, authenticate=by_header), Seen()
    server.on()(lambda message: ran.body(message) or "new reply")
    with simpleio.serve(server, port=port):
        server.send("ann", "new").result(PATIENCE)
        ran.wait(1)
        out, err = client.communicate("\n", timeout=PATIENCE)
    assert json.loads(out) == [[0, 1, 2, 3, 4, "waiting", "new"], [], ["old reply", "new reply"]], err
    assert ran == ["after"]


@pytest.mark.slow
@on_both_stores
@from_both_releases
def test_kills_in_mid_migration_lose_nothing(write_released, programs, store, serve):
    ids = write_released(EVERY_STATE)
    assert int(programs.run(KILLED_AGAIN_AND_AGAIN, store)[0]) > 10
    assert_every_state_is_whole(serve(authenticate=by_header), ids)


@on_both_stores
@from_both_releases
@pytest.mark.slow
def test_several_workers_start_at_once(write_released, programs, store, serve):
    ids, workers = write_released(BACKLOG), []
    for _ in range(3):
        workers.append(programs.python(OPENER, store))
        assert workers[-1].stdout.readline() == "ready\n"
    for worker in workers:
        print(file=worker.stdin, flush=True)
    for worker in workers:
        assert worker.wait(PATIENCE) == 0, worker.stderr.read()
    assert_backlog_is_whole(serve(authenticate=by_header), ids, [3])


@on_both_stores
@from_both_releases
@pytest.mark.parametrize(
    "change", ['send("ann", "late")', 'send("bob", "late")', 'join("bob", "news")', 'leave("ann", "news")']
)
def test_a_released_worker_cannot_commit_afterwards(programs, released, store, serve, change):
    script = f"""
threads = sys.modules.get("simpleio.threads") or sys.modules["simpleio._system.threads"]
threads.Alarm.set = lambda *_: None  # background work that failed would make it refuse everything
server.join("ann", "news")
print(server.send("ann", "early").id)
input()
for _ in range(2):
    try:
        server.{change}
    except simpleio.StoreError:
        print("refused")
finish()
"""
    worker = programs.python(PRELUDE + script, store, env=released)
    early = [(worker.stdout.readline().strip(), "early")]
    running = serve(authenticate=by_header)
    assert fetch(running.url, "ann") == early
    assert worker.communicate("\n", timeout=PATIENCE)[0].split() == ["refused", "refused", "null"]
    assert fetch(running.url, "ann") == early and fetch(running.url, "bob") == []
    assert sorted(members(running.server, "news")) == ["ann"]


@on_both_stores
def test_a_worker_fails_at_once_after_a_later_migration(stack, store, tmp_path):
    def grow(transaction):
        transaction.state.size += 1

    handle = stack.enter_context(contextlib.closing(stores.opener(store)(Listener())))
    uses = [
        lambda: handle.update("ann", grow),
        lambda: handle.update_each(["new"], grow),
        lambda: handle.set_member("news", "ann", True),
        lambda: handle.members("news"),
        lambda: handle.leave_channels("ann"),
        lambda: handle.heartbeat([f"{Listener.origin}.1"]),
        lambda: handle.due(0, 1),
    ]

    def set_format(version):
        if store.startswith("sqlite"):
            with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as connection:
                connection.execute(f"PRAGMA user_version = {version}")
            return
        with redis.Redis.from_url(store) as admin:
            keys = [f"simpleio:{{{tag}}}:v3:format" for tag in range(16)]
            admin.delete(*keys) if version == 3 else admin.mset(dict.fromkeys(keys, version))

    for use in uses:
        use()
        set_format(4)
        with pytest.raises(simpleio.StoreError, match=r"format.* 4"):
            use()
        set_format(3)
    assert handle.update_each(["ann", "new"], lambda transaction: transaction.state.size) == [1, 1]


@on_both_stores
def test_a_damaged_user_stays_damaged_and_stops_nobody_else(write_released, serve, store, tmp_path):
    ids = write_released('finish([server.send(name, name).id for name in ("ann", "broken", "cat")])')
    if store.startswith("redis"):
        with redis.Redis.from_url(store) as client:
            [key] = [key for key in client.keys("*broken*") if client.type(key) == b"hash"]
            client.hset(key, mapping=dict.fromkeys(client.hkeys(key), b"\xc1"))
    else:
        with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as connection, connection:
            connection.execute("UPDATE messages SET entry = x'c1' WHERE user = 'broken'")
    url = serve(authenticate=by_header).url
    assert post(url, "broken", "new").status_code == 503
    assert fetch(url, "ann") + fetch(url, "cat") == [(ids[0], "ann"), (ids[2], "cat")]

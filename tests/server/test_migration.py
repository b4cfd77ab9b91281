"""A store that the released simpleio wrote opens whole, whatever happens while it is migrated."""

import contextlib
import json
import sqlite3

import pytest
import redis
import requests
from support import PATIENCE, Seen, free_port, user

import simpleio

pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)  # those of version 1

LARGE = "x" * 200_000
USERS, EACH = 60, 200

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


def test_messages_in_every_state_keep_their_ids(write_released, serve):
    ids = write_released(EVERY_STATE)
    running, ran = serve(authenticate=by_header), []
    url, server = running.url, running.server
    server.on()(lambda message: ran.append(message.body) or "new reply")

    assert fetch(url, "refused", "second") == [(ids["refused"], "refused")]
    assert fetch(url, "refused", "first") == []
    assert fetch(url, "confirmed", "first") == fetch(url, "confirmed", "newcomer") == []
    assert fetch(url, "confirmed", "second") == [(ids["confirmed"], "confirmed")]
    assert fetch(url, "waiting") == list(zip(ids["waiting"], [1, LARGE, 3], strict=True))
    assert post(url, "waiting", "new").json()["messages"][0]["event"] == "event"
    assert server.send("waiting").id not in ids["waiting"]

    assert members(server, "news") == ["ann", "bob"]
    for member in "ann", "bob":  # the second still has the body once the first is done with it
        got = fetch(url, member)
        assert [body for _, body in got] == ["small", LARGE]
        acks = [{"type": "ack", "id": id} for id, _ in got]
        assert post(url, member, "new", *acks).json()["messages"] == []

    acks = post(url, "plain", "plain", user("a", 1), user("b", 2)).json()["messages"]
    assert [ack["body"] for ack in acks] == ["old reply to 1", "new reply"] and ran == [2]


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


def test_a_kill_in_mid_migration_loses_nothing(write_released, programs, store, serve):
    script = """
        import itertools, os, signal, sys, simpleio
        from simpleio.server.stores import version1
        calls, convert = itertools.count(), version1._convert_entry

        def convert_or_die(*arguments):
            if next(calls) == int(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGKILL)
            return convert(*arguments)

        version1._convert_entry = convert_or_die
        server = simpleio.Server(sys.argv[1], authenticate=simpleio.server.anonymous)
        server.publish("all", "never stored", ttl=0.001)
    """
    ids = write_released(BACKLOG)
    assert programs.python(script, store, USERS * EACH // 2 + 7).wait(PATIENCE) == -9
    assert_backlog_is_whole(serve(authenticate=by_header), ids, [0])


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


@pytest.mark.parametrize(
    "change", ['send("ann", "late")', 'send("bob", "late")', 'join("bob", "news")', 'leave("ann", "news")']
)
def test_a_released_worker_cannot_commit_afterwards(programs, released, store, serve, change):
    script = f"""
simpleio.threads.Alarm.set = lambda *_: None  # background work that failed would make it refuse everything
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
    refusals, expected = ["refused", "refused"], ["ann"]
    assert worker.communicate("\n", timeout=PATIENCE)[0].split() == [*refusals, "null"]
    assert fetch(running.url, "ann") == early and fetch(running.url, "bob") == []
    assert sorted(members(running.server, "news")) == expected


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

"""Messages on their way up that are retried, expire, or meet a worker that dies or is stopped."""

import asyncio
import contextlib
import json
import os
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import requests
from support import PATIENCE, Seen, eventually, on_every_store_and_mode, on_shared_stores

import simpleio
from simpleio.server.rules import Timings
from simpleio.server.stores.sqlite.store import SqliteStore
from simpleio.server.stores.sqlite.tables import SqliteTransaction

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

APP = """
import contextlib, ctypes, gc, os, simpleio, threading, time
from gunicorn.workers.base import Worker
from simpleio.server.rules import Timings
# With so long a slice, a batch ends only where its worker does.
timings = Timings(lease=float(os.environ["LEASE"]), lease_grace=0.2, heartbeat=0.1, slice=60)
server = simpleio.Server(
    os.environ["STORE"], authenticate=lambda r: r.headers["X-User"], max_attempts=2, timings=timings
)
both = threading.Barrier(2)

@server.on()
def handle(message):
    with open("log", "a") as log:
        print(message.body, message.attempt, os.getpid(), file=log)
    if message.body in ("innocent", "guilty"):  # they die together whenever they are let run together
        with contextlib.suppress(threading.BrokenBarrierError):
            both.wait(60 if message.attempt < 3 else 0.5)
            os._exit(1)
    if message.body in ("fatal", "guilty"):
        os._exit(1)
    if message.body == "endless":  # to gunicorn, this worker has now been silent for an hour
        [worker] = [each for each in gc.get_objects() if issubclass(type(each), Worker) and each.booted]
        os.utime(worker.tmp.fileno(), (time.monotonic() - 3600,) * 2)
    if message.body == "endless" or (message.body == "slow" and message.attempt == 1):
        for _ in range(1200):  # a signal that comes just before a sleep does not end it
            time.sleep(0.05)
    if message.body == "blocks":
        ctypes.CDLL(None).sleep(4)
    return message.body
"""


@pytest.fixture
def workers(programs, store, new_client, tmp_path):
    def workers(*options, lease=0.6, ack_timeout=PATIENCE, count=2, users=("alice",)):
        """A patient client repeats a batch only when its worker has gone, so a stall is no death."""
        programs.write("app.py", APP)
        (log := tmp_path / "log").touch()
        env = {"STORE": store, "LEASE": str(lease)}
        url = programs.gunicorn("app:server", *options, workers=count, env=env).url
        clients = [new_client(url, ack_timeout=ack_timeout, headers={"X-User": user}) for user in users]
        return *clients, lambda: list(map(str.split, log.read_text().splitlines()))

    return workers


@on_shared_stores
@pytest.mark.slow
def test_a_message_that_kills_its_worker_fails_and_the_line_moves_on(workers):
    client, runs = workers()
    before, fatal, after = client.send_many(["before", "fatal", "after"])
    client.connect()
    assert (after.result(3 * PATIENCE), before.result(0)) == ("after", "before")
    assert "killed" in str(fatal.exception(0))
    assert [" ".join(run[:2]) for run in runs()] == [
        *("before 1", "fatal 1"),
        *("before 2", "fatal 2", "fatal 3", "after 2"),
    ]


@pytest.mark.slow
@on_sqlite
def test_suspects_run_side_by_side_until_they_have_died_twice(workers):
    alice, bob, runs = workers("--threads=8", "--preload", count=1, users=("alice", "bob"))
    innocent, guilty = alice.connect().send("innocent"), bob.connect().send("guilty")
    assert innocent.result(2 * PATIENCE) == "innocent" and "killed" in str(guilty.exception(PATIENCE))
    pids = {(body, attempt): pid for body, attempt, pid in runs()}
    assert len(runs()) == 6 and pids["innocent", "2"] == pids["guilty", "2"]


@on_sqlite
@pytest.mark.parametrize("number", [signal.SIGQUIT, signal.SIGINT, signal.SIGABRT])
def test_a_worker_that_is_stopped_in_a_handler_has_not_failed_the_message(workers, number):
    client, runs = workers()
    deliveries = client.send_many(["before", "slow"])
    client.connect()
    os.kill(int(eventually(lambda: runs()[1:])[0][2]), number)
    assert [each.result(PATIENCE) for each in deliveries] == ["before", "slow"]
    assert [run[:2] for run in runs()] == [["before", "1"], ["slow", "1"], ["slow", "2"]]


@on_sqlite
@pytest.mark.slow
def test_a_handler_that_always_outlasts_the_workers_timeout_is_given_up(workers):
    client, runs = workers()
    endless, after = client.send_many(["endless", "after"])
    client.connect()
    assert after.result(3 * PATIENCE) == "after"
    assert "killed" in str(endless.exception(0)) and len(runs()) == 4


@on_shared_stores
@pytest.mark.slow
def test_a_handler_that_blocks_every_greenlet_keeps_its_lease(workers):
    client, runs = workers("--worker-class=gevent", lease=2, ack_timeout=0.2)
    assert client.connect().send("blocks").result(PATIENCE) == "blocks" and len(runs()) == 1


@on_every_store_and_mode
def test_retry_runs_again_ahead_of_later_messages_while_the_rest_goes_on(running, server, new_client, mode):
    runs, ready = Seen(), []

    @server.on()
    def handle(message):
        runs.add((message.body, message.attempt))
        if message.body == "b" and not ready:
            raise simpleio.Retry(after=0.05)
        return message.attempt

    client = new_client(running.url, **mode)
    a, b, c = client.send_many(["a", "b", "c"])
    client.connect().on()(lambda message: "still here")
    runs.wait(4)
    assert a.result(0) == 1 and server.send(client.id).result(PATIENCE) == "still here"
    ready.append(True)
    assert c.result(PATIENCE) == 1
    assert runs == [("a", 1), *(("b", n + 1) for n in range(b.result(0))), ("c", 1)]


def test_retry_ends_at_the_messages_ttl_or_the_servers(serve, new_client):
    running = serve(ttl=0.3)

    @running.server.on()
    def handle(message):
        if message.body == "never":
            raise simpleio.Retry(after=3600)

    client = new_client(running.url).connect()
    brief, patient, after = client.send("never", ttl=0.6), client.send("never"), client.send("after")
    assert after.result(PATIENCE) is None
    assert isinstance(brief.exception(0), simpleio.Expired) and "retry" in str(patient.exception(0))


def test_a_message_that_expires_behind_a_slow_one_never_starts(running, server, new_client):
    runs = []
    server.on()(lambda message: runs.append(message.body) or time.sleep(0.5 * (message.body == "build")))
    client = new_client(running.url)
    _, reboot, after = client.send("build"), client.send("reboot", ttl=0.25), client.send("after")
    client.connect()
    after.result(PATIENCE)
    assert isinstance(reboot.exception(0), simpleio.Expired) and runs == ["build", "after"]


def test_a_reject_carries_data(running, server, new_client):
    def refuse(message):
        raise simpleio.Reject("why", data=message.body or object())

    client = new_client(running.url).connect()
    server.on()(refuse), client.on()(refuse)
    for send in (client.send, lambda body: server.send(client.id, body)):
        errors = [send(body).exception(PATIENCE) for body in ({"field": "name"}, None)]
        assert [(str(error), error.data) for error in errors] == [("why", {"field": "name"}), ("why", None)]


def test_retry_with_a_peer_that_has_no_sessions(running, server):
    server.on()(lambda message: message.attempt if message.attempt > 1 else throw(simpleio.Retry(0)))
    body = {"client": "c", "messages": [{"type": "user", "id": "x"}]}
    answers = [requests.post(running.url, json=body, timeout=PATIENCE).json()["messages"] for _ in range(2)]
    assert answers == [[], [{"type": "ack", "id": "x", "body": 2}]]


def throw(error):
    raise error


@on_sqlite
def test_a_request_that_crosses_the_close_keeps_its_lease(serve, monkeypatch):
    serve = partial(serve, timings=Timings(lease=2 * PATIENCE, lease_grace=0, heartbeat=0.01, slice=0.05))
    renewed, beat, finish = Seen(), SqliteStore.heartbeat, threading.Event()
    monkeypatch.setattr(SqliteStore, "heartbeat", lambda *arguments: beat(*arguments) or renewed.add(1))
    closing = serve(authenticate=lambda request: closing.server.close() or "c")
    other, runs = serve(authenticate=lambda request: "c"), Seen()
    for each in (closing, other):
        each.server.on()(lambda message: runs.add(message.id) or finish.wait(PATIENCE))
    body = {"client": "c", "messages": [{"type": "user", "id": "x"}]}
    with ThreadPoolExecutor() as pool:
        pool.submit(requests.post, closing.url, json=body, timeout=PATIENCE)
        runs.wait(1)
        for _ in range(3):  # which outlasts the lease
            monkeypatch.setattr(time, "time", lambda now=time.time: now() + PATIENCE)
            renewed.wait(len(renewed) + 3)  # the first may have read the clock already
            assert requests.post(other.url, json=body, timeout=PATIENCE).json()["messages"] == []
        finish.set()
        eventually(lambda: requests.post(other.url, json=body, timeout=PATIENCE).json()["messages"])
    assert runs == ["x"]


def one_message(client):
    return {"client": client, "poll": False, "messages": [{"type": "user", "id": "x", "body": client}]}


def acks_for(client, running):
    return requests.post(running.url, json=one_message(client), timeout=PATIENCE).json().get("messages")


@on_sqlite
def test_a_live_process_does_not_uphold_a_lease_that_it_never_heard_of(serve, monkeypatch):
    serve = partial(serve, timings=Timings(lease=0.3, lease_grace=0.3, heartbeat=0.01))
    first, other, runs, finish, update = serve(), serve(), Seen(), threading.Event(), SqliteStore.update
    first.server.on()(lambda message: runs.body(message) or finish.wait(2 * PATIENCE))
    other.server.on()(runs.body)

    def lose_the_answer(store, user, action):
        result = update(store, user, action)
        if update(store, user, holds_a_lease):
            raise simpleio.StoreError("the answer was lost")
        return result

    def holds_a_lease(transaction):
        return any(s.lease for client in transaction.state.clients.values() for s in client.sessions.values())

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(finish.set)
        pool.submit(acks_for, "keeps it beating", first)
        runs.wait(1)
        with monkeypatch.context() as patch:
            patch.setattr(SqliteStore, "update", lose_the_answer)
            assert requests.post(first.url, json=one_message("lost"), timeout=PATIENCE).status_code == 503
        eventually(lambda: acks_for("lost", other))
    assert runs == ["keeps it beating", "lost"]


async def post_to(server, client):
    """Through the ASGI application, with no web server."""
    body = json.dumps(one_message(client)).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    incoming, outgoing = asyncio.Queue(), asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    scope = {"type": "http", "method": "POST", "query_string": b"", "headers": headers}
    await server.asgi(scope, incoming.get, outgoing.put)


@on_sqlite
def test_a_loop_that_ends_while_records_wait_for_the_store_loses_none(new_server, running, tmp_path):
    server, names, runs, finish = new_server(), [f"c{n}" for n in range(40)], [], asyncio.Event()
    other_program = sqlite3.connect(tmp_path / "store.db", PATIENCE, check_same_thread=False)
    running.server.on()(runs.append)

    @server.on()
    async def handle(message):
        runs.append(message)
        await finish.wait()

    async def main():
        posts = [asyncio.create_task(post_to(server, name)) for name in names]
        while len(runs) < len(posts):
            await asyncio.sleep(0.005)
        other_program.execute("BEGIN IMMEDIATE")
        finish.set()
        await asyncio.sleep(0.05)
        threading.Timer(0.2, other_program.close).start()

    asyncio.run(main())
    assert all(acks_for(name, running) for name in names) and len(runs) == len(names)


@on_sqlite
def test_a_worker_that_is_paused_as_it_takes_the_lease_starts_nothing(serve, monkeypatch):
    running = serve(timings=Timings(lease=0.2, lease_grace=0, heartbeat=PATIENCE))  # the pause stops that too
    server = running.server
    runs, pauses, runtime = [], [0.3], server._runtimes.get()
    transact = runtime.transact

    def pausing(*arguments):
        result = transact(*arguments)
        time.sleep(pauses.pop() if pauses else 0)
        return result

    monkeypatch.setattr(runtime, "transact", pausing)
    server.on()(runs.append)
    body = {"client": "c", "messages": [{"type": "user", "id": "x"}]}
    assert requests.post(running.url, json=body, timeout=PATIENCE).json()["messages"] == runs == []
    assert eventually(lambda: requests.post(running.url, json=body, timeout=PATIENCE).json()["messages"])
    assert len(runs) == 1


@on_sqlite
def test_a_message_that_expires_during_a_slow_commit_does_not_start(running, server, new_client, monkeypatch):
    got, client = Seen(), new_client(running.url)
    server.on()(got.body)
    client.connect().send("first").result(PATIENCE)
    save = SqliteTransaction.save
    monkeypatch.setattr(SqliteTransaction, "save", lambda self: time.sleep(0.5) or save(self))
    with pytest.raises(simpleio.Expired):
        client.send("stale", ttl=0.3).result(PATIENCE)
    client.send("last").result(PATIENCE)
    assert got == ["first", "last"]


@on_sqlite
def test_a_heartbeat_that_fails_alone_is_logged(running, server, monkeypatch, caplog):
    monkeypatch.setattr(SqliteStore, "heartbeat", lambda *_: throw(simpleio.StoreError("too many clients")))
    server.on()(lambda message: eventually(lambda: "too many clients" in caplog.text))
    assert acks_for("c", running) == [{"type": "ack", "id": "x", "body": True}]

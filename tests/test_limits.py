"""Each limit works just below it. Far above it, the refusal names the cause and memory does not grow."""

import asyncio
import contextlib
import gc
import itertools
import json
import logging
import tracemalloc

import psycopg
import pytest
from fuzzing import Run, ask_asgi, in_pieces
from support import PATIENCE, eventually

import simpleio
from simpleio.client.http.events import event_bodies
from simpleio.client.mailbox.passes import MOST_EVENTS, Passes
from simpleio.protocol.limits import MAX_ERROR, MAX_HEADER_NAME, MAX_HEADERS, MAX_HEADERS_SIZE, MAX_REQUEST
from simpleio.server.mailbox.clients import MAX_IDLE, MAX_RUNS
from simpleio.testing import pair

MB = 1 << 20


@contextlib.contextmanager
def memory_below(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.fixture
def alice(new_server):
    return lambda **options: new_server(authenticate=lambda request: "alice", **options)


@pytest.mark.parametrize(
    ("make", "limit", "far"),
    [
        (lambda count: {str(n): "" for n in range(count)}, MAX_HEADERS, 100_000),
        (lambda length: {"n" * length: ""}, MAX_HEADER_NAME, 7 * MB),
        (lambda size: {"n": "v" * (size - len('{"n":""}'))}, MAX_HEADERS_SIZE, 7 * MB),
    ],
    ids=["count", "name", "size"],
)
def test_headers(alice, make, limit, far):
    server = alice()
    server.on()(lambda message: dict(message.headers))
    run = Run(server)

    def answer(number, headers):
        return run.post({"type": "user", "id": f"r.{number}", "headers": headers}, poll=False)["messages"][0]

    server.send("alice", headers=make(limit))
    assert run.post()["messages"][0]["headers"] == answer(1, make(limit))["body"] == make(limit)
    for number, headers in enumerate([make(limit + 1), make(far)], 2):
        with memory_below(MB), pytest.raises(ValueError, match=str(limit)):
            server.send("alice", headers=headers)
        assert str(limit) in answer(number, headers)["error"]


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_rejects_text_is_cut_and_its_data_left_out(direction, caplog):
    def reject(message):
        text, data = message.body
        raise simpleio.Reject("\0" * text, data="d" * (data - 2))

    with pair(user="alice") as (server, client):
        server.on()(reject), client.on()(reject)
        send = client.send if direction == "up" else lambda body: server.send("alice", body)
        within = send([MAX_ERROR, MB]).exception(PATIENCE)
        assert str(within).count("\0") == MAX_ERROR and len(within.data) == MB - 2
        beyond = send([20 * MB, 20 * MB]).exception(PATIENCE)
        assert str(beyond) == str(within) and beyond.data is None
    assert "data cannot be sent" in caplog.text and f"the limit is {MB}" in caplog.text


@pytest.mark.slow
def test_live_clients_with_no_request_open(alice):
    server = alice(offline_after=3600)
    first, *_ = [Run(server, f"c{n}") for n in range(MAX_IDLE)]
    assert f"{MAX_IDLE} live clients" in first.post(client="one more", session=None)["error"]
    assert "session" in first.post()


def test_runs_of_one_client_id(alice):
    server = alice()

    def client():
        return server._runtime().transact("alice", lambda box: box.state.clients["c"])

    first, *_ = [Run(server, run=f"r{n}") for n in range(MAX_RUNS)]
    assert len(client().sessions) == MAX_RUNS and "displaced" in first.post()["error"]
    *_, last = [Run(server, run=f"s{n}") for n in range(20 * MAX_RUNS)]
    assert len(client().sessions) == len(client().run.displaced) == MAX_RUNS
    assert "session" in last.post() and "session" not in first.post()


@pytest.mark.parametrize("count", [MOST_EVENTS - 1, 50 * MOST_EVENTS])
def test_the_names_of_passed_events(count):
    passes = Passes()
    with memory_below(MB):
        for n in range(count):
            passes.add(f"event {n}")
    assert len(passes.take_news()) == min(count, MOST_EVENTS)
    assert passes.widen(frozenset([f"event {count - 1}"]))


@pytest.mark.parametrize("chunk", [b"x" * 4096, b"\ndata:" * 512], ids=["one line", "many lines"])
def test_an_event_that_never_ends(chunk):
    limit = 100_000
    assert list(event_bodies(in_pieces(b"data: %b\n\n" % (b"x" * limit), 4096), limit)) == [b"x" * limit]
    with memory_below(MB), pytest.raises(simpleio.ProtocolError, match=f"larger than {limit}"):
        list(event_bodies(itertools.chain([b"data: "], itertools.repeat(chunk, 10_000)), limit))


async def call(server, chunks, headers=()):
    """Gives the status and the answer. The client stays connected."""
    headers = [(b"content-type", b"application/json"), *headers]
    chunks, sent = itertools.chain(chunks, [b""]), []

    async def receive():
        if (chunk := next(chunks, None)) is None:
            await asyncio.Future()
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    async def send(message):
        sent.append(message)

    await server.asgi(
        {"type": "http", "method": "POST", "query_string": b"", "headers": headers}, receive, send
    )
    return sent[0]["status"], json.loads(b"".join(each["body"] for each in sent[1:]))


def test_an_asgi_body(alice):
    server, body = alice(), b'{"client": "c", "poll": false}'.ljust(MAX_REQUEST)
    assert ask_asgi(server, in_pieces(body, 65_536)) == 200
    assert ask_asgi(server, [body, b" "]) == 413
    refusal = 413, {"error": f"the request is larger than {MAX_REQUEST} bytes"}
    with memory_below(2 * MAX_REQUEST):
        assert asyncio.run(call(server, itertools.repeat(b" " * 65_536, 10_000))) == refusal
    with memory_below(MB):
        assert asyncio.run(call(server, [body], [(b"content-length", b"%d" % 10**15)])) == refusal
        assert asyncio.run(call(server, itertools.chain([body[:99]], [b" "] * 30_000)))[0] == 200


def test_max_held_under_asgi(new_server, caplog):
    gc.collect()  # what earlier tests left unread is logged when it is freed
    caplog.clear()
    server = new_server(max_held=20)

    async def crowd():
        polls = [asyncio.create_task(call(server, [b'{"client": "c%d"}' % n])) for n in range(400)]
        answers = [
            await each for each in itertools.islice(asyncio.as_completed(polls, timeout=PATIENCE), 380)
        ]
        assert all(status == 200 and answer["pause"] for status, answer in answers)
        held = [n for n, poll in enumerate(polls) if not poll.done()]
        for n in held:
            server.send(f"c{n}", n)
        assert [(await polls[n])[1]["messages"][0]["body"] for n in held] == held and len(held) == 20

    asyncio.run(crowd())
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "max_held" in warning.getMessage()


@pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)
def test_peek_and_failed(alice):
    server, count = alice(), 1200
    run, mailbox = Run(server), server.mailbox("alice")
    sent = server.send_many("alice", range(2 * count))
    run.post(*({"type": "ack", "id": each.id, "error": "no"} for each in sent[:count]), poll=False)
    for look, first in [(mailbox.failed, 0), (mailbox.peek, count)]:
        for limit in (1, count - 1, 10**30):
            assert [each.body for each in look(limit)] == list(range(first, first + min(limit, count)))
        with pytest.raises(ValueError, match="limit"):
            look(0)


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_staged_messages(alice, postgres_server):
    server = alice(max_mailbox=100)
    server.check()
    with psycopg.connect(postgres_server.url) as connection:
        with memory_below(10 * MB), pytest.raises(simpleio.QueueFull, match="max_mailbox"):
            server.send_many("alice", [0] * 50_000, transaction=connection)
        server.send_many("alice", range(100), transaction=connection)
    eventually(lambda: server.mailbox("alice").status().waiting == 100)

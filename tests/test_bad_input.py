"""Input that is malformed, or past a limit, gets a clear refusal and does no harm."""

import contextlib
import gzip
import json
import logging
import socket
import sqlite3
import sys
import time

import psutil
import pytest
import requests
from fuzzing import (
    RECORDS,
    ask,
    ask_asgi,
    converse,
    echoing_server,
    in_pieces,
    parse_events,
    read_damaged,
    read_events,
    read_id,
    read_response,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import PATIENCE, eventually

import simpleio

fuzz = settings(
    max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4)
anything = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


def mostly(*likely):
    return st.integers(0, 11).flatmap(lambda roll: st.sampled_from(likely) if roll else anything)


ids = mostly("s.1", "s.2", "s.0", "s.²", "s.٣", "s." + "9" * 16, "x", 1, 1.5)
events = mostly("e", None, "\ud800")
times = mostly(0, -1, 0.5, 1e308, -1e308, 2**63)
letters = st.fixed_dictionaries(
    {"type": mostly("user", "ack"), "id": ids},
    optional={
        "body": anything,
        "error": events,
        "event": events,
        "data": anything,
        "date": scalars,
        "headers": mostly({"a": "b"}, {}, {"\ud800": ""}),
        "ttl": times,
        "expires": times,
        "attempt": mostly(1, 2, 0, 2**63),
        "published": mostly(True, False),
        "outcome": mostly("passed", "expired", "started", ""),
    },
)
additions = {
    "stream": mostly("s"),
    "run": mostly("r", "s"),
    "session": mostly("SESSION"),
    "floor": mostly(0, 1, 2, 2**53),
    "cursor": mostly("s.1", "s.0"),
    "window": mostly(0, 1),
    **{flag: mostly(True, False) for flag in ("poll", "receive", "bye", "overlap", "missed", "chosen")},
}
documents = st.fixed_dictionaries(
    {"client": mostly("c", "c", 1, 1e308, -0.0), "messages": st.lists(letters, max_size=3)},
    optional={
        **additions,
        "delivered": st.lists(ids, max_size=2),
        "confirmed": mostly(0, 5),
        "pause": mostly(1),
        "retry": times,
        "clock": times,
        "offers": mostly([], ["stream"]),
        "login": events,
    },
)


@st.composite
def spoilt(draw):
    data = json.dumps(draw(documents)).encode()
    at = draw(st.integers(0, 4 * len(data)))
    return (
        data
        if at > len(data)
        else data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.integers(0, 2)) :]
    )


@pytest.fixture(scope="module")
def fuzzed():
    server = echoing_server()
    yield server
    server.close()


@pytest.mark.slow
@fuzz
@given(spoilt(), st.none() | st.fixed_dictionaries({}, optional=additions))
def test_any_request(fuzzed, body, header):
    sessions = [
        ask(fuzzed, b'{"client": "%s", "stream": "s"}' % name)[1].get("session", "") for name in (b"c", b"1")
    ]
    more = (
        {}
        if header is None
        else {"HTTP_SIMPLEIO_ADDITIONS": json.dumps(header).replace("SESSION", sessions[1])}
    )
    ask(fuzzed, body.replace(b"SESSION", sessions[0].encode()), **more)
    assert ask(fuzzed, b'{"client": "bystander"}')[0] == 200


NAMES = """REQUEST_METHOD CONTENT_TYPE CONTENT_LENGTH QUERY_STRING HTTP_PREFER HTTP_CONTENT_ENCODING
    HTTP_SIMPLEIO_ADDITIONS"""
VALUES = ["GET", "client=1", "client=1e999", "client=%ff", "wait=" + "9" * 400, "9" * 5000, "²", "{}"]


@fuzz
@given(
    st.dictionaries(
        st.sampled_from(NAMES.split()), st.sampled_from(VALUES) | st.text(st.characters(max_codepoint=255))
    )
)
def test_any_environ(fuzzed, environ):
    ask(fuzzed, b'{"client": 1}', **environ)


HEADERS = "accept content-length content-encoding content-type cookie origin prefer simpleio-additions"
header_values = (
    st.sampled_from([*VALUES, "text/event-stream", "gzip", "wait=1"]).map(str.encode) | st.binary()
)


@pytest.mark.slow
@fuzz
@given(
    spoilt() | st.just(b'{"client": "c", "stream": "s", "run": "r", "window": 1}'),
    st.integers(1, 200),
    st.sampled_from(["POST", "POST", "POST", "GET", "PUT"]),
    st.just(b"") | header_values,
    st.dictionaries(st.sampled_from(HEADERS.encode().split()), header_values, max_size=2),
)
def test_any_asgi_request(fuzzed, body, size, method, query, headers):
    ask_asgi(fuzzed, in_pieces(body, size), method, query, {b"accept": b"text/event-stream", **headers})
    assert ask_asgi(fuzzed, [b'{"client": "bystander", "poll": false}']) == 200


@pytest.mark.slow
@fuzz
@given(
    st.lists(
        spoilt().map(b"data: %s\n\n".__mod__)
        | st.sampled_from([b"data:", b"event: x", b":", b"\n", b"\r", b"\xc3", b"\xa9", b"\xef\xbb\xbf"]),
        max_size=5,
    ),
    st.integers(1, 9),
)
def test_any_streamed_response(parts, size):
    read_events(b"".join(parts), size)


@pytest.mark.slow
@fuzz
@given(spoilt())
def test_any_response(data):
    read_response(data)


@fuzz
@given(
    st.lists(
        st.sampled_from([b"data", b"id", b"event", b":", b" ", b"\n", b"\r", b"\xef\xbb\xbf"])
        | st.binary(max_size=2)
    )
)
def test_any_event_stream(parts):
    parse_events(b"".join(parts))


id_parts = st.sampled_from([".", "~", "_", "0", "1", "9" * 15, "²", "٣", "\0", "\ud800"]) | st.text(
    max_size=2
)
changes = st.just((0, 0, "")) | st.tuples(st.integers(-3, 30), st.integers(0, 12), id_parts)
outcomes = st.fixed_dictionaries(
    {},
    optional={
        "outcome": mostly("passed", "started", "deferred", "expired", ""),
        "error": events,
        "body": anything,
        "data": anything,
    },
)
moves = st.one_of(
    st.tuples(st.integers(0, 1), st.just(move), *details)
    for move, *details in [
        ("send", st.sampled_from([None, "a", "b"])),
        ("restart",),
        ("ack", st.integers(0, 5), changes, outcomes),
        ("poll", changes, st.fixed_dictionaries({}, optional={"window": mostly(0, 1), "bye": mostly(True)})),
        ("up", st.fixed_dictionaries({"headers": st.dictionaries(id_parts, id_parts) | anything})),
    ]
)


@fuzz
@given(st.lists(id_parts).map("".join))
def test_any_id(id):
    read_id(id)


@pytest.mark.slow
@settings(fuzz, max_examples=100)
@given(st.lists(moves, min_size=4, max_size=12))
def test_any_cursors_outcomes_and_headers_in_a_real_session(moves):
    converse("memory://", moves)


@pytest.mark.slow
@settings(fuzz, max_examples=30)
@given(st.sampled_from(RECORDS), st.integers(0, 2), st.integers(1, 40))
def test_any_stored_record_that_is_cut_short(tmp_path_factory, place, row, length):
    read_damaged(tmp_path_factory.mktemp("cut") / "store.db", *place, row, (length, 10_000, b""))


@pytest.mark.slow
@settings(fuzz, max_examples=30)
@given(st.sampled_from(RECORDS), st.integers(0, 2), st.integers(0, 200), st.binary(min_size=1, max_size=1))
def test_any_stored_record_with_a_wrong_byte(tmp_path_factory, place, row, at, byte):
    read_damaged(tmp_path_factory.mktemp("byte") / "store.db", *place, row, (at, 1, byte))


CAPPED = """
    import resource, simpleio
    resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))
    server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
    server.on()(lambda message: "fine")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_each_limit_from_just_below_to_far_above_under_a_memory_cap(programs):
    programs.write("app.py", CAPPED)
    master = programs.gunicorn("app:server", "--threads=2")
    workers = psutil.Process(master.pid).children()

    def post(data):
        headers = {"Content-Type": "application/json", "Prefer": "wait=0"}
        answer = requests.post(master.url, data, headers=headers, timeout=PATIENCE)
        assert answer.status_code < 500
        [found] = answer.json().get("messages", [answer.json()])
        return found.get("body") or found["error"]

    def message(body=b"0", id=b"1"):
        message.count += 1
        return b'{"client": "%d", "messages": [{"type": "user", "id": "%s", "body": %s}]}' % (
            message.count,
            id,
            body,
        )

    message.count = 0
    for make, limit, far, cause in [
        (lambda n: message(b'"' + b"x" * (n - 2) + b'"'), 1 << 20, 7 << 20, "limit"),
        (lambda n: message(b"[" * n + b"]" * n), 100, 500_000, "nested"),
        (lambda n: message(id=b"i" * n), 256, 7 << 20, "longer than 256"),
    ]:
        assert post(make(limit)) == "fine" and cause in post(make(limit + 1)) and cause in post(make(far))
    assert post(message().ljust(8 << 20)) == "fine"
    assert "larger" in post(iter([message().ljust((8 << 20) + 1)]))
    for head, status in [
        (f"Content-Length: {(8 << 20) + 1}", b"413"),
        (f"Content-Length: {10**15}", b"413"),
        ("Content-Length: 500", b"400"),
        ("Content-Length: 5", b"400"),
        ("Content-Length: 50\r\nContent-Encoding: gzip", b"415"),
        ("No-Length: given", b"400"),
    ]:
        with socket.create_connection(("127.0.0.1", master.port), PATIENCE) as raw:
            raw.sendall(
                f"POST / HTTP/1.1\r\nHost: h\r\nContent-Type: application/json\r\n{head}\r\n\r\n".encode()
                + message()
            )
            raw.shutdown(socket.SHUT_WR)
            assert raw.recv(12)[-3:] == status
    assert "length <= 100000" in post(b'{"client": 1, "messages": [' + b"0," * 4_000_000 + b"0]}")
    assert post(message()) == "fine" and psutil.Process(master.pid).children() == workers


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_a_gzip_bomb_under_a_memory_cap(programs, scripted):
    bomb = gzip.compress(b" " * (1 << 24)) * 64
    script = """
        import resource, sys, simpleio
        resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))
        with simpleio.Client(sys.argv[1]) as client:
            client.signals.error.connect(lambda _, error: print(error))
            client.send().result(20)
    """
    process = programs.python(script, scripted.url)

    def next_with_a_message():
        while not (request := scripted.next()).bodies:
            request.reply()
        return request

    next_with_a_message().raw(200, bomb, {"Content-Encoding": "gzip"})
    assert "larger than" in process.stdout.readline()
    next_with_a_message().ack()
    assert process.wait(PATIENCE) == 0


def test_no_secret_in_any_log_line_error_or_repr(serve, new_client, new_link, caplog, protocol):
    caplog.set_level(logging.DEBUG, "simpleio")
    running, id = serve(max_held=0, max_mailbox=1), 73737373 if protocol == "simpleio" else "73737373"
    server, link, shown = running.server, new_link(running.url), []
    server.on()(lambda message: shown.append(message) or 1 / 0)
    options = {
        "client_id": id,
        "protocol": protocol,
        "params": {"key": "hunter2"},
        "cookies": {"c": "hunter2"},
    }
    client = new_client(link.url.replace("//", "//me:hunter2@"), headers={"X-Token": "hunter2"}, **options)
    client.signals.error.connect(lambda _, error: shown.extend([error, error.__cause__]))
    shown += [delivery := client.connect().send(), delivery.exception(PATIENCE)]
    link.refuse()
    shown.append(down := server.send(id))
    eventually(lambda: not client.connected and "Retrying" in caplog.text)
    for fails in (lambda: server.send(id), lambda: down.result(0), lambda: client.send().result(0)):
        with pytest.raises((simpleio.Error, TimeoutError)) as caught:
            fails()
        shown.append(caught.value)
    text = repr([shown, client, server, client.stats(), server.stats(), client.close(0)]) + caplog.text
    assert "Retrying" in text and "hunter2" not in text and str(id) not in text


def test_a_failed_count_of_users_makes_no_room(new_server, stack, tmp_path):
    path = tmp_path / "counted.db"
    url = stack.enter_context(simpleio.serve(new_server(f"sqlite:///{path}", max_anonymous=1))).url

    def post(client):
        return requests.post(url, json={"client": client}, headers={"Prefer": "wait=0"}, timeout=PATIENCE)

    assert post("first").ok
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("ALTER TABLE records RENAME TO away")
        time.sleep(1.1)  # the next request counts again
        assert post("first").status_code == 503
        database.execute("ALTER TABLE away RENAME TO records")
    assert post("second").status_code == 429

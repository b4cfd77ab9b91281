"""Polls that are answered with streams: on real servers, through bad proxies, and against bad servers."""

import json
import zlib
from functools import partial

import pytest
from support import PATIENCE, Seen, eventually, skip_client_time, user, watch

import simpleio
from simpleio.client.link.fallback import StreamFallback
from simpleio.client.mailbox.inbound import MANY_ACKS
from simpleio.client.timings import Timings
from simpleio.protocol.limits import WINDOW

APP = """
import simpleio

server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
asgi = server.asgi

@server.on("publish")
def publish(message):
    server.join(message.user, "news")
    server.publish("news", message.body)

def hides_its_streams(environ, start_response):
    def start(status, headers):
        return start_response(status, [each for each in headers if each[0] != "X-Accel-Buffering"])
    return server(environ, start)
"""
GZIP = "proxy_http_version 1.1; gzip on; gzip_types *; gzip_proxied any; gzip_min_length 0;"
SESSION = {"overlap": True, "session": "s", "offers": ["outcomes", "stream"]}


def patient(**others):
    """A busy machine must not look like a proxy that holds the first event back.

    Nor may a greeting be given up: it could still arrive, and then end the stream.
    """
    return Timings(**{"first_event": PATIENCE, "greeting": PATIENCE, **others})


@pytest.fixture
def new_client(new_client):
    return partial(new_client, timings=patient())


def start(programs, kind):
    """The URL of `APP` on that kind of server."""
    programs.write("app.py", APP)
    if kind == "uwsgi":  # it closes each connection, and unless it says so the next request may fail
        return programs.uwsgi("app:server", "--threads=8", "--add-header=Connection: close").url
    if kind == "uvicorn":
        return programs.uvicorn("app:asgi").url
    url = programs.gunicorn(
        "app:server", "--threads=8", "--keep-alive=60"
    ).url  # a close could meet a request
    return url if kind == "gunicorn" else programs.nginx(url, GZIP if kind == "nginx-gzip" else "")


def record_polls():
    """An ``auth`` that notes, for each poll, whether it asks for a stream."""

    def note(request):
        if json.loads(request.body).get("poll", True):
            note.streams.add("text/event-stream" in request.headers["Accept"])
        return request

    note.streams = Seen()
    return note


@pytest.mark.parametrize("kind", ["gunicorn", "uvicorn", "uwsgi", "nginx", "nginx-gzip"])
def test_one_poll_brings_many_messages_one_by_one(programs, new_client, kind):
    polls, got = record_polls(), Seen()
    client = new_client(start(programs, kind), auth=polls)
    client.on()(got.body)
    client.connect()
    for n in range(20):
        client.send(n, "publish")
        got.wait(n + 1)
    assert got == list(range(20)) and polls.streams.count(True) == 1 and polls.streams[-1]
    assert client.stats()["errors"] == 0
    client.disconnect()
    client.connect().send(20, "publish")
    assert got.wait(21) == list(range(21))
    assert client.close() == [] and client.stats()["errors"] == 0


def test_a_proxy_that_buffers_costs_no_message_and_no_error(programs, new_client):
    programs.write("app.py", APP)
    url = programs.gunicorn("app:hides_its_streams", "--threads=8").url
    polls, got = record_polls(), Seen()
    client = new_client(programs.nginx(url, GZIP), auth=polls, timings=patient(first_event=0.3))
    client.on()(got.body)
    client.connect()
    for n in range(5):
        client.send(n, "publish")
        got.wait(n + 1)
    assert got == list(range(5)) and client.stats()["errors"] == 0
    assert polls.streams.count(True) == 1 and not polls.streams[-1]


@pytest.mark.parametrize("options", [{"stream": False}, {"overlap": False}])
def test_options_that_rule_streams_out(running, server, new_client, options):
    polls = record_polls()
    client = new_client(running.url, auth=polls, **options).connect()
    client.on()(lambda message: None)
    for n in range(3):
        server.send(client.id, n).result(PATIENCE)
    assert not any(polls.streams.wait(3))


def test_a_logout_ends_a_stream(serve, new_client):
    logged_in = {"ann"}
    running = serve(authenticate=lambda request: "ann" if logged_in else None)
    polls = record_polls()
    client = new_client(running.url, auth=polls)
    errors, got = watch(client, "error"), Seen()
    client.on()(got.body)
    client.connect()
    eventually(lambda: any(polls.streams))
    running.server.send("ann", "before").result(PATIENCE)
    logged_in.clear()
    running.server.disconnect("ann")
    running.server.send("ann", "after")
    assert errors.wait(1)[0].status == 401 and got == ["before"]


def event(*messages, at=0, **fields):
    response = {"messages": messages, "cursor": f"c.{at}", **SESSION, **fields}
    return b"data: %b\n\n" % json.dumps(response).encode()


def asks_for_stream(exchange):
    return "text/event-stream" in exchange.headers["Accept"]


class Stream:
    """The answer to a poll, written piece by piece."""

    def __init__(self, poll, chunked=True, gzip=False):
        assert asks_for_stream(poll)
        self.poll, self._chunked = poll, chunked
        self._gzip = zlib.compressobj(wbits=31) if gzip else None
        head = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked" if chunked else "HTTP/1.0 200 OK"
        if gzip:
            head += "\r\nContent-Encoding: gzip"
        poll.socket.sendall(f"{head}\r\nContent-Type: text/event-stream; charset=utf-8\r\n\r\n".encode())

    def write(self, data):
        if self._gzip:
            data = self._gzip.compress(data) + self._gzip.flush(zlib.Z_SYNC_FLUSH)
        self._send(data)
        return self

    def _send(self, data):
        self.poll.socket.sendall(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end(self):
        if self._gzip:
            self._send(self._gzip.flush())
        if self._chunked:
            self._send(b"")
            self.poll.answered.set()
        else:
            self.poll.hang_up()


@pytest.fixture
def acks(scripted):
    """The ids that requests other than polls have acknowledged. Only polls wait for the test."""
    acks, hold = Seen(), scripted.script

    def script(exchange):
        if exchange.json.get("poll", True):
            return hold(exchange)
        exchange.ack() if exchange.json.get("bye") else exchange.reply(**SESSION)
        for id in exchange.acked:
            acks.add(id)

    scripted.script = script
    return acks


@pytest.fixture
def greeted(scripted, acks, new_client):
    """Makes a client that has been offered streams. Gives it, and the bodies that it handles."""

    def greeted(handles=True, **options):
        client, got = new_client(scripted.url, **options), Seen()
        if handles:
            client.on()(got.body)
        client.connect()
        greeting = scripted.next()
        assert not asks_for_stream(greeting)
        greeting.reply(cursor="c.0", **SESSION)
        return client, got

    return greeted


@pytest.mark.parametrize("gzip", [False, True])
@pytest.mark.parametrize("chunked", [True, False])
def test_events_are_handled_as_they_come_and_a_clean_end_is_no_failure(
    scripted, acks, greeted, chunked, gzip
):
    client, got = greeted()
    stream = Stream(scripted.next(), chunked, gzip)
    for n in (1, 2):
        stream.write(b": a comment\n\n" + event(user(f"m.{n}", n), at=n))
        acks.wait(n)
    stream.end()
    poll = scripted.next()
    assert got == [1, 2] and client.stats()["errors"] == 0
    assert asks_for_stream(poll) and poll.json["cursor"] == "c.2"
    assert (poll.socket is stream.poll.socket) == chunked


@pytest.mark.parametrize("chunked", [True, False])
def test_a_cut_in_mid_event_loses_nothing_and_keeps_streams(scripted, greeted, chunked):
    client, got = greeted()
    errors = watch(client, "error")
    second = event(user("m.2", 2), at=2)
    Stream(scripted.next(), chunked).write(event(user("m.1", 1), at=1) + second[:-1]).poll.hang_up()
    poll = scripted.next()
    assert poll.json["cursor"] == "c.1" and isinstance(errors.wait(1)[0], simpleio.TransportError)
    poll.reply(cursor="c.1", **SESSION)
    Stream(scripted.next()).write(second)
    assert got.wait(2) == [1, 2]


BAD = {
    "not JSON": b"data: {\n\n",
    "not a response": b"data: []\n\n",
    "not text": event(user("m.2", "?"), at=2).replace(b"?", b"\xff"),
    "too large": event(user("m.2", "x" * 3000), at=2),
    "endless": b"data: " + b"x" * 3000,
}


@pytest.mark.parametrize("gzip", [False, True])
@pytest.mark.parametrize("bad", BAD)
def test_a_bad_event_is_a_failed_attempt(scripted, acks, greeted, bad, gzip):
    client, got = greeted(max_response_size=2000)
    errors = watch(client, "error")
    stream = Stream(scripted.next(), gzip=gzip).write(event(user("m.1", 1), at=1))
    acks.wait(1)
    stream.write(BAD[bad])
    poll = scripted.next()
    assert poll.json["cursor"] == "c.1" and isinstance(errors.wait(1)[0], simpleio.ProtocolError)
    poll.reply(user("m.2", 2), cursor="c.2", **SESSION)
    assert got.wait(2) == [1, 2]
    eventually(lambda: stream.poll.abandoned)


@pytest.mark.parametrize("outage", [False, True])
@pytest.mark.parametrize("how", ["refused", "empty"])
def test_a_failure_before_the_first_event_costs_streams_unless_polls_fail_too(scripted, greeted, how, outage):
    greeted()
    poll = scripted.next()
    poll.raw(502) if how == "refused" else Stream(poll).end()
    if outage:
        scripted.next().raw(502)
    scripted.next().reply(cursor="c.0", **SESSION)
    assert asks_for_stream(scripted.next()) == outage


def test_one_dropped_connection_is_excused(scripted, greeted):
    greeted()
    scripted.next().hang_up()
    for excused in (True, False):
        scripted.next().reply(cursor="c.0", **SESSION)
        poll = scripted.next()
        assert asks_for_stream(poll) == excused
        poll.hang_up()


def test_json_may_answer_and_may_withdraw_the_offer(scripted, greeted):
    # The answer to a lone ack would renew the offer.
    client, got = greeted(timings=patient(linger=PATIENCE))
    scripted.next().reply(user("m.1", 1), cursor="c.1", **SESSION)
    poll = scripted.next()
    assert asks_for_stream(poll) and got.wait(1) == [1]
    poll.reply(cursor="c.1", overlap=True, session="s")
    assert not asks_for_stream(scripted.next()) and client.stats()["errors"] == 0


def test_the_first_event_confirms_the_polls_acks_however_many(scripted, greeted):
    # So that the poll waits for them all.
    greeted(timings=patient(linger=PATIENCE))
    scripted.next().reply(*(user(f"m.{n}") for n in range(1, 1001)), cursor="c.1000", **SESSION)
    poll = scripted.next()
    assert len(poll.acked) > MANY_ACKS
    Stream(poll).write(event(at=1000)).poll.hang_up()
    assert not set(scripted.next().acked) & set(poll.acked)


@pytest.mark.parametrize("cause", ["time", "flush", "close", "ack", "awaited message", "many"])
def test_acks_of_published_messages_gather_until_there_is_a_cause(scripted, acks, greeted, cause):
    client, got = greeted(timings=patient(gather=1 if cause == "time" else 10 * PATIENCE))
    client.on("ack")(lambda message: message.ack())
    stream = Stream(scripted.next())
    for n in (1, 2, 3):
        stream.write(event(user(f"m.{n}", n, published=True), at=n))
        got.wait(n)
    eventually(lambda: client.stats()["inbox"] == 0)
    if cause in ("flush", "close"):
        getattr(client, cause)(PATIENCE)
    elif cause == "ack":
        stream.write(event(user("m.4", event="ack", published=True), at=4))
    elif cause == "awaited message":
        stream.write(event(user("m.4"), at=4))
    elif cause == "many":
        stream.write(event(*(user(f"m.{n}", published=True) for n in range(4, 1000)), at=999))
    acks.wait(3)
    first = next(each for each in scripted.requests if each.acked)
    if cause == "time":
        assert first.at - stream.poll.at > 0.9
    else:
        assert first.acked[:3] == ["m.1", "m.2", "m.3"]


def test_a_new_handler_replaces_the_stream_with_one_that_has_no_cursor(scripted, acks, greeted):
    client, got = greeted(handles=False)
    client.on("other")(got.body)
    stream = Stream(scripted.next()).write(event(user("m.1", 1, event="late"), at=1))
    acks.wait(1)
    client.on("late")(got.body)
    poll = scripted.next()
    assert "cursor" not in poll.json and eventually(lambda: stream.poll.abandoned)
    Stream(poll).write(event(user("m.1", 1, event="late"), at=1))
    assert got.wait(1) == [1] and client.stats()["errors"] == 0


def test_a_server_that_ignores_the_window_cannot_fill_the_inbox(scripted, greeted):
    # So that only `open` starts a poll.
    client, _ = greeted(handles=False, timings=patient(full_inbox=10 * PATIENCE, unclaimed=10 * PATIENCE))
    errors = watch(client, "error")
    stream = Stream(scripted.next()).write(event(*(user(f"m.{n}") for n in range(WINDOW)), at=1))
    stream.write(event(user("one.more"), at=2))
    assert "more than it was asked for" in str(errors.wait(1)[0]) and client.stats()["inbox"] == WINDOW
    for n in range(3):
        client.open()
        scripted.next().reply(user(f"extra.{n}"), cursor=f"c.{n + 3}", **SESSION)
        eventually(lambda: not client._runtime()._core.flying and client.stats()["inbox"] > WINDOW)
    client.open()
    assert scripted.next().json["cursor"] == "c.3" and client.stats()["inbox"] == WINDOW + 1


def test_streams_that_end_at_once_are_paced(scripted, greeted):
    # A busy machine must not make them look held.
    greeted(timings=patient(held=PATIENCE, quick=PATIENCE))
    polls = []
    for _ in range(6):
        polls.append(scripted.next())
        Stream(polls[-1]).write(event()).end()
    assert polls[-1].at - polls[0].at > 0.5


def test_cut_streams_teach_the_client_a_proxys_limit(scripted, greeted, monkeypatch):
    greeted()
    for _ in range(2):
        stream = Stream(scripted.next()).write(event())
        skip_client_time(monkeypatch, 6)
        stream.poll.hang_up()
        scripted.next().reply(cursor="c.0", **SESSION)
    poll = scripted.next()
    assert asks_for_stream(poll) and float(poll.headers["Prefer"].removeprefix("wait=")) < 25


def test_a_redirect_that_adds_a_slash_is_remembered_while_it_holds(scripted, new_client):
    new_client(scripted.url, params={"a": "b"}).connect()
    scripted.next().raw(307, headers={"Location": "/messages/?a=b"})
    scripted.next().reply()
    scripted.next().raw(404)
    scripted.next().raw(307, headers={"Location": "/elsewhere/?a=b"})
    scripted.next().reply()
    paths = [each.path.removesuffix("?a=b") for each in scripted.requests.wait(6)]
    assert paths == ["/messages", "/messages/", "/messages/", "/messages", "/elsewhere/", "/messages"]


def test_each_blamed_stream_doubles_the_pause_until_one_opens():
    trust, now = StreamFallback(Timings()), 0.0
    for pause in [60, 120, 240, 480, 600, 600]:
        trust.stream_failed(now)
        trust.request_succeeded(now)
        trust.request_failed()  # a later outage says nothing about streams
        assert not trust.allows(now + pause - 1) and trust.allows(now + pause)
        now += pause
    trust.stream_opened()
    trust.stream_failed(now)
    assert trust.allows(now + 60)


def test_an_answer_from_before_an_outage_does_not_blame_the_stream():
    trust = StreamFallback(Timings())
    trust.stream_failed(10)
    trust.request_succeeded(9)
    trust.request_failed()
    assert trust.allows(10)

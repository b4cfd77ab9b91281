"""Slow links, forgetful NATs, content filters, caches and long outages."""

import io
import itertools
import json
import math
import threading
import time
from socketserver import ThreadingMixIn
from types import SimpleNamespace
from urllib.parse import urljoin, urlsplit
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import pytest
import requests
from support import PATIENCE, PATIENT_GREETING, Seen, eventually, watch

import simpleio
from simpleio.client import clock
from simpleio.client.http.endpoint import Endpoint
from simpleio.client.http.transport import Silence, Transport
from simpleio.client.link.batch_size import FIRST, LEAST, BatchSize
from simpleio.client.link.content_filter import ContentFilter
from simpleio.client.link.limits import Limit, answer_limit
from simpleio.client.link.retry import spread_delay, spread_retry_after
from simpleio.client.mailbox.attempts import Attempt, Lane
from simpleio.client.mailbox.batches import Batcher
from simpleio.client.mailbox.queues import Queues
from simpleio.client.mailbox.sender import Sender
from simpleio.client.timings import Timings
from simpleio.protocol.limits import BATCH
from simpleio.protocol.messages import Ack, Request, RequestAdditions
from simpleio.protocol.wire import Encoded

# Slow links. Times are a twentieth of the defaults, so 400 kB/s stands for 20 kB/s.

SCALED = {"ack_timeout": 0.5, "poll_timeout": 1.75}
RATE = 400_000


@pytest.mark.slow
def test_a_backlog_drains_over_a_slow_link(running, server, new_link, new_client, protocol):
    link, got = new_link(running.url, upload_rate=RATE), Seen()
    server.on()(got.body)
    client = new_client(link.url, protocol=protocol, **SCALED)
    bodies = [f"{n:0200}" for n in range(4000)]
    client.send_many(bodies)
    assert client.connect().flush(PATIENCE) and got == bodies
    assert link.uploaded < 1.5 * 250 * len(bodies)


@pytest.mark.slow
def test_one_large_message_crosses_a_slow_link_once(running, server, new_link, new_client):
    # A second greeting would carry the message, which runs only in a session.
    link = new_link(running.url, upload_rate=RATE)
    server.on()(lambda message: len(message.body))
    client = new_client(link.url, **SCALED, timings=PATIENT_GREETING).connect()
    assert client.send("x" * 900_000).result(PATIENCE) == 900_000 and link.uploaded < 1_000_000


@pytest.mark.slow
def test_a_link_turns_slow_and_batches_are_cut_anew(running, server, new_link, new_client, mode):
    link, got = new_link(running.url), []
    server.on()(lambda message: got.append(message.body) or int(message.body))
    client = new_client(link.url, **SCALED, **mode).connect()
    bodies = [f"{n:0200}" for n in range(5000)]
    client.send_many(bodies[:3000])[-1].result(PATIENCE)
    link.upload_rate = RATE
    deliveries = client.send_many(bodies[3000:])
    assert [delivery.result(PATIENCE) for delivery in deliveries] == list(range(3000, 5000))
    assert got == bodies


def test_a_backlog_comes_down_a_link_that_cuts_every_long_response(
    running, server, new_link, new_client, any_mode
):
    link, got = new_link(running.url, cut_after=(60_000, 60_000)), Seen()
    client, bodies = new_client(link.url, **any_mode), [f"{n:0200}" for n in range(2000)]
    client.on()(got.body)
    last = server.send_many(client.id, bodies)[-1]
    client.connect()
    last.result(PATIENCE)
    assert got.wait(len(bodies)) == bodies  # the simpleio protocol confirms a message before it is handled


@pytest.mark.parametrize("limit", [30_000, 200_000])
def test_a_backlog_goes_up_a_link_that_cuts_every_long_request(
    running, got, new_link, new_client, protocol, limit
):
    client = new_client(new_link(running.url, cut_after=(limit, limit)).url, protocol=protocol)
    bodies = [f"{n:0200}" for n in range(2000)]
    client.send_many(bodies)
    assert client.connect().flush(PATIENCE) and got == bodies


def test_small_messages_with_long_replies_pass_a_link_that_cuts(running, server, new_link, new_client, mode):
    server.on()(lambda message: "x" * 50_000)
    client = new_client(new_link(running.url, cut_after=(300_000, 300_000)).url, **mode)
    deliveries = client.send_many(range(20))
    client.connect()
    assert [len(each.result(PATIENCE)) for each in deliveries] == [50_000] * 20


@pytest.mark.parametrize("fault", ["502", "cut with no length"])
def test_a_backlog_comes_through_a_gateway_that_fails_long_responses(
    running, server, scripted, new_client, fault
):
    def forward(request):
        headers = {"Content-Type": "application/json", "Prefer": "wait=0"}
        body = requests.post(running.url, request.data, headers=headers, timeout=PATIENCE).content
        if len(body) < 100_000:
            request.raw(200, body)
        elif fault == "502":
            request.raw(502)
        else:
            request.socket.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + body[:1000])
            request.hang_up()

    scripted.script, client, got = forward, new_client(scripted.url), Seen()
    client.on()(got.body)
    last = server.send_many(client.id, [f"{n:10000}" for n in range(40)])[-1]
    client.connect()
    last.result(PATIENCE)
    assert list(map(int, got)) == list(range(40))


def test_sends_that_pass_do_not_undo_the_shrinking_of_acks():
    queues = Queues()
    batcher, sender = Batcher(queues, 10, Timings(), consecutive=False), Sender(queues, "stream", 10)
    queues.put_back([], [Ack(str(n), b"1" * 1000) for n in range(1000)])

    def attempt(lane, acks, size):
        return Attempt(
            0, 0, 10, 0, False, size, lane, Request("me", [], acks, RequestAdditions(), 0), [], False
        )

    for most in (FIRST, FIRST // 4, LEAST):
        batch = batcher.take(Lane.ACK, sender, 0, messages=False, acks=True, just_one=False)
        assert most / 2 < batch.size <= most
        batcher.failed(attempt(Lane.ACK, batch.acks, batch.size), simpleio.TransportError("cut"), 0)
        batcher.answered(attempt(Lane.SEND, [], 10_000), 0.01)


def test_a_greeting_asks_for_no_messages_even_when_it_carries_one(scripted, new_client):
    client = new_client(scripted.url)
    client.send(1)
    client.connect()
    assert scripted.next().json["window"] == 0
    assert scripted.next(lambda request: request.bodies == [1]).json["window"] == 0


def test_a_message_that_cannot_come_down_holds_up_no_send(running, server, new_link, new_client, any_mode):
    got, link = Seen(), new_link(running.url, cut_after=(100_000, 200_000), seed=1)
    server.on()(got.body)
    for_ever = simpleio.Backoff(min=1000, max=1000)
    client = new_client(link.url, backoff=for_ever, **any_mode)
    client.on()(lambda message: None)
    server.send(client.id, "x" * 500_000)
    client.connect()
    for n in range(3):
        eventually(lambda: "last error" in repr(client))  # a poll has failed, and its backoff has begun
        client.send(n).result(PATIENCE)
    assert got.wait(3) == [0, 1, 2] and client.stats()["received"] == 0


def test_batch_size():
    size = BatchSize(10, Timings())
    assert size.budget(0) == FIRST and size.timeout(10 * FIRST, 10) == 100
    size.answered(100, 0.001), size.answered(100, 9), size.unanswered(100, 2)
    assert size.budget(0) == FIRST  # small batches say nothing
    size.answered(FIRST, 0.001)
    assert size.budget(0) == BATCH and size.timeout(BATCH, 10) == 10
    size.allowed.failed(1000, 0)
    assert (size.budget(1), size.budget(601)) == (500, BATCH)
    size.answered(800_000, 8)
    assert size.budget(601) == 500_000
    for _ in range(9):
        size.unanswered(size.budget(601), 2)
    assert size.budget(601) == LEAST


def test_a_lone_large_message_that_fails_gets_the_time_of_an_unknown_link():
    size = BatchSize(10, Timings())
    size.answered(FIRST, 0.001)
    assert size.timeout(14 * FIRST, 10) == 10
    size.unanswered(14 * FIRST, 1)
    assert size.timeout(14 * FIRST, 10) == 140


# Idle connections


def test_connections_that_a_nat_forgot_are_not_used(serve, new_link, new_client, monkeypatch):
    skipped = 0
    ahead = SimpleNamespace(time=lambda: time.time() + skipped, monotonic=lambda: time.monotonic() + skipped)
    for module in ("simpleio.client.http.transport", "simpleio.testing.link"):
        monkeypatch.setattr(f"{module}.time", ahead)
    running = serve(hold=0.1)
    server = running.server
    server.on()(lambda message: message.body)
    client = new_client(
        new_link(running.url, forget_after=24).url, ack_timeout=35, timings=PATIENT_GREETING
    ).connect()
    client.on()(lambda message: time.sleep(0.05) or message.body)  # so that its ack misses the poll
    assert client.send(0).result(PATIENCE) == server.send(client.id, 0).result(PATIENCE) == 0
    eventually(lambda: not client._runtime()._core.inbox.owed)
    for _ in range(2):  # in steps, so that the polls keep their own connection in use
        skipped += 13
        count = server.stats()["requests"]
        eventually(lambda count=count: server.stats()["requests"] >= count + 2)
    assert client.send(1).result(PATIENCE) == server.send(client.id, 1).result(PATIENCE) == 1
    assert client.stats()["errors"] == 0


def test_a_connection_that_went_silent_halves_the_pause_that_is_trusted(scripted, stack, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    options = dict.fromkeys(["headers", "params", "auth", "cookies", "cert", "proxies"])
    endpoint = Endpoint(scripted.url, verify=True, **options)
    transport = Transport(endpoint, endpoint.new_jar(), 35, 1000, Timings())
    stack.callback(transport.close)
    scripted.script = lambda request: request.data == b"0" or request.reply()

    def is_reused_after(pause):
        nonlocal now
        transport.exchange(Encoded(b"1"), 0, PATIENCE)
        now += pause
        transport.exchange(Encoded(b"1"), 0, PATIENCE)
        before, after = [each.socket for each in scripted.requests if each.data == b"1"][-2:]
        return before is after

    assert [is_reused_after(pause) for pause in (-1, 21, 16)] == [False, False, True]
    now += 16
    with pytest.raises(Silence):
        transport.exchange(Encoded(b"0"), 0, 0.01)
    assert [is_reused_after(pause) for pause in (9, 7, 1000, 16)] == [False, True, False, True]


def test_a_limit_recovers_by_successes_or_else_by_time():
    count, hold = answer_limit(100), Limit(25, shrink=0.5, relearn=600)
    sizes = []
    for passes in (False, True, False, False, False, False, False, True, True):
        count.passed() if passes else count.failed(count.at(0), 0)
        sizes.append(math.ceil(count.at(1e9)))
    assert sizes == [100, 100, 100, 25, 7, 2, 1, 2, 4]
    hold.failed(10, 0), hold.passed()
    assert (hold.at(599), hold.at(600)) == (5, 25)


# Content filters


@pytest.fixture
def filtered(stack, new_server):
    """Our server behind a filter, which refuses what ``filtered.refuses(method, body)`` is true of."""
    server = new_server(hold=0.2)

    def site(environ, start):
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        refused = site.refuses(environ["REQUEST_METHOD"], body)
        site.log.add((environ["REQUEST_METHOD"], body, refused))
        if refused:
            start("403 Forbidden", [("Content-Length", "0")])
            return []
        return server({**environ, "wsgi.input": io.BytesIO(body), "wsgi.multithread": True}, start)

    class Threaded(ThreadingMixIn, WSGIServer):
        daemon_threads = True

    class Quiet(WSGIRequestHandler):
        def log_message(self, *_):
            pass

    http = stack.enter_context(make_server("127.0.0.1", 0, site, Threaded, Quiet))
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    stack.callback(http.shutdown)
    site.url, site.server, site.log, site.got = (
        f"http://127.0.0.1:{http.server_port}/",
        server,
        Seen(),
        Seen(),
    )
    site.refuses = lambda method, body: b"DROP TABLE" in body
    server.on()(site.got.body)
    return site


def test_a_filtered_message_fails_alone(filtered, new_client, any_mode):
    client = new_client(filtered.url, **any_mode).connect()
    deliveries = client.send_many([*range(40), "DROP TABLE", *range(40, 80)])
    deliveries[-1].result(PATIENCE)
    error = deliveries[40].exception(0)
    assert error.status == 403 and "for its content" in str(error) and filtered.got == list(range(80))
    counts = [
        (len(json.loads(body)["messages"]), no) for method, body, no in filtered.log if method == "POST"
    ]
    alone = [n for n, each in enumerate(counts) if each == (1, True)]
    assert len(alone) == 3 and all((0, False) in counts[a:b] for a, b in itertools.pairwise(alone))


def test_a_filtered_reply_fails_alone(filtered, new_client, mode):
    client = new_client(filtered.url, **mode).connect()
    client.on()(lambda message: message.body)
    client.wait_connected(PATIENCE)
    first, bad, last = filtered.server.send_many(client.id, [1, "DROP TABLE", 2])
    assert (first.result(PATIENCE), last.result(PATIENCE)) == (1, 2)
    assert "did run, but its reply was refused" in str(bad.exception(PATIENCE))


def test_nothing_fails_while_every_post_is_refused(filtered, new_client, any_mode):
    client = new_client(filtered.url, **any_mode).connect()
    client.wait_connected(PATIENCE)
    filtered.refuses = lambda method, body: method == "POST"
    errors, delivery = watch(client, "error"), client.send(1)
    errors.wait(10)
    filtered.refuses = lambda method, body: False
    delivery.result(PATIENCE)
    assert filtered.got == [1]


def test_three_filtered_messages_in_a_row_are_an_outage(filtered, new_client, any_mode):
    client = new_client(filtered.url, **any_mode).connect()
    deliveries = client.send_many([f"DROP TABLE {n}" for n in range(5)])
    assert [delivery.exception(PATIENCE).status for delivery in deliveries[:3]] == [403] * 3
    watch(client, "error").wait(8)
    filtered.refuses = lambda method, body: False
    deliveries[-1].result(PATIENCE)
    assert filtered.got == ["DROP TABLE 3", "DROP TABLE 4"]


def test_a_filter_and_a_foreign_server_that_has_no_ids(scripted, new_client):
    got = []

    def answer(request):
        if b"DROP TABLE" in request.data:
            request.raw(403)
        elif request.method == "POST":
            got.extend(request.json["messages"])
            request.reply()

    scripted.script = answer
    deliveries = new_client(scripted.url, protocol="simpleio").connect().send_many([1, 2, "DROP TABLE", 3])
    deliveries[-1].result(PATIENCE)
    assert got == [1, 2, 3] and deliveries[2].exception(0).status == 403


def test_a_refused_empty_request_clears_a_suspect():
    verdict = ContentFilter()
    assert not verdict.refused(["a"], 200, 0) and not verdict.refused(["a"], 200, 0)
    verdict.empty_refused()
    assert [verdict.refused(["a"], 200, 0) for _ in range(3)] == [False, False, True]


# Caches


def test_a_proxy_that_caches_every_get(scripted, serve, new_client):
    running, cache = serve(hold=0.2), {}

    def proxy(request):
        if request.method == "POST" or request.path not in cache:
            headers = {name: value for name, value in request.headers.items() if name != "Host"}
            url = urljoin(running.url, "?" + urlsplit(request.path).query)
            answer = requests.request(request.method, url, data=request.data, headers=headers, timeout=60)
            cache[request.path] = answer.content
            return request.raw(answer.status_code, answer.content)
        request.raw(200, cache[request.path])

    scripted.script = proxy
    client = new_client(scripted.url, protocol="simpleio", stream=False).connect()
    for n in range(3):
        # With nothing to confirm, a poll is a GET. Until then it is a POST, which could take the message.
        eventually(lambda n=n: sum(request.method == "GET" for request in list(scripted.requests)) > n)
        running.server.send(client.id, n)
        assert client.receive(PATIENCE).body == n
    polls = [request.path for request in list(scripted.requests) if request.method == "GET"]
    assert len(set(polls)) == len(polls) > 1


# Long outages


def test_clients_fall_out_of_step_in_a_long_outage(scripted, new_client):
    class LongFromTheSixth(simpleio.Backoff):
        def delay(self, attempts):
            return self.min if attempts < 5 else self.max

    scripted.script = lambda request: request.raw(503)
    began, backoff = clock.now(), LongFromTheSixth(min=0.001, max=1000)
    clients = [new_client(scripted.url, backoff=backoff).connect() for _ in range(20)]
    eventually(lambda: all(client.stats()["errors"] == 6 for client in clients))
    delays = [client._runtime()._core.retry.retry_at - began for client in clients]
    assert min(delays) >= 500 and max(delays) - min(delays) > 200


def test_spread():
    backoff = simpleio.Backoff()
    assert [spread_delay(backoff, n, 1) for n in range(8)] == [0.1, 0.2, 0.4, 0.8, 1.6, 1.6, 3.2, 5]
    assert spread_delay(backoff, 99, 0) == spread_delay(simpleio.Backoff(10, 10), 99, 1) == 10
    assert (spread_retry_after(1, 1), spread_retry_after(60, 1)) == (1, 75)

"""The simpleio protocol: our client against the habits of the original server, and our server as raw HTTP."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from support import PATIENCE, PATIENT_GREETING, Seen, eventually, skip_client_time, watch

import simpleio


class Original:
    """Holds every request, POSTs too, until the next one comes or there is a message."""

    def __init__(self):
        self.lock = threading.Lock()
        self.held = None
        self.unconfirmed = {}
        self.got, self.delivered = Seen(), Seen()

    def __call__(self, request):
        with self.lock:
            if self.held:
                self.held.reply(status="new connection")
            self.held = request
            for id in request.json.get("delivered", []):
                self.unconfirmed.pop(id, None)
                self.delivered.add(id)
            for message in request.json.get("messages", []):
                self.got.add(message)
            self.offer()

    def push(self, id, data):
        with self.lock:
            self.unconfirmed[id] = {"id": id, "date": "2014-01-01T00:00:00.000Z", "data": data}
            self.offer()

    def offer(self):
        if self.held and self.unconfirmed:
            self.held.reply(*self.unconfirmed.values(), status="new messages")
            self.held = None


@pytest.fixture
def original(scripted):
    scripted.script = Original()
    return scripted.script


@pytest.fixture
def client(scripted, new_client):
    return new_client(scripted.url, protocol="simpleio")


def test_a_get_when_idle_and_a_new_request_to_send(scripted, new_client):
    client = new_client(scripted.url, protocol="simpleio", timings=PATIENT_GREETING)
    client.connect()
    scripted.next().reply(status="polling timeout")
    held = scripted.next()
    assert (held.method, held.data) == ("GET", b"") and held.path.startswith(f"/messages?client={client.id}&")
    assert held.headers["Accept"] == "application/json" and "Content-Type" not in held.headers
    assert type(client.id) is int and 0 < client.id < 2**53
    first = client.send({"a": 1}, "named")
    post = scripted.next()
    assert post.json == {
        "client": client.id,
        "delivered": [],
        "messages": [{"event": "named", "data": {"a": 1}}],
    }
    assert post.headers["Content-Type"] == "application/json;charset=UTF-8" and not held.abandoned
    second = client.send("bare")
    post.hang_up()
    retry = scripted.next(lambda request: request.data)
    assert retry.json["messages"] == [{"event": "named", "data": {"a": 1}}, "bare"] and not first.done()
    retry.reply()
    assert first.result(PATIENCE) is second.result(PATIENCE) is None


@pytest.mark.slow
def test_sends_are_confirmed_although_posts_are_held_and_then_all_is_quiet(scripted, original, client):
    client.connect().wait_connected(PATIENCE)
    for n in range(20):
        client.send(n).result(5)  # no hold ever ends by itself here
    assert original.got == list(range(20))
    time.sleep(0.3)
    before = len(scripted.requests)
    time.sleep(1.2)
    assert len(scripted.requests) == before and original.held and client.stats()["errors"] == 0


def test_ids_are_echoed_as_they_came_before_the_handler_ends(scripted, original, new_client):
    # A second request would be given the messages too.
    client = new_client(scripted.url, protocol="simpleio", timings=PATIENT_GREETING)
    got, finish = Seen(), threading.Event()
    client.on("price")(lambda message: got.add(("price", message.body)) or finish.wait(PATIENCE))
    client.on()(lambda message: got.add((message.event, message.body)))
    original.push(2**53 - 1, {"event": "price", "data": 5, "recipient": "x"})
    original.push(0.25, {"data": [1]})
    original.push("7", {"other": 1})
    original.push(8, "plain")
    original.push(9, {"event": "ping"})
    client.connect()
    assert list(map(repr, original.delivered.wait(5))) == [str(2**53 - 1), "0.25", "'7'", "8", "9"]
    finish.set()
    assert got.wait(5) == [("price", 5), (None, [1]), (None, {"other": 1}), (None, "plain"), ("ping", None)]


def test_a_message_that_comes_again_is_confirmed_again_and_handled_once(scripted, original, new_client):
    # A second request would be given the message too.
    client = new_client(scripted.url, protocol="simpleio", timings=PATIENT_GREETING)
    got = Seen()
    client.on()(got.body)
    client.connect()
    for count, id in enumerate([1, 1, 2], 1):
        original.push(id, {"event": "e", "data": id})
        original.delivered.wait(count)
    assert got.wait(2) == [1, 2] and original.delivered == [1, 1, 2]


def test_both_ways_at_once(original, client):
    got = Seen()
    client.on()(got.body)
    client.connect()
    for n in range(300):
        original.push(n, {"event": "e", "data": n})
        client.send(n)
        time.sleep(0.001 * (n % 3))
    assert client.flush(PATIENCE) and got.wait(300) == original.got == list(range(300))


def test_endless_retries_with_a_growing_delay(scripted, new_client):
    scripted.script = lambda request: request.raw(500)
    new_client(
        scripted.url,
        protocol="simpleio",
        backoff=simpleio.Backoff(min=0.01, max=0.08),
        timings=PATIENT_GREETING,
    ).connect()
    gaps = [b.at - a.at for a, b in itertools.pairwise(scripted.requests.wait(9))]
    assert all(gap >= (min(0.01 * 2**n, 0.08) if n < 5 else 0.04) for n, gap in enumerate(gaps))


@pytest.mark.parametrize("body", ["<html>", "", "null", "[]", "{}", '{"status": "ok"}', '{"messages": [{}]}'])
def test_a_200_that_is_not_the_protocol_confirms_nothing(scripted, client, body):
    scripted.script = lambda request: request.raw(200, body.encode())
    delivery, seen = client.send(1), watch(client, "connected", "error")
    client.connect()
    assert all(isinstance(error, simpleio.ProtocolError) for error in seen.wait(4)) and not delivery.done()


def test_options_that_do_not_fit():
    for options in ({"client_id": "abc"}, {"client_id": 2**53}, {"overlap": False}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            simpleio.Client("http://127.0.0.1:9/", protocol="simpleio", **options)


def post(url, **body):
    return requests.post(url, json=body, headers={"Prefer": "wait=0"}, timeout=PATIENCE)


def test_our_server_with_raw_requests(running, server):
    got = []
    server.on()(lambda message: got.append((message.event, message.body, message.user)))
    lookalikes = [{"event": "x", "data": 1, "more": 2}, {"event": 5}, {"event": None}, "event", None]
    answer = post(running.url, client=12.5, messages=[{"event": "x", "data": 1}, *lookalikes])
    assert answer.json() == {"messages": [], "status": "polling timeout"}
    assert got == [("x", 1, "12.5"), *((None, body, "12.5") for body in lookalikes)]
    with ThreadPoolExecutor() as pool:
        held = pool.submit(requests.get, running.url, {"client": 7, "_": 1}, timeout=PATIENCE)
        eventually(lambda: server.stats()["held"])
        assert post(running.url, client=7, messages=[1]).ok and not held.done()
        delivery = server.send(7, [1], "news")
        answer = held.result(PATIENCE).json()
    message = {
        "id": delivery.id,
        "date": answer["messages"][0]["date"],
        "data": {"event": "news", "data": [1]},
    }
    assert answer == {"messages": [message], "status": "new messages"}
    assert post(running.url, client=7).json() == answer
    assert post(running.url, client=7, delivered=[delivery.id, 5]).json()["messages"] == []
    assert delivery.result(PATIENCE) is None


def test_our_server_does_not_confirm_what_it_has_not_run(running, server):
    got, finish = Seen(), threading.Event()
    server.on()(lambda message: got.body(message) or finish.wait(PATIENCE))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, running.url, client=7, messages=[1])
        got.wait(1)
        second = post(running.url, client=7, messages=[2])
        finish.set()
    assert (first.result().status_code, second.status_code, got) == (200, 429, [1])


def test_malformed_requests(running):
    for field, response in [
        ("client", requests.get(running.url, timeout=PATIENCE)),
        ("client", requests.get(running.url + "?client=abc", timeout=PATIENCE)),
        ("client", post(running.url, client=True)),
        ("delivered", post(running.url, client=1, delivered=[{}])),
        ("messages", post(running.url, client=1, messages={})),
        (
            "Additions",
            requests.get(running.url + "?client=1", headers={"Simpleio-Additions": "{"}, timeout=9),
        ),
    ]:
        assert response.status_code == 400 and field in response.json()["error"]


@pytest.mark.slow
def test_our_two_ends_keep_the_promise_through_cuts(running, server, new_link, new_client):
    link = new_link(running.url, cut_after=(1, 30_000), late_copies=0.3, seed=1)
    client = new_client(link.url, protocol="simpleio")
    up, down = [], Seen()
    server.on()(lambda message: up.append(message.body))
    client.on()(down.body)
    client.connect()
    for start in range(0, 10_000, 50):
        sent = client.send_many(range(start, start + 50)) + server.send_many(
            client.id, range(start, start + 50)
        )
        assert [delivery.result(PATIENCE) for delivery in sent] == [None] * 100
    assert up == down.wait(10_000) == list(range(10_000)) and link.cuts > 50


def test_our_two_ends_keep_bodies_and_tell_of_failures(running, server, new_client):
    client = new_client(running.url, protocol="simpleio")
    up, down = Seen(), Seen()
    server.on()(lambda message: up.add((message.event, message.body)))
    server.on("bad")(lambda message: 1 / 0)
    client.on()(lambda message: down.add((message.event, message.body)) or 1 / 0)
    sent = list(itertools.product([None, "e"], [None, 0, {}, {"event": "x", "data": 1}, {"data": 1}]))
    bad = client.send(event="bad")
    for event, body in sent:
        client.send(body, event), server.send(client.id, body, event)
    client.connect()
    assert up.wait(10) == down.wait(10) == sent
    assert isinstance(bad.exception(PATIENCE), simpleio.RemoteError)


def test_a_client_with_no_taker_leaves_messages_on_our_server(running, server, new_client):
    server.on()(lambda message: None)
    waiting = server.send(7, "kept")
    with new_client(running.url, protocol="simpleio", client_id=7) as sender:
        for _ in range(3):
            sender.send().result(PATIENCE)
    assert not waiting.done()
    reader = new_client(running.url, protocol="simpleio", client_id=7).connect()
    eventually(lambda: server.stats()["held"])
    assert reader.receive(PATIENCE).body == "kept"


class Busy:
    """A client of ours whose handler is held up, so that what it is sent waits in its inbox."""

    def __init__(self, running, new_client, **options):
        self.server, self.got, self.go_on = running.server, Seen(), threading.Event()
        self.client = new_client(running.url, protocol="simpleio", client_id=7, **options)
        self.client.on()(lambda message: self.got.body(message) or self.go_on.wait(PATIENCE))
        self.client.connect()
        self.server.send(7, "slow", ttl=600).result(PATIENCE)  # confirmed as it starts

    def send(self, **ttls):
        before = self.client.stats()["received"]
        deliveries = [self.server.send(7, body, ttl=ttl) for body, ttl in ttls.items()]
        eventually(lambda: self.client.stats()["received"] == before + len(ttls))
        return deliveries


def test_a_message_that_expires_in_the_inbox_is_no_success(running, new_client, monkeypatch):
    """The server's clock does not skip, so it would offer the message again if over a minute were left."""
    busy = Busy(running, new_client)
    first, brief, last = busy.send(first=None, brief=55, last=None)
    first.result(PATIENCE)
    skip_client_time(monkeypatch, 55)
    busy.go_on.set()
    last.result(PATIENCE)
    assert busy.got.wait(3) == ["slow", "first", "last"] and not brief.done()


def test_a_confirmed_message_that_expires_in_the_inbox_is_missed(running, new_client, monkeypatch):
    busy = Busy(running, new_client)
    missed = watch(busy.client, "missed")
    busy.send(stale=7200)[0].result(PATIENCE)
    skip_client_time(monkeypatch, 7201)
    busy.go_on.set()
    assert missed.wait(1) and busy.got == ["slow"]


def test_what_is_unconfirmed_at_close_goes_to_the_next_run_in_order(running, new_client, caplog):
    busy = Busy(running, new_client)
    first, _, _ = busy.send(first=None, brief=600, last=None)
    first.result(PATIENCE)
    busy.client.close(0)
    eventually(lambda: "Closed with 1 confirmed message(s)" in caplog.text)
    busy.go_on.set()
    busy.got.wait(2)
    successor = new_client(running.url, protocol="simpleio", client_id=7).connect()
    assert [successor.receive(PATIENCE).body for _ in range(2)] == ["brief", "last"]
    assert busy.got == ["slow", "first"]


def test_what_is_unconfirmed_can_be_withdrawn(running, server, new_client):
    busy = Busy(running, new_client)
    first, brief = busy.send(first=None, brief=600)
    first.result(PATIENCE)
    assert server.mailbox(7).drop(brief.id) == 1
    eventually(lambda: busy.client.stats()["inbox"] == 2)
    server.send(7, "last")
    busy.go_on.set()
    assert busy.got.wait(3) == ["slow", "first", "last"]


def test_what_is_unconfirmed_stays_with_its_user(serve, new_client):
    running, user = serve(authenticate=lambda request: request.headers["User"]), ["7"]
    running.server.on()(lambda message: None)
    busy = Busy(running, new_client, auth=lambda request: request.headers.update(User=user[0]) or request)
    first, brief = busy.send(first=None, brief=600)
    first.result(PATIENCE)
    user[0] = "bob"
    busy.client.send().exception(PATIENCE)
    running.server.send("bob", "for bob")
    busy.go_on.set()
    assert busy.got.wait(3) == ["slow", "first", "for bob"] and not brief.done()


def test_close_gets_its_last_ids_past_a_server_that_holds_every_request(original, client, caplog):
    client.connect()
    for id in range(600):
        original.push(id, id)
    client.receive(PATIENCE)
    client.close(PATIENCE)
    assert "before" not in caplog.text and len(original.delivered) >= client.stats()["received"]

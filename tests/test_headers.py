"""Messages' headers, in both directions, and with peers that cannot take them."""

import asyncio
import queue
from contextlib import closing

import pytest
import requests
from support import PATIENCE

import simpleio
from simpleio.protocol.limits import MAX_HEADERS, MAX_HEADERS_SIZE
from simpleio.server.rules import Timings
from simpleio.testing import pair

TENANT = {"tenant": "é", "empty": ""}
TRACE = {"traceparent": "00-1-2-01", "tracestate": "a=b", "baggage": "c=d"}


def echo(peer):
    """Reply with the headers. Returns a queue of the messages that were handled."""
    seen = queue.Queue()

    @peer.on()
    def handle(message):
        seen.put(message)
        return message.headers

    return seen


def post(client, **fields):
    """One request from a plain lpio client, to the server that ``client`` uses."""
    with requests.Session() as session:
        session.trust_env = False
        body, url = {"client": "plain", **fields}, client._config.endpoint.shown
        return session.post(url, json=body, headers={"Prefer": "wait=0"}, timeout=PATIENCE).json()["messages"]


def test_headers_go_up():
    with pair() as (server, client):
        echo(server)
        deliveries = [client.send(headers=TENANT), *client.send_many([1, 2], ttl=90, headers=TRACE)]
        deliveries += [client.send(), client.send(headers={})]
        assert [each.result(PATIENCE) for each in deliveries] == [TENANT, TRACE, TRACE, {}, {}]


@pytest.mark.parametrize("store", ["memory://", "sqlite:///{}/store.db"])
def test_headers_go_down(store, tmp_path):
    server = simpleio.Server(store.format(tmp_path), authenticate=simpleio.server.anonymous)

    async def send_from_a_loop():
        await server.asend("u", headers=TENANT)
        await server.asend_many("u", [1], headers=TENANT)
        await server.apublish("news", headers=TENANT)

    with closing(server), pair(server, user="u") as (_, client):
        seen = echo(client)
        server.join("u", "news")
        server.send("u", headers=TENANT)
        server.send_many("u", [1], headers=TENANT)
        server.publish("news", headers=TENANT)
        asyncio.run(send_from_a_loop())
        server.send("u")
        assert [seen.get(timeout=PATIENCE).headers for _ in range(7)] == [TENANT] * 6 + [{}]


def test_an_outbox_keeps_headers_for_the_next_run(tmp_path):
    first = simpleio.Client("http://127.0.0.1:9/", outbox=tmp_path / "outbox")
    first.send(headers=TENANT)
    first.close(0)
    with closing(simpleio.Server("memory://", authenticate=simpleio.server.anonymous)) as server:
        seen = echo(server)
        with pair(server, outbox=tmp_path / "outbox"):
            assert seen.get(timeout=PATIENCE).headers == TENANT


@pytest.mark.parametrize(
    ("headers", "error"),
    [
        ([("a", "b")], TypeError),
        ({"a": 1}, TypeError),
        ({1: "a"}, TypeError),
        ({"": "a"}, ValueError),
        ({"a": "\ud800"}, ValueError),
        ({"a": "x" * MAX_HEADERS_SIZE}, ValueError),
        ({str(n): "" for n in range(MAX_HEADERS + 1)}, ValueError),
    ],
)
def test_bad_headers_are_not_sent(headers, error):
    server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
    with closing(server), closing(simpleio.Client("http://127.0.0.1:9/")) as client:
        for send in (client.send, client.send_many, server.send, server.publish):
            with pytest.raises(error):
                send(["u"] if send == client.send_many else "u", headers=headers)


def test_headers_past_the_limit_are_refused_on_arrival():
    with pair() as (server, client):
        seen = echo(server)
        [ack] = post(client, messages=[{"type": "user", "id": "1", "headers": {"a": "x" * MAX_HEADERS_SIZE}}])
        assert "the limit is" in ack["error"]
        assert seen.empty()


def test_the_simpleio_protocol_fails_headers_and_leaves_tracing_out():
    with pair(user="u", protocol="simpleio") as (server, client):
        up, down = echo(server), echo(client)
        for seen, error, send in [
            (up, simpleio.ProtocolError, client.send),
            (down, simpleio.RemoteError, lambda body, headers: server.send("u", body, headers=headers)),
        ]:
            deliveries = [send(n, headers=each) for n, each in enumerate([None, TENANT, TRACE])]
            with pytest.raises(error, match="has headers"):
                deliveries[1].result(PATIENCE)
            handled = [seen.get(timeout=PATIENCE) for _ in range(2)]
            assert [(each.body, each.headers) for each in handled] == [(0, {}), (2, {})]


def test_a_message_skips_an_old_client_and_reaches_a_new_one(new_server):
    patient = new_server(timings=Timings(at_hand=PATIENCE))  # the new one's poll may be late
    with pair(patient, user="u") as (server, client):
        assert post(client) == []
        delivery = server.send("u", 1, headers=TENANT)
        server.send("u", 2, headers=TRACE)
        assert [(each["body"], "headers" in each) for each in post(client)] == [(2, False)]
        assert client.receive(PATIENCE).headers == TENANT
        assert delivery.result(PATIENCE) is None


def test_a_plain_server_is_not_given_a_message_with_headers(scripted):
    arrived = queue.Queue()

    def script(exchange):
        letters = exchange.of_type("user")
        for letter in letters:
            arrived.put(letter)
        exchange.reply(*[{"type": "ack", "id": letter["id"]} for letter in letters])

    scripted.script = script
    with closing(simpleio.Client(scripted.url)) as client:
        refused, traced = client.send(1, headers=TENANT), client.send(2, headers=TRACE)
        client.connect()
        assert isinstance(refused.exception(PATIENCE), simpleio.ProtocolError)
        assert not refused.sent
        assert arrived.get(timeout=PATIENCE) == {"type": "user", "id": traced.id, "body": 2}


def test_a_client_that_cannot_take_a_published_message_is_told_that_it_missed_one():
    with pair(user="u", protocol="simpleio") as (server, client):
        seen, missed = echo(client), queue.Queue()
        client.signals.missed.connect(lambda _: missed.put(True))
        server.join("u", "news")
        server.send("u", 0, headers=TRACE).result(PATIENCE)
        assert missed.empty()
        server.publish("news", 1, headers=TENANT)
        assert missed.get(timeout=PATIENCE)
        server.send("u", 2).result(PATIENCE)
        assert [seen.get(timeout=PATIENCE).body for _ in range(2)] == [0, 2]
        assert missed.empty()

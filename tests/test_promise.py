"""Once and in order, over real sockets that fail."""

import threading
from functools import partial

import pytest
from support import (
    PATIENCE,
    Seen,
    eventually,
    free_port,
    on_every_store,
    on_every_store_and_mode,
    reply,
    watch,
)

import simpleio
from simpleio.client.timings import Timings


@pytest.fixture
def new_client(new_client):
    """Streams come back at once. Otherwise a few early cuts would leave the rest of a test to plain polls."""
    return partial(new_client, timings=Timings(stream_pause=0))


@pytest.mark.slow
def test_ten_thousand_each_way_through_cuts_and_late_copies(running, server, new_link, new_client, mode):
    link = new_link(running.url, cut_after=(1, 30_000), late_copies=0.3, seed=1)
    client = new_client(link.url, **mode)
    up, down, sent_up, sent_down = [], [], [], []
    server.on("up")(lambda message: up.append(message.body) or -message.body)
    client.on("down")(lambda message: down.append(message.body) or [message.body])
    client.connect()
    for start in range(0, 10_000, 50):
        sent_up += client.send_many(range(start, start + 50), "up")
        sent_down += server.send_many(client.id, range(start, start + 50), "down")
        sent_up[-1].result(PATIENCE), sent_down[-1].result(PATIENCE)
    assert [delivery.result(0) for delivery in sent_up] == [-n for n in range(10_000)]
    assert [delivery.result(PATIENCE) for delivery in sent_down] == [[n] for n in range(10_000)]
    assert up == down == list(range(10_000))
    assert link.cuts > 100 and link.copies > 50


@on_every_store
def test_a_lost_response_brings_the_same_replies_and_no_second_call(
    running, server, new_link, new_client, any_mode
):
    link = new_link(running.url)
    client = new_client(link.url, **any_mode)
    calls = []

    @server.on()
    def handler(message):
        calls.append(message.body)
        if len(calls) == 3:
            link.cut()
        if message.body == "b":
            raise simpleio.Reject("not b")
        return len(calls)

    a, b, c = client.send_many(["a", "b", "c"])
    client.connect()
    assert (a.result(PATIENCE), str(b.exception(PATIENCE)), c.result(PATIENCE)) == (
        reply(any_mode, 1),
        "not b",
        reply(any_mode, 3),
    )
    assert calls == ["a", "b", "c"] and client.stats()["errors"]


@pytest.mark.parametrize(("threads", "protocol"), [(1, "simpleio"), (8, "lpio")])
def test_a_hundred_thousand_sends_in_a_tight_loop(serve, new_client, threads, protocol):
    running = serve(max_request_size=1_000_000, max_message_size=1000)
    got = []
    running.server.on()(lambda message: got.append(message.body))
    client = new_client(running.url, protocol=protocol).connect()
    each = 100_000 // threads
    senders = [
        threading.Thread(target=lambda t=t: [client.send([t, n]) for n in range(each)])
        for t in range(threads)
    ]
    for sender in senders:
        sender.start()
    for sender in senders:
        sender.join()
    assert client.flush(60)
    for t in range(threads):
        assert [n for sender, n in got if sender == t] == list(range(each))
    assert running.server.stats()["refused"] == 0


def test_a_server_that_restarts_empty(serve, new_client, any_mode):
    port = free_port()
    first = serve(port)
    client = new_client(first.url, **any_mode)
    missed, got = watch(client, "missed"), Seen()
    client.on()(got.body)
    client.connect()
    for delivery in first.server.send_many(client.id, [1, 2, 3]):
        delivery.result(PATIENCE)
    first.close()
    waiting = client.send("sent meanwhile")
    server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
    server.on()(lambda message: message.body.upper())
    with simpleio.serve(server, port=port):
        server.send(client.id, 4).result(PATIENCE)
        assert waiting.result(PATIENCE) == reply(any_mode, "SENT MEANWHILE")
    assert got.wait(4) == [1, 2, 3, 4] and missed == ["missed"]


@pytest.mark.slow
def test_a_slow_consumer_stops_the_producer(serve, new_client, mode):
    running = serve(max_mailbox=30_000)
    server, client = running.server, new_client(running.url, **mode).connect()
    server.on()(lambda message: "heard")
    with pytest.raises(TimeoutError):
        client.receive(0)  # or it would be no consumer, and would pass them
    deliveries = server.send_many(client.id, range(30_000))
    with pytest.raises(simpleio.QueueFull):
        server.send(client.id, "one too many")
    eventually(lambda: client.stats()["inbox"] > 10_000)
    requests = client.stats()["requests"]
    with pytest.raises(TimeoutError):
        deliveries[0].result(1.5)
    assert client.stats()["inbox"] <= 20_000 and client.stats()["requests"] - requests < 10
    assert client.send("still open").result(PATIENCE) == "heard"
    assert [client.receive(PATIENCE).body for _ in range(30_000)] == list(range(30_000))
    deliveries[-1].result(PATIENCE)


@pytest.mark.slow
def test_a_slow_consumer_that_confirms_on_arrival_stops_the_producer_too(serve, new_client):
    running = serve(max_mailbox=10_000)
    client, sent = new_client(running.url, protocol="simpleio").connect(), 0
    with pytest.raises(TimeoutError):
        while sent <= 20_000:
            sent += 5000
            running.server.send_many(client.id, range(sent - 5000, sent))[-1].result(2)
    assert client.stats()["inbox"] <= 20_000 and client.stats()["requests"] < 50
    assert [client.receive(PATIENCE).body for _ in range(sent)] == list(range(sent))


@pytest.mark.parametrize("limit", [{"max_pending": 3}, {"max_pending_bytes": 3500}])
def test_a_full_queue_blocks_then_refuses(running, server, new_client, limit, protocol):
    server.on()(lambda message: None)
    client = new_client(running.url, protocol=protocol, queue_timeout=0.05, **limit)
    client.send_many(["x" * 1000] * 2)
    with pytest.raises(simpleio.QueueFull):
        client.send_many(["x" * 1000] * 2)
    client.send("x" * 1000)
    with pytest.raises(simpleio.QueueFull, match="connect"):
        client.send("x" * 1000)
    assert client.stats()["pending"] == 3


def test_a_blocked_sender_goes_on_when_there_is_room(running, server, new_client):
    got = []
    server.on()(lambda message: got.append(message.body))
    client = new_client(running.url, max_pending=2, queue_timeout=PATIENCE).connect()
    for n in range(50):
        client.send(n)
    assert client.flush(PATIENCE) and got == list(range(50))


def test_a_slow_batch_is_answered_in_parts(running, server, new_client, mode):
    first_confirmed, got = threading.Event(), []

    @server.on()
    def handler(message):
        got.append(message.body)
        return first_confirmed.wait(1.1 if message.body == 0 else PATIENCE)

    client = new_client(running.url, **mode)
    deliveries = client.send_many(range(3))
    deliveries[0].add_done_callback(lambda _: first_confirmed.set())
    client.connect()
    assert [delivery.result(PATIENCE) for delivery in deliveries] == [False, True, True]
    assert got == [0, 1, 2]


@on_every_store_and_mode
def test_large_replies_stay_within_the_response_limit(running, server, new_client, mode):
    client = new_client(running.url, **mode)
    for peer in (server, client):
        peer.on()(lambda message: "x" * 1_000_000)
    deliveries = client.send_many(range(20)) + server.send_many(client.id, range(20))
    client.connect()
    assert {len(delivery.result(PATIENCE)) for delivery in deliveries} == {1_000_000}
    assert client.stats()["errors"] == 0

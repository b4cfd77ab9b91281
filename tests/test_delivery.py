"""Sending, and the future that comes of it."""

import asyncio
import concurrent.futures as futures
import datetime
import gc
import time
from functools import partial

import psutil
import pytest
from support import (
    PATIENCE,
    PATIENT_GREETING,
    Seen,
    eventually,
    free_port,
    our_threads,
    watch,
)

import simpleio
from simpleio.client.timings import Timings


@pytest.fixture
def client(running, server, new_client):
    server.on()(lambda message: message.body)
    return new_client(running.url)


def nested(depth):
    body = "x"
    for level in range(depth):
        body = [body, '"]\\'] if level % 2 else {"[": body}
    return body


def circular():
    body = []
    body.append(body)
    return body


BAD = {
    "object": (object(), TypeError),
    "tuple key": ({(1, 2): 3}, TypeError),
    "nan": ([float("nan")], ValueError),
    "surrogate": ("\ud800", ValueError),
    "large": ("x" * 2**20, simpleio.MessageTooLarge),
    "deep": (nested(101), simpleio.MessageTooLarge),
    "very deep": (nested(20_000), simpleio.MessageTooLarge),
    "circular": (circular(), simpleio.MessageTooLarge),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_body_raises_and_the_rest_go(running, server, new_client, name, protocol):
    got = []
    server.on()(lambda message: got.append(message.body))
    client = new_client(running.url, protocol=protocol)
    body, error = BAD[name]
    client.send("before")
    for send in (client.send, lambda body: client.send_many([1, body]), lambda body: server.send("u", body)):
        with pytest.raises(error):
            send(body)
    assert client.stats()["pending"] == 1
    client.connect().send("after").result(PATIENCE)
    assert got == ["before", "after"]


def test_bodies_at_the_limits(client):
    for body in ("x" * (2**20 - 2), nested(100), [[]] * 1000):
        assert client.connect().send(body).result(PATIENCE) == body


def test_the_body_is_serialised_at_once(running, client, new_client):
    client = new_client(running.url, json_default=str)
    body = [datetime.date(2020, 1, 2)]
    delivery = client.send(body)
    body.clear()
    client.connect()
    assert delivery.result(PATIENCE) == ["2020-01-02"]


def test_it_is_a_future(client):
    deliveries = client.send_many(range(2000))
    cancelled = client.send("never")
    assert isinstance(cancelled, futures.Future) and not cancelled.sent and cancelled.cancel()
    assert futures.wait([cancelled, *deliveries], 0).done == {cancelled}
    client.connect()
    assert not futures.wait(deliveries[:1000], PATIENCE).not_done
    assert sorted(done.result(0) for done in futures.as_completed(deliveries, PATIENCE)) == list(range(2000))
    assert deliveries[0].sent and not deliveries[0].cancel()
    with pytest.raises(futures.CancelledError):
        cancelled.result()

    async def main():
        return await asyncio.wait_for(asyncio.wrap_future(client.send("async")), PATIENCE)

    assert asyncio.run(main()) == "async"
    assert client.stats()["confirmed"] == 2001


def test_an_async_callback_is_refused_in_any_form(client):
    class Listener:
        async def heard(self, delivery): ...

    for callback in Listener.heard, Listener().heard, partial(Listener.heard, None), 5:
        with pytest.raises(TypeError):
            client.send(callback=callback)
    assert client.stats()["pending"] == 0


def test_callbacks_run_in_order_even_if_added_late(client):
    seen = Seen()
    deliveries = [client.send(n, callback=seen.add) for n in range(100)]
    assert client.connect().flush(PATIENCE)
    deliveries[0].add_done_callback(seen.add)
    assert seen.wait(101) == [*deliveries, deliveries[0]]


def test_expiry(client, server):
    stale, fresh = client.send("stale", ttl=0.01), client.send("fresh", ttl=60)
    with pytest.raises(simpleio.Expired, match="never sent"):
        stale.result(PATIENCE)
    with pytest.raises(simpleio.Expired):
        server.send(client.id, "stale", ttl=0.01).result(PATIENCE)
    server.send(client.id, "fresh")
    assert client.connect().receive(PATIENCE).body == fresh.result(PATIENCE) == "fresh"
    assert not stale.sent and server.stats()["handled"] == 1


def test_a_refused_connection_leaves_a_message_unsent(new_client):
    # After a late greeting the message is tried too, and cannot be cancelled during a try.
    client = new_client(f"http://127.0.0.1:{free_port()}/", timings=PATIENT_GREETING)
    delivery = client.send(1)
    watch(client.connect(), "error").wait(2)
    assert delivery.cancel()


def test_a_failure_that_nobody_reads_is_logged(client, caplog):
    client.send("read", ttl=0.01).exception(PATIENCE)
    gc.collect()
    caplog.clear()
    client.send_many(["unread"] * 3, ttl=0.01)
    eventually(lambda: "3 message(s) failed and nobody read" in caplog.text)


def test_close_fails_and_returns_what_is_left(running, client, new_link, new_client):
    link = new_link(running.url)
    client = new_client(link.url).connect()
    client.wait_connected(PATIENCE)
    link.stall()
    delivery = client.send(1)
    eventually(lambda: delivery.sent)
    assert not delivery.cancel() and not client.flush(0.01)
    assert client.close(0.05) == [delivery]
    with pytest.raises(simpleio.Closed, match="outcome unknown"):
        delivery.result(0)
    for call in (client.connect, client.receive, client.wait_connected):
        with pytest.raises(simpleio.Closed):
            call()


def test_disconnect_keeps_the_queue(client):
    changes = watch(client, "connected", "disconnected")
    client.connect().connect().wait_connected(PATIENCE)
    client.disconnect()
    client.disconnect()
    delivery = client.send(1)
    with pytest.raises(TimeoutError, match="connect"):
        delivery.result(0.05)
    with client:
        pass
    assert delivery.result(0) == 1
    assert changes.wait(4) == ["connected", "disconnected"] * 2


@pytest.mark.parametrize("stop", ["disconnect", "close"])
def test_stopping_during_a_held_poll_leaves_no_thread_or_socket(running, server, new_client, any_mode, stop):
    def sockets():
        return [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == running.port]

    before = our_threads()
    client = new_client(running.url, **any_mode).connect()
    eventually(lambda: server.stats()["held"])
    assert sockets()
    getattr(client, stop)()
    names = {f"simpleio-{name}" for name in ("poll", "send", "ack", "dispatch")}
    eventually(lambda: not {thread.name for thread in our_threads() - before} & names and not sockets(), 5)


def test_the_multiplexer_collects_for_its_duration(running, client, new_client):
    multiplex = simpleio.Multiplexer(duration=60)
    batches = watch(multiplex, "messages")
    client = new_client(running.url, multiplex=multiplex).connect()
    client.wait_connected(PATIENCE)
    dropped = client.send("dropped")
    assert [item.body for item in multiplex.reset()] == ["dropped"] and dropped.cancelled()
    deliveries = [client.send(n) for n in range(3)]
    assert not futures.wait(deliveries, 0.1).done
    assert [item.body for item in multiplex.get()] == [0, 1, 2]
    assert client.flush(PATIENCE)
    assert [[item.body for item in batch] for batch in batches.wait(1)] == [[0, 1, 2]]


def test_a_multiplexer_on_its_own():
    multiplex = simpleio.Multiplexer()
    multiplex.add("a"), multiplex.add("b")
    assert multiplex.get() == multiplex.reset() == ["a", "b"] and multiplex.get() == []


@pytest.mark.parametrize("watched", [False, True])
def test_callbacks_that_are_added_while_acks_arrive_run_in_order(client, watched):
    client.connect().wait_connected(PATIENCE)
    for _ in range(3):
        seen = Seen()
        deliveries = client.send_many(range(4000))
        if watched:
            futures.wait(deliveries[::3], 0)
        for delivery in deliveries[:3000]:
            delivery.add_done_callback(lambda done, seen=seen: seen.add(done.result(0)))
        eventually(deliveries[0].done)
        for delivery in deliveries[3000:]:
            delivery.add_done_callback(lambda done, seen=seen: seen.add(done.result(0)))
        assert seen.wait(4000) == list(range(4000))


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_late_callback_does_not_overtake_those_of_its_batch(running, server, new_client, side):
    # Acks are settled in order only if they go one request at a time, and the client gives none of those up.
    client = new_client(running.url, overlap=False, timings=Timings(linger=PATIENCE))
    server.on()(lambda message: message.body)
    client.on()(lambda message: message.body)
    seen, bodies = Seen(), range(5000)
    *early, last = client.send_many(bodies) if side == "client" else server.send_many(client.id, bodies)
    for delivery in early:
        delivery.add_done_callback(seen.add)
    client.connect()
    deadline = time.monotonic() + PATIENCE
    while not last.done():  # no sleep: the moment to catch is the one at which it is settled
        assert time.monotonic() < deadline
    last.add_done_callback(seen.add)
    assert seen.wait(5000) == [*early, last]


def test_a_handler_or_callback_may_await_a_delivery(client, server):
    async def ask(send):
        first = send()
        first.result(PATIENCE)  # one that is settled already, and one that is not
        both = asyncio.gather(asyncio.wrap_future(first), asyncio.wrap_future(send()))
        return await asyncio.wait_for(both, PATIENCE)

    client.on("ask")(lambda message: asyncio.run(ask(lambda: client.send("up"))))
    client.on("echo")(lambda message: message.body)
    assert server.send(client.connect().id, event="ask").result(PATIENCE) == ["up", "up"]

    seen = Seen()
    down = partial(server.send, client.id, "down", "echo")
    down().add_done_callback(lambda _: seen.add(asyncio.run(ask(down))))
    assert seen.wait(1) == [["down", "down"]]

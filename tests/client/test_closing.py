"""What the end of a client leaves behind, and code that calls back into it at awkward moments."""

import asyncio
import logging
import threading
import time

import pytest
from support import PATIENCE, PATIENT_CLIENT, Seen, eventually, skip_client_time, watch

import simpleio
from simpleio.client.mailbox.phases import Phase


def test_what_receive_handed_over_during_close_does_not_come_again(running, server, new_client, mode):
    server.send_many("c", range(3000))
    first, got = new_client(running.url, client_id="c", **mode).connect(), Seen()
    reader = threading.Thread(target=lambda: [got.body(message) or time.sleep(0.0002) for message in first])
    reader.start()
    got.wait(20)
    first.close(PATIENCE)
    reader.join(PATIENCE)
    second = new_client(running.url, client_id="c", **mode).connect()
    assert got + [second.receive(PATIENCE).body for _ in range(3000 - len(got))] == list(range(3000))


def test_a_closed_client_is_offline_at_once(running, server, new_client, mode):
    for _ in range(30):
        client = new_client(running.url, **mode, timings=PATIENT_CLIENT).connect()
        client.wait_connected(PATIENCE)
        client.close(PATIENCE)
    assert server.online() == []


def test_a_stuck_send_leaves_time_for_acks(running, server, new_client, monkeypatch):
    finish, got, left = threading.Event(), Seen(), Seen()
    server.on()(lambda message: finish.wait(PATIENCE))
    client = new_client(running.url)
    client.on()(lambda message: got.body(message) or time.sleep(0.002))
    deliveries = server.send_many(client.id, range(5000))
    stuck = client.connect().send()
    got.wait(1)
    runtime, timeout = client._runtime(), 10 * PATIENCE
    core = runtime._core

    def skip_half_of_the_timeout():
        with runtime.lock:
            skip_client_time(monkeypatch, timeout / 2)
            runtime.monitor.progressed()

    threading.Thread(target=lambda: left.add(client.close(timeout))).start()
    eventually(lambda: core.phase is Phase.FLUSHING)
    skip_half_of_the_timeout()
    eventually(lambda: core.phase is Phase.DRAINING and not core.inbound.handler_running)
    eventually(lambda: sum(delivery.done() for delivery in deliveries) == len(got))
    skip_half_of_the_timeout()
    assert left.wait(1) == [[stuck]]
    finish.set()
    assert sum(delivery.done() for delivery in deliveries) == len(got) < 5000


def test_a_log_handler_may_send(running, server, new_client):
    @server.on("bad")
    def refuse(message):
        raise simpleio.Reject("for the shipper")  # the collector may log other tests' failures, in any lock

    server.on("log")(lambda message: None)
    client, logged = new_client(running.url).connect(), Seen()

    class Shipper(logging.Handler):
        def emit(self, record):
            text = record.getMessage()
            if "nobody read" in text and "shipper" in text:  # another thread must be able to use the client
                other = threading.Thread(target=client.send, args=(1, "log"))
                other.start()
                other.join(5)
                logged.add(other.is_alive())

    logging.getLogger("simpleio").addHandler(handler := Shipper())
    try:
        client.send(event="bad")
        assert logged.wait(1)[0] is False
    finally:
        logging.getLogger("simpleio").removeHandler(handler)


def test_a_handler_that_is_cancelled_fails_once(running, server, new_client):
    client = new_client(running.url).connect()

    def handler(message):
        raise asyncio.CancelledError

    for peer, send in [(server, client.send), (client, lambda: server.send(client.id))]:
        errors = watch(peer, "error")
        peer.on()(handler)
        assert isinstance(send().exception(PATIENCE), simpleio.RemoteError) and len(errors) == 1


def test_slow_callbacks_hold_the_sender_back(running, server, new_client):
    server.on()(lambda message: None)
    finish, called = threading.Event(), Seen()
    client = new_client(running.url, max_pending=500, queue_timeout=0.5).connect()
    with pytest.raises(simpleio.QueueFull, match="callbacks"):
        for n in range(5000):
            client.send(n, callback=lambda _: called.add(finish.wait(PATIENCE)))
    finish.set()
    called.wait(n)
    assert client.send().result(PATIENCE) is None


def test_a_clock_jump_does_not_run_a_handler_twice(running, server, new_link, new_client, monkeypatch):
    link, calls, finish = new_link(running.url), Seen(), threading.Event()
    server.on()(lambda message: calls.body(message) or finish.wait(PATIENCE))
    client = new_client(link.url).connect()
    delivery = client.send(1)
    calls.wait(1)
    now, requests = time.time, server.stats()["requests"]
    monkeypatch.setattr(time, "time", lambda: now() + 30)
    link.cut()
    eventually(lambda: server.stats()["requests"] > requests + 3)
    finish.set()
    assert delivery.result(PATIENCE) and calls == [1]


def test_two_calls_of_close_at_once_both_return_what_was_left(running, server, new_client):
    finish, started, left = threading.Event(), Seen(), Seen()
    server.on()(lambda message: started.add(1) or finish.wait(PATIENCE))
    client = new_client(running.url).connect()
    stuck = client.send()
    started.wait(1)
    threading.Thread(target=lambda: left.add(client.close(PATIENCE))).start()
    eventually(lambda: client._runtime()._core.phase.name != "RUNNING")
    assert [client.close(0)] == left.wait(1) == [[stuck]] and client.close() == []
    finish.set()

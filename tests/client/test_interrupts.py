"""Ctrl-C at any instant of any call leaves the client working.

Python runs a signal handler when a function starts or returns. Each test makes one call again and again, and
raises ``KeyboardInterrupt`` at the first such instant, then at the second, until the call gets through.
"""

import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support import PATIENCE, Seen, eventually

import simpleio
from simpleio._system.threads import new_lock

FOLLOWED = (simpleio.__path__[0], threading.__file__)
# Finalisers swallow exceptions. `closed` only reads, and each close asks it of every client made so far.
PASSED_OVER = ("__del__", "_remove", "closed")
TAKING_A_LOCK = getattr(type(new_lock()).__enter__, "__code__", None)  # where that is Python code
KEPT = []  # as a REPL keeps the last traceback, so that no finaliser tidies up


def is_followed(frame, event):
    """Not into other libraries, nor into the start of a thread, which would stay listed for ever."""
    if not frame.f_code.co_filename.startswith(FOLLOWED) or frame.f_code.co_name in PASSED_OVER:
        return False
    if frame.f_code is threading.Thread.start.__code__ and event == "c_return":
        return False
    if frame.f_code is TAKING_A_LOCK and event == "return":
        return False  # no signal is handled here, as system/test_locks.py shows with real ones
    while (frame := frame.f_back).f_code is not interrupt.__code__:
        if frame.f_code in (threading.Thread.start.__code__, weakref.finalize.__call__.__code__):
            return False
    return True


def interrupt(call, instant):
    """Returns whether the call lasted until that instant."""
    instants = itertools.count()

    def profile(frame, event, _):
        if (
            event in ("call", "return", "c_return")
            and is_followed(frame, event)
            and next(instants) == instant
        ):
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as error:
        KEPT[:] = [error]
        return True
    finally:
        sys.setprofile(None)
    return False


def at_each_instant(prepare):
    """``prepare`` gives the call. Yields after each interrupt, and once after the call that gets through."""
    for instant in itertools.count():
        was_interrupted = interrupt(prepare(), instant)
        yield instant
        if not was_interrupted:
            assert instant > 5
            return


@pytest.fixture
def elsewhere(stack):
    """Calls on another thread, which a lock that this one has leaked would stop."""
    pool = ThreadPoolExecutor(1)
    stack.callback(pool.shutdown, wait=False)
    return lambda call, *arguments: pool.submit(call, *arguments).result(PATIENCE)


@pytest.fixture
def got(server):
    got = []
    server.on()(lambda message: got.append(message.body) or message.body)
    return got


def assert_works(client, elsewhere):
    assert elsewhere(lambda: client.send("still").exception(PATIENCE)) is None
    assert client.stats()["pending"] == 0


SENDS = {
    "result": lambda client, n: client.send(n).result(PATIENCE),
    "callback": lambda client, n: client.send(n, callback=id, ttl=60, headers={"a": "b"}),
    "flush": lambda client, n: (client.send(n), client.flush(PATIENCE)),
}


@pytest.mark.parametrize(
    ("send", "outbox"),
    [*((name, False) for name in SENDS), pytest.param("result", True, marks=pytest.mark.slow)],
)
def test_sending(running, got, new_client, elsewhere, tmp_path, send, outbox):
    path, numbers = tmp_path / "outbox.db" if outbox else None, itertools.count()
    client = new_client(running.url, outbox=path, max_pending=2).connect()  # so that leaked room shows
    for _ in at_each_instant(lambda: partial(SENDS[send], client, next(numbers))):
        assert_works(client, elsewhere)
    sent = [body for body in got if body != "still"]
    assert sent == sorted(set(sent))


def test_send_many_queues_all_or_none(running, got, new_client, elsewhere):
    client = new_client(running.url).connect()
    for _ in at_each_instant(lambda: partial(client.send_many, [1, 2, 3])):
        assert_works(client, elsewhere)
        assert got in (["still"], [1, 2, 3, "still"])
        got.clear()


def test_cancelling(running, got, new_client, elsewhere):
    client, deliveries, called = new_client(running.url), [], Seen()

    def prepare():
        deliveries.append(client.send(1, callback=called.add))
        with pytest.raises(TimeoutError):
            deliveries[-1].result(0)
        return deliveries[-1].cancel

    for _ in at_each_instant(prepare):
        elsewhere(deliveries[-1].cancel)
        assert deliveries[-1].done()
    assert_works(client.connect(), elsewhere)
    assert got == ["still"] and called.wait(len(deliveries)) == deliveries


def test_receiving(running, server, new_client, elsewhere, protocol):
    client, received = new_client(running.url, protocol=protocol).connect(), []
    server.send(client.id, -1)
    client.receive(PATIENCE)
    deliveries = server.send_many(client.id, range(500))
    eventually(lambda: client.stats()["inbox"] == 500)
    for _ in at_each_instant(lambda: lambda: received.append(client.receive(PATIENCE).body)):
        received.append(elsewhere(client.receive, PATIENCE).body)
    while received[-1] < 499:
        received.append(client.receive(PATIENCE).body)
    assert received == sorted(set(received)) and client.stats()["inbox"] == 0
    assert len(received) >= 490  # only an interrupt during the last few returns takes the message with it
    assert not any(delivery.exception(PATIENCE) for delivery in deliveries)


def test_waiting_for_a_message(running, server, new_client, elsewhere):
    client = new_client(running.url).connect()

    def wait():
        with pytest.raises(TimeoutError):
            client.receive(0.002)

    for n in at_each_instant(lambda: wait):
        server.send(client.id, n)
        assert elsewhere(client.receive, PATIENCE).body == n


@pytest.mark.slow
@pytest.mark.parametrize("method", ["connect", "disconnect", "open"])
def test_starting_and_stopping(running, server, got, new_client, elsewhere, method):
    client, handled = new_client(running.url), []
    client.on()(lambda message: handled.append(message.body))

    def prepare():
        client.disconnect() if method == "connect" else client.connect()
        return getattr(client, method)

    for n in at_each_instant(prepare):
        elsewhere(client.connect)
        assert_works(client, elsewhere)
        server.send(client.id, n).result(PATIENCE)
    assert handled == list(range(n + 1))
    client.close()
    lanes = {"simpleio-poll", "simpleio-send", "simpleio-ack"}
    eventually(lambda: lanes.isdisjoint(thread.name for thread in threading.enumerate()))


def test_closing(running, new_client, elsewhere):
    made = []

    def prepare():
        client = new_client(running.url)
        made[:] = client, client.send_many([1, 2])
        return partial(client.close, 0)

    for _ in at_each_instant(prepare):
        client, deliveries = made
        elsewhere(client.close, 0)
        assert all(isinstance(delivery.exception(0), simpleio.Closed) for delivery in deliveries)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["subscribe", "connect", "disconnect"])
def test_subscriptions_go_on(running, server, new_client, elsewhere, call):
    server.may_subscribe(lambda user, topic: True)
    server.topic("t").publish("state", key="k")
    clients = []

    def prepare():
        clients.append(client := new_client(running.url))
        if call != "subscribe":
            client.subscribe("t", lambda message: None)
        if call != "connect":
            client.connect()
        return (
            partial(client.subscribe, "t", lambda message: None)
            if call == "subscribe"
            else getattr(client, call)
        )

    for _ in at_each_instant(prepare):
        client, seen = clients.pop(), Seen()
        elsewhere(client.subscribe, "t", seen.body)
        elsewhere(client.connect)
        assert seen.wait(1) == ["state"]
        client.close(0)


@pytest.mark.slow
def test_a_queue_has_no_handler_or_a_working_one(running, server, new_client, elsewhere):
    server.may_work(lambda user, queue: True)
    clients = []

    def prepare():
        clients.append(client := new_client(running.url).connect())
        return partial(client.work("q"), lambda job: "done")

    def work_again(client):
        try:
            client.work("q")(lambda job: "done")
        except simpleio.Error as error:
            assert "already" in str(error)

    for _ in at_each_instant(prepare):
        elsewhere(work_again, client := clients.pop())
        assert server.queue("q").submit().result(PATIENCE) == "done"
        client.close()

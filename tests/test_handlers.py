"""What users' code may do when it is called."""

import threading
import time

import pytest
from msgspec.structs import replace
from support import PATIENCE, Seen, eventually, our_threads, reply, watch

import simpleio
from simpleio.server.mailbox.moves import Mailbox


@pytest.fixture(params=["up", "down"])
def way(request, running, server, new_client, mode):
    """``(receiver, send, send_back)`` for each direction."""
    client = new_client(running.url, **mode).connect()

    def down(*arguments, **options):
        return server.send(client.id, *arguments, **options)

    return (server, client.send, down) if request.param == "up" else (client, down, client.send)


def assert_unhandled(server, receiver, delivery, why):
    """A server refuses a message that it has no handler for. A client passes it, so it waits for its ttl."""

    def is_passed():
        with pytest.raises(TimeoutError) as caught:
            delivery.result(0)
        return why in str(caught.value)

    def end_the_ttl(box):
        box.replace([(each, replace(each, expires=box.now - 60)) for each in box.find([delivery.id])])

    if receiver is not server:
        eventually(is_passed)
        for action in (end_the_ttl, Mailbox.tidy):
            server._runtime().transact(str(receiver.id), action)
    with pytest.raises(simpleio.RemoteError if receiver is server else simpleio.Expired, match=why):
        delivery.result(PATIENCE)


def test_a_handler_raises(way, caplog):
    receiver, send, _ = way
    errors = watch(receiver, "error")

    @receiver.on()
    def handler(message):
        if message.body == "reject":
            raise simpleio.Reject("out of stock")
        if message.body == "exit":
            raise SystemExit
        return {"fine": "ok"}[message.body]

    secret, rejected, exited, fine = (send(body) for body in ["secret", "reject", "exit", "fine"])
    assert fine.result(PATIENCE) == "ok"
    for delivery, text in [
        (secret, "the handler failed"),
        (rejected, "out of stock"),
        (exited, "the handler failed"),
    ]:
        with pytest.raises(simpleio.RemoteError, match=f"^{text}$"):
            delivery.result(PATIENCE)
    assert [type(error) for error in errors] == [KeyError, simpleio.Reject, SystemExit]
    assert "Traceback" in caplog.text and "KeyError: 'secret'" in caplog.text


def test_retry_on_runs_a_message_again_after_a_growing_wait(way, caplog):
    receiver, send, _ = way
    runs, times = [], []

    @receiver.on(retry_on=(OSError, simpleio.Error))
    def handler(message):
        runs.append((message.body, message.attempt))
        times.append(time.monotonic())
        if message.body == "flaky" and message.attempt < 3:
            raise ConnectionError("the database is away")
        if message.body == "reject":
            raise simpleio.Reject("no")
        return {"flaky": "done"}[message.body]

    flaky, rejected, broken = (send(body) for body in ["flaky", "reject", "broken"])
    assert flaky.result(PATIENCE) == "done"
    assert [str(each.exception(PATIENCE)) for each in (rejected, broken)] == ["no", "the handler failed"]
    assert runs == [("flaky", 1), ("flaky", 2), ("flaky", 3), ("reject", 1), ("broken", 1)]
    assert times[1] - times[0] > 0.12 and times[2] - times[1] > 0.24
    assert "the database is away" in caplog.text


@pytest.mark.parametrize("driver", ["asgi"], indirect=True)
def test_retry_on_belongs_to_one_handler_which_may_be_async(running, server, new_client):
    async def handler(message):
        return 1 / (message.attempt - 1)

    server.on(retry_on=ZeroDivisionError)(handler)
    server.on("once")(handler)
    client = new_client(running.url).connect()
    assert client.send(event="any").result(PATIENCE) == 1
    assert isinstance(client.send(event="once").exception(PATIENCE), simpleio.RemoteError)


@pytest.mark.parametrize("bad", [[OSError], OSError(), (OSError, "KeyError"), KeyboardInterrupt, None])
def test_retry_on_takes_only_exception_classes(new_server, bad):
    with pytest.raises(TypeError, match="retry_on"):
        new_server().on(retry_on=bad)


@pytest.mark.slow
def test_an_outage_of_the_store_fails_only_the_message_in_hand(
    stack, postgres_server, new_server, new_client
):
    admin = stack.enter_context(pytest.importorskip("psycopg").connect(postgres_server.url, autocommit=True))
    admin.execute("CREATE DATABASE outage")
    server = new_server(postgres_server.url.rpartition("/")[0] + "/outage")
    errors = watch(server, "error")

    @server.on()
    def handler(message):
        if message.body == 5:
            admin.execute("ALTER DATABASE outage ALLOW_CONNECTIONS false")
            admin.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = 'outage'"
            )
        server.send("somebody", message.body)

    client = new_client(stack.enter_context(simpleio.serve(server)).url)
    refusals = watch(client, "error")
    deliveries = client.send_many(range(20))
    client.connect()
    refusals.wait(1)
    admin.execute("ALTER DATABASE outage ALLOW_CONNECTIONS true")
    assert [number for number, each in enumerate(deliveries) if each.exception(PATIENCE)] == [5]
    assert isinstance(errors[0], simpleio.StoreError)


@pytest.mark.parametrize("reply", [object(), float("nan"), "x" * 2**20], ids=["object", "nan", "large"])
def test_a_reply_that_cannot_be_sent_says_that_the_handler_ran(way, reply):
    receiver, send, _ = way
    receiver.on()(lambda message: reply)
    with pytest.raises(simpleio.RemoteError, match="did run"):
        send(1).result(PATIENCE)


def test_routing_and_falsy_bodies(way, server):
    receiver, send, _ = way
    receiver.on("named")(lambda message: message.body)
    for body in [None, 0, "", [], {}, False, 10**30, 'ü\u2028"\\\n😀', {"type": "ack", "id": "1"}]:
        assert repr(send(body, "named").result(PATIENCE)) == repr(body)
    assert_unhandled(server, receiver, send(1, "other"), "no handler for event 'other'")
    receiver.on()(lambda message: [message.event, message.id, message.date[:2]])
    delivery = send(1, "other")
    assert delivery.result(PATIENCE) == ["other", delivery.id, "20"]


def test_receivers_are_held_strongly_run_in_order_and_survive_each_other(way):
    receiver, send, _ = way
    calls = []
    for n in range(20):
        receiver.signals.message.connect(
            lambda sender, message, n=n: calls.append((n, sender)) or 1 / (n - 5)
        )
    assert isinstance(send("alone").exception(PATIENCE), simpleio.RemoteError)
    assert calls == [(n, receiver) for n in range(20)]
    receiver.on()(lambda message: "handled")
    assert send("with a handler").result(PATIENCE) == "handled" and len(calls) == 40


def test_coroutines_are_refused_where_nothing_can_await_them(running, server, new_client):
    async def handler(message): ...

    for register in (new_client(running.url).on(), server.signals.message.connect):
        with pytest.raises(TypeError, match="async def"):
            register(handler)


def test_handlers_send_and_wait_in_the_simpleio_protocol(running, server, new_client):
    client, done = new_client(running.url, protocol="simpleio"), Seen()
    server.on("outer")(lambda message: done.add(server.send(message.user).result()))
    server.on("inner")(lambda message: None)
    client.on()(lambda message: done.add(client.send(event="inner").result()))
    client.connect().send(event="outer")
    assert done.wait(2) == [None, None]


def test_a_client_handler_sends_and_waits(running, server, new_client, mode):
    client = new_client(running.url, **mode)
    server.on()(lambda message: message.body + 1)
    client.on()(lambda message: client.send(message.body).result() * 2)
    client.connect()
    assert server.send(client.id, 1).result(PATIENCE) == 4


def test_a_server_handler_sends_to_its_caller_and_waits(running, server, new_client, mode):
    client = new_client(running.url, ack_timeout=0.3 if "overlap" in mode else 60, **mode)
    server.on()(lambda message: server.send(message.user, message.body).result() * 2)
    client.on()(lambda message: message.body + 1)
    assert client.connect().send(1).result(PATIENCE) == 4


def test_two_handlers_that_wait_for_each_other_time_out(running, server, new_client, monkeypatch):
    monkeypatch.setattr("simpleio._system.threads.HANDLER_WAIT_S", 0.3)
    client = new_client(running.url)
    errors = watch(server, "error")
    server.on("outer")(lambda message: server.send(message.user).result())
    server.on("inner")(lambda message: None)
    client.on()(lambda message: client.send(event="inner").result(PATIENCE))
    assert isinstance(client.connect().send(event="outer").exception(PATIENCE), simpleio.RemoteError)
    assert isinstance(errors[0], TimeoutError) and "inside a handler" in str(errors[0])


@pytest.mark.slow
@pytest.mark.parametrize("side", ["server", "client"])
def test_a_handler_outlasts_every_timeout(serve, new_client, any_mode, side):
    running = serve(hold=0.4, offline_after=0.8)
    server = running.server
    client = new_client(running.url, poll_timeout=0.7, ack_timeout=0.2, **any_mode)
    changes, calls, finish = watch(client, "connected", "disconnected"), Seen(), threading.Event()
    (server if side == "server" else client).on()(
        lambda message: calls.body(message) or finish.wait(PATIENCE)
    )
    client.connect()
    delivery = client.send(1) if side == "server" else server.send(client.id, 1)
    calls.wait(1)
    assert not finish.wait(2)
    assert delivery.done() == (side == "client" and "protocol" in any_mode)  # confirmed on arrival
    assert client.stats()["requests"] < 30 and client.connected
    finish.set()
    delivery.result(PATIENCE)
    assert calls == [1] and changes.wait(1) == ["connected"]


def test_a_handler_closes(running, server, new_client, any_mode):
    before = our_threads()
    client = new_client(running.url, **any_mode)
    client.on()(lambda message: client.close() or "goodbye")
    own, later = server.send_many(client.id, [1, 2])
    client.connect()
    assert own.result(PATIENCE) == reply(any_mode, "goodbye")
    eventually(
        lambda: (
            not {thread.name for thread in our_threads() - before} & {"simpleio-poll", "simpleio-dispatch"}
        )
    )
    assert later.done() == ("protocol" in any_mode)
    with pytest.raises(simpleio.Closed):
        client.send(1)


def test_a_handler_disconnects_and_close_still_acknowledges(running, server, new_client, any_mode):
    client = new_client(running.url, **any_mode)
    changes = watch(client, "disconnected")
    client.on()(lambda message: client.disconnect() or "done")
    delivery = server.send(client.id, 1)
    client.connect()
    changes.wait(1)
    client.close(PATIENCE)
    assert delivery.result(PATIENCE) == reply(any_mode, "done")  # an aborted request may be settling it


def test_user_code_runs_on_one_thread(running, server, new_client):
    multiplex = simpleio.Multiplexer()
    client = new_client(running.url, multiplex=multiplex)
    threads = Seen()

    def note(*_, **__):
        threads.add(threading.current_thread().name)

    server.on()(lambda message: None)
    client.on()(note)
    for signal in (client.signals.connected, client.signals.message, multiplex.signals.messages):
        signal.connect(note)
    client.connect().send(1, callback=note).result(PATIENCE)
    server.send(client.id, 1).result(PATIENCE)
    assert set(threads.wait(6)) == {"simpleio-dispatch"}


def test_messages_wait_for_receive_or_a_late_handler(running, server, new_client):
    client = new_client(running.url).connect()
    first, second = server.send_many(client.id, [1, 2], "n")
    message = client.receive(PATIENCE)
    assert (message.id, message.event, message.body) == (first.id, "n", 1)
    assert first.result(PATIENCE) is None and not second.done()
    client.on()(lambda message: "late")
    assert second.result(PATIENCE) == "late"


def test_iteration_ends_at_close(running, server, new_client):
    client = new_client(running.url).connect()
    server.send(client.id, 1).add_done_callback(lambda _: client.close())
    assert [message.body for message in client] == [1]


@pytest.mark.parametrize("why", ["muted", "for another sender"])
def test_a_receiver_that_is_not_called_confirms_nothing(way, server, stack, why):
    receiver, send, _ = way
    receiver.on("other")(lambda message: None)
    seen, signal = Seen(), receiver.signals.message
    if why == "muted":
        signal.connect(lambda _, message: seen.add(message))
        stack.enter_context(signal.muted())
    else:
        signal.connect(lambda _, message: seen.add(message), sender="somebody else")
    assert_unhandled(server, receiver, send(1), "no handler")
    assert not seen


def test_messages_wait_while_a_clients_only_receiver_is_muted(running, server, new_client, any_mode):
    client = new_client(running.url, **any_mode)
    seen = watch(client, "message")
    with client.signals.message.muted():
        server.send_many(client.id, [1, 2])
        assert client.connect().receive(PATIENCE).body == 1
    assert [message.body for message in seen.wait(1)] == [2]

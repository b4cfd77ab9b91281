"""What becomes of a message that cannot simply run: passing, expiry, retries, suspects and early acks."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, Seen, eventually, skip_client_time, user, watch

import simpleio
from simpleio.client.mailbox.head import HeadOfLine
from simpleio.client.mailbox.inbox import Inbox
from simpleio.client.mailbox.queues import Queues
from simpleio.client.timings import Timings
from simpleio.protocol.messages import NO_BODY, Envelope, Response, ResponseAdditions


def test_a_passed_message_waits_for_its_handler(running, server, new_client, mode, caplog):
    client, got = new_client(running.url, **mode), Seen()
    errors = watch(client, "error")
    client.on("known")(got.body)
    passed = server.send_many(client.id, [1, 2], event="later")
    client.connect()
    server.send(client.id, "known", event="known").result(PATIENCE)
    assert not passed[0].done()
    client.on("later")(got.body)
    server.send(client.id, 3, event="later").result(PATIENCE)
    assert got == ["known", 1, 2, 3] and not errors
    assert caplog.text.count("No handler for event 'later'") == 1


def test_a_handler_added_between_two_messages_keeps_their_order(running, server, new_client, mode):
    client, got = new_client(running.url, **mode), Seen()

    @client.on("add")
    def add(message):
        got.add("add")
        client.on("late")(got.body)

    for body, event in [(1, "late"), (None, "add"), (2, "late")]:
        last = server.send(client.id, body, event=event)
    client.connect()
    last.result(PATIENCE)
    assert got == ["add", 1, 2]


def test_a_server_that_offers_nothing_gets_a_refusal(scripted, new_client):
    client = new_client(scripted.url, client_id="device")
    client.on("known")(lambda message: None)
    client.connect()
    first = scripted.next()
    assert first.json["run"] and first.json["chosen"]
    first.reply(user("a", event="other", attempt=2))
    [ack] = scripted.next(lambda exchange: exchange.acked).of_type("ack")
    assert ack == {"type": "ack", "id": "a", "error": "no handler for event 'other'"}


def test_an_expired_message_never_starts(running, server, new_client, any_mode):
    client, got = new_client(running.url, **any_mode), Seen()
    client.on()(lambda message: got.add(message.body) or time.sleep(0.7 if message.body == "slow" else 0))
    for body, ttl in [("slow", None), ("reboot", 0.6), ("after", None)]:
        server.send(str(client.id), body, ttl=ttl)
    client.connect()
    assert got.wait(2) == ["slow", "after"]


def test_time_spent_suspended_counts_in_both_directions(programs):
    script = """
        import contextlib, time
        slept, real = 0, time.clock_gettime
        time.clock_gettime = lambda clock: real(clock) + slept
        import simpleio, simpleio.testing
        with simpleio.testing.pair() as (server, client):
            with contextlib.suppress(TimeoutError):
                client.receive(0)  # so that it keeps what comes
            server.send(client.id, "stale", ttl=60), server.send(client.id, "fresh")
            while client.stats()["inbox"] < 2:
                time.sleep(0.01)
            client.disconnect()
            delivery = client.send("up", ttl=60)
            slept = 100
            client.connect()
            print(client.receive(10).body, type(delivery.exception(10)).__name__, delivery.sent)
    """
    assert programs.run(script)[0].split() == ["fresh", "Expired", "False"]


def test_retry_keeps_its_place_and_holds_no_thread(running, server, new_client, any_mode, monkeypatch):
    client, got = new_client(running.url, **any_mode, timings=Timings(glance=0.01)), Seen()
    server.on()(lambda message: None)

    @client.on()
    def handle(message):
        got.add((message.body, message.attempt))
        if got == [("a", 1)]:
            client.send(callback=lambda delivery: got.add("callback"))
            raise simpleio.Retry(after=2 * PATIENCE)

    server.send_many(str(client.id), ["a", "b"])
    client.connect()
    assert got.wait(2) == [("a", 1), "callback"]
    skip_client_time(monkeypatch, 2 * PATIENCE)
    assert got.wait(4) == [("a", 1), "callback", ("a", 2), ("b", 1)]


def test_a_retry_ends_with_the_ttl_in_both_directions(running, server, new_client, mode):
    def handle(message):
        if message.body == "busy":
            raise simpleio.Retry(after=3600)
        return "done"

    client = new_client(running.url, **mode).connect()
    client.on()(handle), server.on()(handle)
    busy = [client.send("busy", ttl=0.4), server.send(client.id, "busy", ttl=0.4)]
    behind = [client.send("next"), server.send(client.id, "next")]
    assert [each.result(PATIENCE) for each in behind] == ["done", "done"]
    assert all(isinstance(each.exception(PATIENCE), simpleio.Expired) for each in busy)


@pytest.mark.parametrize("after", [3600, 50_000, 1_000_000])
def test_with_no_ttl_a_retry_ends_a_day_after_the_first(after):
    queues, first = Queues(), 500.0
    inbox = Inbox(queues)
    inbox.accept(Response([Envelope(id, NO_BODY) for id in ("busy", "next")], [], ResponseAdditions()), 0, 0)
    handling, now = HeadOfLine(inbox), first
    while (envelope := handling.take(now, None, remarks=True)) is not None:
        assert envelope.id == "busy" and not queues.acks and now < first + 86_400
        handling.finish(simpleio.Retry(after), now)
        now = handling.ready_at()
    [ack] = queues.acks
    assert now == first + 86_400 and (ack.id, ack.outcome) == ("busy", None)
    assert ack.error == "the handler still asked to retry after 86400 s"
    assert handling.take(now, None, remarks=True).id == "next"


DEVICE = """
    import os, sys, simpleio, threading
    client, done = simpleio.Client(sys.argv[1], client_id="device"), threading.Event()

    @client.on()
    def obey(message):
        print(message.body, flush=True)
        if message.body == "ack":
            message.ack("going down")
        if message.body != "last":
            os._exit(0)
        done.set()

    with client:
        done.wait(20)
"""


@pytest.mark.parametrize(("body", "runs"), [("die", 4), ("ack", 1)])
def test_a_message_that_kills_its_process(programs, running, server, body, runs):
    fatal, last = server.send_many("device", [body, "last"])
    ran = [programs.run(DEVICE, running.url)[0].strip() for _ in range(runs + 1)]
    assert ran == [body] * runs + ["last"] and last.result(PATIENCE) is None
    assert "killed" in str(fatal.exception(PATIENCE)) if body == "die" else fatal.result(0) == "going down"


def test_a_suspect_runs_only_between_its_start_and_its_deferral(scripted, new_client):
    told, ran = Seen(), threading.Event()

    def answer(exchange):
        for ack in exchange.of_type("ack"):
            told.add(ack.get("outcome"))
        first = len(scripted.requests) == 1
        if first or exchange.acked:
            exchange.reply(*[user("a", attempt=2)] * first, offers=["outcomes"])

    def handle(message):
        told.add(message.attempt)
        if not ran.is_set():
            ran.set()
            raise simpleio.Retry(after=0)

    scripted.script = answer
    client = new_client(scripted.url)
    client.on()(handle)
    client.connect()
    seen = eventually(lambda: None in told and list(told))
    assert list(dict.fromkeys(seen[: seen.index(2) + 1])) == ["started", 2]
    assert list(dict.fromkeys(seen[seen.index(2) + 1 :])) == ["deferred", "started", 3, None]


def test_an_ack_that_times_out_stays_queued(running, server, new_client):
    client, errors = new_client(running.url).connect(), Seen()

    @client.on()
    def handle(message):
        client.disconnect()
        try:
            message.ack("early", timeout=0.05)
        except TimeoutError as error:
            errors.add(error)
        raise simpleio.Reject("too late")

    delivery = server.send(client.id)
    errors.wait(1)
    client.connect()
    assert delivery.result(PATIENCE) == "early"


def test_ack_is_for_clients_and_is_no_part_of_a_message(running, server, new_client):
    client, errors = new_client(running.url).connect(), watch(server, "error")
    server.on()(lambda message: message.ack())
    assert client.send().exception(PATIENCE) and "only for a client" in str(errors.wait(1)[0])
    server.send(client.id, 1)
    message = client.receive(PATIENCE)
    message.ack()
    assert message == simpleio.Message(message.id, None, 1, message.date)


def test_what_a_restored_store_repeats_is_answered_and_not_run(scripted, new_client):
    client, got = new_client(scripted.url, overlap=False), Seen()
    client.on()(lambda message: got.add(message.body) or message.body)
    client.connect()
    scripted.next().reply(user("a.1", "old"), cursor="x.1")
    scripted.next(lambda each: each.acked).reply(user("a.1"), user("b.1", "new"), cursor="y.1", missed=True)
    acks = scripted.next(lambda each: "b.1" in each.acked).of_type("ack")
    assert [ack["body"] for ack in acks] == ["old", "new"] == got


def test_closing_tells_the_server_that_a_running_suspect_is_not_to_blame(scripted, new_client):
    told, release = Seen(), threading.Event()

    def answer(exchange):
        for ack in exchange.of_type("ack"):
            told.add(ack.get("outcome"))
        if len(scripted.requests) == 1:
            exchange.reply(user("a", attempt=2), offers=["outcomes"])
        elif exchange.acked:
            exchange.reply(offers=["outcomes"])

    scripted.script = answer
    client = new_client(scripted.url)
    client.on()(lambda message: told.add("running") or release.wait(PATIENCE))
    client.connect()
    eventually(lambda: "running" in told)
    with ThreadPoolExecutor() as pool:
        pool.submit(client.close, PATIENCE)
        assert eventually(lambda: told[-1] == "deferred")
        client.close(0)
    release.set()


def test_a_client_that_takes_nothing_lets_a_refusal_settle(serve, new_client):
    running = serve(authenticate=lambda request: "alice", max_mailbox=2)
    idle, refuser = new_client(running.url, timings=Timings(unclaimed=0.2)), new_client(running.url)
    refuser.on("command")(lambda message: 1 / 0)
    for client in (idle, refuser):
        client.connect().wait_connected(PATIENCE)
    kept = running.server.send("alice", "kept", client=idle.id)
    with pytest.raises(simpleio.RemoteError):
        running.server.send("alice", event="command").result(PATIENCE)
    with pytest.raises(simpleio.QueueFull):  # only the failed one makes room
        running.server.send_many("alice", [1, 2])
    assert idle.receive(PATIENCE).body == "kept" and kept.result(PATIENCE) is None


def test_a_client_that_asks_again_for_what_it_passed_is_waited_for(serve, new_client):
    running = serve(authenticate=lambda request: "alice")
    late, refuser = new_client(running.url), new_client(running.url)
    started, refused = threading.Event(), threading.Event()
    late.on("other")(lambda message: None)
    refuser.on("command")(lambda message: started.wait(PATIENCE) and 1 / 0)
    refuser.on("other")(lambda message: "so the refusal has arrived")
    for client in (late, refuser):
        client.connect().wait_connected(PATIENCE)
    command = running.server.send("alice", event="command")
    running.server.send("alice", event="other", client=late.id).result(PATIENCE)
    late.on("command")(lambda message: started.set() or (refused.wait(PATIENCE) and "done"))
    running.server.send("alice", event="other", client=refuser.id).result(PATIENCE)
    refused.set()
    assert command.result(PATIENCE) == "done"


def test_a_displaced_client_leaves_its_backlog_to_the_newer_one(running, server, new_client):
    old, new = (new_client(running.url, client_id="device") for _ in range(2))
    ran, go_on, errors = Seen(), threading.Event(), lambda: old.stats()["errors"]
    old.on()(lambda message: ran.add(("old", message.body)) or go_on.wait(PATIENCE))
    new.on()(lambda message: ran.add(("new", message.body)))
    deliveries = server.send_many("device", range(5))
    old.connect()
    ran.wait(1)
    new.connect()
    eventually(errors)
    go_on.set()
    deliveries[-1].result(PATIENCE)
    eventually(lambda: not old.stats()["inbox"])
    assert ran == [("old", 0), *(("new", number) for number in range(5))]


def test_a_message_that_may_have_run_does_not_run_again_as_another_user(serve, new_client, new_link):
    running, user, ran = serve(authenticate=lambda request: request.headers["User"]), ["alice"], Seen()
    link = new_link(running.url)

    @running.server.on()
    def handle(message):
        ran.add((message.user, message.body))
        if user == ["alice"]:
            user[0] = "bob"
            link.cut()

    client = new_client(link.url, auth=lambda request: request.headers.update(User=user[0]) or request)
    with pytest.raises(simpleio.Closed, match="another user"):
        client.connect().send("pay").result(PATIENCE)
    client.send("hello").result(PATIENCE)
    user[0] = "carol"
    client.send("sent just after the change").result(PATIENCE)
    assert ran == [("alice", "pay"), ("bob", "hello"), ("carol", "sent just after the change")]


def test_a_change_of_user_fails_an_early_ack_and_leaves_the_first_users_messages(serve, new_client):
    running, user, ran = serve(authenticate=lambda request: request.headers["User"]), ["alice"], Seen()
    client = new_client(running.url, auth=lambda request: request.headers.update(User=user[0]) or request)

    @client.on()
    def handle(message):
        if message.body == "first":
            user[0] = "bob"
        try:
            ran.add(message.ack() or message.body)
        except simpleio.Closed as error:
            ran.add(str(error))

    first, second = running.server.send_many("alice", ["first", "second"])
    for_bob = running.server.send("bob", "bob's")
    client.connect()
    for_bob.result(PATIENCE)
    assert "another user" in ran.wait(2)[0] and ran[1:] == ["bob's"] and not first.done()
    user[0] = "alice"
    client.send(event="wakes the client")
    second.result(PATIENCE), first.result(PATIENCE)
    assert ran.wait(3)[1:] == ["bob's", "second"]


def test_a_published_message_that_expires_in_the_inbox_is_missed(
    running, server, new_client, protocol, monkeypatch
):
    client, got, go_on = new_client(running.url, protocol=protocol), Seen(), threading.Event()
    missed = watch(client, "missed")
    client.on()(lambda message: got.body(message) or go_on.wait(PATIENCE))
    server.join(client.id, "news")
    server.send(client.id, "slow")
    client.connect()
    got.wait(1)
    server.publish("news", "stale", ttl=2 * PATIENCE)
    eventually(lambda: client.stats()["inbox"] == 2)
    skip_client_time(monkeypatch, 2 * PATIENCE)
    go_on.set()
    assert missed.wait(1) and got == ["slow"]


FATAL = """
import json, os, sys, threading, simpleio
url, how, id, fatal_id = sys.argv[1:]
def stall_the_answer(request):  # `receive` queues it at once, so it could leave before the process dies
    if any(each["id"] == fatal_id and "outcome" not in each for each in json.loads(request.body)["messages"]):
        threading.Event().wait()
    return request
client = simpleio.Client(url, client_id=id or None, auth=stall_the_answer)
def handle(message):
    print(message.body, flush=True)
    if message.body == "fatal":
        os._exit(0)
if how == "receive":
    handle(client.connect().receive(10))
else:
    passed, done = threading.Event(), threading.Event()
    client.on("first")(lambda message: passed.set())
    client.connect().send().result(10)
    passed.wait(10)
    client.on()(lambda message: handle(message) or done.set())
    done.wait(10)
client.close()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("how", "id"), [("receive", "device"), ("passes", "device"), ("passes", "")])
def test_a_fatal_message_is_given_up_however_it_is_taken(serve, programs, how, id):
    running = serve(authenticate=lambda request: "alice", max_attempts=1)
    server = running.server
    server.on()(lambda message: server.send("alice", event="first", client=message.client_id) and None)
    fatal, _ = server.send_many("alice", ["fatal", "next"])
    runs = [programs.run(FATAL, running.url, how, id, fatal.id)[0].split() for _ in range(3)]
    assert runs[0] == ["fatal"] and runs[-1] == ["next"]
    with pytest.raises(simpleio.RemoteError, match="killed"):
        fatal.result(PATIENCE)


@pytest.mark.parametrize("size", [0, 900_000], ids=["with room", "with a full window"])
def test_dropping_a_message_that_is_being_retried_frees_the_line(running, server, new_client, mode, size):
    client, got = new_client(running.url, **mode), Seen()

    @client.on()
    def handle(message):
        got.add(message.body.strip())
        if message.body == "stuck":
            raise simpleio.Retry(after=600)

    stuck, *_, behind = server.send_many(client.id, ["stuck", *["behind" + " " * size] * 20])
    client.connect()
    eventually(lambda: got and client.stats()["inbox"] > 10)
    assert server.mailbox(client.id).drop(stuck.id) == 1
    behind.result(PATIENCE)
    assert got == ["stuck", *["behind"] * 20]


def test_ack_does_not_wait_for_later_acks(scripted, new_client):
    client = new_client(scripted.url).connect()
    scripted.next().reply(user("a"), user("b"), overlap=True)
    first = client.receive(PATIENCE)
    with ThreadPoolExecutor() as pool:
        scripted.next(lambda exchange: exchange.acked == ["a"]).hang_up()
        acked = pool.submit(first.ack, timeout=PATIENCE)
        eventually(lambda: client._runtime()._core.inbox.awaited)
        request = scripted.next(lambda each: each.acked == ["a"] and each.headers["Prefer"] == "wait=0")
        client.receive(PATIENCE)
        request.reply(overlap=True)
        acked.result(PATIENCE)


def test_a_late_handler_lets_what_it_does_not_take_make_room(serve, new_client):
    running = serve(max_mailbox=1)
    server, client = running.server, new_client(running.url, timings=Timings(unclaimed=0)).connect()
    server.send(client.id, event="other")
    eventually(lambda: server.mailbox(client.id).peek()[0].error)
    client.on("mine")(lambda message: "done")

    def send():
        with contextlib.suppress(simpleio.QueueFull):
            return server.send(client.id, event="mine")

    assert eventually(send).result(PATIENCE) == "done"

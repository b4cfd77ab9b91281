"""Who a message waits for, and how it ends: with several clients, restarts, restores and full mailboxes."""

import contextlib
import gc
import itertools
import secrets
import sqlite3
import threading
import time
import tracemalloc
from types import SimpleNamespace

import pytest
import requests
from msgspec.structs import replace
from support import PATIENCE, Seen, eventually, on_every_store, on_shared_stores

import simpleio
from simpleio.server.mailbox import moves
from simpleio.server.mailbox.records import FAILED
from simpleio.server.rules import Timings

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


class Device:
    """One of alice's clients, written from the protocol's description, which makes a request when told to."""

    def __init__(self, url, id=None):
        self.url = url
        self.fields = {
            "client": id or secrets.token_hex(4),
            "stream": secrets.token_hex(4),
            "chosen": bool(id),
        }
        self.fields["run"] = self.fields["stream"]
        self.fields["session"] = self.post(poll=False)["session"]
        self.post(poll=False)

    def post(self, *messages, **fields):
        body = {**self.fields, "messages": messages, **fields}
        response = requests.post(self.url, json=body, headers={"Prefer": "wait=0"}, timeout=PATIENCE)
        response.raise_for_status()
        return response.json()

    def fetch(self, **fields):
        answer = self.post(**fields)
        self.fields["cursor"], self.missed = answer["cursor"], answer.get("missed", False)
        self.held = answer["messages"]
        return [message["body"] for message in self.held]

    def ack(self, *deliveries, **fields):
        self.post(*({"type": "ack", "id": each.id, **fields} for each in deliveries), poll=False)

    def skip(self, *deliveries):
        self.ack(*deliveries, error="no handler", outcome="passed")

    def bye(self):
        self.post(bye=True)


@pytest.fixture
def alice(serve):
    def alice(**options):
        running = serve(authenticate=lambda request: "alice", **options)
        return running.server, lambda id=None: Device(running.url, id)

    return alice


@on_every_store
def test_a_message_waits_for_a_known_client_that_is_offline(alice):
    server, device = alice(offline_after=0.2)
    phone, laptop = device(), device()
    eventually(lambda: not server.online())
    sent = server.send("alice", 1)
    assert phone.fetch() == [1]
    phone.ack(sent, body="phone")
    assert sent.result(PATIENCE) == "phone"
    assert (device().fetch(), laptop.fetch(), laptop.missed) == ([], [1], False)


@on_shared_stores
@pytest.mark.parametrize("elsewhere", [False, True], ids=["sent here", "sent by another server"])
def test_a_refusal_is_told_although_the_answer_to_its_commit_is_lost(
    alice, new_server, monkeypatch, elsewhere
):
    server, device = alice()
    phone, sender = device(), new_server() if elsewhere else server
    runtime, lost = sender._runtime(), Seen()
    update = runtime.store.update

    def lose_answer(user, action):
        result = update(user, action)
        effects = action.args[0][user]  # not by a thread's own variable: SQLite runs it on any thread
        if effects.outcomes:
            lost.add(user)
            raise simpleio.StoreError("the answer was lost")
        return result

    monkeypatch.setattr(runtime.store, "update", lose_answer)
    sent = sender.send("alice", 1)
    assert phone.fetch() == [1]
    with contextlib.suppress(requests.HTTPError):
        phone.ack(sent, error="no", data=[1])
    assert sent.exception(PATIENCE).data == [1] and lost == ["alice"]


@pytest.mark.slow
@on_sqlite
def test_a_refusal_that_a_sweep_settles_is_told_although_the_answer_is_lost(alice, monkeypatch):
    def lose_answer(*arguments):
        update_each(*arguments)
        raise simpleio.StoreError("the answer was lost")

    server, device = alice()
    phone, _silent, store = device(), device(), server._runtime().store
    sent, update_each = server.send("alice", 1), store.update_each
    monkeypatch.setattr(store, "update_each", lose_answer)
    phone.ack(sent, error="no")
    assert str(sent.exception(PATIENCE)) == "no"


@on_sqlite
@pytest.mark.parametrize("later", [{"body": "yes"}, {"error": "never"}], ids=["success", "another refusal"])
def test_a_refusal_that_was_not_committed_is_not_told(alice, serve, monkeypatch, later):
    def roll_back(user, action):
        def failing(transaction):
            result = action(transaction)
            if transaction.state.counts[FAILED]:
                raise simpleio.StoreError("the commit failed")
            return result

        return update(user, failing)

    server, device = alice()
    phone, runtime = device(), server._runtime()
    other_url = serve(authenticate=lambda request: "alice").url
    sent, update = server.send("alice", 1), runtime.store.update
    assert phone.fetch() == [1]
    monkeypatch.setattr(runtime.store, "update", roll_back)
    with pytest.raises(requests.HTTPError, match="503"):
        phone.ack(sent, error="no")
    monkeypatch.undo()
    phone.url = other_url
    phone.ack(sent, **later)
    error = sent.exception(PATIENCE)
    assert ({"error": str(error)} if error else {"body": sent.result()}) == later


@on_every_store
def test_a_chosen_id_resumes_after_its_goodbye_and_a_random_one_is_forgotten(alice):
    server, device = alice()
    chosen, random, phone = device("laptop"), device(), device()
    first = server.send("alice", 1)
    chosen.ack(first), chosen.bye(), random.bye()
    phone.ack(first, server.send("alice", 2))
    assert device("laptop").fetch() == [2]
    assert "session" not in random.post()


def test_a_poll_that_a_goodbye_overtook_leaves_the_user_offline(alice):
    server, device = alice()
    server.on()(lambda message: "a reply that is still owed")
    page = device()
    page.post({"type": "user", "id": page.fields["stream"] + ".1"}, poll=False)
    page.bye()
    page.post()
    assert server.online() == []


@on_every_store
def test_a_passed_message_waits_and_its_sender_learns_why(alice):
    def end_the_ttl(box):
        box.replace([(entry, replace(entry, expires=box.now - 60)) for entry in box.find([brief.id])])

    server, device = alice()
    script = device()
    invoice, brief = server.send("alice", 1, "invoice"), server.send("alice", 2, "brief")
    assert script.fetch() == [1, 2]
    script.skip(invoice, brief)
    with pytest.raises(TimeoutError, match="no handler for event 'invoice'"):
        invoice.result(0)
    server._runtime().transact("alice", end_the_ttl)
    server._runtime().transact("alice", moves.Mailbox.tidy)
    with pytest.raises(simpleio.Expired, match="no handler for event 'brief'"):
        brief.result(PATIENCE)
    assert (script.fetch(), script.missed, script.fetch(cursor=None)) == ([], False, [1])
    browser = device()
    assert browser.fetch() == [1] and "attempt" not in browser.held[0]
    browser.ack(invoice, body="paid")
    assert invoice.result(PATIENCE) == "paid"


@on_every_store
def test_expired_names_the_cause_while_the_thread_that_found_it_is_held_up(alice, monkeypatch):
    server, _ = alice(timings=Timings(sweep=0.05, bystander_lag=0))
    runtime, found, go_on = server._runtime(), threading.Event(), threading.Event()
    sending = runtime.sender
    settle, start_ttl = sending.settle, sending.start_ttl
    monkeypatch.setattr(sending, "settle", lambda acks: (found.set(), go_on.wait(PATIENCE), settle(acks)))
    monkeypatch.setattr(sending, "start_ttl", lambda *given: (found.wait(PATIENCE), start_ttl(*given)))
    monkeypatch.setattr(moves, "hindrance", lambda entry: "the cause")
    try:
        assert "the cause" in str(server.send("alice", ttl=0.05).exception(PATIENCE))
    finally:
        go_on.set()


@on_every_store
def test_an_answer_that_comes_before_send_returns_settles_its_delivery(alice, monkeypatch):
    def answered_at_once(user, action):
        monkeypatch.undo()
        result = update(user, action)
        assert phone.fetch() == [1]
        phone.ack(SimpleNamespace(id=phone.held[0]["id"]), body="early")
        return result

    server, device = alice()
    phone, store, sender = device(), server._runtime().store, threading.current_thread()
    update = store.update
    monkeypatch.setattr(
        store,
        "update",
        lambda *given: (answered_at_once if threading.current_thread() is sender else update)(*given),
    )
    assert server.send("alice", 1).result(PATIENCE) == "early"


@on_sqlite
def test_a_send_that_the_store_runs_again_has_the_ids_of_the_run_that_counts(alice, monkeypatch):
    def rolled_back_once(user, action):
        def failing(transaction):
            action(transaction)
            raise ZeroDivisionError

        if threading.current_thread() is threading.main_thread():
            monkeypatch.undo()
            with pytest.raises(ZeroDivisionError):
                update(user, failing)
            server.send("alice", 0)  # it takes the first number
        return update(user, action)

    server, device = alice()
    phone, store = device(), server._runtime().store
    update = store.update
    monkeypatch.setattr(store, "update", rolled_back_once)
    sent = server.send_many("alice", [1, 2])
    assert phone.fetch() == [0, 1, 2] and [each.id for each in sent] == [
        each["id"] for each in phone.held[1:]
    ]
    phone.ack(*sent, body="yes")
    assert [each.result(PATIENCE) for each in sent] == ["yes", "yes"]
    gc.collect()
    assert server.stats()["pending"] == 0


@pytest.mark.slow
@on_every_store
def test_a_refusal_settles_without_the_absent_and_is_withdrawn_from_all(alice):
    server, device = alice()
    gone, away, refuser = device(), device(), device()
    command = server.send("alice", "reboot")
    assert gone.fetch() == refuser.fetch() == ["reboot"]
    refuser.ack(command, error="not now", data={"field": "when"})
    assert not command.done() and device().fetch() == []
    error = command.exception(PATIENCE)
    assert "not now" in str(error) and "another client had fetched it" in str(error)
    assert (error.data, away.fetch(), away.missed) == ({"field": "when"}, [], False)


@on_every_store
def test_the_data_of_refusals_that_wait_is_bounded(alice):
    server, device = alice(
        timings=Timings(at_hand=2 * PATIENCE),
        max_mailbox_bytes=20_000,
        max_message_size=5000,
        max_request_size=30_000,
    )
    slow, refuser, data = device(), device(), "x" * 4000
    commands, queue = server.send_many("alice", range(20)), server.mailbox("alice")
    before = queue.status().size
    for command in commands:
        refuser.ack(command, error="no", data=data)
    assert 50_000 < queue.status().size < 55_000
    slow.skip(*commands)
    first, *_, last = [command.exception(PATIENCE) for command in commands]
    assert (first.data, last.data) == (data, None) and "no room for its data" in str(last)
    assert queue.status().size == before


@on_every_store
def test_a_refusal_is_prompt_when_the_others_have_passed(alice):
    server, device = alice()
    script, refuser = device(), device()
    command = server.send("alice", "reboot")
    script.skip(command), refuser.ack(command, error="no")
    assert str(command.exception(0)) == "no"


@on_every_store
def test_a_published_message_is_never_withdrawn(alice):
    server, device = alice()
    refuser, away = device(), device()
    server.join("alice", "room"), server.publish("room", "news")
    assert refuser.fetch() == ["news"]
    refuser.post({"type": "ack", "id": refuser.held[0]["id"], "error": "no"})
    assert (away.fetch(), refuser.fetch(cursor=None)) == (["news"], [])


@on_every_store
def test_a_message_for_one_client(alice):
    server, device = alice()
    phone, laptop = device("phone"), device("laptop")
    mine, _ = server.send("alice", 1, client="laptop"), server.send("alice", 2)
    phone.ack(mine, body="not its to answer")
    assert (phone.fetch(), laptop.fetch(), mine.done()) == ([2], [1, 2], False)
    laptop.ack(mine, body="ok")
    assert mine.result(PATIENCE) == "ok"
    with pytest.raises(TimeoutError, match="no known client with the id"):
        server.send("alice", client="tablet").result(0)


@on_every_store
def test_room_is_made_from_the_failed_then_the_confirmed_then_the_passed(alice):
    server, device = alice(max_mailbox=4, offline_after=1)
    away, script = device(), device()
    passed, confirmed, failed, _ = server.send_many("alice", ["passed", "confirmed", "failed", "waiting"])
    script.skip(passed), script.ack(confirmed), script.ack(failed, error="no")
    assert str(failed.exception(PATIENCE)) == "no"
    server.send("alice", 1)
    assert (away.fetch(window=0), away.missed) == ([], False)
    server.send("alice", 2)
    assert (away.fetch(window=0), away.missed, passed.done()) == ([], True, False)
    server.send("alice", 3)
    assert "make room" in str(passed.exception(0))
    with pytest.raises(simpleio.QueueFull):
        server.send("alice", 4)
    assert away.fetch() == ["waiting", 1, 2, 3]


@on_every_store
def test_a_passed_message_that_another_client_has_in_hand_makes_no_room(alice):
    server, device = alice(max_mailbox=1)
    script, browser = device(), device()
    sent = server.send("alice", 1)
    browser.fetch(), script.skip(sent)
    with pytest.raises(simpleio.QueueFull):
        server.send("alice", 2)


@on_every_store
def test_missed_repeats_until_its_cursor_is_echoed(alice):
    server, device = alice()
    away = device()
    away.fetch()
    assert isinstance(server.send("alice", ttl=0.01).exception(PATIENCE), simpleio.Expired)
    assert away.post()["missed"] and away.post()["missed"]
    assert [away.fetch() or away.missed for _ in range(2)] == [True, False]
    assert eventually(lambda: server.stats()["expired"]) == 1  # it is counted after the delivery fails


@on_every_store
def test_a_message_that_kills_each_new_client_is_given_up(alice):
    server, device = alice(offline_after=0.3, max_attempts=2)
    fatal, _ = server.send_many("alice", ["fatal", "after"])
    attempts = []
    for _ in range(3):
        run = device()
        run.fetch(window=1)
        attempts.append(run.held[0].get("attempt", 1))
        if attempts[-1] > 1:
            run.ack(fatal, error="not yet", outcome="started")
    last = device()
    assert attempts == [1, 2, 3] and eventually(lambda: last.post().get("messages"))[0]["body"] == "after"
    assert "killed" in str(fatal.exception(0))


@on_every_store
def test_clients_that_are_alive_or_end_in_good_order_do_not_count_as_deaths(alice):
    server, device = alice(timings=Timings(at_hand=2 * PATIENCE), max_attempts=1)
    slow = server.send("alice", "slow")
    device().fetch()
    for end in (Device.bye, lambda run: run.ack(slow, error="later", outcome="deferred"), lambda run: None):
        run = device()
        assert run.fetch() == ["slow"]
        run.ack(slow, error="not yet", outcome="started")
        end(run)
    assert device().post()["pause"] and not slow.done()
    run.ack(slow, body="done")
    assert slow.result(PATIENCE) == "done"


@pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)
def test_a_clock_that_steps_past_the_ttl_gives_expired(alice, store, monkeypatch):
    server, _ = alice()
    sent, now = server.send("alice", ttl=600), time.time
    monkeypatch.setattr(time, "time", lambda: now() + 610)
    assert isinstance(sent.exception(PATIENCE), simpleio.Expired)


@on_every_store
def test_a_delivery_that_nobody_holds_takes_no_memory_but_its_callback_runs(
    running, server, new_client, caplog
):
    called = Seen()
    server.send("c", "watched").add_done_callback(lambda delivery: called.add(delivery.result()))
    server.send_many("c", ["dropped", "refused"])
    eventually(lambda: server.stats()["pending"] == 1)  # the store's listener may hold them for a moment
    client = new_client(running.url, client_id="c")
    client.on()(lambda message: {"watched": 1, "dropped": 2}[message.body])
    client.connect()
    assert called.wait(1) == [1]
    eventually(lambda: "nobody read why" in caplog.text)


@on_every_store
def test_an_anonymous_user_with_an_empty_mailbox_is_forgotten_at_goodbye(serve):
    url = serve(max_anonymous=1).url
    Device(url, "first").bye()

    def is_let_in():
        with contextlib.suppress(requests.HTTPError):
            return Device(url, "second")

    eventually(is_let_in)


@on_every_store
def test_a_peer_without_sessions_is_remembered_for_its_latest_ids(running, server):
    runs = []
    server.on()(lambda message: runs.append(message.id) or ("x" * 900_000 if message.body else None))

    def post(ids, body=None):
        messages = [{"type": "user", "id": str(id), "body": body} for id in ids]
        answer = requests.post(running.url, json={"client": "c", "messages": messages}, timeout=PATIENCE)
        return answer.json()["messages"]

    for start in range(0, 6000, 1000):
        post(range(start, start + 1000))
    assert len(post([1999, 5999])) == 2 and len(runs) == 6000
    assert len(post([0])) == 1 and len(runs) == 6001
    for n in range(6):
        post([f"large {n}"], True)
    first, last = post(["large 0", "large 5"])
    assert "no longer kept" in first["error"] and len(last["body"]) == 900_000 and len(runs) == 6007


@pytest.mark.parametrize("gone", [False, True], ids=["stored", "expired"])
@on_sqlite
def test_a_restored_file_skips_nothing_new_and_gives_no_reply_to_the_wrong_message(
    serve, store, tmp_path, gone, monkeypatch
):
    running = serve(authenticate=lambda request: "alice")
    server, client = running.server, Device(running.url)
    client.ack(server.send("alice", "first"))
    copy(tmp_path / "store.db", tmp_path / "backup.db")
    with monkeypatch.context() as until_fetched:
        stopped = SimpleNamespace(time=itertools.repeat(time.time()).__next__)
        until_fetched.setattr("simpleio.server.stores.sqlite.tables.time", stopped)
        old = server.send_many("alice", ["old 1", "old 2"], ttl=2)
        assert client.fetch() == ["old 1", "old 2"]
    copy(tmp_path / "backup.db", tmp_path / "store.db")
    new = [server.send("alice", "new 1"), server.send("alice", "new 2", ttl=0.01 if gone else 60)]
    server.send("alice", "new 3")
    if gone:
        new[1].exception(PATIENCE)
    client.ack(*old, body="to an old one")
    assert not {each.id for each in old} & {each.id for each in new} and not new[0].done()
    assert client.fetch() == (["new 1", "new 3"] if gone else ["new 1", "new 2", "new 3"]) and client.missed
    assert isinstance(old[0].exception(PATIENCE), simpleio.Expired)


def copy(source, target):
    with contextlib.closing(sqlite3.connect(source)) as a, contextlib.closing(sqlite3.connect(target)) as b:
        a.backup(b)


@on_sqlite
def test_a_damaged_member_does_not_stop_a_publish(running, server, store, tmp_path):
    for name in "abc":
        server.join(name, "room"), server.send(name, 1)
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as file:
        file.execute("UPDATE records SET state = x'c1' WHERE name = 'b'")
    assert server.publish("room", 2) == ["b"]
    assert Device(running.url, "a").fetch() == Device(running.url, "c").fetch() == [1, 2]


@on_sqlite
def test_dropped_deliveries_leave_nothing_in_the_process(new_server, store):
    server = new_server(store + "?sync=off")
    server.send_many("warm", range(100))
    tracemalloc.start()
    try:
        for n in range(50):
            server.send_many(f"user {n}", range(200))
        server.send("last")
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 20 * 10_000
    finally:
        tracemalloc.stop()


@on_every_store
def test_a_refusal_by_the_one_client_that_a_message_is_for_waits_for_no_other(alice):
    server, device = alice(timings=Timings(at_hand=2 * PATIENCE))
    phone, laptop = device("phone"), device()
    for_both, for_phone = server.send("alice", 1), server.send("alice", 2, client="phone")
    assert laptop.fetch() == [1]
    phone.ack(for_both, for_phone, error="no")
    assert isinstance(for_phone.exception(1), simpleio.RemoteError)
    assert not for_both.done()


@pytest.mark.parametrize(("started", "attempts"), [(0, [3, 2, 1]), (1, [2, 3, 2])])
def test_a_crash_among_suspects_makes_no_more_of_them(alice, started, attempts):
    server, device = alice()
    suspects = server.send_many("alice", [1, 2])
    device("agent").fetch()
    server.send("alice", 3)
    second = device("agent")
    assert second.fetch() == [1, 2, 3]
    second.ack(suspects[started], error="not yet", outcome="started")
    third = device("agent")
    third.fetch()
    assert [message.get("attempt", 1) for message in third.held] == attempts


def test_a_published_message_that_kills_one_device_is_missed_by_the_other(alice):
    server, device = alice(max_attempts=1)
    healthy, dying = device("healthy"), device("dying")
    server.join("alice", "news")
    server.publish("news", "fatal")
    dying.fetch()
    dying.post(
        {"type": "ack", "id": dying.held[0]["id"], "error": "not yet", "outcome": "started"}, poll=False
    )
    device("dying")
    assert (healthy.fetch(), healthy.missed) == ([], True)


def test_an_id_that_only_sent_for_a_while_is_told_what_it_missed(alice):
    server, device = alice()
    device("agent").bye()
    other, sender = device(), device("agent")
    sender.post(receive=False, bye=True)
    other.ack(server.send("alice", 1))
    again = device("agent")
    assert (again.fetch(), again.missed) == ([], True)


def test_a_message_that_a_copy_of_the_outbox_gave_up_is_no_success(alice):
    server, device = alice()
    server.on()(lambda message: None)
    original = device("agent")
    messages = [{"type": "user", "id": f"{original.fields['stream']}.{number}"} for number in (1, 2, 3)]
    original.post(messages[0], messages[2], run="copy", floor=1, bye=True)
    original.fields["session"] = original.post(session=None)["session"]
    assert "unknown" in original.post(*messages, floor=1)["messages"][1]["error"]


def test_a_run_that_was_displaced_and_returns_keeps_its_passes(alice):
    server, device = alice()
    first, refuser = device("agent"), device()
    command = server.send("alice", "reboot")
    first.fetch(), first.skip(command)
    device("agent").bye()
    assert first.fetch() == []
    refuser.ack(command, error="no")
    assert isinstance(command.exception(0), simpleio.RemoteError)


@on_sqlite
def test_a_restored_backlog_is_answered_again_by_the_client_that_ran_it(
    running, server, new_client, tmp_path
):
    client, got, go_on = new_client(running.url), Seen(), threading.Event()
    client.on()(lambda message: got.body(message) or go_on.wait(PATIENCE))
    deliveries = server.send_many(client.id, [1, 2, 3])
    client.connect()
    got.wait(1)
    live, backup = sqlite3.connect(tmp_path / "store.db", timeout=30), sqlite3.connect(":memory:")
    with contextlib.closing(live), contextlib.closing(backup):
        live.backup(backup)
        go_on.set()
        deliveries[-1].result(PATIENCE)
        client.disconnect()
        backup.backup(live)
    client.connect()
    eventually(lambda: not server.mailbox(client.id).status().waiting)
    assert got == [1, 2, 3]


def test_a_poll_that_comes_just_after_disconnect_gets_nothing(alice):
    server, device = alice(timings=Timings(logout_pause=PATIENCE))
    tab = device()
    server.disconnect("alice")
    server.send("alice", "secret")
    answer = tab.post()
    assert answer["messages"] == [] and answer["pause"] > 0


@pytest.mark.parametrize("has_run_it", [True, False])
def test_a_client_that_fetches_anew_is_told_of_what_was_evicted_from_its_hand(alice, has_run_it):
    server, device = alice(max_mailbox=1)
    slow, quick = device(), device()
    evicted = server.send("alice", "evicted")
    assert slow.fetch() == ["evicted"]
    quick.ack(evicted)
    server.send("alice", "next")
    assert (slow.fetch(window=0), slow.fetch(window=0, idle=has_run_it), slow.missed) == ([], [], False)
    assert (slow.fetch(cursor=None, rewinds=1), slow.missed) == (["next"], not has_run_it)

"""What is particular to the Redis store: its trips and keys, its settings, and its failures."""

import contextlib
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import trustme
from programs import need
from support import PATIENCE, PATIENT_CLIENT, Seen, eventually, free_port, watch
from test_store_contract import UNHURRIED, Listener, silence_alarms

import simpleio
from simpleio.server import stores
from simpleio.server.log.records import Entry
from simpleio.server.log.transaction import Damaged
from simpleio.server.stores.redis import connections, scripts
from simpleio.server.stores.remote import optimistic


@pytest.fixture
def store(redis_server):
    return redis_server.url


@pytest.fixture
def admin(stack, store):
    return stack.enter_context(redis.Redis.from_url(store))


@pytest.fixture
def open_store(stack, store):
    """Each call gives another process's handle on the same data."""
    return lambda: stack.enter_context(
        contextlib.closing(stores.opener(store, timings=UNHURRIED)(Listener()))
    )


def add(transaction, body=b"1", origin="here"):
    state = transaction.state
    transaction.append([Entry(state.next, "t", 0, 9e9, 1, origin, body=body)])
    state.next += 1
    state.size += 1
    return state.next - 1


def drop_all(transaction):
    transaction.drop(transaction.scan(0, 0, 1000))
    transaction.state.size = 0


def scripts_run(admin):
    stats = admin.info("commandstats")
    return sum(stats.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in ("eval", "evalsha"))


def key_of(user, kind):
    return scripts.tagged(scripts.tag_of(user), f"{kind}:{user}")


def stored(server, body):
    """Sends, through an outage."""

    def attempt():
        with contextlib.suppress(simpleio.StoreError):
            return server.send("alice", body)

    return eventually(attempt)


# Compare-and-set


def test_a_plain_send_is_one_command(new_server, admin, monkeypatch):
    silence_alarms(monkeypatch)  # or a send may have to make a connection, and check it
    server, sent, trip = new_server(timings=UNHURRIED), [], connections._trip
    server.send("c")

    def counted(connection, commands):
        if threading.current_thread() is threading.main_thread():
            sent.extend(commands)
        return trip(connection, commands)

    monkeypatch.setattr(connections, "_trip", counted)
    for _ in range(50):
        server.send("c")
    assert len(sent) == 50


def test_processes_that_conflict_lose_nothing_and_keep_their_order(programs, store, open_store):
    script = """
        import sys, simpleio
        server = simpleio.Server(sys.argv[1], authenticate=simpleio.server.anonymous)
        server.online()
        print("ready")
        name = input()
        for n in range(150):
            server.send("c", f"{name} {n}")
        server.close()
    """
    name = programs.write("sender.py", script)
    senders = {each: programs.piped(sys.executable, "-u", name, store) for each in "abc"}
    assert [sender.stdout.readline() for sender in senders.values()] == ["ready\n"] * 3
    for each, sender in senders.items():
        print(each, file=sender.stdin, flush=True)
    assert [sender.wait(PATIENCE) for sender in senders.values()] == [0, 0, 0]
    bodies = [entry.body.decode()[1:-1] for entry in open_store().update("c", lambda t: t.scan(0, 0, 999))]
    for each in senders:
        assert [body for body in bodies if body[0] == each] == [f"{each} {n}" for n in range(150)]


def test_nothing_is_concluded_from_a_stale_state(open_store):
    def refuse_unless_even(transaction):
        if transaction.state.size % 2:
            raise simpleio.QueueFull(transaction.state.size)
        return transaction.state.size

    ours, theirs = open_store(), open_store()
    ours.update("u", add), theirs.update("u", add)
    assert ours.update("u", refuse_unless_even) == 2
    theirs.update("u", add)
    with pytest.raises(simpleio.QueueFull, match="3"):
        ours.update("u", refuse_unless_even)
    theirs.update("u", add)
    views = []
    ours.update("u", lambda t: views.append((t.state.size, len(t.scan(0, 0, 9)))))
    assert views == [(4, 4)]


def test_an_action_that_always_loses_gets_the_lock(open_store, admin):
    def slow(transaction):
        if not admin.exists(key_of("u", "held")):
            theirs.update("u", add)
        else:
            waiting.append(pool.submit(theirs.update, "u", add))
            before = scripts_run(admin)
            eventually(lambda: scripts_run(admin) > before + 3)
        return add(transaction)

    ours, theirs, waiting = open_store(), open_store(), []
    with ThreadPoolExecutor() as pool:
        assert ours.update("u", slow) + 1 == waiting[0].result(PATIENCE)
    assert not admin.exists(key_of("u", "held"))


def test_a_commit_whose_answer_is_lost_is_not_repeated(open_store, monkeypatch):
    def lose(connection, *arguments, **options):
        monkeypatch.undo()
        connection.read_response()
        raise redis.ConnectionError("lost")

    store = open_store()
    store.update("u", add)
    monkeypatch.setattr(redis.Connection, "read_response", lose)
    with pytest.raises(simpleio.StoreError, match="lost"):
        store.update("u", add)
    assert store.update("u", add) == 3


@pytest.mark.parametrize("step", [-3600, 3600])
def test_nothing_is_committed_at_a_wrong_time(open_store, step):
    store = open_store()
    store.update("u", add)
    store._clocks[0].learn(time.time() + step, time.monotonic())
    seq, now = store.update("u", lambda t: (add(t), t.now))
    assert seq == 2 and now == pytest.approx(time.time(), abs=PATIENCE)


def test_the_cache_is_bounded_in_bytes():
    cache, snapshot = optimistic.Cache(100_000), optimistic.Snapshot(b"v", b"x" * 10_000)
    for n in range(100):
        cache.put(f"u{n}", snapshot)
    assert [n for n in range(100) if cache.get(f"u{n}") == snapshot] == list(range(91, 100))


def test_one_process_at_a_time_is_given_the_due_users(open_store):
    def make_due(transaction):
        add(transaction)
        transaction.state.due = transaction.now - 1

    def left_out():
        """It may be either: a turn lasts a quarter of a second, and whoever has it renews it by asking."""
        given = [each.due(0, 9) for each in handles]
        return sorted(given) == [[], ["u"]] and handles[given.index([])]

    handles = open_store(), open_store()
    handles[0].update("u", make_due), handles[1].count()
    other = eventually(left_out)
    assert eventually(lambda: other.due(0, 9)) == ["u"]  # since the first never tidied it


# Groups and bodies


def test_a_published_body_is_sent_and_stored_once_for_each_tag(open_store, admin):
    store, users, body = open_store(), [f"u{n}" for n in range(600)], b"1" * 1_000_000
    store.update("u0", lambda t: None)
    before = admin.info()
    tracemalloc.start()
    try:
        assert store.update_each(users, lambda t: add(t, body, origin="")) == [1] * 600
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    after = admin.info()
    assert after["total_net_input_bytes"] - before["total_net_input_bytes"] < 17e6
    assert sum(admin.memory_usage(key) for key in admin.scan_iter()) < 20e6
    store.update_each(users[1:], drop_all)
    assert store.update("u0", lambda t: t.bodies(t.get([1]))) == [body]
    store.update("u0", drop_all)
    assert admin.keys() == [b"simpleio:format"]


def test_a_body_whose_entry_was_never_committed_is_not_stored(open_store, admin):
    open_store().update("u", lambda t: (add(t, b"x" * 5000), drop_all(t), add(t)))
    assert not admin.keys("*bodies") and not admin.keys("*references")


@pytest.mark.parametrize("state", [b"\xc1", b"", b"a_version___\xc1", None])
def test_a_damaged_user_stops_nobody_else(open_store, admin, state):
    store, users = open_store(), [f"u{n}" for n in range(40)]
    store.update_each(users, add)
    if state is None:
        admin.set(key_of("u7", "record"), "a key of another type")
    else:
        admin.hset(key_of("u7", "record"), "state", state)
    with pytest.raises(Damaged):
        store.update("u7", add)
    results = store.update_each(users, add)
    assert isinstance(results.pop(7), Damaged) and results == [2] * 39


# Keys, settings and room


def test_closing_ends_the_subscription_and_makes_no_other(open_store, admin):
    store = open_store()
    store.listen()
    eventually(admin.pubsub_channels)
    before = admin.info()["total_connections_received"]
    store.close()
    eventually(lambda: len(admin.client_list()) == 1)
    assert admin.info()["total_connections_received"] == before


def test_closing_lets_a_send_finish(new_server, admin, monkeypatch):
    silence_alarms(monkeypatch)  # so that only the send can be blocked
    server = new_server()
    server.send("c")
    with ThreadPoolExecutor() as pool:
        admin.client_pause(PATIENCE * 1000, all=False)
        sending = pool.submit(server.send, "c")
        eventually(lambda: admin.info("clients")["blocked_clients"])
        server.close()
        admin.client_unpause()
        assert "stays in the store" in str(sending.result(PATIENCE).exception(0))
        eventually(lambda: len(admin.client_list()) == 1)


def test_it_goes_back_to_its_empty_size(running, server, admin, new_client):
    # A greeting that came after the goodbye would make the client known again.
    server.on()(lambda message: "a reply")
    expiring = server.send_many("nobody", ["x" * 100] * 3000 + ["x" * 5000], ttl=0.5)
    confirmed = server.send_many("c", ["x" * 100] * 3000 + ["x" * 5000])
    with new_client(running.url, client_id="c", timings=PATIENT_CLIENT) as client:
        client.on()(lambda message: "a reply")
        client.send().result(PATIENCE), confirmed[-1].result(PATIENCE)
    assert all(isinstance(delivery.exception(PATIENCE), simpleio.Expired) for delivery in expiring)
    eventually(lambda: admin.keys() == [b"simpleio:format"])


def test_keys_have_tags_and_connections_are_few(running, server, admin, new_client):
    for n in range(30):
        new_client(running.url, client_id=f"u{n}").connect()
    eventually(lambda: server.stats()["held"] == 30)
    assert len(admin.client_list()) <= 9
    assert {key for key in admin.scan_iter() if not key.startswith(b"simpleio:{")} == {b"simpleio:format"}


def test_a_newer_format_is_refused_and_left_alone(new_server, admin):
    admin.set("simpleio:format", 4)
    with pytest.raises(simpleio.StoreError, match="simpleio:format"):
        new_server().send("c")
    assert admin.keys() == [b"simpleio:format"]


def test_an_account_that_may_not_publish_is_refused(new_server, store, admin):
    """Redis 7 gives a new account no channels, and without them no reply or wake-up crosses processes."""
    admin.execute_command("ACL SETUSER app on >secret ~* resetchannels +@all")
    with pytest.raises(simpleio.StoreError, match="channel") as caught:
        new_server(store.replace("://", "://app:secret@")).send("c")
    assert caught.value.cause == "login refused"


def test_an_account_that_may_not_ask_for_info_works_with_a_warning(new_server, store, admin, caplog):
    admin.execute_command("ACL SETUSER app on >secret ~simpleio:* &simpleio:* +@all -@dangerous")
    url = store.replace("://", "://app:secret@")
    assert new_server(f"{url}?eviction=allow").send("c").id and not caplog.text
    assert new_server(url).send("c").id and caplog.text.count("eviction policy") == 1


def test_a_policy_that_evicts_mailboxes_is_refused_by_name(new_server, store, admin):
    admin.config_set("maxmemory-policy", "allkeys-lru")
    assert new_server().send("c").id  # with no limit, nothing is evicted
    admin.config_set("maxmemory", 100_000_000)
    with pytest.raises(simpleio.StoreError, match=r"allkeys-lru.*eviction=allow"):
        new_server().send("c")
    assert new_server(f"{store}?eviction=allow&socket_timeout=9").send("c").id
    with pytest.raises(ValueError, match="eviction=allow"):
        new_server(f"{store}?eviction=yes")
    admin.config_set("maxmemory-policy", "volatile-lru")
    assert new_server().send("c").id


def test_a_full_redis_refuses_messages_and_can_be_drained(running, server, admin, new_client):
    deliveries = server.send_many("c", ["x" * 10_000] * 1000)
    admin.config_set("maxmemory", 5_000_000)
    for user in ("c", "new"):
        with pytest.raises(simpleio.StoreError, match="memory") as caught:
            server.send(user, "refused")
        assert caught.value.cause == "full"
    got = []
    client = new_client(running.url, client_id="c")
    client.on()(lambda message: got.append(message.body))
    client.connect()
    deliveries[-1].result(PATIENCE), server.send("c", "after").result(PATIENCE)
    assert got[999:] == ["x" * 10_000, "after"]


def test_a_full_redis_keeps_heartbeats_and_removes_old_ones(open_store, admin):
    store, token = open_store(), f"{Listener.origin}.1"
    store.count()
    requests, times = scripts.HEARTBEAT_KEYS
    admin.hset(requests, "dead", " 1 "), admin.zadd(times, {"dead": (time.time() - 601) * 1e6})
    admin.config_set("maxmemory", 1, "maxmemory-policy", "volatile-lru")
    store.heartbeat([token])
    assert store.update("u", lambda t: t.since_heartbeat(token)) < PATIENCE
    assert admin.hkeys(requests) == admin.zrange(times, 0, -1) == [Listener.origin.encode()]


def test_tls_with_a_password(programs, new_server, tmp_path, caplog):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "redis.pem")
    tls = ["--tls-port", port, "--tls-cert-file", "redis.pem", "--tls-key-file", "redis.pem"]
    process = programs.redis(*tls, "--tls-auth-clients", "no", "--appendonly", "no")
    with redis.Redis.from_url(process.url) as client:
        client.config_set("requirepass", "hunter2")
    url = f"rediss://:hunter2@127.0.0.1:{port}/3"
    trusted = f"?ssl_ca_certs={tmp_path}/ca.pem"
    assert new_server(url + trusted).send("c").id and "appendonly" in caplog.text
    assert new_server(f"{url}?ssl_cert_reqs=none").send("c").id
    for wrong in (url, url.replace("hunter2", "hunter3") + trusted):
        with pytest.raises(simpleio.StoreError) as caught:
            new_server(wrong).send("c")
        assert "hunter" not in str(caught.value) + caplog.text


# Restarts and failovers


class Forgetful:
    """A Redis at a fixed address that can lose its latest writes. They are lost from `mark` on."""

    def __init__(self, programs, stack):
        self._programs, self._stack = programs, stack
        self.primary, self.admin = self._start("primary")
        self.url = self.primary.url

    def _start(self, name, port=None):
        options = ["--appendonly", "no", "--dbfilename", f"{name}.rdb", "--repl-diskless-sync-delay", 0]
        process = self._programs.redis(*options, port=port)
        return process, self._stack.enter_context(redis.Redis.from_url(process.url))

    def mark(self, how):
        if how == "snapshot":
            self.admin.save()
            return
        self.replica, self.replica_admin = self._start("replica")
        self.replica_admin.replicaof("127.0.0.1", self.primary.port)
        eventually(lambda: self.replica_admin.info("replication")["master_link_status"] == "up")
        self.replica_admin.replicaof("NO", "ONE")  # it hears no more

    def go_back(self, how):
        if how == "snapshot":
            self._programs.kill(self.primary)
            self._start("primary", self.primary.port)
        else:  # the old primary lives on as a replica with its connections open, and the address moves
            self.admin.replicaof("127.0.0.1", self.replica.port)
            self.admin.config_set("port", free_port())
            self.replica_admin.config_set("port", self.primary.port)


@pytest.mark.parametrize("how", ["snapshot", "failover"])
def test_after_redis_goes_back_new_messages_arrive_with_their_own_ids_and_replies(
    programs, stack, new_client, how
):
    def handle(message):
        got.add(message)
        if message.body == "running":
            assert finish.wait(PATIENCE)
        return f"reply to {message.body}"

    store, got, finish = Forgetful(programs, stack), Seen(), threading.Event()
    server = simpleio.Server(store.url, authenticate=lambda request: "alice")
    client = new_client(stack.enter_context(simpleio.serve(server)).url)
    stack.callback(finish.set)
    missed = watch(client, "missed")
    client.on()(handle)
    client.connect()
    server.send("alice", "first").result(PATIENCE)
    store.mark(how)
    server.send("alice", "lost").result(PATIENCE)
    running = server.send("alice", "running")
    got.wait(3)
    client.disconnect()
    store.go_back(how)
    bodies = [f"new {n}" for n in range(5)]
    deliveries = [stored(server, body) for body in bodies]
    finish.set()
    client.connect()
    assert [each.result(PATIENCE) for each in deliveries] == [f"reply to {body}" for body in bodies]
    assert [message.body for message in got] == ["first", "lost", "running", *bodies]
    assert len({message.id for message in got}) == 8 and missed.wait(1)
    assert not running.done() or running.exception() or running.result() == "reply to running"


def test_a_demoted_primary_is_named_and_sends_work_again_once_it_is_promoted(new_server, admin, programs):
    server = new_server()
    server.send("c")
    admin.replicaof("127.0.0.1", programs.redis("--appendonly", "no").port)
    with pytest.raises(simpleio.StoreError, match="replica") as caught:
        server.send("c")
    assert caught.value.cause == "read-only"
    admin.replicaof("NO", "ONE")
    assert stored(server, "after").id


def test_a_redis_that_quotes_a_login_that_it_does_not_know_shows_no_password(programs):
    """Before version 6 there is no HELLO, and its arguments include the password."""
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--rename-command", "HELLO", ""]
    programs.serving(programs.start(need("redis-server"), *options), port)
    opened = stores.opener(f"redis://:hunter2@127.0.0.1:{port}?protocol=3")(Listener())
    with contextlib.closing(opened), pytest.raises(simpleio.StoreError, match="HELLO") as caught:
        opened.update("c", add)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("prelude", ["", "from gevent import monkey; monkey.patch_all()"])
def test_a_forked_child_does_not_keep_its_dead_parents_connections(programs, store, admin, prelude):
    script = f"""
        {prelude}
        import os, select, sys, simpleio
        server = simpleio.Server(sys.argv[1], authenticate=simpleio.server.anonymous)
        delivery = server.send("first")
        select.select([sys.stdin], [], [])  # unlike a read, this lets gevent run the subscriber
        sys.stdin.readline()
        if os.fork():
            server.send("still works")
            os._exit(0)
        sys.stdin.readline()
        print(server.send("from the child").id)
    """
    parent = programs.python(script, store)
    eventually(admin.pubsub_channels)
    print(file=parent.stdin, flush=True)
    assert parent.wait(PATIENCE) == 0
    eventually(lambda: len(admin.client_list()) == 1, 5)
    print(file=parent.stdin, flush=True)
    assert parent.stdout.readline()

"""What is particular to the durable stores: their files and keys, and their failures."""

import contextlib
import sqlite3
import stat
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import requests
import trustme
from support import PATIENCE, Seen, eventually, free_port, on_shared_stores, user

import simpleio

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
on_redis = pytest.mark.parametrize("store", ["redis"], indirect=True)


def sql(path, *statements):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return [connection.execute(statement).fetchall() for statement in statements][-1]


def post(url, *messages, client="c"):
    body = {"client": client, "messages": messages}
    return requests.post(url, json=body, headers={"Prefer": "wait=0"}, timeout=PATIENCE)


@pytest.fixture(params=["store", "outbox"])
def open_file(request, new_server, new_client):
    """Opens a file in one of the two formats, puts messages in it and closes it."""

    def as_store(path):
        server = new_server(f"sqlite:///{path}")
        server.send_many("c", ["x" * 100] * 500)
        yield
        server.close()

    def as_outbox(path):
        client = new_client("http://127.0.0.1:1/", outbox=path)
        client.send_many(["x" * 100] * 500)
        yield
        client.close()

    return contextlib.contextmanager(as_store if request.param == "store" else as_outbox)


@pytest.mark.parametrize("touched", [False, True])
def test_files_are_owner_only(open_file, tmp_path, touched):
    if touched:
        (tmp_path / "a b%20#.db").touch(0o644)
    with open_file(tmp_path / "a b%20#.db"):
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert set(modes.values()) == {0o600} and "a b%20#.db-wal" in modes


@pytest.mark.parametrize("fault", ["newer", "foreign", "text", "cut short", "overwritten"])
def test_a_file_that_is_not_ours_to_read_is_refused_and_left_alone(open_file, tmp_path, fault):
    path = tmp_path / "file.db"
    with open_file(path):
        pass
    data = path.read_bytes()
    if fault == "newer":
        sql(path, "PRAGMA user_version = 2")
    elif fault == "foreign":
        path.unlink()
        sql(path, "CREATE TABLE users (name)")
    else:
        spoilt = {"text": b"notes\n" * 50, "cut short": data[:20_000]}
        path.write_bytes(spoilt.get(fault, data[:-20_000] + b"\xff" * 20_000))
    before = path.read_bytes()
    causes = {"newer": "version 2", "foreign": "other database", "text": "not a database"}
    with pytest.raises(simpleio.StoreError, match=rf"file\.db.*({causes.get(fault, 'damaged|malformed')})"):
        open_file(path).__enter__()
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://app.db",
        "sqlite:///",
        "sqlite:///:memory:",
        "sqlite:///app.db?sink=off",
        "app.db",
        "postgres://me:hunter2@127.0.0.1/app",
        "redis://me:hunter2@127.0.0.1/zero",
        "redis://me:hunter2@127.0.0.1:port/0",
        "redis://me:hunter2@127.0.0.1/0?colour=red",
    ],
)
def test_a_mistaken_url_shows_how_to_write_one(new_server, url):
    with pytest.raises(ValueError, match="://") as caught:
        new_server(url)
    assert "hunter2" not in str(caught.value)


def test_a_relative_path_stays_put_and_a_missing_folder_is_named(new_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = new_server("sqlite:///app.db?sync=off")
    monkeypatch.chdir(tmp_path.parent)
    server.send("c")
    assert sql(tmp_path / "app.db", "SELECT count(*) FROM messages") == [(1,)]
    with pytest.raises(simpleio.StoreError, match=r"nowhere.*No such file"):
        new_server("sqlite:///nowhere/app.db")


@on_sqlite
def test_a_locked_file_refuses_and_then_recovers(running, server, tmp_path):
    got = []
    server.on()(got.append)
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as other, ThreadPoolExecutor() as pool:
        other.execute("BEGIN IMMEDIATE")
        answer = pool.submit(post, running.url, user("1"))
        with pytest.raises(simpleio.StoreError, match="locked"):
            server.send("c", "refused")
        assert answer.result().status_code == 503 and not got and not server.stats()["pending"]
    assert post(running.url, user("1")).json()["messages"] == [{"type": "ack", "id": "1"}]


@on_sqlite
def test_a_message_that_waited_for_the_store_is_gone_by_the_time_it_is_expired(running, server, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as other, ThreadPoolExecutor() as pool:
        other.execute("BEGIN IMMEDIATE")
        sending = pool.submit(server.send, "c", ttl=0.3)
        with pytest.raises(futures.TimeoutError):
            sending.result(0.5)
        other.rollback()
        assert isinstance(sending.result().exception(PATIENCE), simpleio.Expired)
    assert post(running.url).json()["messages"] == []


def test_a_full_disk_acknowledges_nothing_and_loses_nothing(programs):
    script = """
        import resource, signal, requests, simpleio
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limit = lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        server = simpleio.Server("sqlite:///store.db", authenticate=simpleio.server.anonymous)
        calls = []
        server.on()(lambda message: calls.append(limit(1)) or "done")
        with simpleio.serve(server) as running:
            client = simpleio.Client(running.url, outbox="outbox.db")
            server.send(client.id, "before")
            delivery = client.connect().send()
            while not client.stats()["last_error"]:
                client.flush(0.01)
            print(client.stats()["last_error"].status, delivery.done())
            for send in (client.send, lambda: server.send(client.id, "refused")):
                try:
                    send()
                except simpleio.StoreError:
                    print("refused")
            limit(resource.RLIM_INFINITY)
            server.send(client.id, "after")
            print(delivery.result(20), len(calls), client.receive(20).body, client.receive(20).body)
            client.close()
    """
    assert programs.run(script)[0].splitlines() == ["503 False", "refused", "refused", "done 1 before after"]


@on_sqlite
@pytest.mark.parametrize("damage", ["DELETE FROM messages", "UPDATE users SET state = x'c1'"])
def test_damage_to_one_user_is_refused_and_spares_the_others(running, server, tmp_path, damage):
    server.send("c")
    sql(tmp_path / "store.db", damage)
    assert post(running.url).status_code == 503
    assert server.send("other").id


@on_sqlite
@pytest.mark.parametrize(
    "damage", ["UPDATE users SET state = x'c1'", "UPDATE notes SET value = x'c1'"], ids=["state", "note"]
)
def test_damage_to_one_user_does_not_stop_the_others_from_going_offline(serve, tmp_path, damage, caplog):
    running, gone = serve(offline_after=0.5), Seen()
    running.server.signals.disconnected.connect(lambda _, user: gone.add(user))
    running.server.on()(lambda message: "a reply")
    post(running.url, user("1"))
    sql(tmp_path / "store.db", damage)
    assert post(running.url, user("1")).status_code == 503
    post(running.url, client="other")
    eventually(lambda: "other" in gone)
    assert "other" not in running.server.online() and caplog.text.count("damaged") == 1


@on_sqlite
def test_a_request_that_is_interrupted_while_it_records_frees_its_client(programs, store):
    script = """
        import io, signal, sqlite3, sys, time, simpleio
        server = simpleio.Server(sys.argv[1], authenticate=simpleio.server.anonymous)
        other = sqlite3.connect("store.db")
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        @server.on()
        def handle(message):
            print("handled")
            other.execute("BEGIN IMMEDIATE")
            signal.setitimer(signal.ITIMER_REAL, 0.2)

        def post():
            body = b'{"client": "c", "messages": [{"type": "user", "id": "1"}]}'
            environ = dict(REQUEST_METHOD="POST", CONTENT_TYPE="application/json", CONTENT_LENGTH=len(body))
            return server.respond({k: str(v) for k, v in environ.items()}, None, io.BytesIO(body).read)[2]

        try:
            post()
        except KeyboardInterrupt:
            other.close()
        deadline = time.monotonic() + 10
        while b'"ack"' not in post():
            assert time.monotonic() < deadline
            time.sleep(0.05)
    """
    assert programs.run(script, store)[0].split() == ["handled"]


@on_redis
def test_closing_lets_a_send_to_redis_finish(new_server, store):
    server = new_server()
    server.send("c")
    with redis.Redis.from_url(store) as client, ThreadPoolExecutor() as pool:
        client.client_pause(PATIENCE * 1000, all=False)
        sending = pool.submit(server.send, "c")
        eventually(lambda: client.info("clients")["blocked_clients"])
        server.close()
        client.client_unpause()
        assert "stays in the store" in str(sending.result(PATIENCE).exception(0))
        eventually(lambda: len(client.client_list()) == 1)


@on_shared_stores
def test_a_store_goes_back_to_its_empty_size(running, server, store, new_client, tmp_path):
    def size():
        if store.startswith("redis"):
            with redis.Redis.from_url(store) as client:
                return sum(client.memory_usage(key) or 0 for key in client.scan_iter())
        query = "SELECT (page_count - freelist_count) * 4096 FROM pragma_page_count, pragma_freelist_count"
        return sql(tmp_path / "store.db", query)[0][0]

    server.online()
    empty = size()
    server.on()(lambda message: "a reply")
    expiring = server.send_many("nobody", ["x" * 100] * 20_000, ttl=0.5)
    confirmed = server.send_many("c", ["x" * 100] * 20_000)
    assert size() > empty + 2_000_000
    with new_client(running.url, client_id="c") as client:
        client.on()(lambda message: "a reply")
        client.send().result(PATIENCE), confirmed[-1].result(PATIENCE)
    assert all(isinstance(delivery.exception(PATIENCE), simpleio.Expired) for delivery in expiring)
    eventually(lambda: size() <= empty)


@on_redis
def test_redis_keys_have_tags_and_connections_are_few(running, server, store, new_client):
    for n in range(30):
        new_client(running.url, client_id=f"u{n}").connect()
    eventually(lambda: server.stats()["held"] == 30)
    with redis.Redis.from_url(store) as client:
        assert len(client.client_list()) <= 9
        assert {key for key in client.scan_iter() if not key.startswith(b"simpleio:{")} == {
            b"simpleio:format"
        }


@on_redis
def test_a_newer_redis_format_is_refused_and_left_alone(new_server, store):
    with redis.Redis.from_url(store) as client:
        client.set("simpleio:format", 2)
        with pytest.raises(simpleio.StoreError, match="simpleio:format"):
            new_server().send("c")
        assert client.keys() == [b"simpleio:format"]


@on_redis
def test_a_redis_account_that_may_not_publish_is_refused(new_server, store):
    """Redis 7 gives a new account no channels, and without them no reply or wake-up crosses processes."""
    with redis.Redis.from_url(store) as client:
        client.execute_command("ACL SETUSER app on >secret ~* resetchannels +@all")
    with pytest.raises(simpleio.StoreError, match="channel"):
        new_server(store.replace("://", "://app:secret@")).send("c")


@on_redis
def test_a_full_redis_refuses_messages_and_can_be_drained(running, server, store, new_client):
    deliveries = server.send_many("c", ["x" * 10_000] * 1000)
    with redis.Redis.from_url(store) as client:
        client.config_set("maxmemory", 5_000_000)
    with pytest.raises(simpleio.StoreError, match="memory"):
        server.send("c", "refused")
    got = []
    new_client(running.url, client_id="c").connect().on()(lambda message: got.append(message.body))
    deliveries[-1].result(PATIENCE), server.send("c", "after").result(PATIENCE)
    assert got[999:] == ["x" * 10_000, "after"]


def test_redis_over_tls_with_a_password(programs, new_server, tmp_path, caplog):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "redis.pem")
    tls = ["--tls-port", port, "--tls-cert-file", "redis.pem", "--tls-key-file", "redis.pem"]
    with redis.Redis.from_url(
        programs.redis(*tls, "--tls-auth-clients", "no", "--appendonly", "no").url
    ) as client:
        client.config_set("requirepass", "hunter2")
    url = f"rediss://:hunter2@127.0.0.1:{port}/3"
    trusted = f"?ssl_ca_certs={tmp_path}/ca.pem"
    assert new_server(url + trusted).send("c").id and "appendonly" in caplog.text
    for wrong in (url, url.replace("hunter2", "hunter3") + trusted):
        with pytest.raises(simpleio.StoreError) as caught:
            new_server(wrong).send("c")
        assert "hunter" not in str(caught.value) + caplog.text

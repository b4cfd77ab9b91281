"""What is particular to SQLite files: their tables, their costs and their failures."""

import contextlib
import re
import sqlite3
import stat
import threading
import tracemalloc
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import redis
import requests
from support import (
    PATIENCE,
    PATIENT_CLIENT,
    Seen,
    eventually,
    free_port,
    on_shared_stores,
    user,
)

import simpleio
from simpleio._system import database
from simpleio._system.database import Database, Format

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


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
        client = new_client(f"http://127.0.0.1:{free_port()}/", outbox=path)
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
        sql(path, "PRAGMA user_version = 99")
    elif fault == "foreign":
        path.unlink()
        sql(path, "CREATE TABLE users (name)")
    else:
        spoilt = {"text": b"notes\n" * 50, "cut short": data[:20_000]}
        path.write_bytes(spoilt.get(fault, data[:-20_000] + b"\xff" * 20_000))
    before = path.read_bytes()
    causes = {"newer": "version 99", "foreign": "other database", "text": "not a database"}
    with pytest.raises(
        simpleio.StoreError, match=rf"file\.db.*({causes.get(fault, 'damaged|malformed')})"
    ) as caught:
        open_file(path).__enter__()
    assert caught.value.cause == ("down" if fault in ("newer", "foreign") else "damaged")
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://app.db",
        "sqlite:///",
        "sqlite:///:memory:",
        "sqlite:///app.db?sink=off",
        "app.db",
        "mysql://me:hunter2@127.0.0.1/app",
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
    assert sql(tmp_path / "app.db", "SELECT count(*) FROM entries") == [(1,)]
    with pytest.raises(simpleio.StoreError, match=r"nowhere.*No such file"):
        new_server("sqlite:///nowhere/app.db")


@pytest.mark.parametrize("folder", ["authentication", "it is locked", "no space left"])
def test_a_files_name_has_no_bearing_on_the_cause(new_server, tmp_path, folder):
    path = tmp_path / folder / "a.db"
    with pytest.raises(simpleio.StoreError) as missing:
        new_server(f"sqlite:///{path}")
    path.parent.mkdir()
    path.write_text("notes" * 100)
    with pytest.raises(simpleio.StoreError) as foreign:
        new_server(f"sqlite:///{path}")
    assert (missing.value.cause, foreign.value.cause) == ("down", "damaged")


@pytest.mark.parametrize(
    ("pragma", "cause"), [("query_only = 1", "read-only"), ("max_page_count = 2", "full")]
)
def test_sqlites_errors_have_a_cause_with_or_without_their_code(tmp_path, pragma, cause):
    with pytest.raises(sqlite3.Error) as caught:
        sql(
            tmp_path / "a.db",
            "CREATE TABLE a (b)",
            f"PRAGMA {pragma}",
            "INSERT INTO a VALUES (zeroblob(9999))",
        )
    as_in_python_3_10 = type(caught.value)(*caught.value.args)
    assert database.cause_of(caught.value) == database.cause_of(as_in_python_3_10) == cause


@on_sqlite
@pytest.mark.slow
def test_a_locked_file_refuses_and_then_recovers(running, server, tmp_path):
    got = []
    server.on()(got.append)
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as other, ThreadPoolExecutor() as pool:
        other.execute("BEGIN IMMEDIATE")
        answer = pool.submit(post, running.url, user("1"))
        with pytest.raises(simpleio.StoreError, match="locked") as caught:
            server.send("c", "refused")
        assert caught.value.cause == "locked"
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
@pytest.mark.parametrize("damage", ["DELETE FROM entries", "UPDATE records SET state = x'c1'"])
def test_damage_to_one_user_is_refused_and_spares_the_others(running, server, tmp_path, damage):
    server.send("c")
    sql(tmp_path / "store.db", damage)
    assert post(running.url).status_code == 503
    assert server.send("other").id


@on_sqlite
@pytest.mark.parametrize("spoilt", [b'"bo"y"', b'"bo\xffy"', b'1,"a":'])
def test_a_damaged_body_is_named_and_can_be_dropped(running, server, tmp_path, caplog, spoilt):
    damaged, _ = server.send("c", "body"), server.send("c", "next")
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as file, file:
        for [record] in file.execute("SELECT entry FROM entries").fetchall():
            file.execute(
                "UPDATE entries SET entry = ? WHERE entry = ?", [record.replace(b'"body"', spoilt), record]
            )
    assert post(running.url).status_code == 503 and damaged.id in caplog.text
    assert server.mailbox("c").drop(damaged.id) == 1
    assert [message["body"] for message in post(running.url).json()["messages"]] == ["next"]


@on_sqlite
@pytest.mark.parametrize(
    "damage", ["UPDATE records SET state = x'c1'", "UPDATE notes SET value = x'c1'"], ids=["state", "note"]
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
        import io, signal, sqlite3, sys, threading, time, simpleio
        server = simpleio.Server(sys.argv[1], authenticate=simpleio.server.anonymous)
        store, other = server._runtime().store, sqlite3.connect("store.db")
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def record(*arguments):
            if threading.current_thread() is threading.main_thread():  # and not the lease's renewal
                del store.update
                signal.setitimer(signal.ITIMER_REAL, 0.2)
            return type(store).update(store, *arguments)

        @server.on()
        def handle(message):
            print("handled")
            other.execute("BEGIN IMMEDIATE")
            store.update = record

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


@on_shared_stores
def test_a_store_goes_back_to_its_empty_size(running, server, store, new_client, tmp_path):
    def size():
        if store.startswith("redis"):
            with redis.Redis.from_url(store) as client:
                return sum(client.memory_usage(key) or 0 for key in client.scan_iter())
        if store.startswith("postgresql"):  # of live rows: vacuum reuses the space of the others
            url, schema = store.split("?schema=")
            tables = ("records", "entries", "bodies", "notes")
            query = "SELECT coalesce(sum(pg_column_size(t.*)), 0) FROM {}.{} t"
            with psycopg.connect(url) as connection:
                return sum(connection.execute(query.format(schema, table)).fetchone()[0] for table in tables)
        query = "SELECT (page_count - freelist_count) * 4096 FROM pragma_page_count, pragma_freelist_count"
        return sql(tmp_path / "store.db", query)[0][0]

    # A greeting that came after the goodbye would make the client known again.
    server.online()
    empty = size()
    server.on()(lambda message: "a reply")
    expiring = server.send_many("nobody", ["x" * 100] * 20_000, ttl=0.5)
    confirmed = server.send_many("c", ["x" * 100] * 20_000)
    assert size() > empty + 2_000_000
    with new_client(running.url, client_id="c", timings=PATIENT_CLIENT) as client:
        client.on()(lambda message: "a reply")
        client.send().result(PATIENCE), confirmed[-1].result(PATIENCE)
    assert all(isinstance(delivery.exception(PATIENCE), simpleio.Expired) for delivery in expiring)
    eventually(lambda: size() <= empty)


@pytest.fixture
def statements(monkeypatch):
    """Every statement that is run on a connection opened from now on."""
    seen, connect = [], database.connect_private

    def traced(path):
        connection = connect(path)
        connection.set_trace_callback(seen.append)
        return connection

    monkeypatch.setattr(database, "connect_private", traced)
    return seen


@on_sqlite
def test_every_query_uses_an_index(statements, running, server, new_client, tmp_path):
    server.on()(lambda message: "a reply")
    server.join("c", "news")
    server.publish("news", "x" * 2000)
    assert isinstance(server.send("nobody", ttl=0.05).exception(PATIENCE), simpleio.Expired)
    with new_client(running.url, client_id="c") as client:
        client.on()(lambda message: 1 / message.body if message.body == 0 else None)
        client.send().result(PATIENCE), server.send("c", 0).exception(PATIENCE)
        assert server.online() == ["c"]
    eventually(lambda: any("expires <=" in each for each in statements))
    queries = {each for each in statements.copy() if "WHERE" in each and not re.search("CREATE|count", each)}
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        explain = [f"EXPLAIN QUERY PLAN {query}".replace("<= Inf", "<= 9e999") for query in queries]
        steps = {row[3] for query in explain for row in connection.execute(query)}
    slow = [step for step in steps if re.search("SCAN|TEMP B-TREE|entries.*\\(record=\\?\\)", step)]
    assert len(steps) > 8 and all("records_online" in step for step in slow), slow


@on_sqlite
@pytest.mark.slow
def test_a_published_body_is_stored_once_and_freed_with_its_last_entry(new_server, store, tmp_path):
    server, path = new_server(store + "?sync=off"), tmp_path / "store.db"
    for number in range(600):
        server.join(f"u{number}", "all")
    tracemalloc.start()
    try:
        assert server.publish("all", "x" * 1_000_000, ttl=0.5) == []
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10_000_000 and sql(path, "PRAGMA page_count")[0][0] * 4096 < 2_000_000
    server.send("u0")  # so that this process tidies
    server._runtime().serve()
    eventually(lambda: sql(path, "SELECT count(*) FROM bodies") == [(0,)])
    assert sql(path, "SELECT count(*) FROM entries") == [(1,)]


@on_sqlite
def test_a_transaction_that_changes_nothing_writes_nothing(new_server, tmp_path):
    server = new_server()
    server.send("c")
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as other:
        before = other.execute("PRAGMA data_version").fetchall()
        server._runtime().store.update_each(["c", "unknown"], lambda transaction: transaction.get([1]))
        assert other.execute("PRAGMA data_version").fetchall() == before


@on_sqlite
def test_the_watcher_dozes_and_hears_news_after_a_restore(running, server, new_server, new_client, tmp_path):
    def watching():
        return any("watch" in thread.name for thread in threading.enumerate())

    sender = new_server()
    server.online(), sender.online()
    eventually(lambda: not watching())
    client = new_client(running.url, client_id="c")
    client.on()(lambda message: message.body)
    client.connect()
    with (
        contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as live,
        contextlib.closing(sqlite3.connect(":memory:")) as backup,
    ):
        eventually(lambda: server.stats()["held"])
        live.backup(backup)
        assert [sender.send("c", n).result(PATIENCE) for n in range(20)] == list(range(20))
        backup.backup(live)
    assert sender.send("c", "after").result(PATIENCE) == "after"


def test_an_opener_outwaits_a_long_migration_and_does_not_repeat_it(tmp_path, monkeypatch):
    path, began, may_end, runs = tmp_path / "file.db", threading.Event(), threading.Event(), []
    monkeypatch.setattr(database.patiently, "__defaults__", (0.05,))

    def migrate(connection):
        runs.append(connection.execute("INSERT INTO marks VALUES (1)").rowcount)
        began.set()
        assert may_end.wait(PATIENCE)

    Database(path, Format("file", 1, 1, ("CREATE TABLE marks (n)",))).check()
    with ThreadPoolExecutor() as pool:
        new = Format("file", 1, 2, (), {1: migrate})
        first = pool.submit(Database(path, new).check)
        assert began.wait(PATIENCE)
        second = pool.submit(Database(path, new).check)
        assert not futures.wait([second], 0.3).done
        monkeypatch.undo()  # the first locks the file as it closes it
        may_end.set()
        first.result(PATIENCE), second.result(PATIENCE)
    assert runs == [1] and sql(path, "PRAGMA user_version") == [(2,)]


def test_large_writes_that_wait_together_are_committed_in_groups(statements, tmp_path):
    file, order = Database(tmp_path / "file.db", Format("file", 1, 1, ("CREATE TABLE blobs (b)",))), []

    def insert(connection):
        return connection.execute("INSERT INTO blobs VALUES (zeroblob(500000))").lastrowid

    file.read("SELECT 1")
    with contextlib.closing(file), ThreadPoolExecutor(12) as pool:
        with contextlib.closing(sqlite3.connect(file.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            statements.clear()
            writes = [pool.submit(file.write, insert, order.append) for _ in range(12)]
            eventually(lambda: len(file._writes) == 12)
        assert not any(write.exception(PATIENCE) for write in writes)
    assert order == list(range(1, 13)) and statements.count("COMMIT") == 3

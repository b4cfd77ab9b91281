"""What is particular to the PostgreSQL store: its schema, its connections, poolers, and failures."""

import contextlib
import secrets
import select
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import requests
import trustme
from support import PATIENCE, Seen, eventually, free_port
from test_store_contract import UNHURRIED, Listener, add, drop, silence_alarms

import simpleio
from simpleio.server import stores
from simpleio.server.stores.postgres import connections
from simpleio.server.stores.postgres.news import POLL_S

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'simpleio'"


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture
def store(postgres_server):
    """A database of its own, since these tests change its settings and count its connections."""
    name = f"test_{secrets.token_hex(6)}"
    sql(postgres_server.url, f"CREATE DATABASE {name}")
    yield f"{postgres_server.url.rpartition('/')[0]}/{name}"
    sql(postgres_server.url, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def handle(stack, store):
    def handle(url=store, listener=None):
        opened = stores.opener(url, timings=UNHURRIED)(Listener() if listener is None else listener)
        return stack.enter_context(contextlib.closing(opened))

    return handle


@pytest.fixture
def statements(monkeypatch):
    """Each trip that this process makes, with its thread."""
    seen, run = Seen(), connections.PostgresConnection.run

    def noting(connection, statement, *values, **options):
        seen.add((threading.current_thread(), statement))
        return run(connection, statement, *values, **options)

    monkeypatch.setattr(connections.PostgresConnection, "run", noting)
    return seen


def put(handle, user="u"):
    handle.update(user, lambda t: add(t, b"x"))


def together(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def refusal(running):
    answer = requests.post(running.url, json={"client": "c"}, headers={"Prefer": "wait=0"}, timeout=PATIENCE)
    return answer.status_code, answer.json().get("error")


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_workers_race_to_make_the_schema(handle, store, isolation):
    sql(store, f"ALTER DATABASE {store.split('/')[-1]} SET default_transaction_isolation = '{isolation}'")
    together(put, [handle() for _ in range(6)])
    assert sql(store, "SELECT count(*) FROM simpleio.entries") == [(6,)]


def test_an_empty_schema_is_used_and_a_foreign_or_newer_one_refused(handle, store):
    sql(store, "CREATE SCHEMA empty; CREATE SCHEMA shop; CREATE TABLE shop.entries ()")
    put(handle(f"{store}?schema=empty&connect_timeout=9"))
    with pytest.raises(simpleio.StoreError, match='"shop" has tables that are not'):
        put(handle(f"{store}?schema=shop"))
    sql(store, "UPDATE empty.simpleio_format SET version = 99")
    with pytest.raises(simpleio.StoreError, match='"empty" has the format 99'):
        put(handle(f"{store}?schema=empty".replace("postgresql:", "postgres:")))


@pytest.mark.parametrize(
    "rest",
    [
        "u:se@cret@127.0.0.1/d",
        "u:secret/x@127.0.0.1/d",
        "u:secret@127.0.0.1/d?no=1",
        "/d?schema=a;b",
        "127.0.0.1/d&password=secret",
        "127.0.0.1?user=u&password=se@cret",
    ],
)
def test_a_bad_url_is_refused_without_its_password(rest):
    with pytest.raises(ValueError, match="schema=") as caught:
        stores.opener(f"postgresql://{rest}")
    assert "cret" not in str(caught.value)


@pytest.mark.parametrize("name", ["a\0b", "'\"\\%s é🙂", "long"])
def test_a_name_is_any_text(handle, name):
    name, news, opened = name.replace("long", secrets.token_hex(5000)), Listener(), handle()
    handle(listener=news).listen()
    news.wait(1)
    opened.update(
        name, lambda t: add(t, b"x") or t.set_note(name, b"\0") or t.announce(Listener.origin, "topic")
    )
    opened.set_member(name, name, True)
    assert opened.keys("") == opened.members(name) == [name]
    assert opened.update(name, lambda t: t.notes([name, name[:-1]])) == [b"\0", None]
    assert news.wait(2)[1] == ((name, "topic") if len(name) < 100 else None)


def test_racing_workers_store_a_body_once_free_it_and_never_deadlock(handle, store, monkeypatch):
    monkeypatch.setattr(connections, "TRIES", 1)
    users, handles = [f"u{n}" for n in range(60)], [handle() for _ in range(4)]

    def publish(n):
        order = users[::-1] if n % 2 else users
        handles[n].update_each(order, lambda t: add(t, b"x" * 5000, origin="", token=f"t{n % 2}"))

    together(publish, range(4))
    assert sql(store, "SELECT entries FROM simpleio.bodies") == [(120,), (120,)]
    together(lambda n: handles[n].update_each(users[n::4], lambda t: drop(t, [1, 2, 3, 4])), range(4))
    for table in ("bodies", "entries", "records"):
        assert sql(store, f"SELECT count(*) FROM simpleio.{table}") == [(0,)]


def test_workers_sweep_different_users(handle):
    users = [f"u{n}" for n in range(9)]
    handle().update_each(users, lambda t: add(t, b"x") or setattr(t.state, "due", 1.0))
    handles = [handle() for _ in range(3)]
    together(lambda opened: opened.due(0, 0), handles)  # they connect first, for a claim lasts two seconds
    shares = together(lambda opened: opened.due(0, 3), handles)
    assert sorted(user for share in shares for user in share) == users


def test_a_plain_send_is_one_trip_and_notifies_nobody(new_server, store, statements, monkeypatch):
    silence_alarms(monkeypatch)  # or a send may have to make a connection, and check it
    server = new_server(timings=UNHURRIED)
    server.send("u")
    statements.clear()
    for _ in range(10):
        server.send("u", "\0", "event")
    assert sum(thread is threading.current_thread() for thread, _ in statements) == 10
    assert sql(store, "SELECT count(*) FROM simpleio.news") == [(0,)]


def test_many_threads_and_held_requests_share_a_few_connections(running, server, store, new_client):
    for client in [new_client(running.url).connect() for _ in range(12)]:
        client.wait_connected(PATIENCE)
    together(lambda n: [server.send(f"u{n}") for _ in range(10)], range(24))
    assert 2 <= sql(store, f"SELECT count(*) {OTHERS}")[0][0] <= 8


def test_connections_that_died_while_idle_fail_nothing(handle, store):
    news = Listener()
    opened = handle(listener=news)
    opened.listen()
    put(opened), news.wait(1)
    sql(store, f"SELECT pg_terminate_backend(pid, 5000) {OTHERS}")
    put(opened)
    assert news.wait(2) == [None, None]
    assert sql(store, "SELECT count(*) FROM simpleio.entries") == [(2,)]


@pytest.mark.parametrize("prelude", ["", "from gevent import monkey; monkey.patch_all()"])
def test_a_forked_child_leaves_its_parents_connections_alone(programs, store, prelude):
    script = f"""
        {prelude}
        import os, sys, simpleio
        from concurrent.futures import ThreadPoolExecutor
        server = simpleio.Server(sys.argv[1], authenticate=simpleio.server.anonymous)
        server.send("first")
        child = os.fork()
        with ThreadPoolExecutor(10) as pool:
            list(pool.map(lambda n: server.send(f"u{{n % 10}}"), range(50)))
        if child:
            assert os.waitpid(child, 0)[1] == 0
            server.send("last")
        server.close()
    """
    programs.run(script, store)
    assert sql(store, "SELECT count(*) FROM simpleio.entries") == [(102,)]


def test_a_lost_answer_to_a_commit_is_an_error_and_is_not_repeated(stack, handle, store, postgres_server):
    listener, cut = stack.enter_context(socket.create_server(("127.0.0.1", 0))), threading.Event()

    def relay():
        with (
            listener.accept()[0] as near,
            socket.create_connection(("127.0.0.1", postgres_server.port)) as far,
        ):
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(65536)) or (source is far and cut.is_set()):
                    return
                (near if source is far else far).sendall(data)

    threading.Thread(target=relay, daemon=True).start()
    opened = handle(store.replace(f":{postgres_server.port}/", f":{listener.getsockname()[1]}/"))
    put(opened)
    cut.set()
    with pytest.raises(simpleio.StoreError, match="closed the connection"):
        put(opened)
    assert sql(store, "SELECT count(*) FROM simpleio.entries") == [(2,)]


FILL = """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
CREATE TRIGGER refuse BEFORE INSERT ON simpleio.records EXECUTE FUNCTION refuse()"""
TROUBLES = {
    "down": ("ALTER ROLE {0} CONNECTION LIMIT 0", "ALTER ROLE {0} CONNECTION LIMIT -1"),
    "read-only": ("ALTER ROLE {0} SET default_transaction_read_only = on", "ALTER ROLE {0} RESET ALL"),
    "full": (FILL, "DROP FUNCTION refuse CASCADE"),
    "login refused": ("ALTER ROLE {0} NOLOGIN", "ALTER ROLE {0} LOGIN"),
}


@pytest.mark.parametrize("cause", TROUBLES)
def test_a_failure_is_named_without_secrets_and_passes(stack, new_server, store, cause):
    role, (begin, end) = store.split("/")[-1], TROUBLES[cause]
    sql(store, f"CREATE ROLE {role} LOGIN; GRANT CREATE ON DATABASE {role} TO {role}")
    server = new_server(store.replace("//test@", f"//{role}:hunter2@"))
    running = stack.enter_context(simpleio.serve(server, port=0))
    server.online()
    sql(store, begin.format(role))
    sql(store, f"SELECT pg_terminate_backend(pid, 5000) {OTHERS}")
    with pytest.raises(simpleio.StoreError) as caught:
        server.send("u")
    assert caught.value.cause == cause and "hunter2" not in str(caught.value)
    assert refusal(running) == (503, f"the server's store is unavailable: {cause}")
    sql(store, end.format(role))
    server.send("u")
    assert refusal(running) == (200, None)


def test_nothing_at_the_address_is_down(new_server):
    with pytest.raises(simpleio.StoreError, match="refused") as caught:
        new_server(f"postgresql://test:hunter2@127.0.0.1:{free_port()}/app").send("u")
    assert caught.value.cause == "down" and "hunter2" not in str(caught.value)


def test_a_name_in_an_error_does_not_choose_its_cause(handle, store):
    for url, cause in [
        (f"{store}%20authentication%20failed", "down"),
        (store.replace("//test@", "//nobody@"), "login refused"),
    ]:
        with pytest.raises(simpleio.StoreError, match="does not exist") as caught:
            put(handle(url))
        assert caught.value.cause == cause


def test_a_publication_of_all_tables_stops_nothing(handle, store):
    sql(store, "CREATE PUBLICATION everything FOR ALL TABLES")
    opened = handle()
    opened.update("u", lambda t: add(t, b"x") or t.announce(Listener.origin, "topic"))
    assert sql(store, "UPDATE simpleio.news SET made = 0 RETURNING 1") == [(1,)]
    opened.due(0, 1)
    assert sql(store, "SELECT count(*) FROM simpleio.news") == [(0,)]
    for (table,) in sql(store, "SELECT tablename FROM pg_tables WHERE schemaname = 'simpleio'"):
        sql(store, f"DELETE FROM simpleio.{table}")


def test_an_answer_that_ends_in_a_large_tls_record_is_read_whole(stack, handle, store, postgres_server):
    """libpq 16 takes only a part of such a record from OpenSSL, and the socket does not show the rest."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)

    def relay():
        plain = listener.accept()[0]
        plain.recv(8)  # the request for TLS
        plain.sendall(b"S")
        with (
            context.wrap_socket(plain, server_side=True) as near,
            socket.create_connection(("127.0.0.1", postgres_server.port)) as far,
            contextlib.suppress(OSError),
        ):
            answer = b""
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if source is near:
                    far.sendall(data)
                elif (answer := answer + data)[-6:-1] == b"Z\0\0\0\5":  # the server is ready again
                    near.sendall(answer)
                    answer = b""

    threading.Thread(target=relay, daemon=True).start()
    url = store.replace(f":{postgres_server.port}/", f":{listener.getsockname()[1]}/")
    opened = handle(f"{url}?sslmode=require&gssencmode=disable")
    users = [letter * 6400 for letter in "abcde"]  # two records, with a row across their border
    for user in users:
        opened.set_member("news", user, True)
    assert sorted(opened.members("news")) == users


def test_behind_pgbouncer_it_polls_only_while_something_waits(programs, handle, store, statements):
    def looks():
        return sum("news_since" in statement for _, statement in statements)

    url, news = programs.pgbouncer(store).url, Listener()
    watching, sending = handle(url, news), handle(url)
    put(sending)
    watching.listen()
    news.wait(1)
    together(
        lambda n: sending.update(f"u{n}", lambda t: add(t, b"x") or t.announce(Listener.origin, "topic")),
        range(20),
    )
    assert sorted(news.wait(21)[1:]) == sorted((f"u{n}", "topic") for n in range(20))
    assert looks()
    news.is_waiting = lambda: False

    def is_dozing():
        before = looks()
        time.sleep(4 * POLL_S)
        return looks() == before

    eventually(is_dozing)
    sending.update("late", lambda t: add(t, b"x") or t.announce(Listener.origin, "topic"))
    news.is_waiting = lambda: True
    watching.listen()
    assert news.wait(22)[21] == ("late", "topic")


def test_behind_pgbouncer_another_workers_send_is_delivered(stack, programs, store, new_server, new_client):
    url = programs.pgbouncer(store).url
    client = new_client(stack.enter_context(simpleio.serve(new_server(url), port=0)).url)
    client.on()(lambda message: message.body + 1)
    client.connect().wait_connected(PATIENCE)
    sender = new_server(url)
    assert [sender.send(client.id, n).result(PATIENCE) for n in range(3)] == [1, 2, 3]


def test_a_heartbeat_is_one_row_and_an_old_one_is_removed(handle, store):
    opened, tokens = handle(), [f"{Listener.origin}.{n}" for n in range(5000)]
    opened.heartbeat(tokens)
    sql(store, "INSERT INTO simpleio.heartbeats SELECT 'dead', made - 601, '[]' FROM simpleio.heartbeats")
    opened.heartbeat(tokens[1:])
    assert sql(store, "SELECT origin FROM simpleio.heartbeats") == [(Listener.origin,)]
    ages = opened.update(
        "u", lambda t: [t.since_heartbeat(token) for token in (tokens[-1], tokens[0], "dead.1")]
    )
    assert 0 <= ages[0] < PATIENCE and ages[1:] == [float("inf")] * 2

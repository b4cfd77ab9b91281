"""Messages that are sent inside the caller's transaction, and handlers that act exactly once."""

import asyncio
import contextlib
import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest
import sqlalchemy.ext.asyncio
import sqlalchemy.orm
from programs import Programs
from support import PATIENCE, Seen, eventually, free_port

import simpleio
from simpleio.server import staging

ALICE = {"authenticate": lambda request: "alice"}
MESSAGE = simpleio.Message("s.1", None, None)
ORDERS, LOGS = (sqlalchemy.Table(name, sqlalchemy.MetaData()) for name in ("orders", "logs"))
_names = itertools.count()


class Undo(Exception):
    """Rolls back the innermost block."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Programs(tmp_path_factory.mktemp("postgres"))) as programs:
        yield programs.postgres().url


@pytest.fixture
def store(request, tmp_path):
    if getattr(request, "param", None) == "memory":
        return "memory://"
    if getattr(request, "param", None) == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("database")


@pytest.fixture
def database(cluster):
    name = f"shop{next(_names)}"
    with psycopg.connect(cluster, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{cluster.rpartition('/')[0]}/{name}"


@pytest.fixture
def connection(stack, database):
    return stack.enter_context(psycopg.connect(database, autocommit=True, row_factory=psycopg.rows.dict_row))


@pytest.fixture(params=["psycopg", "session", "binds", "engine"])
def library(request, stack, database):
    """A connection, and what opens a transaction on it, or else a savepoint."""
    if request.param == "psycopg":
        connection = request.getfixturevalue("connection")
        return connection, connection.transaction
    engine = sqlalchemy.create_engine(database.replace("postgresql", "postgresql+psycopg", 1))
    stack.callback(engine.dispose)
    binding = {"binds": {ORDERS: engine}} if request.param == "binds" else {"bind": engine}
    ours = stack.enter_context(
        engine.connect() if request.param == "engine" else sqlalchemy.orm.Session(**binding)
    )
    return ours, lambda: ours.begin_nested() if ours.in_transaction() else ours.begin()


@pytest.fixture
def alice(serve, new_client):
    """A server, and the bodies that its one client has got. The client replies with each."""
    running, seen = serve(**ALICE), Seen()
    client = new_client(running.url)
    client.on()(lambda message: seen.body(message) or [message.id, message.body])
    client.connect()
    return running.server, seen


def commit_and_roll_back(server, seen, connection, atomic):
    def send(body):
        return server.send("alice", body, transaction=connection)

    server.join("alice", "news")
    with contextlib.suppress(Undo), atomic():
        undone = [send("rolled back")]
        with atomic():
            undone.append(send("released, and then rolled back"))
        server.publish("news", "rolled back", transaction=connection)
        raise Undo
    with atomic():
        kept = [send(1)]
        with contextlib.suppress(Undo), atomic():
            undone.append(send("in a savepoint"))
            raise Undo
        assert "rolled back" in str(undone[-1].exception(PATIENCE))
        with atomic():
            kept += server.send_many("alice", [2, "x" * 5000], transaction=connection)
        assert server.publish("news", 4, transaction=connection) == []
        server.send("alice", 0).result(PATIENCE)  # an open transaction blocks nobody
        assert seen == [0] and not any(each.done() for each in kept)
    server.send("alice", 5).result(PATIENCE)
    assert seen == [0, 1, 2, "x" * 5000, 4, 5]
    assert [each.result(PATIENCE) for each in kept] == [
        [each.id, body] for each, body in zip(kept, seen[1:4], strict=True)
    ]
    assert all("rolled back" in str(each.exception(PATIENCE)) and not each.sent for each in undone)


def act_once(server, connection, atomic):
    message = simpleio.Message("s.1", None, None, user="alice", client_id="phone")
    with contextlib.suppress(Undo), atomic():
        assert server.first_time(message, connection)
        raise Undo
    with atomic():
        assert server.first_time(message, connection)
    with atomic():
        assert not server.first_time(message, connection)
        for user, client in [("bob", "phone"), ("alice", "laptop\0")]:
            assert server.first_time(simpleio.Message("s.1", None, None, None, user, client), connection)


def test_only_what_commits_is_sent_in_order_and_with_replies(alice, library):
    commit_and_roll_back(*alice, *library)


def test_first_time_is_false_only_after_a_commit(new_server, library):
    act_once(new_server(), *library)


@pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)
@pytest.mark.parametrize("library", ["session"], indirect=True)
def test_other_stores_send_after_a_sessions_commit(alice, library):
    commit_and_roll_back(*alice, *library)


@pytest.mark.parametrize("driver_name", ["asyncpg", "psycopg_async"])
def test_an_async_session_works_inside_run_sync(alice, database, driver_name):
    server, seen = alice

    def work(session):
        def atomic():
            return session.begin_nested() if session.in_transaction() else session.begin()

        commit_and_roll_back(server, seen, session, atomic)
        act_once(server, session, atomic)

    async def main():
        url = database.replace("postgresql", f"postgresql+{driver_name}", 1)
        engine = sqlalchemy.ext.asyncio.create_async_engine(url, poolclass=sqlalchemy.NullPool)
        async with sqlalchemy.ext.asyncio.AsyncSession(engine) as session:
            await session.run_sync(work)
            for outside in (session, session.sync_session):
                with pytest.raises(TypeError, match="run_sync"):
                    server.send("alice", transaction=outside)
        async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            with pytest.raises(ValueError, match="autocommit"):
                await connection.run_sync(lambda ours: server.first_time(MESSAGE, ours))

    asyncio.run(main())


def test_a_session_with_several_databases_is_asked_for_a_connection(alice, database):
    server, seen = alice
    url = database.replace("postgresql", "postgresql+psycopg", 1)
    shop, logs = (
        sqlalchemy.create_engine(each, poolclass=sqlalchemy.NullPool) for each in (url, "sqlite://")
    )
    with sqlalchemy.orm.Session(binds={ORDERS: shop, LOGS: logs}) as session, session.begin():
        with pytest.raises(TypeError, match="bind_arguments"):
            server.send("alice", 0, transaction=session)
        server.send("alice", 1, transaction=session.connection(bind_arguments={"clause": ORDERS}))
    assert seen.wait(1) == [1]


@pytest.mark.parametrize("store", ["memory"], indirect=True)
@pytest.mark.parametrize("where", ["engine", "options", "session", "driver"])
def test_other_stores_send_at_once_in_autocommit(new_server, database, where):
    server, autocommit = new_server(), {"isolation_level": "AUTOCOMMIT"}
    url = database.replace("postgresql", "postgresql+psycopg", 1) if where == "driver" else "sqlite://"
    options = {
        "engine": autocommit,
        "options": {"execution_options": autocommit},
        "driver": {"connect_args": {"autocommit": True}},
    }
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **options.get(where, {}))
    with sqlalchemy.orm.Session(engine) as session:
        session.connection(execution_options=autocommit if where == "session" else None)
        server.send("alice", "at once", transaction=session)
        session.execute(sqlalchemy.text("BEGIN"))
        server.send("alice", "rolled back", transaction=session)
    assert [message.body for message in server.mailbox("alice").peek()] == ["at once"]


@pytest.mark.parametrize("is_first_use", [False, True])
def test_transactions_that_hold_all_of_a_poolers_connections_need_no_other(
    programs, new_server, database, is_first_use
):
    url, earlier = programs.pgbouncer(database).url, new_server(max_mailbox=1)
    earlier.join("bob", "news")
    earlier.send("full")
    server, all_taken = new_server(url, max_mailbox=1), threading.Barrier(3, timeout=PATIENCE)
    if not is_first_use:
        server.check()
        url += "?user=site"  # so only the database itself shows that it is the store's

    def view(n):
        with psycopg.connect(url, prepare_threshold=None) as connection:
            connection.execute("SELECT")
            all_taken.wait()
            assert server.first_time(simpleio.Message(f"s.{n}", None, None), connection)
            server.send(f"u{n}", n, transaction=connection)
            assert server.publish("news", n, transaction=connection) == []
            with pytest.raises(simpleio.QueueFull):
                server.send("full", transaction=connection)
            all_taken.wait()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(view, range(3)))
    eventually(lambda: {"bob", "u0", "u1", "u2"} <= set(server.users()))


DJANGO = """
import sys, django, psycopg, simpleio
from django.conf import settings
from django.db import connection, transaction
sys.path[:0] = sys.argv[3:]
import test_transactions as tests
store, given = sys.argv[1], psycopg.conninfo.conninfo_to_dict(sys.argv[2])
database = {"NAME": given["dbname"], "USER": given["user"], "HOST": given["host"], "PORT": given["port"]}
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}})
django.setup()
server, seen = simpleio.Server(store, **tests.ALICE), tests.Seen()
with simpleio.serve(server, port=0) as running:
    client = simpleio.Client(running.url)
    client.on()(lambda message: seen.body(message) or [message.id, message.body])
    client.connect()
    tests.commit_and_roll_back(server, seen, connection, transaction.atomic)
    print(server.send("alice", "autocommit", transaction=connection).result(20)[1])
    if store.startswith("postgresql"):
        tests.act_once(server, connection, transaction.atomic)
    client.close()
"""


@pytest.mark.parametrize("store", ["postgres", "memory"], indirect=True)
def test_django(programs, store, database, request):
    out, _ = programs.run(DJANGO, store, database, request.path.parent, request.path.parent.parent)
    assert out == "autocommit\n"


@pytest.mark.parametrize("store", ["memory"], indirect=True)
def test_other_stores_never_raise_into_the_commit_and_refuse_what_they_cannot_do(new_server, connection):
    server = new_server(max_mailbox=1)
    with sqlalchemy.orm.Session() as session:
        _, second = [server.send("alice", n, transaction=session) for n in range(2)]
        session.commit()
        assert isinstance(second.exception(0), simpleio.QueueFull) and not second.sent
        with pytest.raises(simpleio.Error, match="postgresql://"):
            server.first_time(simpleio.Message("s.1", None, None), session)
    with pytest.raises(TypeError, match="postgresql://"):
        server.send("alice", transaction=connection)
    with pytest.raises(TypeError, match="got bool"):
        server.send("alice", transaction=False)


def test_a_later_send_from_another_process_does_not_overtake(alice, new_server, connection, monkeypatch):
    monkeypatch.setattr(staging.Staging, "_move", lambda self, users: None)  # as if the sender had died
    (server, seen), other = alice, new_server()
    server.join("alice", "news")
    server.join("bob", "news")
    for n in range(0, 20, 4):
        with connection.transaction():
            other.send("alice", n, transaction=connection)
            other.publish("news", n + 1, transaction=connection)
        server.send("alice", n + 2)
        other.send("alice", n + 3, transaction=connection)
        server.publish("news", "end")
    assert seen.wait(25) == [each for n in range(0, 20, 4) for each in (*range(n, n + 4), "end")]


def test_drop_takes_what_is_committed_and_not_yet_moved(new_server, connection, monkeypatch):
    monkeypatch.setattr(staging.Staging, "_move", lambda self, users: None)
    server = new_server()
    with connection.transaction():
        sent = server.send("alice", transaction=connection)
    assert server.mailbox("alice").drop() == 1
    assert "dropped" in str(sent.exception(PATIENCE))


def test_a_ttl_counts_from_the_call_however_slow_and_not_from_the_commit(alice, connection, monkeypatch):
    (server, seen), put = alice, staging.Staging._put
    monkeypatch.setattr(staging.Staging, "_put", lambda *arguments: time.sleep(0.5) or put(*arguments))
    with connection.transaction():
        stale = server.send("alice", "stale", ttl=0.5, transaction=connection)
        assert isinstance(stale.exception(PATIENCE), simpleio.Expired)
    server.send("alice", "fresh").result(PATIENCE)
    assert seen == ["fresh"]


def test_a_transaction_that_commits_after_a_later_one_is_not_skipped(alice, connection, database):
    server, seen = alice
    with psycopg.connect(database) as slow:
        late = server.send("alice", "late", transaction=slow)
        server.send("alice", "early", transaction=connection).result(PATIENCE)
        with pytest.raises(TimeoutError, match="committed"):
            late.result(0)
    late.result(PATIENCE)
    assert seen == ["early", "late"]
    assert eventually(lambda: server._runtime().transact("alice", lambda box: box.state.aliased == 0))


def bodies(server, user):
    """A send moves what is staged first."""
    server.send(user, "end")
    return [message.body for message in server.mailbox(user).peek()][:-1]


def test_a_key_ends_as_the_row_does_when_its_publisher_waited_for_the_row(new_server, connection, database):
    connection.execute("CREATE TABLE orders AS SELECT 'new' AS status")
    with psycopg.connect(database) as holder, psycopg.connect(database) as waiter:
        with contextlib.closing(new_server()) as server:  # so that both are left for one move
            holder.execute("UPDATE orders SET status = 'paid'")
            server.topic("order").publish("shipped", key="status", transaction=waiter)
            server.topic("order").publish("paid", key="status", transaction=holder)
        with ThreadPoolExecutor(1) as pool:
            update = pool.submit(waiter.execute, "UPDATE orders SET status = 'shipped'")
            holder.commit()
            update.result(PATIENCE)
    history = eventually(new_server().topic("order").history)
    assert [history[-1].body] == column(connection, "SELECT status FROM orders") == ["shipped"]


@pytest.mark.parametrize(
    "setting",
    [
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "SET CONSTRAINTS ALL IMMEDIATE",
    ],
)
@pytest.mark.parametrize("is_pooled", [False, True])
def test_what_is_moved_together_is_in_order_of_commits_and_then_of_calls(
    programs, new_server, database, setting, is_pooled
):
    url = programs.pgbouncer(database).url if is_pooled else database
    connect = partial(psycopg.connect, url, prepare_threshold=None)
    with connect() as last, connect() as first, contextlib.closing(new_server()) as server:
        server.join("alice", "news")
        server.join("bob", "news")
        for connection, n in (last, 3), (first, 0):
            connection.execute(setting)
            server.send("alice", n, transaction=connection)
            with connection.transaction(force_rollback=True):
                server.send("alice", "rolled back", transaction=connection)
            with connection.transaction():
                server.publish("news", n + 1, transaction=connection)
            server.send("alice", n + 2, transaction=connection)
    reader = new_server()
    assert (bodies(reader, "alice"), bodies(reader, "bob")) == ([0, 1, 2, 3, 4, 5], [1, 4])


def test_calls_keep_their_order_when_constraints_are_checked_between_them(new_server, database):
    with psycopg.connect(database) as connection, contextlib.closing(new_server()) as server:
        for n in range(4):
            server.send("alice", n, transaction=connection)
            if n == 1:
                connection.execute("SET CONSTRAINTS ALL IMMEDIATE")
    assert bodies(new_server(), "alice") == [0, 1, 2, 3]


def test_serializable_transactions_that_send_to_different_users_both_commit(new_server, database):
    server = new_server()
    with psycopg.connect(database) as one, psycopg.connect(database) as other:
        one.isolation_level = other.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        for n in range(90):  # more than fit in a page
            server.send("alice", n, transaction=one)
        server.send("bob", 0, transaction=other)
    assert (bodies(server, "alice"), bodies(server, "bob")) == (list(range(90)), [0])


def test_a_caller_needs_no_right_to_update_or_to_the_ranks(new_server, connection, database):
    server, role = new_server(), database.rpartition("/")[2]
    server.join("alice", "news")
    server.join("bob", "news")
    connection.execute(f"""
        CREATE ROLE {role}; GRANT USAGE ON SCHEMA simpleio TO {role}; SET search_path = simpleio;
        GRANT SELECT ON records, entries, notes, members, staged TO {role};
        GRANT INSERT ON staged, staged_for_many, first_times TO {role};
        GRANT USAGE ON staged_numbers TO {role}; RESET search_path; SET ROLE {role}
    """)
    server.send("alice", 0, transaction=connection)
    with connection.transaction():
        assert server.first_time(MESSAGE, connection)
        server.publish("news", 1, transaction=connection)
    assert bodies(server, "alice") == [0, 1]


def test_limits_are_checked_at_staging_and_the_move_never_refuses(serve, new_client, connection):
    running, seen = serve(max_mailbox=3, **ALICE), Seen()
    server = running.server
    server.send("alice", 0)
    with connection.transaction():
        server.send_many("alice", [3, 4], transaction=connection)
        with pytest.raises(simpleio.QueueFull):
            server.send("alice", "too many", transaction=connection)
        server.send_many("alice", [1, 2])
    client = new_client(running.url)
    eventually(lambda: server._runtime().transact("alice", lambda box: sum(box.state.counts) == 5))
    client.on()(seen.body)
    client.connect()
    assert seen.wait(5) == [0, 1, 2, 3, 4]


def test_what_would_make_room_counts_as_room_and_is_left_until_the_commit(serve, new_client, connection):
    running = serve(max_mailbox=1, **ALICE)
    server, client = running.server, new_client(running.url)
    client.on()(lambda message: 1 / 0)
    client.connect()
    assert isinstance(server.send("alice").exception(PATIENCE), simpleio.RemoteError)
    with connection.transaction(force_rollback=True):
        server.send("alice", transaction=connection)
    assert len(server.mailbox("alice").failed()) == 1


def test_a_publish_reaches_a_full_member_who_has_room_by_the_commit(new_server, connection):
    server = new_server(max_mailbox=1)
    server.join("alice", "news")
    server.send("alice")
    with connection.transaction():
        assert server.publish("news", "late", transaction=connection) == ["alice"]
        server.mailbox("alice").drop()
    assert [message.body for message in eventually(server.mailbox("alice").peek)] == ["late"]


def test_a_publish_goes_to_the_members_at_the_call_whatever_the_snapshot(new_server, connection):
    server = new_server()
    server.join("alice", "news")
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    with connection.transaction():
        connection.execute("SELECT")
        server.leave("alice", "news")
        server.join("bob", "news")
        server.publish("news", transaction=connection)
    assert eventually(server.users) == ["bob"]


def test_a_damaged_mailbox_fails_a_send_and_is_left_out_of_a_publish(new_server, connection):
    server = new_server()
    server.join("alice", "news")
    server.send("alice")
    connection.execute("UPDATE simpleio.records SET state = 'x'")
    with connection.transaction():
        with pytest.raises(simpleio.StoreError, match="damaged"):
            server.send("alice", transaction=connection)
        assert server.publish("news", transaction=connection) == ["alice"]
        assert column(connection, "SELECT number FROM simpleio.staged") == []


def test_a_connection_that_gives_text_as_bytes(alice, database):
    """psycopg does so with SQL_ASCII, which is the encoding of a database that was made in the C locale."""
    server, seen = alice
    with psycopg.connect(database, client_encoding="SQL_ASCII") as connection:
        server.send("alice", "é", transaction=connection)
        assert server.first_time(simpleio.Message("s.1", None, None, user="é"), connection)
    assert seen.wait(1) == ["é"]


def test_a_wrong_connection_is_refused_and_stays_usable(new_server, cluster, connection):
    server, message = new_server(), simpleio.Message("s.1", None, None)
    with psycopg.connect(cluster) as elsewhere:
        with pytest.raises(ValueError, match="store's database"):
            server.send("alice", transaction=elsewhere)
        with pytest.raises(ValueError, match="store's database"):
            server.first_time(message, elsewhere)
        assert elsewhere.execute("SELECT 1").fetchone() == (1,)
    with pytest.raises(ValueError, match="autocommit"):
        server.first_time(message, connection)
    assert server.stats()["pending"] == 0


def test_old_records_and_published_bodies_are_pruned(alice, connection):
    server, seen = alice
    server.join("alice", "news")
    server.join("bob", "news")
    old, new = (simpleio.Message(id, None, None) for id in ("s.1", "s.2"))
    with connection.transaction():
        server.first_time(old, connection)
        connection.execute("UPDATE simpleio.first_times SET at = at - interval '31 days'")
        server.first_time(new, connection)
        server.publish("news", 1, transaction=connection)
        server.send("alice", 2, transaction=connection)
    assert seen.wait(2) == [1, 2]
    eventually(lambda: not column(connection, "SELECT number FROM simpleio.staged"))
    server._runtime().store.stage.prune()
    left = "SELECT (SELECT count(*) FROM simpleio.staged_for_many) a, count(*) b FROM simpleio.first_times"
    eventually(lambda: column(connection, left) == [0, 1])  # it skips the rows that the sweep is pruning
    assert column(connection, "SELECT number FROM simpleio.staged_ranks") == []
    with connection.transaction():
        assert (server.first_time(old, connection), server.first_time(new, connection)) == (True, False)


TRANSACTIONS = 10_000

WRITER = """
import sys, psycopg, simpleio
server = simpleio.Server(sys.argv[1], authenticate=lambda request: None)
connection = psycopg.connect(sys.argv[1], autocommit=True)
while (n := connection.execute("SELECT nextval('numbers')").fetchone()[0]) <= int(sys.argv[2]):
    with connection.transaction(force_rollback=n % 7 == 0):
        connection.execute("INSERT INTO orders VALUES (%s)", [n])
        server.send("alice", n, transaction=connection)
"""

WORKER = """
import sys, threading, psycopg, simpleio
from simpleio.server.rules import Timings
timings = Timings(lease=0.3, lease_grace=0.1, heartbeat=0.1)
server = simpleio.Server(sys.argv[1], authenticate=lambda request: "alice", timings=timings)
local = threading.local()

@server.on()
def count(message):
    if not hasattr(local, "connection"):
        local.connection = psycopg.connect(sys.argv[1], autocommit=True)
    with local.connection.transaction():
        if server.first_time(message, local.connection):
            local.connection.execute("INSERT INTO counted VALUES (%s)", [message.body])
        else:
            return "again"
    if message.body + 1 >= float(sys.argv[3]):  # it waits for its kill, with a count that has no ack
        threading.Event().wait()

simpleio.serve(server, port=int(sys.argv[2]))
threading.Event().wait()
"""


def kill_until(is_done, progress, start, programs, step):
    """Kill a process at a random moment after each ``step`` or so of progress. Returns how many times.

    ``start`` is given the progress after which its process will be killed.
    """
    for kills in itertools.count():
        goal = progress() + random.uniform(0.5, 1.5) * step
        process = start(goal)
        eventually(lambda goal=goal: is_done() or progress() >= goal or time.sleep(0.02), 3 * PATIENCE)
        if is_done():
            return kills
        time.sleep(random.uniform(0, 0.01))
        programs.kill(process)


def column(connection, query):
    return [value for row in connection.execute(query) for value in row.values()]


@pytest.mark.timeout(240)
@pytest.mark.slow
def test_through_kills_the_messages_are_exactly_the_committed_rows(alice, programs, store, connection):
    server, seen = alice
    connection.execute("CREATE SEQUENCE numbers; CREATE TABLE orders (n int)")
    command = sys.executable, programs.write("writer.py", WRITER), store, TRANSACTIONS

    def begun():
        return column(connection, "SELECT last_value FROM numbers")[0]

    def start(goal):
        """A killed writer's backend may have yet to commit, and would do so after the next writer."""
        backends = "SELECT pid FROM pg_stat_activity WHERE application_name = 'writer'"
        eventually(lambda: not column(connection, backends))
        return programs.start(*command, env={"PGAPPNAME": "writer"})

    assert kill_until(lambda: begun() > TRANSACTIONS, begun, start, programs, 900) > 4
    committed = column(connection, "SELECT n FROM orders ORDER BY n")
    assert TRANSACTIONS * 0.8 < len(committed) < TRANSACTIONS * 0.9
    seen.wait(len(committed))
    server.send("alice", "end").result(PATIENCE)
    assert seen == [*committed, "end"]


@pytest.mark.timeout(240)
@pytest.mark.slow
def test_through_kills_a_handlers_count_is_exact(programs, store, connection, new_client):
    connection.execute("CREATE TABLE counted (n int)")
    port = free_port()
    command = sys.executable, programs.write("worker.py", WORKER), store, port
    deliveries = new_client(f"http://127.0.0.1:{port}/").connect().send_many(range(2000))

    def counted():
        return column(connection, "SELECT count(*) FROM counted")[0]

    # No worker can outrun its kill, and the first is sure to leave a message that comes again.
    margins = itertools.chain([0], itertools.repeat(200))

    def start(goal):
        return programs.start(*command, goal + next(margins))

    assert kill_until(deliveries[-1].done, counted, start, programs, 400) > 1
    assert {each.result(PATIENCE) for each in deliveries} == {None, "again"}
    assert column(connection, "SELECT n FROM counted ORDER BY n") == list(range(2000))

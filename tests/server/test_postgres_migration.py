"""A PostgreSQL store of release 0.2 opens whole, and workers of an older format can change nothing."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import requests
import test_postgres
from support import PATIENCE, eventually
from test_postgres import sql

import simpleio
from simpleio._system.access import Access
from simpleio.server.visitor import Visitor

store = test_postgres.store  # a database for each test
from_release = pytest.mark.parametrize("released", ["0.2"], indirect=True)

PRELUDE = """
import json, os, sys, psycopg, requests, simpleio
assert simpleio.__file__.startswith(os.environ["PYTHONPATH"])
server = simpleio.Server(sys.argv[1], authenticate=lambda request: request.headers["X-User"])
url = simpleio.serve(server, port=0).__enter__().url
connection = psycopg.connect(sys.argv[1], autocommit=True)

def post(user, client, *messages):
    body, headers = {"client": client, "messages": messages}, {"X-User": user, "Prefer": "wait=0"}
    requests.post(url, json=body, headers=headers).raise_for_status()

def first_time(id):
    with connection.transaction():
        return server.first_time(simpleio.Message(id, None, None), connection)
"""

EVERY_STATE = """
server.on()(lambda message: "old reply")
post("talker", "c", {"type": "user", "id": "a", "body": 1})
ids = {"waiting": [each.id for each in server.send_many("waiting", [1, "x" * 200_000])]}
for name, answer in ("confirmed", {}), ("refused", {"error": "no"}), ("failed", {"error": "no"}):
    post(name, "first")
    if name != "failed":
        post(name, "second")
    ids[name] = server.send(name, name).id
    post(name, "first")
    post(name, "first", {"type": "ack", "id": ids[name], **answer})
server.join("ann", "news"), server.join("bob", "news")
server.publish("news", "x" * 5000)
first_time("s.1")
with connection.transaction():
    ids["staged"] = server.send("staged", "staged", transaction=connection).id
    server.publish("news", "staged", transaction=connection)
    server.send("ann", "staged later", transaction=connection)
    server.send("bob", "staged later", transaction=connection)
    server.close()  # so that nobody moves them
print(json.dumps(ids), flush=True)
os._exit(0)
"""

# Each action has a server of its own, whose connection was opened and checked before the migration.
STILL_RUNNING = """
id = server.send("u").id
server.join("u", "news")
post("u", "c")
actions = [
    lambda server: server.send("u"),
    lambda server: server.publish("news"),
    lambda server: server.join("v", "news"),
    lambda server: server.leave("u", "news"),
    lambda server: server.send("u", transaction=connection),
    lambda server: server.mailbox("u").drop(),
    lambda server: server._runtime().store.due(0, 10),
    lambda server: server._runtime().store.stage.prune(),
    lambda server: first_time("s.1"),
    lambda server: post("u", "c", {"type": "ack", "id": id}),
]
servers = [simpleio.Server(sys.argv[1], authenticate=print) for _ in actions]
for each in servers:
    each.send("u", transaction=connection), each.online()
first_time("s.0")
print("ready")
input()
for place, (action, each) in enumerate(zip(actions, servers)):
    try:
        action(each)
        print(place, "worked")
    except (simpleio.StoreError, psycopg.Error, requests.HTTPError):
        pass
print("done")
os._exit(0)
"""


def fetch(url, user, client="new", *messages):
    body, headers = {"client": client, "messages": messages}, {"X-User": user, "Prefer": "wait=0"}
    answer = requests.post(url, json=body, headers=headers, timeout=PATIENCE)
    answer.raise_for_status()
    return [(message["id"], message.get("body")) for message in answer.json()["messages"]]


def contents(url):
    tables = sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'simpleio'")
    return {name: sql(url, f"SELECT t::text FROM simpleio.{name} t ORDER BY 1") for (name,) in tables}


def kill_in_mid_migration(programs, url):
    """The migration has renamed two tables when it comes to wait for this one."""
    opener = "import sys, simpleio; simpleio.Server(sys.argv[1], authenticate=print).online()"
    waiting = "SELECT pid FROM pg_locks WHERE relation = 'simpleio.news'::regclass AND NOT granted"
    with psycopg.connect(url) as blocker:
        blocker.execute("LOCK simpleio.news IN ACCESS SHARE MODE")
        process = programs.python(opener, url)
        eventually(lambda: sql(url, waiting))
        programs.kill(process)


@from_release
def test_a_workers_account_keeps_its_rights(programs, released, store, new_server):
    programs.run(PRELUDE + "server.send('u'); os._exit(0)", store, env=released)
    role = f"Worker of {store.rpartition('/')[2]}"
    sql(store, f'CREATE ROLE "{role}"; GRANT ALL ON ALL TABLES IN SCHEMA simpleio TO "{role}"')
    new_server().check()
    lacking = f"""SELECT tablename, what FROM pg_tables,
    unnest(ARRAY['select', 'insert', 'update', 'delete']) what
    WHERE schemaname = 'simpleio' AND NOT has_table_privilege('{role}', 'simpleio.' || tablename, what)"""
    assert "heartbeats" in contents(store) and sql(store, lacking) == []


@from_release
@pytest.mark.slow
def test_it_opens_whole_after_a_tool_a_kill_and_a_race(programs, released, store, serve, new_server):
    ids = json.loads(programs.run(PRELUDE + EVERY_STATE, store, env=released)[0])
    sql(store, "CREATE PUBLICATION everything FOR ALL TABLES")
    sql(store, "CREATE FUNCTION simpleio.of_the_operator() RETURNS int LANGUAGE sql AS 'SELECT 1'")
    before = contents(store)
    assert len(before["staged"]) == 5
    for access in (Access.LOOK, Access.CHANGE):
        with (
            contextlib.closing(Visitor(store, access)) as tool,
            pytest.raises(simpleio.StoreError, match="older format"),
        ):
            tool.mailbox("waiting").peek()
    kill_in_mid_migration(programs, store)
    assert contents(store) == before
    with ThreadPoolExecutor(4) as pool:
        members = list(pool.map(lambda each: sorted(each.members("news")), [new_server() for _ in range(4)]))
    assert members == [["ann", "bob"]] * 4

    running = serve(authenticate=lambda request: request.headers["X-User"])
    url, server = running.url, running.server
    server.on()(lambda message: "new reply")
    assert fetch(url, "talker", "c", {"type": "user", "id": "a", "body": 1}) == [("a", "old reply")]
    assert fetch(url, "waiting") == list(zip(ids["waiting"], [1, "x" * 200_000], strict=True))
    for name in ("confirmed", "refused"):
        assert (fetch(url, name, "first"), fetch(url, name, "second")) == ([], [(ids[name], name)])
    assert [each.id for each in server.mailbox("failed").failed()] == [ids["failed"]]
    eventually(lambda: not sql(store, "SELECT 1 FROM simpleio.staged"))
    assert fetch(url, "staged") == [(ids["staged"], "staged")]
    for name in ("ann", "bob"):
        assert [body for _, body in fetch(url, name)] == ["x" * 5000, "staged", "staged later"]
    with psycopg.connect(store) as connection:
        assert not server.first_time(simpleio.Message("s.1", None, None), connection)
    assert sql(store, "SELECT simpleio.of_the_operator()") == [(1,)]


@from_release
def test_a_released_worker_that_still_runs_fails_and_changes_nothing(programs, released, store, new_server):
    old = programs.python(PRELUDE + STILL_RUNNING, store, env=released)
    assert old.stdout.readline() == "ready\n", old.stderr.read()
    with contextlib.closing(new_server()) as server:
        server.online()
    before = contents(store)
    assert old.communicate("\n", timeout=PATIENCE)[0] == "done\n"
    assert contents(store) == before


def test_a_worker_of_this_format_fails_at_once_after_the_next_migration(store, new_server):
    actions = [
        lambda server: server.send("u"),
        lambda server: server.join("u", "news"),
        lambda server: server.leave("u", "news"),
        lambda server: server.online(),
        lambda server: server.send("u", transaction=connection),
        lambda server: server.publish("news", transaction=connection),
        lambda server: server.first_time(simpleio.Message("s.1", None, None), connection),
    ]
    servers = [new_server() for _ in actions]
    for server in servers:
        server.online()
    functions = "SELECT oid::regprocedure::text FROM pg_proc WHERE proname ~ '^v[0-9]+_'"
    drop = "DROP FUNCTION " + ", ".join(name for (name,) in sql(store, functions))
    sql(store, f"{drop}; UPDATE simpleio.simpleio_format SET version = 99")
    with psycopg.connect(store) as connection:
        for action, server in zip(actions, servers, strict=True):
            with pytest.raises(simpleio.StoreError, match="has the format 99"):
                action(server)
        assert connection.execute("SELECT 1").fetchone() == (1,)

"""`simpleio.django.server` and `asgi`, in the whole project of sites/django_project."""

import json
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
import requests
from support import PATIENCE, Seen, eventually

import simpleio


class Project:
    def __init__(self, programs, database):
        shutil.copytree(Path(__file__).parent / "sites/django_project", programs.folder, dirs_exist_ok=True)
        self.programs = programs
        self.env = {"DATABASE": json.dumps(database), "DJANGO_SETTINGS_MODULE": "bank.settings"}

    def run(self, *arguments):
        process = self.programs.piped(sys.executable, *arguments, env=self.env, stderr=subprocess.STDOUT)
        output = process.communicate(timeout=6 * PATIENCE)[0]
        assert process.returncode == 0, output
        return output

    def script(self, code):
        return self.run("-c", f"import django; django.setup()\nfrom bank.messaging import server\n{code}")

    def serve(self, *options, **env):
        self.run("manage.py", "migrate", "--run-syncdb")
        return self.programs.uvicorn("bank.asgi:application", *options, env={**self.env, **env}).url


def on_postgres(server, name=None, **more):
    """The settings of a new database, and its URL."""
    name = name or f"site_{secrets.token_hex(4)}"
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f'CREATE DATABASE "{name}"')
    settings = {"HOST": "127.0.0.1", "PORT": urlsplit(server.url).port, "USER": "test", "NAME": name, **more}
    return {"ENGINE": "django.db.backends.postgresql", **settings}


def query(database, statement):
    address = {"host": database["HOST"], "port": database["PORT"], "user": "test", "dbname": database["NAME"]}
    with psycopg.connect(**address, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.sqlite3"}


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return SQLITE if request.param == "sqlite" else on_postgres(request.getfixturevalue("postgres_server"))


def login(url, name):
    browser = requests.Session()
    browser.user = browser.get(f"{url}login/{name}").json()["user"]
    return browser


@pytest.mark.slow
@pytest.mark.parametrize(
    "runner",
    [
        ["manage.py", "test", "--noinput"],
        ["manage.py", "test", "--noinput", "--parallel=2"],
        ["-m", "pytest", "bank/tests.py"],
        ["-m", "pytest", "bank/tests.py", "-n2"],
    ],
    ids=["manage.py", "parallel", "pytest-django", "xdist"],
)
def test_a_projects_tests_pass_and_never_touch_its_store(programs, database, runner):
    output = Project(programs, database).run(*runner)
    assert "Ran 8 tests" in output or "8 passed" in output
    if database is SQLITE:
        assert not list(programs.folder.glob("*simpleio*"))
    else:
        assert not query(database, "SELECT FROM pg_namespace WHERE nspname = 'simpleio'")
        assert not query(database, f"SELECT FROM pg_database WHERE datname LIKE 'test_{database['NAME']}%'")


def test_a_server_that_is_made_at_import_leaves_its_store_to_the_site(programs):
    tests = "bank.tests.InATransaction", "bank.tests.WithAClient"
    assert "Ran 7 tests" in Project(programs, SQLITE).run("manage.py", "test", *tests)
    assert not list(programs.folder.glob("*simpleio*"))


def test_the_store_is_a_file_beside_a_sqlite_database(programs, new_server):
    Project(programs, SQLITE).script("server.send(7, 'kept')")
    mailbox = new_server(f"sqlite:///{programs.folder}/site.simpleio.sqlite3").mailbox(7)
    assert [message.body for message in mailbox.peek()] == ["kept"]


@pytest.mark.slow
def test_the_store_takes_a_postgres_databases_name_options_and_role(programs, postgres_server):
    role = f"role {secrets.token_hex(4)}"
    options = {"assume_role": role, "prepare_threshold": 5, "sslmode": "disable"}
    database = on_postgres(postgres_server, f"é &?{role}", PASSWORD="a@b/c&d", OPTIONS=options)
    query(database, f'CREATE ROLE "{role}"; ALTER DATABASE "{database["NAME"]}" OWNER TO "{role}"')
    send = "server.send(7, 'kept', transaction=django.db.connection); server.close()"
    Project(programs, database).script(f"import django.db; {send}")
    owner = "SELECT pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = 'simpleio'"
    assert query(database, owner) == [(role,)]


def test_another_kind_of_database_needs_a_store(programs):
    out, _ = programs.run("""
        import django.conf, simpleio
        django.conf.settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.dummy"}})
        print(simpleio.django.server(store="sqlite:///other.db"))
        for store in None, "nonsense":
            try:
                simpleio.django.server(store=store)
            except (django.core.exceptions.ImproperlyConfigured, ValueError) as error:
                print(error)
    """)
    assert "<Server on sqlite://" in out and "'default' is neither, so pass a store" in out
    assert "a store is a URL" in out


@pytest.mark.slow
def test_held_requests_take_no_thread_and_end_at_a_logout(programs, database, new_client):
    url = Project(programs, database).serve()
    alice, refused = login(url, "alice"), Seen()
    cookies = alice.cookies.get_dict()
    assert requests.get(f"{url}messages?topic=alice").status_code == 401
    assert requests.get(f"{url}messages?topic=bob", cookies=cookies).status_code == 403
    clients = [new_client(f"{url}messages/", cookies=cookies) for _ in range(60)]
    for client in clients:
        client.signals.error.connect(lambda _, error: refused.add(error.status), weak=False)
        client.connect()
    stream = requests.get(f"{url}messages?topic=alice", cookies=cookies, stream=True, timeout=PATIENCE)
    assert "Set-Cookie" not in stream.headers
    eventually(lambda: alice.get(f"{url}page").json()["held"] == 61)
    assert alice.get(f"{url}page").json()["threads"] < 50
    if database is not SQLITE:
        open_connections = f"SELECT count(*) FROM pg_stat_activity WHERE datname = '{database['NAME']}'"
        eventually(lambda: query(database, open_connections)[0][0] < 12)
    alice.get(f"{url}logout")
    assert stream.content and set(refused.wait(60)) == {401}  # well within the hold


@pytest.mark.slow
def test_a_new_secret_key_logs_nobody_out(programs, new_client):
    project = Project(programs, SQLITE)
    alice = login(project.serve(), "alice")
    url = project.serve(KEYS="new key")
    client = new_client(f"{url}messages", cookies=alice.cookies.get_dict()).connect()
    assert client.send(event="name").result(PATIENCE)[0] == "alice"
    assert alice.get(f"{url}page").json()["user"] == alice.user


@pytest.mark.slow
def test_two_workers_go_on_across_a_restart_of_the_database(programs, new_client, redis_server):
    postgres = programs.postgres()
    project = Project(programs, database := on_postgres(postgres))
    url, env = project.serve("--workers=2"), {**project.env, "BROKER_URL": redis_server.url}
    quiet = ["--concurrency=2", "--without-mingle", "--without-gossip"]
    programs.start(sys.executable, "-m", "celery", "-A", "bank.tasks", "worker", *quiet, env=env)
    project.env = env
    alice, news, receipts = login(url, "alice"), Seen(), Seen()
    connect = lambda: new_client(f"{url}messages", cookies=alice.cookies.get_dict())  # noqa: E731
    client = connect()
    client.on("receipt")(receipts.body)
    client.subscribe("alice", news.body, history=10)
    client.connect()

    def use_both_workers():
        seen, deadline = set(), time.monotonic() + 3 * PATIENCE
        while len(seen) < 4:
            assert time.monotonic() < deadline
            with connect() as visitor:
                for event in "name", "async name":
                    name, worker = visitor.send(event=event).result(PATIENCE)
                    assert name == "alice"
                    seen.add((event, worker))

    def announce(*texts):
        project.script(f"from bank.tasks import announce\nfor each in {texts}: announce.delay('alice', each)")

    use_both_workers()
    assert client.send(1, "deposit").result(PATIENCE) == 1
    announce("rolled back", "before")
    news.wait(1, 3 * PATIENCE)
    programs.stop_postgres(postgres)
    during = [client.send(amount, "deposit") for amount in range(2, 12)]
    for _ in range(8):  # at any status but 200, an EventSource would stop for good
        assert alice.get(f"{url}messages?topic=alice", timeout=PATIENCE).text == "retry: 1000\n"
    programs.postgres(postgres.args[postgres.args.index("-D") + 1], postgres.port)
    assert [each.result(3 * PATIENCE) for each in during] == list(range(2, 12))
    use_both_workers()
    announce("after")
    assert news.wait(2) == ["before", "after"] and receipts.wait(11) == list(range(1, 12))
    assert query(database, "SELECT count(*) FROM bank_deposit") == [(11,)]


def test_a_clients_handlers_replace_a_dead_connection(programs, postgres_server):
    out = Project(programs, on_postgres(postgres_server)).script("""
import contextlib, simpleio.testing
from django.db import OperationalError, connection

def use_and_kill(_):
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
        with contextlib.suppress(OperationalError):
            cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")
    return "worked"

with simpleio.testing.pair(user="ann") as (hub, client):
    hub.may_work(lambda user, queue: True)
    client.work("q")(use_and_kill)
    client.on(retry_on=(OperationalError,))(use_and_kill)
    print(*[job.result(20) for job in hub.queue("q").submit_many(range(3))])
    print(*[hub.send("ann").result(20) for _ in range(3)])
""")
    assert out.split() == ["worked"] * 6


def test_a_clients_handlers_replace_a_connection_that_grew_old_while_they_were_idle(
    programs, postgres_server
):
    out = Project(programs, on_postgres(postgres_server, CONN_MAX_AGE=1)).script("""
import time, simpleio.testing
from django.db import connection

def backend(_):
    return connection.cursor().execute("SELECT pg_backend_pid()").fetchone()[0]

with simpleio.testing.pair(user="ann") as (hub, client):
    hub.may_work(lambda user, queue: True)
    client.work("q")(backend)
    client.on()(backend)
    before = hub.queue("q").submit(1).result(20), hub.send("ann").result(20)
    time.sleep(1.2)
    print(hub.queue("q").submit(1).result(20) in before, hub.send("ann").result(20) in before)
""")
    assert out == "False False\n"


def test_a_clients_handler_leaves_no_transaction_open(programs, postgres_server):
    out = Project(programs, on_postgres(postgres_server)).script("""
import simpleio.testing
from django.db import connection

def lock_and_leave(_):
    connection.set_autocommit(False)
    connection.cursor().execute("SELECT pg_advisory_xact_lock(1)")

with simpleio.testing.pair(user="ann") as (hub, client):
    client.on()(lock_and_leave)
    hub.send("ann").result(20)
    connection.cursor().execute("SET lock_timeout = '20s'; SELECT pg_advisory_xact_lock(1)")
    print("locked")
""")
    assert out == "locked\n"


def test_asgi_refuses_its_arguments_in_another_order(new_server):
    with pytest.raises(TypeError, match="get_asgi_application"):
        simpleio.django.asgi("/messages", new_server(), print)

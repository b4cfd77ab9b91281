"""What happens to the site that hosts us, on each set-up of the deployment page, with default options."""

import contextlib
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
import requests
import werkzeug.test
from programs import Programs
from raw_streams import bodies, events, is_stream, open_stream
from support import PATIENCE, Seen, eventually

from simpleio._foreign import web_servers

PROMPT = 10  # seconds for a few pages; a frozen site takes the whole hold, which is 25
IDLE_CLIENTS = 8

# The program, the application, its options, and how many of the idle clients it holds.
SETUPS = {
    "gunicorn": ("gunicorn", "wsgi", [], 0),
    "gunicorn, gthread with 1": ("gunicorn", "wsgi", ["--worker-class=gthread"], 0),
    "gunicorn, 2 threads": ("gunicorn", "wsgi", ["--threads=2"], 1),
    "gunicorn, 100 threads": ("gunicorn", "wsgi", ["--threads=100"], IDLE_CLIENTS),
    "gunicorn, gevent": ("gunicorn", "wsgi", ["--worker-class=gevent"], IDLE_CLIENTS),
    "uwsgi": ("uwsgi", "wsgi", [], 0),
    "uwsgi, 2 threads": ("uwsgi", "wsgi", ["--threads=2"], 1),
    "waitress": ("waitress", "wsgi", [], 3),
    "asgiref": ("uvicorn", "behind_asgiref", [], 0),
    "a2wsgi": ("uvicorn", "behind_a2wsgi", [], 7),
    "django on asgi": ("uvicorn", "asgi", [], IDLE_CLIENTS),
    "gunicorn, streams": ("gunicorn", "wsgi", ["--threads=100"], IDLE_CLIENTS),
    "async view": ("uvicorn", "asgi", [], IDLE_CLIENTS),
    "async view, streams": ("uvicorn", "asgi", [], IDLE_CLIENTS),
    "async view, async login, streams": ("uvicorn", "asgi", [], IDLE_CLIENTS),
    "async view, on wsgi": ("gunicorn", "wsgi", ["--threads=2"], 0),
}
# What a part of a set-up's name puts in the site's environment.
VARIANTS = {
    "streams": {"STREAM": "1"},
    "async view": {"VIEW": "async_view"},
    "async login": {"AUTHENTICATE": "async"},
}


def environment(postgres, setup):
    chosen = [VARIANTS.get(part, {}) for part in setup.split(", ")]
    return {name: value for each in [postgres.env, *chosen] for name, value in each.items()}


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with contextlib.closing(Programs(tmp_path_factory.mktemp("postgres"))) as programs:
        process = programs.postgres()
        process.env = {
            "DATABASE_PORT": str(process.port),
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1] / "sites"), *sys.path]),
        }
        migrate = "import django_site, django.core.management as m; m.call_command('migrate', verbosity=0)"
        assert programs.start(sys.executable, "-c", migrate, env=process.env).wait(3 * PATIENCE) == 0
        yield process


@pytest.fixture
def query(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        yield lambda *statement: connection.execute(*statement).fetchone()[0]


def connections(query):
    others = "backend_type = 'client backend' and pid != pg_backend_pid()"
    return query(f"select count(*) from pg_stat_activity where {others}")


def login(url, name):
    return requests.get(f"{url}login/{name}", timeout=PATIENCE).cookies.get_dict()


def page(url, cookies=None, path="page"):
    response = requests.get(url + path, cookies=cookies, timeout=PROMPT)
    assert response.status_code == 200
    return response.json()


def poll(url, cookies, wait=25):
    headers = {"Prefer": f"wait={wait}"}
    body = {"client": "tab"}
    return requests.post(f"{url}messages", json=body, headers=headers, cookies=cookies, timeout=PATIENCE)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.slow
def test_idle_clients_leave_the_site_as_it_was(programs, postgres, query, new_client, setup):
    program, app, options, held = SETUPS[setup]
    url = getattr(programs, program)(f"django_site:{app}", *options, env=environment(postgres, setup)).url
    tabs, visitor = login(url, "alice"), login(url, "bob")
    expiry = "select expire_date from django_session where session_key = %s", [tabs["sessionid"]]
    expiry_at_login = query(*expiry)
    clients = [new_client(f"{url}messages", cookies=tabs).connect() for _ in range(IDLE_CLIENTS)]
    for client in clients:
        client.wait_connected(PROMPT)
    eventually(lambda: page(url)["held"] == held)

    with ThreadPoolExecutor(1) as pool:
        users = pool.submit(lambda: {page(url, visitor)["user"] for _ in range(10)})
        assert users.result(PROMPT) == {"bob"}
    eventually(lambda: connections(query) == 0, PROMPT)

    assert clients[0].send().result(PROMPT) is False  # it ran outside ATOMIC_REQUESTS
    page(url, path="send/alice")
    assert [client.receive(PROMPT).body for client in clients] == ["secret"] * IDLE_CLIENTS
    response = poll(url, tabs, wait=0)
    assert response.headers["Body-Size"] == str(len(response.request.body))
    assert "Set-Cookie" not in response.headers and query(*expiry) == expiry_at_login


def event_source(url, cookies, ended):
    """Returns the first data of alice's topic. After a response with none, it resumes as a browser does."""
    headers = {}
    while not ended.wait(0.2):
        with requests.get(
            f"{url}messages?topic=alice&history=1", headers=headers, cookies=cookies, stream=True, timeout=40
        ) as response:
            assert response.status_code == 200 and "Set-Cookie" not in response.headers
            for line in response.iter_lines(1):
                name, _, value = line.decode().partition(": ")
                if name == "id":
                    headers["Last-Event-ID"] = value
                elif name == "data":
                    return value


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.slow
def test_idle_subscribers_leave_the_site_as_it_was(programs, postgres, query, new_client, stack, setup):
    """Half are plain event streams, which are held only where they can be streamed. The hook uses the ORM."""
    program, app, options, places = SETUPS[setup]
    url = getattr(programs, program)(f"django_site:{app}", *options, env=environment(postgres, setup)).url
    tabs, visitor, half, got = login(url, "alice"), login(url, "bob"), IDLE_CLIENTS // 2, Seen()
    pool, ended = ThreadPoolExecutor(half), threading.Event()
    stack.callback(ended.set)
    sources = [pool.submit(event_source, url, tabs, ended) for _ in range(half)]
    clients = [new_client(f"{url}messages", cookies=tabs, receive=False) for _ in range(half)]
    subscriptions = [client.connect().subscribe("alice", got.body) for client in clients]
    eventually(lambda: all(subscription.position for subscription in subscriptions))
    eventually(lambda: page(url)["held"] == min(places, IDLE_CLIENTS if "streams" in setup else half))

    with ThreadPoolExecutor(1) as visits:
        users = visits.submit(lambda: {page(url, visitor)["user"] for _ in range(10)})
        assert users.result(PROMPT) == {"bob"}
    eventually(lambda: connections(query) == 0, PROMPT)

    page(url, path="send/alice")
    assert got.wait(half) == [source.result(PROMPT) for source in sources] == ["news"] * half


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.slow
def test_workers_leave_the_site_as_it_was(programs, postgres, query, new_client, stack, setup):
    """Half are busy, and half are idle. The hook uses the ORM."""
    program, app, options, places = SETUPS[setup]
    url = getattr(programs, program)(f"django_site:{app}", *options, env=environment(postgres, setup)).url
    runners, visitor, half = login(url, "alice"), login(url, "bob"), IDLE_CLIENTS // 2
    stack.callback((may_end := threading.Event()).set)
    for _ in range(IDLE_CLIENTS):
        client = new_client(f"{url}messages", cookies=runners, receive=False)
        client.work("alice")(lambda job: may_end.wait(3 * PATIENCE))
        client.connect()
    eventually(lambda: page(url, path="jobs/alice")["workers"] == IDLE_CLIENTS)
    page(url, path=f"submit/alice/{half}")
    eventually(lambda: page(url, path="jobs/alice")["running"] == half, PROMPT)
    eventually(lambda: page(url)["held"] == places)

    with ThreadPoolExecutor(1) as visits:
        users = visits.submit(lambda: {page(url, visitor)["user"] for _ in range(10)})
        assert users.result(PROMPT) == {"bob"}
    eventually(lambda: connections(query) == 0, PROMPT)

    may_end.set()
    eventually(lambda: page(url, path="jobs/alice")["ended"] == half, PROMPT)


@pytest.mark.parametrize("setup", ["gunicorn, gevent", "async view, async login, streams"])
@pytest.mark.slow
def test_more_tabs_than_postgres_has_connections(programs, postgres, query, new_client, setup):
    tabs, got = 105, Seen()
    assert int(query("show max_connections")) < tabs
    program, app, options, _ = SETUPS[setup]
    url = getattr(programs, program)(f"django_site:{app}", *options, env=environment(postgres, setup)).url
    cookies = login(url, "alice")
    clients = [new_client(f"{url}messages", cookies=cookies) for _ in range(tabs)]
    for client in clients:
        client.on()(got.body)
        client.connect()
    eventually(lambda: page(url, cookies)["held"] == tabs)
    eventually(lambda: connections(query) == 0, PROMPT)

    page(url, path="send/alice")  # wakes them all at once
    got.wait(tabs)
    eventually(lambda: page(url, cookies)["held"] == tabs)
    eventually(lambda: connections(query) == 0, PROMPT)
    assert page(url)["refused"] == 0


def test_a_held_poll_returns_its_connection_to_the_pool(programs, postgres, new_client):
    env = {**postgres.env, "DATABASE_OPTIONS": json.dumps({"pool": {"min_size": 1, "max_size": 1}})}
    url = programs.gunicorn("django_site:wsgi", "--threads=8", env=env).url
    cookies = login(url, "alice")
    for _ in range(3):
        new_client(f"{url}messages", cookies=cookies).connect()
    eventually(lambda: page(url, cookies)["held"] == 3)


def test_django_checks_a_held_login_against_the_database(programs, postgres, query):
    programs.write("app.py", "import os; os.environ['LOGIN_FRESH'] = '0'; from django_site import *")
    url = programs.gunicorn("app:wsgi", "--threads=8", env=postgres.env).url
    cookies = {name: login(url, name) for name in ("stays", "deactivated", "leaves")}
    with ThreadPoolExecutor() as pool:
        polls = {name: pool.submit(poll, url, cookies[name]) for name in cookies}
        eventually(lambda: page(url)["held"] == 3)
        eventually(lambda: connections(query) == 0, PROMPT)  # apart, since each page has a connection too
        query("update auth_user set is_active = false where username = 'deactivated' returning 1")
        query(
            "delete from django_session where session_key = %s returning 1", [cookies["leaves"]["sessionid"]]
        )
        for name in cookies:
            page(url, path=f"send/{name}")
    responses = [each.result() for each in polls.values()]
    assert [len(response.json()["messages"]) for response in responses] == [1, 0, 0]
    assert not any("Set-Cookie" in response.headers for response in responses)


@pytest.mark.parametrize(
    "setup",
    [
        "django on asgi",
        "gunicorn, streams",
        "async view",
        "async view, streams",
        "async view, async login, streams",
    ],
)
@pytest.mark.slow
def test_django_streams_only_if_asked_and_ends_at_a_logout(programs, postgres, query, new_client, setup):
    program, app, options, _ = SETUPS[setup]
    programs.write("app.py", "import os; os.environ['LOGIN_FRESH'] = '0'; from django_site import *")
    url = getattr(programs, program)(f"app:{app}", *options, env=environment(postgres, setup)).url
    name = setup.replace(" ", "")
    cookies = login(url, name)
    if "async view" in setup:
        with new_client(f"{url}messages", cookies=cookies) as client:
            assert client.send(event="count").result(PROMPT) == 1
    page(url, path=f"send/{name}")
    with open_stream(f"{url}messages", cookies=cookies) as response:
        assert is_stream(response) == ("streams" in setup)
        if not is_stream(response):
            return
        assert "Set-Cookie" not in response.headers
        coming = events(response)
        assert bodies(next(coming)) == ["secret"]
        page(url, path=f"send/{name}")
        assert bodies(next(coming)) == ["secret"]
        eventually(lambda: connections(query) == 0, PROMPT)
        query("delete from django_session where session_key = %s returning 1", [cookies["sessionid"]])
        page(url, path=f"send/{name}")
        assert not any(map(bodies, coming))
    if "async view" in setup:
        with open_stream(f"{url}messages", cookies=login(url, "leaves")):
            assert page(url)["held"] == 1
        eventually(lambda: page(url)["held"] == 0, PROMPT)


def test_two_servers_share_the_threads_of_one_site(programs, new_client):
    site = """
        import flask, simpleio
        app = flask.Flask("site")
        servers = {name: simpleio.Server("memory://", authenticate=lambda request: "alice") for name in "ab"}
        for name, server in servers.items():
            app.add_url_rule(f"/{name}", name, simpleio.flask.view(server))
        app.get("/page")(lambda: [server.stats()["held"] for server in servers.values()])
    """
    programs.write("app.py", site)
    url = programs.gunicorn("app:app", "--threads=4").url
    for name in "aaabbb":
        new_client(url + name).connect().wait_connected(PROMPT)
    eventually(lambda: sum(page(url)) == 3)


def test_two_servers_that_reach_for_the_last_spare_thread_do_not_both_get_it(stack, new_server, monkeypatch):
    def poll(server):
        return werkzeug.test.Client(server).post(json={"client": "c"}, headers={"Prefer": "wait=10"}).json

    def overtaken(*arguments):
        monkeypatch.setattr(web_servers, "max_held", max_held)
        pool.submit(poll, quick)
        eventually(lambda: quick.stats()["held"])
        return max_held(*arguments)

    pool = stack.enter_context(ThreadPoolExecutor(1))
    slow, quick, max_held = new_server(), new_server(), web_servers.max_held
    monkeypatch.setattr(web_servers, "capacity", lambda environ: 2)
    monkeypatch.setattr(web_servers, "max_held", overtaken)
    assert poll(slow).get("pause") and slow.stats()["held"] == 0


def test_memory_serves_djangos_test_clients(programs, postgres):
    script = """
        import asyncio, django.test, django_site
        poll = {"data": {"client": "c"}, "content_type": "application/json", "headers": {"Prefer": "wait=0"}}
        client, async_client = django.test.Client(), django.test.AsyncClient()
        client.get("/login/alice")
        async_client.cookies = client.cookies
        print(client.post("/messages", **poll).status_code)
        print(asyncio.run(async_client.post("/messages", **poll)).status_code)
    """
    assert programs.run(script, env=postgres.env)[0].split() == ["200", "200"]


@pytest.mark.parametrize(
    ("program", "option"), [("uvicorn", "--workers=2"), ("uwsgi", "--processes=2")], ids=["uvicorn", "uwsgi"]
)
def test_memory_still_refuses_several_real_workers(programs, program, option):
    site = """
        import a2wsgi, simpleio
        uwsgi = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
        uvicorn = a2wsgi.WSGIMiddleware(uwsgi)
    """
    programs.write("app.py", site)
    response = poll(getattr(programs, program)(f"app:{program}", option).url, {}, wait=0)
    assert response.status_code == 500 and "several processes" in response.text


@pytest.mark.slow
def test_a_hang_up_leaves_djangos_async_orm_to_the_running_handler(programs, postgres, query, new_client):
    setup = "async view"
    program, app, options, _ = SETUPS[setup]
    programs.write("app.py", "from django_site import *")
    url = getattr(programs, program)(f"app:{app}", *options, env=environment(postgres, setup)).url
    client = new_client(f"{url}messages", cookies=login(url, "hangsup")).connect()
    delivery = client.send(event="count slowly")
    assert client.receive(PATIENCE).body == "started"
    client.disconnect()
    client.connect()
    assert delivery.result(PATIENCE) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit a stalled write")
@pytest.mark.slow
def test_a_client_that_stops_reading_gives_its_thread_back(programs):
    code = """
        import socket, simpleio
        server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous, offline_after=2)
        def site(environ, start):
            if environ["PATH_INFO"] == "/held":
                start("200 OK", [])
                return [b"%d" % server.stats()["held"]]
            if environ["PATH_INFO"] == "/limit":
                start("200 OK", [])
                limit = environ["gunicorn.socket"].getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
                return [b"%d" % limit]
            if environ["PATH_INFO"] == "/" and "text/event-stream" in environ["HTTP_ACCEPT"]:
                server.send_many("tab", ["x" * 1_000_000] * 20)  # more than the sockets take
            return server(environ, start)
    """
    programs.write("stalled.py", code)
    url = programs.gunicorn("stalled:site", "--threads=2", "--keep-alive=60", "--log-level=critical").url
    with open_stream(url) as stream:
        assert is_stream(stream)
        eventually(lambda: requests.get(url + "held", timeout=PATIENCE).text == "0")
    with requests.Session() as browser:  # the site's next page on a stream's connection has no such limit
        with open_stream(url + "idle", "other tab", post=browser.post) as stream:
            assert is_stream(stream) and stream.content
        assert browser.get(url + "limit", timeout=PATIENCE).text == "0"


AHEAD_OF_DJANGO = """
    import os, django_site, simpleio
    from django.contrib.auth.models import User

    def plain(_):
        return User.objects.count() >= 0 and "one"

    async def on_loop(_):
        return await User.objects.acount() >= 0 and "one"

    uses_orm = globals()[os.environ["KIND"]]
    in_login = os.environ["PLACE"] == "authenticate"
    server = simpleio.Server("memory://", authenticate=uses_orm if in_login else simpleio.server.anonymous)
    server.on()((lambda message: "one") if in_login else uses_orm)
"""


@pytest.mark.parametrize("place", ["authenticate", "handler"])
@pytest.mark.parametrize("kind", ["plain", "on_loop"])
def test_the_orm_recovers_from_lost_connections_ahead_of_django(programs, postgres, query, kind, place):
    programs.write("app.py", AHEAD_OF_DJANGO)
    url = programs.uvicorn("app:server.asgi", env={**postgres.env, "KIND": kind, "PLACE": place}).url
    others = "backend_type = 'client backend' and pid != pg_backend_pid()"
    for id in "123":
        body = {"client": "c", "messages": [{"type": "user", "id": id}]}
        answer = requests.post(url, json=body, timeout=PATIENCE).json()
        assert answer.get("messages") == [{"type": "ack", "id": id, "body": "one"}]
        query(f"select count(pg_terminate_backend(pid, 5000)) from pg_stat_activity where {others}")

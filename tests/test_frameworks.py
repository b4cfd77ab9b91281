"""The Flask and Django views, and the helper for users' tests."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor

import flask
import pytest
import requests
import sqlalchemy.orm
from raw_streams import bodies, events, is_stream, open_stream
from support import PATIENCE, eventually, our_threads

import simpleio
from simpleio.server.rules import Timings


@pytest.fixture
def new_server(new_server):
    """Its logins are always stale."""
    return lambda **options: new_server(timings=Timings(login_fresh=0), **options)


@pytest.mark.parametrize(
    "hook",
    [lambda: None, lambda: flask.request.get_json(silent=True) and None],
    ids=["plain", "body already read"],
)
def test_flask(new_server, new_client, on_werkzeug, hook, any_mode):
    app, got = flask.Flask("site"), []
    app.secret_key = "key"
    app.before_request(hook)
    app.get("/login", endpoint="login")(lambda: flask.session.update(user="alice") or "in")
    server = new_server(authenticate=lambda request: request.view_args and flask.session.get("user"))
    server.on()(
        lambda message: got.append((message.user, len(message.body), flask.request.view_args["team"]))
    )
    app.add_url_rule("/<team>/messages", view_func=simpleio.flask.view(server))
    site = f"http://127.0.0.1:{on_werkzeug(app).port}"
    assert requests.post(f"{site}/red/messages", json={"client": "c"}, timeout=PATIENCE).status_code == 401
    cookies = requests.get(f"{site}/login", timeout=PATIENCE).cookies
    client = new_client(f"{site}/red/messages", cookies=cookies, **any_mode).connect()
    client.send("x" * 900_000).result(PATIENCE)
    server.send("alice", "down")
    assert got == [("alice", 900_000, "red")] and client.receive(PATIENCE).body == "down"
    chunks, json = iter([b'{"client":', b'"c"}']), {"Content-Type": "application/json", "Prefer": "wait=0"}
    assert requests.post(f"{site}/red/messages", chunks, headers=json, cookies=cookies, timeout=PATIENCE).ok


@pytest.mark.parametrize("route", ["streams", "default", "respond"])
def test_flask_streams_only_if_asked(new_server, on_werkzeug, route):
    app, active = flask.Flask("site"), {"alice": "alice"}
    app.secret_key = "key"
    server = new_server(authenticate=lambda request: active.get(flask.session.get("user")))
    app.get("/login", endpoint="login")(lambda: flask.session.update(user="alice") or "in")
    app.add_url_rule("/streams", "streams", simpleio.flask.view(server, stream=True))
    app.add_url_rule("/default", "default", simpleio.flask.view(server))

    @app.post("/respond")
    def respond():
        status, headers, body = server.respond(flask.request.environ, None, flask.request.stream.read)
        return body, status, headers

    site = f"http://127.0.0.1:{on_werkzeug(app).port}"
    cookies = requests.get(f"{site}/login", timeout=PATIENCE).cookies
    server.send("alice", 1)
    with open_stream(f"{site}/{route}", cookies=cookies) as response:
        assert is_stream(response) == (route == "streams") and "Set-Cookie" not in response.headers
        if is_stream(response):
            coming = events(response)
            assert bodies(next(coming)) == [1]
            server.send("alice", 2)
            assert bodies(next(coming)) == [2]
            active.clear()
            server.send("alice", "secret")
            assert not any(map(bodies, coming))
    eventually(lambda: server.stats()["held"] == 0)


@pytest.fixture
def app():
    """A Flask site that renews its cookies on every request, as many do."""
    app = flask.Flask("site")
    app.secret_key, app.testing = "key", True
    app.before_request(lambda: setattr(flask.session, "permanent", True))
    app.get("/login", endpoint="login")(lambda: flask.session.update(user="alice") or "in")

    @app.after_request
    def renew(response):
        flask.session["seen"] = response.headers["User"] = flask.session["user"]
        response.headers["Body-Size"] = len(flask.request.get_data())
        response.set_cookie("remember", "me")
        return response

    return app


def logged_in(app, server):
    """A function that posts as one browser, on a site that has threads to spare."""
    app.add_url_rule("/messages", view_func=simpleio.flask.view(server))
    browser = app.test_client()
    browser.get("/login")

    def post(wait, *messages):
        options = {"headers": {"Prefer": f"wait={wait}"}, "multithread": True}
        return browser.post("/messages", json={"client": "c", "messages": messages}, **options)

    return post


def cookies_set(response):
    return {header.partition("=")[0] for header in response.headers.getlist("Set-Cookie")}


def test_flask_saves_only_a_session_that_the_view_changed(app, new_server):
    server = new_server(authenticate=lambda request: flask.session["user"], max_held=1)
    server.on()(lambda message: flask.session.update(theme="dark"))
    post = logged_in(app, server)
    held = post(0.05)
    assert cookies_set(held) == set() and held.headers["User"] == "alice"
    assert held.headers["Body-Size"] == held.request.headers["Content-Length"]
    assert cookies_set(post(0)) == {"remember"}
    assert cookies_set(post(0, {"type": "user", "id": "1"})) == {"remember", "session"}


@pytest.mark.parametrize("revoked", [False, True])
@pytest.mark.parametrize("loaded_by", ["authenticate", "a hook"])
def test_flask_does_not_trust_a_user_that_is_cached_in_g(app, new_server, loaded_by, revoked, caplog):
    active = {"alice": "alice"}

    def load_user():
        if "user" not in flask.g:
            flask.g.user = active.get(flask.session.get("user"))

    def authenticate(request):
        if loaded_by == "authenticate":
            load_user()
        return flask.g.user

    if loaded_by == "a hook":
        app.before_request(load_user)
    server = new_server(authenticate=authenticate)
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(logged_in(app, server), PATIENCE)
        eventually(lambda: server.stats()["held"])
        if revoked:
            active.clear()
        server.send("alice", "secret")
    can_be_checked = loaded_by == "authenticate"  # if not, the client's next request gets the message
    assert len(poll.result().json["messages"]) == (1 if can_be_checked and not revoked else 0)
    assert "ERROR" not in caplog.text


def test_flask_keeps_no_database_connection_while_held(app, new_server, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/site.db")
    orm, opened, closed = sqlalchemy.orm.scoped_session(sqlalchemy.orm.sessionmaker(engine)), [], []

    def authenticate(request):
        flask.g.db = sqlite3.connect(":memory:")
        opened.append(flask.g.db)
        return orm.scalar(sqlalchemy.text("select 'alice'"))

    @app.teardown_appcontext
    def close(error):
        orm.remove()
        if "db" in flask.g:  # and left there, so a second teardown must not see it
            flask.g.db.close()
            closed.append(flask.g.db)

    server = new_server(authenticate=authenticate)
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(logged_in(app, server), PATIENCE)
        eventually(lambda: closed, PATIENCE / 2)
        assert engine.pool.checkedout() == 0 and server.stats()["held"] == 1
        server.send("alice", 1)
    assert poll.result().json["messages"] and len(opened) == 2 and closed == opened
    engine.dispose()


def test_django_saves_only_a_session_that_the_view_changed(programs):
    script = """
        import django.test, simpleio
        from django.conf import settings
        settings.configure(
            ROOT_URLCONF="__main__", ALLOWED_HOSTS=["testserver"], SECRET_KEY="key",
            SESSION_ENGINE="django.contrib.sessions.backends.cache",
            MIDDLEWARE=["django.contrib.sessions.middleware.SessionMiddleware", "__main__.touch"],
        )
        django.setup()
        def touch(get_response):
            def middleware(request):
                requests.append(request)
                request.session["seen"] = True
                if "login" in request.GET:
                    request.session.cycle_key()
                return get_response(request)
            return middleware
        requests, browser = [], django.test.Client()
        server = simpleio.Server("memory://", authenticate=lambda request: "alice")
        server.on()(lambda message: requests[-1].session.update({"theme": "dark"}))
        urlpatterns = [django.urls.path("", simpleio.django.view(server))]
        for path, messages in [("/?login", []), ("/", []), ("/", [{"type": "user", "id": "1"}])]:
            response = browser.post(path, {"client": "c", "messages": messages}, "application/json")
            print("sessionid" in response.cookies)
        print(browser.session["theme"])
    """
    assert programs.run(script)[0].split() == ["True", "False", "True", "dark"]


def test_django_uses_the_view_that_non_atomic_requests_returns(programs):
    script = """
        import functools, django.conf, django.db.transaction, simpleio
        django.conf.settings.configure(DATABASES={"default": {}, "other": {}})
        def non_atomic_requests(alias):
            def decorate(view):
                new = functools.wraps(view)(lambda request: view(request))
                new._non_atomic_requests = {alias, *getattr(view, "_non_atomic_requests", ())}
                return new
            return decorate
        django.db.transaction.non_atomic_requests = non_atomic_requests
        view = simpleio.django.view(simpleio.Server("memory://", authenticate=simpleio.server.anonymous))
        print(*sorted(view._non_atomic_requests), view.csrf_exempt, view.login_required)
    """
    assert programs.run(script)[0].split() == ["default", "other", "True", "False"]


def test_django_with_its_strictest_settings(programs, new_client):
    site = """
        import django.core.wsgi, simpleio
        from django.conf import settings
        settings.configure(
            ROOT_URLCONF="app", ALLOWED_HOSTS=["127.0.0.1"], SECRET_KEY="key",
            DATA_UPLOAD_MAX_MEMORY_SIZE=1000,
            DATABASES={
                "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db", "ATOMIC_REQUESTS": True}
            },
            INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"],
            MIDDLEWARE=[
                "django.contrib.sessions.middleware.SessionMiddleware",
                "django.middleware.csrf.CsrfViewMiddleware",
                "django.contrib.auth.middleware.AuthenticationMiddleware",
                "django.contrib.auth.middleware.LoginRequiredMiddleware",
            ],
        )
        app = django.core.wsgi.get_wsgi_application()
        server = simpleio.Server("memory://", authenticate=lambda request: request.GET.get("user"))
        server.on()(lambda message: [message.user, len(message.body), django.db.connection.in_atomic_block])
        urlpatterns = [django.urls.path("", simpleio.django.view(server))]
    """
    programs.write("app.py", site)
    url = programs.gunicorn("app:app", "--threads=4").url
    client = new_client(url, params={"user": "alice"}).connect()
    assert client.send("x" * 5000).result(PATIENCE) == ["alice", 5000, False]
    assert requests.post(url, json={"client": "c"}, timeout=PATIENCE).status_code == 401
    assert requests.post(f"{url}?user=alice", data={"client": "c"}, timeout=PATIENCE).status_code == 415
    chunks, json = iter([b'{"client":"c"}']), {"Content-Type": "application/json"}
    assert requests.post(f"{url}?user=alice", chunks, headers=json, timeout=PATIENCE).status_code == 411


def test_importing_simpleio_loads_no_extra(programs):
    loaded = set(programs.run("import sys, simpleio; print(*sys.modules)")[0].split())
    assert "requests" in loaded and not loaded & {"django", "flask", "redis", "tqdm", "waitress"}


def test_a_pair_in_one_line():
    before = our_threads()
    with simpleio.testing.pair() as (server, client):
        server.on()(lambda message: message.body * 2)
        assert client.connected and client.send(21).result(PATIENCE) == 42
    own = simpleio.Server("memory://", authenticate=simpleio.server.bearer_tokens({"t": "alice"}))
    with simpleio.testing.pair(own, headers={"Authorization": "Bearer t"}) as (server, client):
        assert server is own and server.online() == ["alice"]
    own.close()
    eventually(lambda: our_threads() <= before)

"""The Flask and Django views, and the helper for users' tests."""

import threading

import flask
import pytest
import requests
from support import PATIENCE, eventually, our_threads
from werkzeug.serving import make_server

import simpleio


@pytest.mark.parametrize(
    "hook",
    [lambda: None, lambda: flask.request.get_json(silent=True) and None],
    ids=["plain", "body already read"],
)
def test_flask(new_server, new_client, stack, hook, any_mode):
    app, got = flask.Flask("site"), []
    app.secret_key = "key"
    app.before_request(hook)
    app.get("/login", endpoint="login")(lambda: flask.session.update(user="alice") or "in")
    server = new_server(authenticate=lambda request: request.view_args and flask.session.get("user"))
    server.on()(
        lambda message: got.append((message.user, len(message.body), flask.request.view_args["team"]))
    )
    app.add_url_rule("/<team>/messages", view_func=simpleio.flask.view(server))
    http = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
    stack.callback(http.shutdown)
    site = f"http://127.0.0.1:{http.port}"
    assert requests.post(f"{site}/red/messages", json={"client": "c"}, timeout=PATIENCE).status_code == 401
    cookies = requests.get(f"{site}/login", timeout=PATIENCE).cookies
    client = new_client(f"{site}/red/messages", cookies=cookies, **any_mode).connect()
    client.send("x" * 900_000).result(PATIENCE)
    server.send("alice", "down")
    assert got == [("alice", 900_000, "red")] and client.receive(PATIENCE).body == "down"
    chunks, json = iter([b'{"client":', b'"c"}']), {"Content-Type": "application/json", "Prefer": "wait=0"}
    assert requests.post(f"{site}/red/messages", chunks, headers=json, cookies=cookies, timeout=PATIENCE).ok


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
    eventually(lambda: our_threads() <= before)

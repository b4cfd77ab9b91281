"""The code of docs/recipes.rst, run from the page. The backups are in server/test_backups.py."""

import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
import requests
from programs import NGINX, need
from support import PATIENCE, eventually, free_port

import simpleio

PAGE = (Path(__file__).parent.parent / "docs/recipes.rst").read_text()
LOGIN = {"Authorization": "Bearer secret"}
USERS = simpleio.server.bearer_tokens({"secret": "alice", "other": "bob"})


def recipe(words):
    """The page's one block of Python that has these words."""
    blocks = re.findall(r"code-block:: python\n\n((?:    .*\n|\n)+)", PAGE)
    [block] = [block for block in blocks if words in block]
    return textwrap.dedent(block)


RELEASE = """
import simpleio
users = simpleio.server.bearer_tokens({"secret": "alice"})
server = simpleio.Server("sqlite:///hub.db", authenticate=users)

def note(line):
    with open("notes", "a") as file:
        print(line, file=file)

server.on("order")(lambda message: note(message.body))
server.signals.message.connect(lambda server, message: open(f"saw-{message.event}", "w").close())
"""


@pytest.mark.slow
def test_a_rolling_deploy_adds_an_event(programs, new_server, new_client):
    old_release = RELEASE + recipe("def unknown")
    programs.write("old.py", old_release)
    programs.write("new.py", old_release + 'server.on("refund")(lambda message: note(message.body))')
    old, new = (programs.gunicorn(f"{name}:server", "--threads=8") for name in ("old", "new"))
    backup = f"server 127.0.0.1:{new.port} backup"  # so every request goes to the old worker while it lasts
    port = free_port()
    settings = NGINX.format(port=port, url="http://site", settings="")
    upstream = f"http {{ upstream site {{ server 127.0.0.1:{old.port}; {backup}; }}"
    programs.write("nginx.conf", settings.replace("http {", upstream))
    command = [need("nginx"), "-p", programs.folder, "-e", "nginx.log", "-c", "nginx.conf"]
    url = programs.serving(programs.start(*command), port).url

    old_client = new_client(url, headers=LOGIN)
    old_client.on("shipped")(lambda message: "old")
    old_client.connect()
    sender = new_server(f"sqlite:///{programs.folder}/hub.db", authenticate=USERS)
    refunded = sender.send("alice", event="refunded")
    assert sender.send("alice", event="shipped").result(PATIENCE) == "old"

    upgraded = new_client(url, headers=LOGIN, receive=False).connect()
    sent = [upgraded.send(number, event) for number, event in enumerate(["order", "refund", "order"])]
    eventually((programs.folder / "saw-refund").exists)
    old_client.send("old client", "order").result(PATIENCE)
    assert not sent[1].done() and not refunded.done()

    old.terminate()
    for delivery in sent:
        delivery.result(PATIENCE)
    old_client.send("old client again", "order").result(PATIENCE)
    notes = (programs.folder / "notes").read_text().splitlines()
    assert notes == ["0", "old client", "1", "2", "old client again"]

    old_client.close()
    successor = new_client(url, headers=LOGIN)
    successor.on("refunded")(lambda message: "new")
    successor.connect()
    assert refunded.result(PATIENCE) == "new"


def test_an_event_that_no_release_knows_is_refused_in_the_end():
    code = recipe("def unknown").replace("300", "2").replace("after=1", "after=0")
    with simpleio.testing.pair() as (server, client):
        exec(code, {"server": server, "simpleio": simpleio})
        with pytest.raises(simpleio.RemoteError, match="no handler for typo"):
            client.send(event="typo").result(PATIENCE)


FILE_SITE = """
from pathlib import Path
import flask, simpleio
authenticate = simpleio.server.bearer_tokens({"secret": "alice", "other": "bob"})
server = simpleio.Server("sqlite:///hub.db", authenticate=authenticate)
app = flask.Flask(__name__)
app.add_url_rule("/messages", view_func=simpleio.flask.view(server))

@app.after_request
def cut_the_first_download(response):
    if flask.request.endpoint == "download" and response.status_code == 200 and not Path("cut").exists():
        Path("cut").touch()
        response.response = half_and_fail(response.content_length)
    return response

def half_and_fail(size):
    yield bytes(size // 2)
    raise ConnectionResetError
"""

FILE_CLIENT = """
import sys, urllib.parse
from pathlib import Path
import requests, simpleio
site, login = sys.argv[1], {"Authorization": "Bearer secret"}
client = simpleio.Client(site + "/messages", headers=login)
"""


@pytest.mark.slow
def test_a_large_file_arrives_whole_after_a_cut(programs, new_server):
    name, content = "a #1?.bin", os.urandom(5_000_000)
    (programs.folder / "files/alice").mkdir(parents=True)
    (programs.folder / "files/alice" / name).write_bytes(content)
    programs.write("app.py", FILE_SITE + recipe("def announce"))
    site = programs.gunicorn("app:app", "--threads=8").url.rstrip("/")
    agent = programs.write("agent.py", FILE_CLIENT + recipe("def fetch") + "client.connect().wait_closed()")
    programs.start(sys.executable, agent, site)

    programs.run(f"import app; app.announce('alice', {name!r}).result({PATIENCE})")
    assert (programs.folder / "cut").exists()
    assert (programs.folder / "downloads" / name).read_bytes() == content

    url = f"{site}/files/{requests.utils.quote(name)}"
    assert requests.get(url, timeout=PATIENCE).status_code == 401
    assert requests.get(url, headers={"Authorization": "Bearer other"}, timeout=PATIENCE).status_code == 404
    sender = new_server(f"sqlite:///{programs.folder}/hub.db", authenticate=USERS)
    with pytest.raises(simpleio.RemoteError, match="the file is gone"):
        sender.send("alice", {"name": "gone", "size": 1}, event="file").result(PATIENCE)


def start_flask(programs, port):
    start = f"import flask\napp = flask.Flask(__name__)\napp.config['SERVER_NAME'] = '127.0.0.1:{port}'\n"
    return programs.start(sys.executable, programs.write("app.py", start + recipe("app.run")))


def start_django(programs, port):
    settings = "SECRET_KEY = 'x'; DEBUG = True; WSGI_APPLICATION = 'wsgi.application'"
    programs.write("settings.py", settings)
    programs.write("wsgi.py", "from django.core.wsgi import *\n" + recipe("get_wsgi_application"))
    return programs.start(sys.executable, "-m", "django", "runserver", port, "--settings=settings")


@pytest.mark.slow
@pytest.mark.parametrize("start", [start_flask, start_django])
def test_a_client_under_a_reloader_runs_once_and_with_the_new_code(programs, new_server, stack, start):
    server = new_server("memory://", authenticate=USERS)
    url = stack.enter_context(simpleio.serve(server, port=0)).url
    code = f"import simpleio\nurl, login = {url!r}, {LOGIN}\n" + recipe('"ping"')
    agent = programs.folder / programs.write("agent.py", code)
    port = free_port()
    programs.serving(start(programs, port), port)

    def ping():
        return server.send("alice", event="ping").result(PATIENCE)

    def is_reloaded():
        agent.touch()  # a reloader misses an edit that comes before its first look
        return ping() == "edited"

    assert ping() == "pong"
    draft = programs.folder / programs.write("draft", code.replace('"pong"', '"edited"'))
    draft.replace(agent)
    eventually(is_reloaded)
    assert len(server.mailbox("alice").status().clients) == 1

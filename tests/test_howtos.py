"""The tutorial and the how-tos, run as their readers would. FastAPI's is in test_examples.py."""

import re
import shutil
import sys
import textwrap
import time
from concurrent.futures import CancelledError
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from browser.conftest import browser, chromium, new_tab  # noqa: F401
from support import PATIENCE, eventually, free_port

EXAMPLES = Path(__file__).parent.parent / "examples"
PAGE = {"Authorization": "Bearer page-token"}


@pytest.fixture
def copy(programs):
    ignore = shutil.ignore_patterns("*.db*")
    return lambda name: shutil.copytree(EXAMPLES / name, programs.folder, dirs_exist_ok=True, ignore=ignore)


def test_the_tutorial(programs, copy, new_tab):  # noqa: F811
    copy("tutorial")
    port = free_port()
    url = programs.serving(programs.start(sys.executable, "-m", "flask", "run", "-p", port), port).url
    tab = new_tab(url + "static/index.html")
    eventually(lambda: tab.js("document.querySelector('form').onsubmit !== null"))
    tab.type("input", "hello\n")
    eventually(lambda: tab.texts("pre") == ["queued\n"])
    agent = programs.piped(sys.executable, "agent.py", url + "messages")
    assert agent.stdout.readline() == "working on hello\n"
    eventually(lambda: tab.texts("pre") == ["queued\nHELLO\n"])
    push = programs.start(
        sys.executable, "-m", "simpleio", "push", "sqlite:///tutorial.db", "alice", "bye", "--event=news"
    )
    assert push.wait(PATIENCE) == 0
    eventually(lambda: tab.texts("pre") == ["queued\nHELLO\nbye\n"])


def test_uwsgi(programs, copy, new_client):
    copy("tutorial")
    url = programs.uwsgi("app:app", "--ini", "uwsgi.ini").url + "messages"
    programs.start(sys.executable, "agent.py", url)
    page = new_client(url, headers=PAGE).connect()
    assert page.send("hello", "shout").result(PATIENCE) == "queued"
    assert page.receive(PATIENCE).body == "HELLO"


def test_the_testing_example(programs, copy):
    copy("tutorial")
    command = [sys.executable, "-m", "pytest", "-q", "test_app.py"]
    tests = programs.piped(*command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""})
    out, _ = tests.communicate(timeout=3 * PATIENCE)
    assert tests.returncode == 0, out


def test_a_reloader_loses_nothing(programs, copy, new_client, new_server):
    source = copy("tutorial") / "app.py"
    port = free_port()
    site = programs.piped(sys.executable, "-m", "flask", "run", "--reload", "-p", port)
    restarts = (line for line in site.stderr if "Restarting with" in line)
    next(restarts)
    page = new_client(programs.serving(site, port).url + "messages", headers=PAGE).connect()
    assert page.send("before", "shout").result(PATIENCE) == "queued"
    draft = source.with_suffix(".draft")  # the reloader must not find the file empty
    draft.write_text(source.read_text().replace('"queued"', '"edited"'))
    draft.replace(source)
    next(restarts)
    assert page.send("during", "shout").result(PATIENCE) == "edited"
    mailbox = new_server(f"sqlite:///{programs.folder}/tutorial.db").mailbox("agent")
    assert [message.body for message in mailbox.peek()] == ["before", "during"]


@pytest.fixture
def fleet(programs, copy, new_server):
    source = copy("fleet") / "hub.py"
    source.write_text(source.read_text().replace("authenticate=", "offline_after=1, authenticate="))
    programs.write("tokens.json", '{"secret": "till-7", "other": "till-8"}')
    port = free_port()
    hub = programs.piped(sys.executable, "-m", "simpleio", "serve", "hub:server", "--port", port)
    url = programs.serving(hub, port).url
    return SimpleNamespace(
        url=url,
        server=new_server(f"sqlite:///{programs.folder}/fleet.db"),
        start_agent=lambda: programs.start(
            sys.executable, "agent.py", url, "till-7", env={"TOKEN": "secret"}
        ),
        next_report=lambda start: next(line for line in hub.stdout if line.startswith(f"till-7 {start}")),
    )


def test_a_fleet_is_configured_and_commanded(programs, fleet):
    howto = (EXAMPLES.parent / "docs/howto/fleet.rst").read_text()
    printed, _ = programs.run(re.search(r"code-block:: python\n\n((?:    .*\n|\n)+)", howto)[1])
    assert printed == "{'till-7': 'waiting', 'till-8': 'waiting'}\n"
    assert fleet.server.queue("machine:till-8").peek()[0].due == pytest.approx(time.time() + 6 * 3600, abs=60)
    fleet.start_agent()
    assert fleet.next_report("has") == "till-7 has {'region': 'eu-west'}\n"
    fleet.server.topic("config").publish(None, key="region")
    fleet.next_report("has {}")
    printed, _ = programs.run("""
import datetime, hub
for _ in range(2):
    hub.command_all("now", {"seconds": 0}, datetime.datetime.now())
print(hub.queues["till-7"].job("now").result(), hub.queues["till-7"].status().ended)
print(*(list(hub.who_has_done(id).values()) for id in ("now", "backup-42", "never")))
""")
    assert printed.splitlines() == [
        "done at attempt 1 2",
        "['done', 'waiting'] ['cancelled', 'waiting'] ['unknown', 'unknown']",
    ]
    theft = {"queue": "machine:till-8", "worker": "w", "run": "r", "number": 1, "free": 1}
    headers = {"Authorization": "Bearer secret"}
    assert (
        requests.post(f"{fleet.url}?simpleio=work", json=theft, headers=headers, timeout=PATIENCE).status_code
        == 403
    )


@pytest.mark.slow
def test_an_agent_of_a_fleet_is_killed_and_restarts_itself(programs, fleet):
    agent = fleet.start_agent()
    started = fleet.next_report("started")
    job = fleet.server.queue("machine:till-7").submit({"seconds": 600})
    fleet.next_report("backing up")
    programs.kill(agent)
    fleet.start_agent()
    assert fleet.next_report("started") == started
    eventually(lambda: job.status().attempt == 2)
    assert fleet.server.send("till-7", event="restart").result(PATIENCE) == "restarting"
    assert fleet.next_report("started") == started
    eventually(lambda: job.status().attempt == 3)
    job.cancel()
    with pytest.raises(CancelledError):
        job.result(PATIENCE)


@pytest.mark.slow
def test_django_with_celery(programs, copy, postgres_server, redis_server, new_client):
    copy("django_celery")
    env = {
        "DJANGO_SETTINGS_MODULE": "shop.settings",
        "DATABASE_URL": postgres_server.url,
        "BROKER_URL": redis_server.url,
        "TOKEN": "secret",
    }

    def start(*command):
        return programs.start(sys.executable, "-m", *command, env=env)

    start("celery", "-A", "shop.tasks", "worker", "--concurrency=1", "--without-mingle", "--without-gossip")
    assert start("django", "migrate", "--run-syncdb").wait(3 * PATIENCE) == 0
    assert start("django", "test", "--noinput").wait(3 * PATIENCE) == 0
    url = programs.uvicorn("shop.asgi:application", "--workers=2", env=env).url
    client = new_client(url + "messages", headers={"Authorization": "Bearer secret"}).connect()
    assert client.send("tea", "order").result(PATIENCE) == "accepted"
    message = client.receive(3 * PATIENCE)
    assert (message.event, message.body) == ("shipped", "tea")


SESSION_FOR_EACH_REQUEST = """
import os
from fastapi import FastAPI, Request
from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker
import simpleio

Session = sessionmaker(create_engine(os.environ["DATABASE_URL"]))
server = simpleio.Server("sqlite:///messages.db", authenticate=authenticate)
app = FastAPI()
app.add_route("/messages", server.asgi)

with Session.begin() as session:
    session.execute(text("create table logins as select 'alice' as name, 'secret' as token"))

def with_session(inner):
    async def middleware(scope, receive, send):
        with Session() as scope["db"]:
            await inner(scope, receive, send)
    return middleware

app.add_middleware(with_session)

@app.get("/page")
def page(request: Request):
    taken = request.scope["db"].get_bind().pool.checkedout()
    return [server.stats()["held"], taken, request.scope["db"].scalar(text("select name from logins"))]
"""


def test_idle_clients_of_fastapi_take_nothing_from_its_pool(programs, new_client):
    howto = (EXAMPLES.parent / "docs/howto/fastapi.rst").read_text()
    block = howto.rpartition(".. code-block:: python\n")[2]
    programs.write("app.py", textwrap.dedent(block) + SESSION_FOR_EACH_REQUEST)
    url = programs.uvicorn("app:app", env={"DATABASE_URL": "sqlite:///site.db"}).url
    for _ in range(20):  # the pool has 15
        new_client(url + "messages", cookies={"token": "secret"}).connect()
    eventually(lambda: requests.get(url + "page", timeout=PATIENCE).json() == [20, 0, "alice"])

"""The tutorial and the how-tos, run as their readers would. FastAPI's is in test_examples.py."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import requests
from browser.conftest import chromium, new_tab  # noqa: F401
from support import PATIENCE, eventually, free_port

EXAMPLES = Path(__file__).parent.parent / "examples"
PAGE = {"Authorization": "Bearer page-token"}

AGENT_WHOSE_WORK_NEVER_ENDS = """
import runpy, time
sleep = time.sleep
time.sleep = lambda seconds: sleep(600 if seconds == 0.0123 else seconds)
runpy.run_path("agent.py", run_name="__main__")
"""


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


def test_a_fleet(programs, copy, new_server):
    copy("fleet")
    programs.write("tokens.json", '{"secret": "till-7"}')
    port = free_port()
    hub = programs.piped(sys.executable, "-m", "simpleio", "serve", "hub:server", "--port", port)
    url, env = programs.serving(hub, port).url, {"TOKEN": "secret"}
    server = new_server(f"sqlite:///{programs.folder}/fleet.db")

    def next_report(start):
        return next(line for line in hub.stdout if line.startswith(f"till-7 {start}"))

    agent = programs.start(sys.executable, "-c", AGENT_WHOSE_WORK_NEVER_ENDS, url, env=env)
    started = next_report("started")
    job = server.send("till-7", 0.0123, event="backup")
    next_report("backing up")
    programs.kill(agent)
    programs.start(sys.executable, "agent.py", url, env=env)
    assert next_report("started") == started
    assert job.result(PATIENCE) == "done at attempt 2"
    assert server.send("till-7", event="restart").result(PATIENCE) == "restarting"
    assert next_report("started") == started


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
    port = free_port()
    url = programs.serving(start("django", "runserver", "--noreload", port), port).url
    client = new_client(url + "messages", headers={"Authorization": "Bearer secret"}).connect()
    assert client.send("tea", "order").result(PATIENCE) == "accepted"
    message = client.receive(3 * PATIENCE)
    assert (message.event, message.body) == ("shipped", "tea")


SESSION_FOR_EACH_REQUEST = """
from fastapi import Request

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
    block = howto.rpartition(".. code-block:: python\n")[2].partition("\nThe ")[0]
    programs.write("app.py", textwrap.dedent(block) + SESSION_FOR_EACH_REQUEST)
    url = programs.uvicorn("app:app", env={"DATABASE_URL": "sqlite:///site.db"}).url
    for _ in range(20):  # the pool has 15
        new_client(url + "messages", cookies={"token": "secret"}).connect()
    eventually(lambda: requests.get(url + "page", timeout=PATIENCE).json() == [20, 0, "alice"])

"""The examples and the README's code, run as their readers would."""

import contextlib
import re
import sys
import textwrap
from pathlib import Path

import pytest
import requests
from support import PATIENCE, Seen, eventually

import simpleio
from simpleio.wrangler import one_shot_command

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


def test_the_readme(programs):
    blocks = re.findall(r"code-block:: python\n\n((?:    .*\n|\n)+)", (ROOT / "README.rst").read_text())
    *shapes, start = map(textwrap.dedent, blocks)
    script = "".join([start, *shapes])
    out, err = programs.run(script)
    assert out.splitlines() == re.findall(r"print.*# (.*)", script) != [] and not err


def test_quick_start(programs):
    assert programs.run((EXAMPLES / "quick_start.py").read_text()) == ("3\nhello\n", "")


@pytest.mark.slow
def test_the_daemon_keeps_its_readings_through_an_outage_and_a_kill(programs, running, new_link, monkeypatch):
    monkeypatch.chdir(programs.folder)  # a socket's path is short
    got, link = Seen(), new_link(running.url)
    running.server.on("load")(got.add)
    link.refuse()
    first = programs.start(sys.executable, EXAMPLES / "daemon.py", link.url)
    eventually(lambda: re.fullmatch(r"([2-9]|\d\d+) waiting", status() or ""))
    programs.kill(first)
    link.restore()
    second = programs.start(sys.executable, EXAMPLES / "daemon.py", link.url)
    assert len({message.client_id for message in got.wait(3)}) == 1
    eventually(status)  # the outbox's readings leave before the socket is there
    assert one_shot_command("control.sock", "stop") == "stopping" and second.wait(PATIENCE) == 0


def test_the_daemon_restarts_once_when_told_and_stops_on_sigterm(programs, running):
    got = Seen()
    running.server.on("load")(got.add)
    daemon = programs.start(sys.executable, EXAMPLES / "daemon.py", running.url)
    user = got.wait(1)[0].user

    def runs():
        return {message.id.rpartition(".")[0] for message in got}

    assert running.server.send(user, event="restart").result(PATIENCE) == "restarting"
    eventually(lambda: len(runs()) == 2)
    assert running.server.send(user, event="status").result(PATIENCE).endswith(" waiting")
    daemon.terminate()
    assert daemon.wait(PATIENCE) == 0 and len(runs()) == 2


def status():
    with contextlib.suppress(simpleio.TransportError):
        return one_shot_command("control.sock", "status")


def test_fastapi_jobs(programs, new_client):
    app = programs.uvicorn("app:app", "--app-dir", EXAMPLES / "fastapi_jobs", env={"TOKEN": "secret"})
    headers = {"Authorization": "Bearer secret"}
    client = new_client(app.url + "messages", headers=headers)
    client.on("job")(lambda message: message.body.upper())
    assert client.connect().send([1, 2], "add").result(PATIENCE) == 3
    assert requests.post(app.url + "jobs/hi", headers=headers, timeout=PATIENCE).json() == {"result": "HI"}
    assert requests.post(app.url + "jobs/hi", timeout=PATIENCE).status_code == 401

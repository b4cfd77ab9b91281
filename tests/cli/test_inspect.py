"""``inspect``, ``push --wait`` and ``--file``: an operator with nothing but a shell."""

import contextlib
import json
import os
import pty
import sqlite3
import sys
import time

import pytest
from support import PATIENCE, Seen, eventually

import simpleio
from simpleio.cli import main

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def run(programs):
    def run(*arguments, input="", **options):
        process = programs.piped(sys.executable, "-m", "simpleio", *arguments, **options)
        out, err = process.communicate(input, timeout=3 * PATIENCE)
        assert "Traceback" not in err, err
        return process.returncode, [json.loads(line) for line in (out or "").splitlines()], err

    return run


@pytest.fixture
def inspect(capfd):
    """In this process, which saves the time that Python takes to start."""

    def inspect(*arguments):
        capfd.readouterr()
        status = main(["inspect", *map(str, arguments)])
        out, err = capfd.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return inspect


def refuse_twice(peer):
    got = Seen()

    @peer.on()
    def handle(message):
        got.body(message)
        if len(got) <= 2:
            raise simpleio.Reject("out of paper")
        return message.body

    return got


def test_a_failure_on_the_way_down(run, inspect, running, store, new_client):
    client = new_client(running.url, client_id="s3cret")
    got = refuse_twice(client)
    client.connect()
    status, _, err = run("push", store, "s3cret", "--wait", input="a\nb\n")
    assert status == 1 and "line 2: out of paper" in err
    [row] = inspect(store)[1]
    assert (row["user"], row["failed"], row["clients"][0]["live"]) == ("s3cret", 2, True)
    first, second = inspect(store, "s3cret", "--failed")[1]
    assert (first["body"], first["error"]) == ("a", "out of paper")
    assert inspect(store, "s3cret", "--retry", first["id"]) == (0, [], "simpleio: retried 1 message(s)\n")
    assert got.wait(3) == ["a", "b", "a"]
    assert inspect(store, "s3cret", "--drop")[0] == 2
    assert inspect(store, "s3cret", "--drop", "-begins_with.1")[0] == 1
    assert inspect(store, "s3cret", "--drop", second["id"])[0] == 0
    eventually(lambda: inspect(store, "s3cret")[1][0]["size"] == 0)
    assert run("push", store, "s3cret", "c", "--wait")[:2] == (0, ["c"])
    status, _, err = run("push", store, "away", "d", "--wait", "--timeout", 0.1)
    assert status == 1 and "still queued" in err
    assert inspect(store, "away", "--drop", "--yes")[2] == "simpleio: dropped 1 message(s)\n"


def test_a_failure_on_the_way_up(run, inspect, running, server, new_client, tmp_path):
    got, outbox = refuse_twice(server), tmp_path / "out box.db"
    assert run("send", running.url, "--outbox", outbox, input="a\nb\n")[0] == 1
    with contextlib.closing(new_client(running.url, outbox=outbox)):
        first, second = run("inspect", outbox, "--failed")[1]
        status, _, err = run("inspect", outbox, "--retry")
        assert status == 2 and "in use" in err
    assert (first["body"], first["error"]) == ("a", "out of paper")
    assert inspect(outbox, "--retry", first["id"])[0] == inspect(outbox, "--drop", second["id"])[0] == 0
    [row] = inspect(outbox)[1]
    assert (row["waiting"], row["failed"]) == (1, 0)
    assert run("send", running.url, "--outbox", outbox)[0] == 0 and got == ["a", "b", "a"]


def test_looking_creates_and_changes_nothing(inspect, new_server, store, tmp_path, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    path = tmp_path / "store.db"
    assert inspect(store)[0] == inspect(path, "u", "--retry")[0] == 2 and files() == {}
    with contextlib.closing(new_server()) as server:
        server.send("u", "soon expired", ttl=60)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 60)
    for other in set(tmp_path.iterdir()) - {path}:
        other.unlink()
    before = files()
    assert inspect(path)[1][0]["waiting"] == len(inspect(store, "u", "--peek")[1]) == 1
    assert files() == before
    with contextlib.closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA user_version = 1")
    before = files()
    status, _, err = inspect(path)
    assert status == 2 and "upgrade its server" in err and files() == before


def test_a_terminal_gets_a_table_and_no_control_characters(run, new_server, store):
    nasty = "a\x1b[2J\x9b\u202e\x7f\n"
    new_server().send(nasty, nasty, nasty)
    for arguments, heading in [((), "USER"), ((nasty, "--peek"), "ID")]:
        terminal, end = pty.openpty()
        assert run("inspect", store, *arguments, stdout=end)[0] == 0
        head, row = os.read(terminal, 10_000).decode().splitlines()
        os.close(terminal), os.close(end)
        assert head.startswith(heading) and row.isprintable() and r"a\u001b[2J\u009b\u202e" in row


def test_a_whole_file_is_one_body(run, inspect, running, server, store, tmp_path):
    server.on()(lambda message: message.body)
    document = '{\r\n  "name": "Zoë"\r\n}\r\n'
    (tmp_path / "a.json").write_bytes(document.encode("utf-8-sig"))
    assert run("send", running.url, "--json", "--file", "a.json") == (0, [{"name": "Zoë"}], "")
    assert run("push", store, "u", "--file", "a.json")[0] == 0
    assert inspect(store, "u", "--peek")[1][0]["body"] == document.replace("\r", "")
    status, _, err = run("push", store, "u", "--json", input=document)
    assert status == 2 and "--file" in err

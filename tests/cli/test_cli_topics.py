"""Topics from a shell: ``push --topic``, ``inspect --topics``, ``serve --topics`` and ``listen --topic``."""

import json
import os
import pty

import pytest
import requests
from support import PATIENCE, on_shared_stores

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@on_shared_stores
def test_push_look_and_drop(run, store, server):
    for arguments in [
        ["one", "--event", "e"],
        ["old", "--key", "k"],
        ["--json", "[2]", "--key", "k"],
        ["three"],
    ]:
        assert run("push", store, "--topic", "t", *arguments) == (0, [], "simpleio: stored 1 message(s)\n")
    position = server.topic("t").position()
    assert run("inspect", store, "--topic", "absent")[1][0]["published"] is None
    assert run("inspect", store, "--topic", "absent", "--peek")[:2] == run("inspect", store)[:2] == (0, [])
    [row] = run("inspect", store, "--topics")[1]
    assert (row["topic"], row["messages"], row["keys"]) == ("t", 2, 1)
    _, (keyed, last), err = run("inspect", store, "--topic", "t", "--peek", "--limit", 2)
    assert (keyed["key"], keyed["body"], keyed["expires"]) == ("k", [2], None) and "--limit" in err
    assert (last["position"], last["time"]) == (position, row["published"])
    assert run("push", store, "--topic", "t", "four", "--keep", 1)[0] == 0
    assert [each.body for each in server.topic("t").history()] == [[2], "four"]
    assert run("inspect", store, "--topic", "t", "--drop", "--yes")[2] == "simpleio: dropped 2 message(s)\n"
    assert server.topic("t").history() == []


@on_sqlite
def test_lines_go_to_a_topic_and_a_terminal_gets_tables(start, store, server):
    assert start("push", store, "--topic", "t").communicate("a\nb\n", PATIENCE)[1].endswith("2 message(s)\n")
    for arguments, first, rows in [(["--topics"], "TOPIC", 1), (["--topic", "t", "--peek"], "POSITION", 2)]:
        terminal, end = pty.openpty()
        assert start("inspect", store, *arguments, stdout=end).wait(PATIENCE) == 0
        head, *lines = os.read(terminal, 10_000).decode().splitlines()
        os.close(terminal), os.close(end)
        assert head.startswith(first) and len(lines) == rows


@on_sqlite
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("push", "USER"),
        ("push alice hello --topic t", "not both"),
        ("push alice hello --key k", "need --topic"),
        ("push --topic t hello --wait", "no replies"),
        ("push --topic t hello --event simpleio:missed", "simpleio: a topic's event"),
        ("inspect alice --topic t", "only one"),
        ("inspect --topics --topic t", "only one"),
        ("inspect --topic t --retry", "never fail"),
        ("inspect --topic t --drop", "--yes"),
        ("inspect --topic t --drop one.1", "as a whole"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(run, store, server, words, cause):
    server.topic("t").publish("kept")
    command, *rest = words.split()
    status, _, err = run(command, store, *rest)
    assert status == 2 and cause in err
    assert [each.body for each in server.topic("t").history()] == ["kept"] and server.users() == []


def test_the_ready_server_opens_only_the_topics_that_it_is_told_to(start):
    for options, statuses in [
        ([], [403, 403, 403]),
        (["--topics", "news:*", "--topics", "a"], [200, 200, 403]),
    ]:
        url = start("serve", "--port", "0", *options).stderr.readline().split()[-1]
        headers = {"Prefer": "wait=0"}
        answers = [
            requests.get(url, {"topic": name}, headers=headers, timeout=PATIENCE)
            for name in ("news:1", "a", "b")
        ]
        assert [answer.status_code for answer in answers] == statuses


def test_listen_follows_a_topic_from_where_it_is_told_to(run, start, running, server):
    server.may_subscribe(lambda user, topic: topic == "t")
    topic, listen = server.topic("t"), ("listen", running.url, "--client-id", "ann", "--topic")
    server.send("ann", "for the mailbox")
    topic.publish("state", key="k"), topic.publish_many([1, 2, 3])
    status, lines, _ = run(*listen, "t", "--history", 2, "--count", 2)
    assert (status, [(line["key"], line["body"]) for line in lines]) == (0, [("k", "state"), (None, 2)])
    process = start(*listen, "t", "--since", lines[-1]["position"], "--count", "2")
    assert json.loads(process.stdout.readline())["body"] == 3
    topic.publish("live")
    assert json.loads(process.communicate(timeout=PATIENCE)[0])["body"] == "live" and process.returncode == 0
    missed, state = run(*listen, "t", "--since", "-of_no_topic.1.1", "--count", 1)[1]
    assert (missed, state["body"]) == ({"missed": True}, "state")
    assert server.mailbox("ann").status().waiting == 1

    process = start(*listen, "t", "--since", "nonsense")
    assert "not a position" in process.communicate(timeout=PATIENCE)[1] and process.returncode == 2
    assert any("may_subscribe function has refused" in line for line in start(*listen, "secret").stderr)
    assert run("listen", running.url, "--history", 1)[0] == 2

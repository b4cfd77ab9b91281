"""Job queues from a shell: ``push --queue``, ``inspect --queues`` and ``serve --queues``."""

import contextlib
import fcntl
import itertools
import os
import pty
import select
import signal
import struct
import termios

import pytest
import requests
from support import PATIENCE, eventually, on_shared_stores

import simpleio
from simpleio.cli import main

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

HOSTILE = "a\x1b[2J\u202e\n\x9bb"


@pytest.fixture
def work(running):
    """Makes one request as a worker, and gives the answer."""
    running.server.may_work(lambda user, queue: True)
    numbers = itertools.count(1)

    def work(queue="q", **fields):
        response = ask(running.url, queue, number=next(numbers), **fields)
        response.raise_for_status()
        return response.json()

    return work


def ask(url, queue, **fields):
    body = {"queue": queue, "worker": "rig", "run": "r", "number": 1, **fields}
    return requests.post(f"{url}?simpleio=work", json=body, headers={"Prefer": "wait=0"}, timeout=PATIENCE)


def take(work, count=1, **fields):
    return [job["claim"] for job in work(free=count, **fields)["jobs"]]


@contextlib.contextmanager
def terminal(columns=200):
    """Gives its descriptor, and a function that reads until some text has been shown."""
    screen, end = pty.openpty()
    fcntl.ioctl(end, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def read_until(text):
        shown = b""
        while text.encode() not in shown:
            assert select.select([screen], [], [], PATIENCE)[0], shown
            shown += os.read(screen, 10_000)
        return shown.decode()

    try:
        yield end, read_until
    finally:
        os.close(screen), os.close(end)


@on_shared_stores
def test_submit_look_cancel_retry_and_drop(run, store, server, work):
    push, inspect = ("push", store, "--queue", "q"), ("inspect", store, "--queue", "q")
    for id in ["done", "bad", "-busy.1"]:
        assert run(*push, "--json", "[1]", "--id", id) == (0, [{"id": id}], "simpleio: stored 1 job(s)\n")
    [later] = run(*push, "later", "--delay", 600, "--ttl", 60)[1]
    done, bad, busy = take(work, 9)
    reports = [{"claim": done, "result": {"n": 2}}, {"claim": bad, "error": "no"}]
    work(finished=reports, holding=[busy], progress={busy: "half"})
    status, ids, err = run(*push, "another", "--id", "done")
    assert (status, ids) == (0, [{"id": "done"}]) and "stored no job" in err

    [row] = run("inspect", store, "--queues")[1]
    assert [row[name] for name in ("queue", "waiting", "delayed", "running", "failed", "ended")] == ["q"] + [
        1
    ] * 5
    assert [(each["id"], each["jobs"]) for each in run(*inspect)[1][0]["workers"]] == [("rig", ["-busy.1"])]
    [job] = run(*inspect, "--running")[1]
    assert (job["progress"], job["worker"], job["body"], job["expires"]) == ("half", "rig", [1], None)
    [job] = run(*inspect, "--peek")[1]
    assert job["id"] == later["id"]
    assert (job["due"] - job["time"], job["expires"] - job["due"]) == pytest.approx((600, 60), abs=1)
    assert [(job["id"], job["error"]) for job in run(*inspect, "--failed")[1]] == [("bad", "no")]
    [job] = run(*inspect, "--job", "done")[1]
    assert (job["state"], job["body"], job["result"]) == ("done", [1], {"n": 2})
    assert run("inspect", store, "--queue", "absent")[0] == 0 and server.queues() == ["q"]

    for option in ["--job", "--cancel", "--retry", "--drop"]:
        status, _, err = run(*inspect, option, "unknown")
        assert status == 1 and "that id" in err
    for id, expected, words in [
        (later["id"], 0, "before it started"),
        ("-busy.1", 0, "asked"),
        ("done", 1, "late"),
    ]:
        status, _, err = run(*inspect, "--cancel", id)
        assert status == expected and words in err
    assert work(holding=[busy])["cancel"] == [busy]
    assert run(*inspect, "--retry")[2] == "simpleio: retried 1 job(s)\n"
    assert [(job.id, job.attempt) for job in server.queue("q").peek()] == [("bad", 1)]
    assert run(*inspect, "--drop", "--yes")[2] == "simpleio: dropped 4 job(s)\n"


@on_sqlite
def test_wait_submits_every_line_first_and_tells_each_ending(start, store, server, work):
    push, queue = start("push", store, "--queue", "q", "--wait"), server.queue("q")
    for count, line in enumerate("abcde", 1):
        print(line, file=push.stdin, flush=True)
        eventually(lambda count=count: queue.status().waiting == count)
    *_, cancelled, dropped = queue.peek()
    queue.cancel(cancelled.id), queue.drop(dropped.id)
    a, b, c = take(work, 3)
    work(finished=[{"claim": c, "result": "C"}, {"claim": b, "error": HOSTILE}, {"claim": a, "result": "A"}])
    out, err = push.communicate(timeout=PATIENCE)
    assert (push.returncode, out) == (1, '"A"\n"C"\n')
    stored, failed, *rest = err.splitlines()
    assert "5 job(s)" in stored and "line 2" in failed and "failed: a" in failed and failed.isprintable()
    assert ["was cancelled" in rest[0], "was dropped" in rest[1], "3 of 5" in rest[2]] == [True] * 3


@on_sqlite
def test_a_wait_that_ends_early_says_why(run, store, server, work):
    run("push", store, "--queue", "q", "x", "--ttl", 0.01, "--id", "brief")
    eventually(lambda: work() and server.queue("q").status().ended)  # sooner than the sweep
    status, _, err = run("push", store, "--queue", "q", "x", "--wait", "--id", "brief")
    assert status == 1 and "job brief expired" in err
    status, _, err = run("push", store, "--queue", "q", "x", "--wait", "--timeout", 0.01, "--id", "slow")
    assert status == 1 and "job slow has not ended" in err
    assert server.queue("q").job("slow").status().state == "waiting"


@on_sqlite
def test_a_terminal_gets_progress_that_fits_and_ctrl_c_leaves_the_job(start, store, server, work):
    command = ("push", store, "--queue", "q", "x", "--id", "j", "--wait")
    server.queue("q").submit(id="j")
    [claim] = take(work)
    work(holding=[claim], progress={claim: HOSTILE + "漢" * 100})
    with terminal(60) as (end, read_until):
        push = start(*command, stderr=end)
        line = read_until("\x1b[K").split("\r")[-1].removesuffix("\x1b[K")
        assert line.startswith('job 1 of 1: running "a\\u001b') and line.isprintable()
        assert len(line) + line.count("漢") in (58, 59)
        push.send_signal(signal.SIGINT)
        read_until("job j has not ended")
        assert push.wait(PATIENCE) == 130
    work(finished=[{"claim": claim, "result": 7}])
    assert start(*command).communicate(timeout=PATIENCE)[0] == "7\n"


@on_sqlite
def test_tables_show_users_text_as_text(store, server, work):
    queue = server.queue(HOSTILE)
    for number in range(3):
        queue.submit(HOSTILE, id=f"{HOSTILE}{number}")
    bad, busy = take(work, 2, queue=HOSTILE, worker=HOSTILE)
    work(HOSTILE, finished=[{"claim": bad, "error": HOSTILE}], holding=[busy], progress={busy: HOSTILE})
    one = ["--queue", HOSTILE]
    for options, heading in [
        (["--queues"], "WORKERS"),
        (one, "LAST SEEN"),
        ([*one, "--peek"], "DUE"),
        ([*one, "--running"], "PROGRESS"),
        ([*one, "--failed"], "ERROR"),
        ([*one, "--job", f"{HOSTILE}0"], "RESULT"),
    ]:
        with terminal() as (end, read_until), open(os.dup(1)) as stdout:
            os.dup2(end, 1)
            try:
                assert main(["inspect", store, *options]) == 0
                os.write(1, b"THE END")
            finally:
                os.dup2(stdout.fileno(), 1)
            shown = read_until("THE END")
        assert heading in shown and "a\\u001b[2J\\u202e" in shown and shown.replace("\r\n", "").isprintable()


@on_sqlite
def test_a_bad_line_or_a_full_queue_loses_nothing_before_it(start, run, store, server):
    push = start("push", store, "--queue", "q", "--json")
    out, err = push.communicate("1\n2\n{oops\n4\n", PATIENCE)
    assert (push.returncode, len(out.splitlines())) == (2, 2) and "line 3: it is not one whole JSON" in err
    assert [job.body for job in server.queue("q").peek()] == [1, 2]
    for size in (500_000, 1000, 1):
        with contextlib.suppress(simpleio.QueueFull):
            while True:
                server.queue("q").submit("x" * size)
    status, ids, err = run("push", store, "--queue", "q", "one more")
    assert (status, ids) == (1, []) and "no room" in err and "stored 0" in err


@on_sqlite
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("push alice hello --queue q", "not both"),
        ("push --topic t --queue q hello", "not both"),
        ("push alice hello --delay 0", "need --queue"),
        ("push --queue q hello --key k", "need --topic"),
        ("push --queue q hello --event e", "no --event"),
        ("push --queue q --id j", "one job"),
        ("push --queue q hello --id=", "--id must have"),
        ("push --queue= hello", "--queue must have"),
        ("inspect alice --queue q", "only one"),
        ("inspect --queues --queue q", "only one"),
        ("inspect alice --cancel j", "need --queue"),
        ("inspect --queue q --retry --ttl 5", "no --ttl"),
        ("inspect --queue q --drop", "--yes"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(run, store, server, words, cause):
    server.queue("q").submit("kept")
    command, *rest = words.split()
    status, _, err = run(command, store, *rest)
    assert status == 2 and cause in err
    assert [each.body for each in server.queue("q").peek()] == ["kept"] and server.users() == []


def test_the_ready_server_opens_only_the_queues_that_it_is_told_to(start):
    for options, statuses in [(["--topics", "*"], [403, 403]), (["--queues", "gpu:*"], [200, 403])]:
        url = start("serve", "--port", "0", *options).stderr.readline().split()[-1]
        assert [ask(url, name).status_code for name in ("gpu:1", "cpu")] == statuses

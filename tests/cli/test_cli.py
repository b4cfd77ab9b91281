"""The command line, as a shell runs it."""

import argparse
import fcntl
import json
import os
import pty
import re
import signal
import struct
import sys
import termios
import time

import pytest
from support import PATIENCE, Seen, eventually, free_port

import simpleio
from simpleio.cli import bodies
from simpleio.wrangler import app_connect, fire_and_forget, one_shot_command

# After half a second with no answer to its greeting a client sends its messages, and cannot withdraw them.
AWAITING_GREETINGS = f"""
import functools, sys
from simpleio import Client
from simpleio.cli import main
from simpleio.client.timings import Timings
Client.__init__ = functools.partialmethod(Client.__init__, timings=Timings(greeting={PATIENCE}))
sys.exit(main())
"""


@pytest.fixture
def start(programs):
    return lambda *arguments, **options: programs.piped(
        sys.executable, "-m", "simpleio", *arguments, **options
    )


@pytest.fixture
def run(start):
    def run(*arguments, input=b"", **options):
        process = start(*arguments, text=False, **options)
        out, err = process.communicate(input, timeout=3 * PATIENCE)
        assert b"Traceback" not in err, err.decode()
        return process.returncode, [json.loads(line) for line in out.splitlines()], err.decode()

    return run


@pytest.fixture
def got(server):
    got = Seen()

    @server.on()
    def echo(message):
        if message.body == "no":
            raise simpleio.Reject("not\nthat")
        got.body(message)
        return None if message.event == "quiet" else message.body

    return got


@pytest.fixture
def patient(monkeypatch):
    """`fire_and_forget` gives a relay a second to take or refuse an event. A stall is longer."""
    monkeypatch.setattr("simpleio.wrangler.calls.FORGET_AFTER_S", PATIENCE)


def address(process):
    return process.stderr.readline().split()[-1]


def stopped(process, how=signal.SIGTERM):
    process.send_signal(how)
    status, err = process.wait(PATIENCE), process.stderr.read()
    assert "Traceback" not in err, err
    return status, err


def test_send_one(run, running, got):
    assert run("send", running.url, "") == (0, [""], "")
    assert run("send", running.url, "--json", '{"a": [1]}') == (0, [{"a": [1]}], "")
    assert run("send", running.url, "null", "--event", "quiet") == (0, [], "") and got[-1] == "null"


@pytest.mark.parametrize("text", ['"ü\u2028"\n2\n', '\ufeff"ü\u2028"\r\n\r\n \r\n2', '"ü\u2028"\r2\r'])
def test_lines_as_editors_save_them(run, running, got, text):
    assert run("send", running.url, input=text.encode()) == (0, ['"ü\u2028"', "2"], "")
    assert run("send", running.url, "--json", input=text.encode()) == (0, ["ü\u2028", 2], "")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"{oops", "malformed"),
        (b'"\xfc"', "UTF-8"),
        (b"NaN", "malformed"),
        (b"[" * 9999, "nested|truncated"),
        (b"1" * 2**21, "limit"),
    ],
    ids=["json", "latin-1", "nan", "deep", "long"],
)
def test_a_bad_line_is_named_and_nothing_after_it_is_sent(run, running, got, bad, cause):
    status, replies, err = run("send", running.url, "--json", input=b"1\n\n2\n" + bad + b"\n3\n")
    assert (status, replies, got) == (2, [1, 2], [1, 2])
    assert re.fullmatch(rf"simpleio: line 4: .*({cause}).*\n", err)


def test_send_streams_and_counts_what_was_refused(start, running, got):
    process = start("send", running.url)
    print("one", file=process.stdin, flush=True)
    assert process.stdout.readline() == '"one"\n'
    out, err = process.communicate("no\nthree\n", PATIENCE)
    assert (process.returncode, out) == (1, '"three"\n')
    assert err.splitlines()[-1] == "simpleio: 1 of 3 not confirmed: line 2: not that"


@pytest.mark.slow
def test_more_lines_than_the_queue_holds(run, running, got):
    lines = [str(n) for n in range(150_000)]
    assert run("send", running.url, input="\n".join(lines).encode()) == (0, lines, "")


def test_send_with_the_server_down_and_then_up(start, run, running, got):
    down = f"http://127.0.0.1:{free_port()}/"
    process = start("send", down, "--timeout", "0.3", "--outbox", "out.db")
    assert "cannot connect" in process.stderr.readline()  # the timeout starts with the input
    err = process.communicate("a\nno\nb\n", PATIENCE)[1]
    assert process.returncode == 1 and "Traceback" not in err, err
    assert re.search(r"3 of 3 not confirmed.*cannot connect.*3 stay in out\.db", err)
    status, _, err = run("send", running.url, "c", "--outbox", "out.db")
    assert status == 1 and "1 of 4 not confirmed" in err and got == ["a", "b", "c"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_send_with_its_count(start, scripted, how):
    process = start("send", scripted.url)
    print("one", file=process.stdin, flush=True)
    scripted.next(lambda request: request.bodies)
    status, err = stopped(process, how)
    assert status == 128 + how and "1 of 1 not confirmed: interrupted" in err


@pytest.mark.slow
def test_a_slow_reader_holds_the_input_back(start, running, got, programs):
    (lines := programs.folder / "lines").write_text("y\n" * 2_000_000)
    with lines.open() as file:
        process = start("send", running.url, stdin=file)
    eventually(lambda: len(got) > 100_000, 3 * PATIENCE)
    counts = [0]
    while counts[-1] != len(got):
        counts.append(len(got))
        time.sleep(0.5)
    assert len(got) < 250_000 and stopped(process)[0] == 143


@pytest.mark.parametrize(
    ("line", "status"), [("send $1 <&-", 2), ("listen $1 --client-id c >&-", 2), ("send $1 --json { 2>&-", 2)]
)
def test_a_stream_that_is_closed_from_the_start(programs, running, server, line, status):
    delivery = server.send("c", "kept")
    process = programs.piped("sh", "-c", f'exec "$0" -m simpleio {line}', sys.executable, running.url)
    out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out) == (status, "") and "Traceback" not in err and not delivery.done()


@pytest.mark.parametrize(("line", "status"), [("--help", 0), ("push memory:// a b", 2), ("demo line", 141)])
def test_a_closed_pipe_does_not_hide_the_status(start, programs, line, status):
    (programs.folder / "line").write_text("one")
    reader, writer = os.pipe()
    os.close(reader)
    process = start(*line.split(), stdout=writer, stderr=writer, env={"PYTHONUNBUFFERED": ""})
    os.close(writer)
    assert process.wait(PATIENCE) == status


def test_a_batch_that_may_be_stored_is_not_sent_again(monkeypatch):
    batches = []

    def send_many(many):
        batches.append(many)
        raise simpleio.StoreError("no answer")

    monkeypatch.setattr(bodies, "_read", lambda: [[(1, "a"), (2, "b")]])
    with pytest.raises(simpleio.StoreError, match="line 1: no answer"):
        list(bodies.send_all(argparse.Namespace(body=None, file=None, json=False), send_many))
    assert batches == [["a", "b"]]


def test_push_from_a_terminal_to_a_new_file(start):
    terminal, end = pty.openpty()
    os.write(terminal, b"hi\n\x04")
    process = start("push", "sqlite:///typo.db", "alice", stdin=end)
    assert re.search(
        r"(?s)typo.db does not exist.*Ctrl-D.*stored 1", process.communicate(timeout=PATIENCE)[1]
    )
    os.close(terminal), os.close(end)


def test_push_finds_a_file_whose_url_has_an_option(run):
    first, second = (run("push", "sqlite:///app.db?sync=off", "alice", "hi") for _ in range(2))
    assert "app.db does not exist" in first[2] and second == (0, [], "simpleio: stored 1 message(s)\n")


def test_a_progress_bar_on_a_terminal(start, running, got):
    terminal, end = pty.openpty()
    fcntl.ioctl(end, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    process = start("send", running.url, stderr=end)
    assert process.communicate("a\nb\n", PATIENCE)[0] == '"a"\n"b"\n'
    assert b"messages" in os.read(terminal, 4096)
    os.close(terminal), os.close(end)


def test_the_ready_server_with_push_and_listen(start, run, programs):
    (programs.folder / "tokens.json").write_bytes(b'\xef\xbb\xbf{\r\n"t0ken": "alice"}\r\n')
    server = start("serve", "--port", 0, "--tokens", "tokens.json")
    url, token = address(server), {"SIMPLEIO_TOKEN": "t0ken\r\n"}
    assert run("send", url, "up", "--event", "e", env=token) == (0, [], "")
    assert {"user": "alice", "event": "e", "body": "up"}.items() <= json.loads(
        server.stdout.readline()
    ).items()
    status, _, err = run("send", url, "up", env={"SIMPLEIO_TOKEN": "wr0ng"})
    assert status == 1 and "401" in err and "wr0ng" not in err
    assert run("push", "sqlite:///simpleio.db", "alice", "--json", input=b"1\n2\n3\n")[0] == 0
    for expected in ([1, 2], [3]):
        status, messages, _ = run("listen", url, "--count", len(expected), env=token)
        assert (status, [message["body"] for message in messages]) == (0, expected)
    assert stopped(server) == (0, "")


@pytest.mark.slow
def test_listen_confirms_only_what_it_has_written(start, running, server, new_client):
    process = start("listen", running.url, "--client-id", "c")
    server.send("c", "written").result(PATIENCE)
    assert json.loads(process.stdout.readline())["body"] == "written"
    process.stdout.close()
    server.send("c", "kept")
    assert process.wait(PATIENCE) == 141 and process.stderr.read() == "simpleio: connected\n"
    assert new_client(running.url, client_id="c").connect().receive(PATIENCE).body == "kept"


def test_serve_confirms_only_what_it_has_written(start, new_client):
    first = start("serve", "--port", port := free_port())
    client = new_client(address(first)).connect()
    first.stdout.close()
    delivery = client.send("kept")
    assert first.wait(PATIENCE) == 141 and first.stderr.read() == "" and not delivery.done()
    assert json.loads(start("serve", "--port", port).stdout.readline())["body"] == "kept"


def test_relay(start, running, server, got, patient):
    relay = start("relay", running.url, "--listen", "127.0.0.1:0", "--client-id", "c", "--outbox", "out.db")
    target = ("127.0.0.1", int(address(relay).split(":")[1]))
    waiting = server.send("c", {"a": 1}, "news")
    fire_and_forget(target, "one\ntwo")
    assert one_shot_command(target, "three") == "three" and got == ["one\ntwo", "three"]
    with pytest.raises(simpleio.RemoteError, match="not\nthat"):
        one_shot_command(target, "no")
    assert not waiting.done()
    with app_connect(target, "") as sse:
        assert sse.receive(PATIENCE).type == "replySuccess"
        assert fields(sse.receive(PATIENCE)) == ("news", '{"a":1}', waiting.id)
        waiting.result(PATIENCE)
        for id, text in enumerate(["up", "no"]):
            sse.send_event(text, id=str(id))
        assert [fields(sse.receive(PATIENCE)) for _ in range(2)] == [
            ("replySuccess", "up", "0"),
            ("replyError", "not\nthat", "1"),
        ]
    assert stopped(relay, signal.SIGINT)[0] == 0


def fields(event):
    return event.type, event.data, event.last_event_id


def test_a_relay_that_is_offline(programs, running, got, new_link, patient):
    link = new_link(running.url)
    link.refuse()
    relay = programs.python(AWAITING_GREETINGS, "relay", link.url, "--listen", 0, "--json", "--timeout", 0.2)
    port = eventually(lambda: re.search(r"listening at 127\.0\.0\.1:(\d+)", relay.stderr.readline()))[1]
    target = ("127.0.0.1", int(port))
    fire_and_forget(target, "[1]")
    for call, text, cause in [(fire_and_forget, "{oops", "malformed"), (one_shot_command, "2", "withdrawn")]:
        with pytest.raises(simpleio.RemoteError, match=cause):
            call(target, text)
    link.restore()
    assert stopped(relay)[0] == 0 and got == [[1]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "COMMAND"),
        ("send localhost:8000 hi", "http://"),
        ("send http://127.0.0.1:1 hi --timeout nan", "--timeout"),
        ("send http://127.0.0.1:1 hi --outbox no/such.db", "such.db"),
        ("serve --host 0.0.0.0", "--tokens"),
        ("serve --tokens missing.json", "missing.json"),
        ("serve missing:server", "missing"),
        ("serve os:path", "not a simpleio.Server"),
        ("push memory:// alice hi", "sqlite"),
        ("serve --host a..b", "--host a..b"),
        ("relay http://127.0.0.1:1 --listen 0.0.0.0:0", "loopback"),
        ("relay http://127.0.0.1:1 --listen http://127.0.0.1:0", "not a URL"),
        ("relay http://127.0.0.1:1 --listen no/such.sock", "no/such.sock"),
    ],
)
def test_a_mistake_takes_one_line(run, arguments, cause):
    status, out, err = run(*arguments.split())
    assert (status, out, err.count("\n")) == (2, [], 1) and cause in err

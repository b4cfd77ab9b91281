"""What a forked child lets go of, and life under uWSGI, which forks without Python's hooks."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from support import PATIENCE, Seen, eventually, free_port

import simpleio
from simpleio.wrangler import ClientWrangler, app_connect

PRELUDE = """
import multiprocessing, os, sys, time, warnings
import simpleio, simpleio.wrangler
warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
def linger():
    print("forked")
    time.sleep(60)
def start_child(*_, **__):
    multiprocessing.get_context("fork").Process(target=linger).start()
"""


def kill_the_parent_only(process):
    assert process.stdout.readline() == "forked\n"
    process.kill()
    process.wait()


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_a_handlers_child_keeps_neither_the_wranglers_address_nor_its_clients(programs, stack, kind):
    address = ("127.0.0.1", free_port()) if kind == "tcp" else str(programs.folder / "socket")
    code = f"""
wrangler = simpleio.wrangler.ClientWrangler()
wrangler.signals.app_connect.connect(start_child)
wrangler.listen({address!r})
print()
time.sleep(60)
"""
    process = programs.python(PRELUDE + code)
    process.stdout.readline()
    sse = stack.enter_context(app_connect(address, "app"))
    kill_the_parent_only(process)
    with pytest.raises(simpleio.Closed):
        sse.receive(PATIENCE)
    assert stack.enter_context(ClientWrangler()).listen(address).address == address


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_an_apps_child_does_not_keep_its_stream_to_the_wrangler(programs, stack, kind):
    wrangler, left = stack.enter_context(ClientWrangler()), Seen()
    wrangler.signals.app_connect.connect(lambda _, sse, **__: sse.send_event("welcome"))
    wrangler.signals.disconnect.connect(lambda _, sse: left.add(sse))
    address = wrangler.listen(("127.0.0.1", 0) if kind == "tcp" else programs.folder / "socket").address
    code = f"""
sse = simpleio.wrangler.app_connect({address!r}, "app")
sse.receive(20)
start_child()
time.sleep(60)
"""
    kill_the_parent_only(programs.python(PRELUDE + code))
    left.wait(1)


@pytest.mark.parametrize("target", ["wrangler", "wrangler.listen(('127.0.0.1', 0)).address"])
def test_a_child_cannot_use_or_end_its_parents_stream_to_the_wrangler(programs, target):
    code = f"""
wrangler = simpleio.wrangler.ClientWrangler()
@wrangler.signals.app_connect.connect
def echo(_, sse, **__):
    sse.signals.event.connect(lambda _, event: sse.send_event(event.data))
sse = simpleio.wrangler.app_connect({target}, "app")
def use():
    try:
        sse.send_event("child")
    except simpleio.Closed:
        print("closed")
    sse.close()
child = multiprocessing.get_context("fork").Process(target=use)
child.start(), child.join()
sse.send_event("parent")
print(sse.receive(20).data)
"""
    assert programs.run(PRELUDE + code) == ("closed\nparent\n", "")


def test_a_handlers_child_keeps_neither_the_servers_port_nor_its_connections(
    programs, stack, serve, new_client
):
    code = """
server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
server.on()(start_child)
print(simpleio.serve(server).port)
time.sleep(60)
"""
    process = programs.python(PRELUDE + code)
    port = int(process.stdout.readline())
    idle = stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
    with new_client(f"http://127.0.0.1:{port}/") as client:
        client.send().result(PATIENCE)
    kill_the_parent_only(process)
    assert idle.recv(1) == b"" and serve(port).port == port


def test_a_clients_child_keeps_neither_its_poll_nor_its_outbox(programs, scripted, new_client):
    code = """
client = simpleio.Client(sys.argv[1], outbox="outbox.db").connect()
client.send("kept")
input()
start_child()
time.sleep(60)
"""
    process = programs.python(PRELUDE + code, scripted.url)
    held = scripted.next()
    print(file=process.stdin, flush=True)
    kill_the_parent_only(process)
    eventually(lambda: held.abandoned)
    assert new_client(scripted.url, outbox=programs.folder / "outbox.db").stats()["pending"] == 1


def test_a_child_of_the_command_line_dies_of_sigterm_quietly(programs):
    code = """
import simpleio.cli
def run(options):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start(), child.terminate(), child.join()
    print(child.exitcode)
simpleio.cli.demo.add_to = lambda commands: commands.add_parser("fork").set_defaults(run=run)
simpleio.cli.main(["fork"])
"""
    assert programs.run(PRELUDE + code) == ("-15\n", "")


SITE = """
import os, simpleio, uwsgi
client = simpleio.Client(os.environ["URL"])
{at_import}
def application(environ, start_response):
    client.send(uwsgi.worker_id())
    start_response("200 OK", [])
    return [b""]
"""


@pytest.fixture
def uwsgi(programs, running):
    program = shutil.which("uwsgi") or shutil.which("uwsgi", path=Path(sys.executable).parent)
    if program is None:
        pytest.skip("uwsgi is not installed")

    def uwsgi(at_import, *options):
        """The process has a ``url``, and ``said()`` gives its log."""
        port, log = free_port(), programs.folder / "uwsgi.log"
        site = programs.write("site_.py", SITE.format(at_import=at_import))
        command = [program, f"--http-socket=127.0.0.1:{port}", f"--home={sys.prefix}", f"--wsgi-file={site}"]
        with log.open("w") as output:
            process = programs.start(
                *command, "--need-app", *options, env={"URL": running.url}, stdout=output, stderr=output
            )
        process.said, process.program = log.read_text, program
        return programs.serving(process, port)

    return uwsgi


@pytest.mark.parametrize(
    ("at_import", "options"),
    [
        ("client.connect()", "--master"),
        ("client.connect()", ""),
        ("client.connect().wait_connected(20)", "--master --lazy-apps"),
        ("client.connect().wait_connected(20)", "--master --py-call-uwsgi-fork-hooks"),
    ],
)
def test_every_uwsgi_worker_sends_with_a_client_that_connects_at_import(uwsgi, got, at_import, options):
    site = uwsgi(at_import, "--enable-threads", "--processes=3", *options.split())
    answers = []

    def all_have_sent():
        answers.append(requests.get(site.url, timeout=PATIENCE).status_code)
        return set(got) == {1, 2, 3}

    eventually(all_have_sent)
    assert len(got.wait(len(answers))) == len(answers) and set(answers) == {200}
    assert "give uWSGI" not in site.said() and "Traceback" not in site.said()


@pytest.mark.parametrize(
    "at_import",
    [
        "client.connect().send()",
        "client.connect().on()(print)",
        "import simpleio.wrangler; simpleio.wrangler.ClientWrangler().listen(('127.0.0.1', 0))",
    ],
    ids=["send", "handler", "wrangler"],
)
def test_threads_in_uwsgis_master_name_options_that_exist(uwsgi, at_import):
    site = uwsgi(at_import, "--enable-threads", "--master")
    [line] = eventually(lambda: [line for line in site.said().splitlines() if "give uWSGI" in line])
    known = subprocess.run([site.program, "--help"], capture_output=True, text=True, check=False).stdout
    named = {word for word in line.split() if word.startswith("--")}
    assert len(named) == 2 and named <= set(known.split())


def test_uwsgi_with_threads_off_names_the_option(uwsgi):
    """Recent releases cannot turn them off, so there the site reports what an older one does."""
    site = uwsgi("if uwsgi.version_info >= (2, 0, 27): uwsgi.has_threads = 0\nclient.connect()")
    assert requests.get(site.url, timeout=PATIENCE).ok
    assert site.said().count("give it --enable-threads") == 1


def test_what_is_queued_goes_out_when_uwsgi_stops(uwsgi, got):
    slow = "client = simpleio.Client(os.environ['URL'], multiplex=simpleio.Multiplexer(60)).connect()"
    stats = free_port()
    site = uwsgi(slow, "--enable-threads", "--master", "--die-on-term", f"--stats=127.0.0.1:{stats}")
    assert requests.get(site.url, timeout=PATIENCE).ok

    def status():
        with (
            contextlib.suppress(ConnectionRefusedError),  # the master listens only after it has forked
            socket.create_connection(("127.0.0.1", stats), PATIENCE) as line,
            line.makefile() as answer,
        ):
            return json.load(answer)["workers"][0]["status"]

    eventually(lambda: status() == "idle")  # uWSGI runs no exit functions in a worker that is still busy
    site.terminate()
    site.wait(PATIENCE)
    assert got == [1]

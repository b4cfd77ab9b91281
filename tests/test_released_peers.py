"""Each released client works with this server, and this client with each released server."""

import pytest
from support import PATIENCE, Seen, eventually

import simpleio

pytestmark = pytest.mark.parametrize("released", ["0.1", "0.2"], indirect=True)

COUNT = 1000
FAULTS = {"cut_after": (1, 30_000), "late_copies": 0.3, "seed": 1}
PRELUDE = """
import os, sys, time, simpleio
assert simpleio.__file__.startswith(os.environ["PYTHONPATH"])
"""

RELEASED_CLIENT = """
client = simpleio.Client(sys.argv[1], backoff=simpleio.Backoff(min=0.005, max=0.05), **eval(sys.argv[2]))
got, missed = [], []
client.signals.missed.connect(missed.append)
client.on("down")(lambda message: got.append(message.body) or [message.body])
with client:
    print(client.id)
    replies = []
    for start in range(0, 1000, 50):
        replies += [delivery.result(20) for delivery in client.send_many(range(start, start + 50), "up")]
    refused = client.send(event="refused").exception(20)
    input()
assert got == list(range(1000)) and not missed and str(refused) == "no"
assert replies in ([-n for n in range(1000)], [None] * 1000 if "simpleio" in sys.argv[2] else [])
"""

RELEASED_SERVER = """
server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
got = []
server.on("up")(lambda message: got.append(message.body) or -message.body)
with simpleio.serve(server) as running:
    print(running.url)
    user = input()
    replies = []
    for start in range(0, 1000, 50):
        replies += [each.result(20) for each in server.send_many(user, range(start, start + 50), "down")]
    if user.isdecimal():
        assert replies == [None] * 1000
    else:
        assert replies == [[n] for n in range(1000)]
        unknown = server.send(user, event="unknown")
        if hasattr(server, "mailbox"):  # from 0.2 on, the server keeps it
            while "no handler" not in str(server.mailbox(user).peek()[0].error):
                time.sleep(0.01)
        else:
            assert "no handler" in str(unknown.exception(20))
    print("sent")
    input()
assert got == list(range(1000))
"""

RELEASED_SERVER_WITH_A_BACKLOG = """
server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
server.on()(lambda message: None)
server.send("7", "x" * 500_000)
with simpleio.serve(server) as running:
    print(running.url)
    input()
"""


@pytest.fixture(
    params=[{}, {"overlap": False}, {"protocol": "simpleio"}], ids=["overlap", "alone", "simpleio"]
)
def any_mode(request):
    """Release 0.1 knows nothing of streams, so there is no mode that turns them off."""
    return request.param


def finish(process):
    _, err = process.communicate("\n", timeout=3 * PATIENCE)
    assert process.returncode == 0, err


def test_the_released_client_with_this_server(released, programs, running, server, new_link, any_mode):
    got, link = [], new_link(running.url, **FAULTS)
    server.on("up")(lambda message: got.append(message.body) or -message.body)

    @server.on("refused")
    def refuse(message):
        raise simpleio.Reject("no")

    process = programs.python(PRELUDE + RELEASED_CLIENT, link.url, repr(any_mode), env=released)
    user, replies = process.stdout.readline().strip(), []
    for start in range(0, COUNT, 50):
        replies += [
            each.result(PATIENCE) for each in server.send_many(user, range(start, start + 50), "down")
        ]
    finish(process)
    assert got == list(range(COUNT)) and link.cuts
    assert replies == [None if user.isdecimal() else [n] for n in range(COUNT)]


def test_this_client_with_the_released_server(released, programs, new_link, new_client, any_mode):
    process = programs.python(PRELUDE + RELEASED_SERVER, env=released)
    link, got = new_link(process.stdout.readline().strip(), **FAULTS), Seen()
    client = new_client(link.url, **any_mode)
    client.on("down")(lambda message: got.body(message) or [message.body])
    print(client.connect().id, file=process.stdin, flush=True)
    replies = []
    for start in range(0, COUNT, 50):
        replies += [each.result(PATIENCE) for each in client.send_many(range(start, start + 50), "up")]
    assert process.stdout.readline() == "sent\n", process.stderr.read()
    finish(process)
    assert got.wait(COUNT) == list(range(COUNT)) and link.cuts
    assert replies == [None if "protocol" in any_mode else -n for n in range(COUNT)]


def test_a_released_servers_backlog_holds_up_no_send(released, programs, new_link, new_client, any_mode):
    process = programs.python(PRELUDE + RELEASED_SERVER_WITH_A_BACKLOG, env=released)
    link = new_link(process.stdout.readline().strip(), cut_after=(100_000, 200_000), seed=1)
    client = new_client(link.url, client_id=7 if "protocol" in any_mode else "7", **any_mode)
    client.on()(lambda message: None)
    client.connect()
    eventually(lambda: link.cuts)
    assert client.send(1).exception(PATIENCE) is None and client.stats()["received"] == 0
    finish(process)

"""What someone at a prompt is told."""

import contextlib

import pytest
from support import PATIENCE

import simpleio

WAITS = {
    "result": lambda client, timeout: client.send().result(timeout),
    "flush": lambda client, timeout: (client.send(), client.flush(timeout)),
    "receive": simpleio.Client.receive,
    "wait_connected": simpleio.Client.wait_connected,
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_on_a_client_that_was_never_connected_logs_one_hint(running, new_client, caplog, wait):
    def hints_after(client, timeout):
        with contextlib.suppress(TimeoutError):
            WAITS[wait](client, timeout)
        return caplog.text.count("call client.connect()")

    paused = new_client(running.url).connect()
    paused.wait_connected(PATIENCE)
    paused.disconnect()
    assert hints_after(paused, 0.01) == 0
    client = new_client(running.url)
    assert [hints_after(client, timeout) for timeout in (0, 0.01, 0.01)] == [0, 1, 1]


def test_reprs_give_the_state_and_no_secret(running, server, new_client, tmp_path):
    client = new_client(running.url, outbox=tmp_path / "outbox.db")
    assert repr(client.outbox) == f"<Outbox {tmp_path.resolve() / 'outbox.db'}>"
    assert repr(server.mailbox(client.id)) == f"<Mailbox of {client.id[:4]}...>"
    assert repr(simpleio.Multiplexer(0.5)) == "<Multiplexer duration=0.5>"
    assert (repr(server), repr(running)) == (
        "<Server on memory://, open>",
        f"<Running {running.url}, listening>",
    )
    running.close()
    assert (repr(server), repr(running)) == (
        "<Server on memory://, closed>",
        f"<Running {running.url}, stopped>",
    )


def test_a_servers_repr_has_no_password():
    pytest.importorskip("redis")
    server = simpleio.Server("redis://:password@127.0.0.1:1", authenticate=simpleio.server.anonymous)
    assert repr(server) == "<Server on redis://, open>"

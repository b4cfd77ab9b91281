"""A thread of ours that meets an unexpected exception says so, and its work goes on."""

import logging

import pytest
from support import PATIENCE, Seen, eventually, watch

import simpleio
from simpleio.client.mailbox.sender import Sender
from simpleio.wrangler import ClientWrangler, one_shot_command


def fail_once(monkeypatch, kind, name):
    """Plant a bug: the method does its work, and then raises the first time that it has a result."""
    original, armed = getattr(kind, name), [True]

    def method(*arguments, **options):
        result = original(*arguments, **options)
        if result and armed and armed.pop():
            raise ZeroDivisionError("planted")
        return result

    monkeypatch.setattr(kind, name, method)


def test_a_clients_multiplexer_refuses_additions(running, server, new_client):
    server.on()(lambda message: message.body)
    multiplex = simpleio.Multiplexer()
    client = new_client(running.url, multiplex=multiplex).connect()
    with pytest.raises(TypeError, match=r"client\.send"):
        multiplex.add("hello")
    assert client.send("hello").result(PATIENCE) == "hello"


def test_a_fault_while_a_batch_is_taken(running, server, new_client, monkeypatch, caplog, any_mode):
    got = Seen()
    server.on()(got.body)
    client = new_client(running.url, **any_mode)
    changes, errors = watch(client, "connected", "disconnected"), watch(client, "error")
    client.connect().wait_connected(PATIENCE)
    fail_once(monkeypatch, Sender, "take")
    client.send_many(range(10))
    assert client.flush(PATIENCE) and got == list(range(10))
    assert changes.wait(3) == ["connected", "disconnected", "connected"]
    assert isinstance(errors[0].__cause__, ZeroDivisionError)
    assert "failed unexpectedly" in caplog.text and "planted" in caplog.text


def test_a_fault_while_an_answer_is_read_fails_its_delivery(running, server, new_client, monkeypatch):
    server.on()(lambda message: message.body)
    client = new_client(running.url).connect()
    fail_once(monkeypatch, Sender, "confirm")
    with pytest.raises(simpleio.Error, match="failed unexpectedly"):
        client.send(1).result(PATIENCE)
    assert client.send(2).result(PATIENCE) == 2


def test_a_fault_that_stays_is_not_shown_as_connected(running, new_client, monkeypatch):
    client = new_client(running.url).connect()
    client.wait_connected(PATIENCE)
    errors = watch(client, "error")
    monkeypatch.setattr("simpleio.client.mailbox.protocol.ClientProtocol.begin", lambda *_: 1 / 0)
    delivery = client.send(1)
    errors.wait(2)
    assert not client.connected and "failed unexpectedly" in repr(client)
    assert client.close(0) == [delivery]


def test_a_logging_handler_that_raises_ends_no_thread(running, server, new_client, stack, capsys):
    class Broken(logging.Handler):
        def emit(self, record):
            raise OSError("the log is full")

    logging.getLogger("simpleio").addHandler(handler := Broken())
    stack.callback(logging.getLogger("simpleio").removeHandler, handler)
    server.on()(lambda message: None)
    client, seen = new_client(running.url).connect(), Seen()
    client.send(1, callback=lambda delivery: 1 / 0)
    later = client.send(2, callback=seen.add)
    assert seen.wait(1) == [later]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_wrangler_outlives_a_fault_with_one_client(monkeypatch, caplog):
    with ClientWrangler() as wrangler:
        wrangler.signals.one_shot_command.connect(lambda _, lines, send_success, **__: send_success(lines))
        address = wrangler.listen(("127.0.0.1", 0)).address
        with monkeypatch.context() as patch:
            patch.setattr("simpleio.wrangler.wrangler.AppConnection", lambda *_: 1 / 0)
            with pytest.raises(simpleio.TransportError):
                one_shot_command(address, "first", PATIENCE)
        assert one_shot_command(address, "second", PATIENCE) == "second"
    eventually(lambda: "could not take a client in" in caplog.text)

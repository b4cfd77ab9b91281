"""What becomes of clients while they are away: what they are told, and what is kept for them."""

import pytest
from support import eventually
from test_mailboxes import Device

import simpleio

on_memory_and_sqlite = pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)


@pytest.fixture
def running(serve):
    return serve(authenticate=lambda request: "alice", offline_after=0.5)


@on_memory_and_sqlite
def test_a_loss_that_was_told_before_it_left_does_not_stand_for_later_ones(running, server):
    phone, mailbox = Device(running.url, "phone"), server.mailbox("alice")
    in_hand, _, told = server.send_many("alice", ["in hand", "kept", "told"])
    mailbox.drop(told.id)
    assert (phone.fetch(window=1), phone.missed) == (["in hand"], True)
    eventually(lambda: not server.online())
    server.check()  # which does a step of the sweep
    mailbox.drop(in_hand.id)
    mailbox.drop(server.send("alice", "lost while it was away").id)
    assert (phone.fetch(), phone.missed) == (["kept"], True)


@on_memory_and_sqlite
def test_a_loss_behind_its_cursor_does_not_stand_for_later_ones(running, server):
    phone, mailbox = Device(running.url, "phone"), server.mailbox("alice")
    first = server.send_many("alice", ["first", "second"])[0]
    assert phone.fetch() == ["first", "second"]
    phone.bye()
    mailbox.drop(first.id)
    mailbox.drop(server.send("alice", "lost while it was away").id)
    phone.fields["session"] = None
    assert phone.post(window=0).get("missed")


@on_memory_and_sqlite
def test_an_anonymous_user_whose_client_is_forgotten_leaves_their_channels(serve):
    running = serve(authenticate=simpleio.server.anonymous)
    Device(running.url, "visitor")
    running.server.join("visitor", "lobby")
    running.server.forget("visitor", "visitor")
    running.server.publish("lobby", "hello")
    assert (running.server.members("lobby"), running.server.users()) == ([], [])

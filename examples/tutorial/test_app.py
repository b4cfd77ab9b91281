"""Tests of the tutorial's site. Run ``pytest test_app.py`` in this folder."""

import pytest
from app import server
from freezegun import freeze_time

import simpleio


@pytest.fixture
def alice():
    with simpleio.testing.pair(server, user="alice") as (_, client):
        yield client
    for user in server.users():
        server.mailbox(user).drop()


def test_a_shout_waits_for_the_agent(alice):
    assert alice.send("hi", event="shout").result(timeout=10) == "queued"
    assert [message.body for message in server.mailbox("agent").peek()] == ["hi"]


def test_with_a_frozen_clock(alice):
    with freeze_time("2020-01-01", ignore=["simpleio"]):
        alice.send("HI", event="done").result(timeout=10)
        assert alice.receive(timeout=10).body == "HI"

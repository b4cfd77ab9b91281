"""Tests of the tutorial's site. Run these in this folder::

    pip install "../..[cli]" flask freezegun pytest
    pytest test_app.py

They use a store in memory, and leave the site's own alone.
"""

import os

import pytest
from freezegun import freeze_time

import simpleio

os.environ["STORE"] = "memory://"  # before the site is imported
from app import server


@pytest.fixture(autouse=True)
def empty_store():
    simpleio.testing.clear(server)


def test_a_shout_waits_for_the_agent():
    assert simpleio.testing.call(server, "alice", "hi", event="shout") == "queued"
    assert [message.body for message in server.mailbox("agent").peek()] == ["hi"]


def test_a_client_hears_the_news_with_a_frozen_clock():
    frozen = freeze_time("2020-01-01", ignore=["simpleio"])
    with simpleio.testing.pair(server, user="alice") as (_, alice), frozen:
        alice.send("HI", event="done").result(timeout=10)
        assert alice.receive(timeout=10).body == "HI"

"""What a topic keeps, and what a reader gets from a position, on every store."""

import contextlib
import sqlite3
import time
from functools import partial
from types import SimpleNamespace
from urllib.parse import quote

import psycopg
import pytest
from peers import Peer, Reader, by_header
from sqlalchemy import create_engine
from sqlalchemy.orm import Session
from support import on_every_store

import simpleio
from simpleio.server import stores
from simpleio.server.log.records import RESERVED, Sent
from simpleio.server.rules import Rules
from simpleio.server.topics import trail
from simpleio.server.topics.topic import MAX_KEYS, Topic, key_of
from simpleio.server.transactor import Transactor

on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
on_our_clock = pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)


@pytest.fixture
def new_site(new_server):
    def new_site(**options):
        server = new_server(authenticate=by_header, **options)
        server.may_subscribe(lambda user, topic: True)
        return server

    return new_site


@pytest.fixture
def site(new_site):
    return new_site()


@pytest.fixture
def skip(monkeypatch):
    return lambda seconds: monkeypatch.setattr(time, "time", lambda now=time.time: now() + seconds)


@pytest.fixture
def back_up(tmp_path, stack):
    """Of the SQLite store. It returns the function that restores."""

    def back_up():
        live, copy = [
            stack.enter_context(contextlib.closing(sqlite3.connect(path)))
            for path in (tmp_path / "store.db", ":memory:")
        ]
        live.backup(copy)
        return lambda: copy.backup(live)

    return back_up


@on_every_store
def test_a_start_has_every_key_and_the_latest_history_in_the_topics_order(site):
    topic = site.topic("t")
    for body, key in [("a1", "a"), (1, None), ("b1", "b"), (2, None), ("a2", "a"), (3, None), ("c", "c")]:
        topic.publish(body, key=key)
    assert Reader(site).read() == ["b1", "a2", "c"]
    assert Reader(site, history=2).read() == ["b1", 2, "a2", 3, "c"]
    assert Reader(site, history=99).read() == [1, "b1", 2, "a2", 3, "c"]
    assert [(each.body, each.key, each.topic) for each in topic.history(2)] == [
        (3, None, "t"),
        ("c", "c", "t"),
    ]
    assert topic.history(1)[0].position == topic.position() == quote(topic.position(), safe="")


@on_every_store
def test_nothing_falls_between_a_position_and_the_first_request(site):
    topic = site.topic("t")
    reader = Reader(site, since=topic.position(), history=5)
    assert site.topics() == ["t"] and site.users() == []
    topic.publish_many([1, 2], "event", headers={"h": "v"})
    assert reader.read() == [1, 2] and reader.read() == []
    assert site.online() == site.users() == []


@on_every_store
def test_a_key_is_replaced_ended_and_expires_without_missed(site):
    topic, reader = site.topic("t", keep=1), Reader(site)
    topic.publish("first", key="ü\0")
    assert reader.read() == ["first"] and "ttl" not in reader.messages[0]
    for number in range(5):
        topic.publish(number, key="ü\0")
    topic.publish("typing", key="ann", ttl=0.01)
    time.sleep(0.02)
    assert reader.read() == [4]
    topic.publish(None, key="ü\0")
    assert reader.read() == [None] and reader.messages[0]["key"] == "ü\0"
    assert Reader(site).read() == []


@on_every_store
@pytest.mark.parametrize("loss", ["trimmed", "too large", "expired", "dropped"])
def test_a_loss_is_missed_once_and_starts_the_reader_afresh(new_site, loss):
    site = new_site(max_mailbox_bytes=3000)
    topic, reader = site.topic("t", keep=2 if loss == "trimmed" else 100), Reader(site, history=1)
    assert reader.read() == []
    topic.publish("x" * 2000 * (loss == "too large"), ttl=0.01 if loss == "expired" else None)
    if loss == "dropped":
        assert topic.drop() == 1 and site.topics() == ["t"]
    topic.publish("state", key="k"), topic.publish_many(["y" * 500, "last"])
    time.sleep(0.02)
    assert reader.read() == ["missed", "state", "last"] and reader.read() == []


@on_every_store
def test_a_start_that_is_cut_goes_on_where_it_was(site):
    topic = site.topic("t")
    for body, key in [("a", "a"), ("old", None), ("b", "b"), ("recent", None), ("c", "c")]:
        topic.publish(body, key=key)
    reader = Reader(site, history=1)
    assert reader.read() == ["a", "b", "recent", "c"]
    topic.publish(None, key="a")
    for at, message in enumerate(reader.messages):
        assert Reader(site, since=message["position"]).read() == ["b", "recent", "c", None][at:]
    ids = {each.get("id", each["position"]) for each in reader.messages}
    assert ids - {each.id for each in topic.history()} == {reader.messages[0]["id"]}


def test_a_long_backlog_comes_in_bounded_steps(new_site):
    site = new_site(max_message_size=1000, max_request_size=20_000)
    site.topic("t").publish_many(range(100))
    reader = Reader(site, history=90)
    steps = list(iter(reader.read, []))
    assert len(steps) > 3 and [body for step in steps for body in step] == list(range(10, 100))


@on_sqlite
@pytest.mark.parametrize("since_the_restore", [0, 1, 2, 100])
def test_a_restore_is_missed_however_late_the_return(site, back_up, skip, since_the_restore):
    topic, behind, ahead = site.topic("t"), Reader(site), Reader(site)
    topic.publish("kept", key="a")
    assert behind.read() == ["kept"]
    restore = back_up()
    topic.publish("undone", key="b")
    assert ahead.read() == ["kept", "undone"]
    restore()
    for number in range(since_the_restore):  # the undone message's number is given out, and replaced
        topic.publish(number, key="c"), skip(600)
    latest = [since_the_restore - 1] * bool(since_the_restore)
    assert (behind.read(), ahead.read()) == (latest, ["missed", "kept", *latest])


@on_sqlite
@pytest.mark.parametrize("cut", ["after its start", "in its start"])
def test_a_restore_that_brings_back_a_value_that_was_passed_over_is_missed(site, back_up, cut):
    topic, reader = site.topic("t"), Reader(site)
    topic.publish("a", key="a"), topic.publish("b", key="b")
    assert reader.read() == ["a", "b"]
    topic.publish("old", key="k"), topic.publish("c", key="c"), topic.publish("d", key="d")
    if cut == "in its start":
        (reader := Reader(site)).read()
        reader.wanted["since"] = reader.messages[1]["position"]
    restore = back_up()
    topic.publish("new", key="k")
    assert reader.read() == ["c", "d", "new"]
    after_c = reader.messages[0]
    assert after_c["id"] == topic.history(3)[0].id
    assert Reader(site, since=after_c["position"]).read() == ["d", "new"]
    restore()
    assert Reader(site, since=after_c["position"]).read() == ["missed", "a", "b", "old", "c", "d"]


@on_every_store
def test_a_return_is_missed_only_once_its_last_message_has_gone_and_so_has_its_stamp(site):
    topic, stays, goes = site.topic("t", keep=1), Reader(site), Reader(site)
    topic.publish("stays", key="a")
    assert stays.read() == ["stays"]
    topic.publish("replaced", key="b")
    assert goes.read() == ["stays", "replaced"]
    since = goes.wanted["since"]
    for number in range(2 * trail.BLOCK):
        topic.publish(number, key="b")
    assert goes.read() == [number]

    def skip_numbers(log):  # in place of that many more replacements
        state, count = log.state, trail.BLOCK * trail.BLOCKS
        state.last_block = trail.extended(log.transaction, state.last_block, state.next, count, 1)
        state.next += count

    site._runtime().transact(key_of("t"), skip_numbers)
    assert (stays.read(), Reader(site, since=since).read()) == ([number], ["missed", "stays", number])


@on_sqlite
def test_a_topic_that_has_gone_leaves_no_trail(site, skip, tmp_path):
    site.topic("t").publish_many(range(3 * trail.BLOCK + 1))
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as file:
        assert file.execute("SELECT count(*) FROM notes").fetchone() == (3,)
        for _ in range(2):
            skip(8 * 86_400), site.check()
        assert site.topics() == [] and file.execute("SELECT count(*) FROM notes").fetchone() == (0,)


def test_a_reader_that_follows_lone_messages_does_not_read_the_last_one_again(tmp_path, stack):
    listener = SimpleNamespace(origin="test", announced=lambda _: None, is_waiting=lambda: False)
    stack.callback((store := stores.opener(f"sqlite:///{tmp_path}/lone.db")(listener)).close)
    transact = partial(Transactor(store, Rules(), "test").transact, key_of("t"))
    publish = Sent("token", "", [b"1"], None, 60, keep=10).offer_to
    transact(publish)
    since = transact(Topic.head)
    transact(publish)

    def read(topic):
        return [item.entry.seq for item in topic.read_on(since, 1000).items], list(topic.transaction.stored)

    assert transact(read) == ([2], [2])


def test_keys_are_limited_in_number_and_size(new_site):
    topic = new_site().topic("t")
    topic.publish(key="brief", body=1, ttl=0.01)
    time.sleep(0.02)
    for number in range(MAX_KEYS):
        topic.publish(1, key=str(number))
    with pytest.raises(simpleio.QueueFull, match="10,000 keys"):
        topic.publish(1, key="one more")
    (
        topic.publish(2, key="0"),
        topic.publish("no key"),
        topic.publish(None, key="1"),
        topic.publish(1, key="new"),
    )

    topic = new_site(max_mailbox_bytes=2000).topic("t")
    topic.publish("x" * 1500, key="a")
    for key in ("b", None):
        with pytest.raises(simpleio.QueueFull, match="max_mailbox_bytes"):
            topic.publish("x" * 500, key=key)
    topic.publish(None, key="a"), topic.publish("x" * 500)


@pytest.mark.parametrize(
    "call",
    [
        lambda site: site.topic(""),
        lambda site: site.topic("x" * 257),
        lambda site: site.topic("t", keep=0),
        lambda site: site.topic("t").publish(key=""),
        lambda site: site.topic("t").publish(event="simpleio:missed"),
        lambda site: site.topic("t").publish(event="a\nid: 1"),
        lambda site: site.topic("t").history(0),
    ],
)
def test_a_bad_argument_is_a_value_error(site, call):
    with pytest.raises(ValueError):
        call(site)


@on_every_store
def test_users_channels_and_topics_have_names_of_their_own(site, new_server):
    forged = f"{RESERVED}topic t"
    site.topic("t").publish("for subscribers", key="k")
    assert "must not begin" in Peer(new_server(), id=forged).greeting["error"]
    assert "must not begin" in Peer(site, user=forged).greeting["error"]
    with pytest.raises(ValueError, match="must not begin"):
        site.send(forged)
    site.join("t", "t"), site.publish("t", "for members")
    assert Peer(site, user="t").drain() == ["for members"]
    assert Reader(site, history=9).read() == ["for subscribers"]


@on_our_clock
def test_a_record_lasts_an_hour_unused_and_a_week_past_its_last_message(site, skip):
    def topics_after(seconds):
        skip(seconds), site.check()
        return site.topics()

    site.topic("unused").position(), site.topic("plain").publish(1), site.topic("keyed").publish(1, key="k")
    assert site.topic("only looked at").history() == []
    assert topics_after(3500) == ["keyed", "plain", "unused"]
    assert topics_after(400) == topics_after(2 * 86_400) == topics_after(6 * 86_400) == ["keyed", "plain"]
    assert topics_after(2 * 86_400) == topics_after(365 * 86_400) == ["keyed"]
    assert Reader(site, "keyed").read() == [1]


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_publish_in_a_postgres_transaction(site, postgres_server):
    topic, reader = site.topic("t"), Reader(site, history=9)
    with psycopg.connect(postgres_server.url) as connection:
        topic.publish("rolled back", transaction=connection)
        connection.rollback()
        topic.publish("state", key="k", transaction=connection)
        topic.publish_many([1, 2], transaction=connection)
        assert reader.read() == []
    topic.publish("after the commit")
    assert reader.read() == ["state", 1, 2, "after the commit"]
    with psycopg.connect(postgres_server.url) as connection:
        topic.publish("just committed", key="other", transaction=connection)
        time.sleep(0.3)  # so that the sender looks for the commit only now and then
    assert topic.drop() == 5 and topic.history() == []


def test_a_publish_in_any_other_transaction_may_pass_the_limits(new_site):
    topic = new_site(max_mailbox_bytes=1000).topic("t")
    with Session(create_engine("sqlite://")) as session:
        topic.publish("rolled back", transaction=session)
        session.rollback()
        topic.publish("x" * 2000, key="k", transaction=session)
        assert topic.history() == []
        session.commit()
    assert [each.key for each in topic.history()] == ["k"]

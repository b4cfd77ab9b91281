"""The mailbox handle, `users`, `members` and `check`, on every store."""

import contextlib
import threading

import pytest
from support import PATIENCE, Seen, eventually

import simpleio
from simpleio._system.access import Access
from simpleio.server.log import inspection
from simpleio.server.log.records import Sent
from simpleio.server.mailbox import moves
from simpleio.server.mailbox.records import WAITING
from simpleio.server.visitor import Visitor

every_store = pytest.mark.parametrize("store", ["memory", "sqlite", "redis", "postgres"], indirect=True)


def fail_all(server, user):
    def fail(box):
        moves._fail(box, [(entry, "no") for entry in box.walk([WAITING], 0, 100)])

    server._runtime().transact(user, fail)


@every_store
def test_a_failed_message_is_found_and_retried_until_it_works(running, server, new_client):
    client, got, queue = new_client(running.url, client_id="c"), Seen(), server.mailbox("c")

    @client.on()
    def third_time(message):
        got.add(message)
        if len(got) < 3:
            raise simpleio.Reject("out of paper")

    body = {"page": "x" * 5000}  # which a durable store keeps apart
    delivery = server.send("c", body, "print", client="c")
    status = queue.status()
    assert (status.waiting, status.failed, status.clients) == (1, 0, ()) and status.oldest >= 0
    assert [(each.id, each.body) for each in queue.peek()] == [(delivery.id, body)]
    assert queue.retry(delivery.id) == 0
    client.connect()
    assert delivery.exception(PATIENCE)
    [failure] = queue.failed()
    assert (failure.id, failure.error, failure.client) == (delivery.id, "out of paper", "c")
    assert [(each.id, each.live) for each in queue.status().clients] == [("c", True)]
    assert "'c'" not in repr(queue.status()) + repr(failure)
    assert queue.retry(failure.id) == 1 and queue.retry(failure.id) == 0
    eventually(queue.failed)
    assert queue.retry() == 1
    assert len({each.id for each in got.wait(3)}) == 3 and (got[2].event, got[2].body) == ("print", body)
    eventually(lambda: queue.status().size == 0)


@every_store
def test_drop_fails_the_delivery_and_the_client_is_told(running, server, new_client):
    client, missed = new_client(running.url, client_id="c"), threading.Event()
    client.signals.missed.connect(lambda _: missed.set())
    client.on()(lambda message: message.body)
    assert client.connect() and server.send("c", 0).result(PATIENCE) == 0
    client.disconnect()
    first, second = server.send_many("c", [1, 2])
    queue = server.mailbox("c")
    assert [queue.drop(id) for id in ("other.2", "x", "x.9999999999999999", second.id)] == [0, 0, 0, 1]
    assert isinstance(second.exception(PATIENCE), simpleio.Expired) and "operator" in str(second.exception())
    client.connect()
    assert first.result(PATIENCE) == 1 and missed.wait(PATIENCE)


@every_store
def test_a_full_mailbox_is_handled_in_steps_and_keeps_aliases_and_headers(new_server, monkeypatch):
    monkeypatch.setattr(inspection, "OPERATOR_STEP", 3)
    server = new_server(max_mailbox=10, ttl=500)
    queue, bodies = server.mailbox("u"), [b"%d" % n for n in range(10)]
    sent = Sent("token", "gone", bodies, "e", 60, headers={"tenant": "a"}, staged=True)
    server._runtime().transact("u", sent.offer_to)
    assert [each.body for each in queue.peek(7)] == list(range(7))
    fail_all(server, "u")
    ids = [each.id for each in queue.failed()]
    assert ids[0] == "~token.1" and queue.retry(ids[4]) == 1 and queue.drop(ids[5]) == 1
    assert queue.retry() == 8 and queue.failed() == []
    again = queue.peek()
    assert [each.body for each in again] == [4, 0, 1, 2, 3, 6, 7, 8, 9]
    assert all(each.headers == {"tenant": "a"} and each.id not in ids for each in again)
    assert again[0].expires - again[0].time == pytest.approx(500)
    assert queue.drop() == 9 and queue.status().size == 0


@every_store
def test_users_members_and_a_check_that_leaves_nothing(new_server):
    server = new_server(max_mailbox_bytes=1000)
    server.check()
    assert server.mailbox("nobody").status().oldest is None and server.mailbox("nobody").drop() == 0
    assert server._runtime().store.count() == 0
    for user in ("b", 7):
        server.join(user, "room")
    server.publish("room", "hi")
    assert server.users() == server.members("room") == ["7", "b"] and server.members("other") == []


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_check_fails_on_a_store_that_can_be_read_but_is_full(new_server, store):
    import redis

    server = new_server()
    server.check()
    with redis.Redis.from_url(store) as admin:
        admin.config_set("maxmemory", 1)
    assert server.users() == []
    with pytest.raises(simpleio.StoreError):
        server.check()


@pytest.mark.parametrize("store", ["sqlite", "redis", "postgres"], indirect=True)
def test_a_visitor_creates_no_store_and_sees_one_that_exists(new_server, store):
    def look(access):
        with contextlib.closing(Visitor(store, access)) as visitor:
            return [(user, status.waiting) for user, status in visitor.statuses()]

    for access in (Access.CHANGE, Access.LOOK, Access.LOOK):
        with pytest.raises(simpleio.StoreError, match=r"no simpleio store|No such file"):
            look(access)
    new_server().send_many("u", [1, 2])
    assert look(Access.LOOK) == [("u", 2)]


def test_bad_arguments(new_server):
    queue = new_server().mailbox("u")
    with pytest.raises(ValueError, match="limit"):
        queue.peek(0)
    with pytest.raises(ValueError, match="id"):
        queue.drop("")  # which must not mean everything

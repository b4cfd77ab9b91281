"""Published messages in mailboxes that are full, refuse them, or get many at once."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import redis
from peers import Peer, by_header
from support import eventually, on_every_store

import simpleio


@pytest.fixture
def new_site(new_server):
    def new_site(**options):
        server = new_server(authenticate=by_header, **options)
        server.join("alice", "room")
        return server

    return new_site


@on_every_store
@pytest.mark.parametrize("is_absent", [False, True])
def test_the_oldest_published_messages_make_room(new_site, is_absent):
    site = new_site(max_mailbox=4)
    phone = Peer(site, id="phone")
    if is_absent:
        phone.close()
    site.send("alice", "first")
    assert [site.publish("room", number) for number in range(6)] == [[]] * 6
    site.send("alice", "last")
    phone = Peer(site, id="phone") if is_absent else phone
    assert (phone.drain(), phone.missed) == (["first", 4, 5, "last"], True)
    assert (phone.fetch(), phone.missed) == ([], False)


@on_every_store
def test_a_publish_that_finds_no_room_is_missed(new_site):
    site = new_site(max_mailbox=2)
    phone = Peer(site)
    site.send_many("alice", [1, 2])
    assert (phone.fetch(), phone.missed) == ([1, 2], False)
    assert site.publish("room", "lost") == ["alice"]
    with pytest.raises(simpleio.QueueFull):
        site.send("alice", 3)
    phone.answer()
    assert (phone.fetch(), phone.missed) == ([], True)


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_so_is_one_that_was_made_in_a_transaction(new_site, postgres_server):
    site = new_site(max_mailbox=1)
    phone = Peer(site)
    site.send("alice", 1)
    with psycopg.connect(postgres_server.url) as connection:
        assert site.publish("room", "lost", transaction=connection) == ["alice"]
    eventually(lambda: phone.fetch() is not None and phone.missed)
    assert site.mailbox("alice").status().waiting == 1


@on_every_store
@pytest.mark.parametrize("body", ["small", "large" * 1000])
def test_a_refused_published_message_is_kept_as_failed(new_site, body):
    site = new_site()
    phone, mailbox = Peer(site), site.mailbox("alice")
    site.publish("room", body)
    phone.fetch(), phone.answer(error="no")
    [failed] = mailbox.failed()
    assert (failed.id, failed.body, failed.error) == (phone.held[0]["id"], body, "no")

    laptop = Peer(site)
    assert mailbox.retry() == 1
    assert phone.fetch() == [body]
    phone.answer(error="still no")
    assert laptop.drain() == [body]
    assert [(each.body, each.error) for each in mailbox.failed()] == [(body, "still no")]
    assert mailbox.retry() == 1
    assert (laptop.drain(), phone.drain(), mailbox.status().size) == ([], [body], 0)


@on_every_store
def test_a_new_client_has_not_missed_what_expired_before_it_came(new_site):
    site = new_site()
    old = Peer(site)
    site.publish("room", "brief", ttl=0.3)
    time.sleep(0.35)
    new = Peer(site)
    assert [(peer.fetch(), peer.missed) for peer in (new, old)] == [([], False), ([], True)]


@pytest.mark.parametrize("store", ["redis"], indirect=True)
@pytest.mark.parametrize("processes", [1, 4])
def test_publishes_at_once_cost_what_they_do_in_turn(new_site, store, processes):
    sites = [new_site() for _ in range(processes)]
    for number in range(200):
        sites[0].join(f"user {number}", "room")

    def cost(threads):
        with redis.Redis.from_url(store) as client, ThreadPoolExecutor(threads) as pool:
            before = client.info("stats")["total_net_input_bytes"]
            assert not any(pool.map(lambda n: sites[n % processes].publish("room", n), range(8)))
            return client.info("stats")["total_net_input_bytes"] - before

    assert cost(4) < 1.5 * cost(1)
    assert sites[0].mailbox("user 7").status().waiting == 16

"""Which clients and users the server remembers, for how long, and what it says of their presence."""

import threading
import time

import pytest
from peers import Peer, by_header
from support import PATIENCE, eventually, on_every_store, on_shared_stores, watch

import simpleio
from simpleio.server.mailbox.clients import MAX_ABSENT

on_our_clock = pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)


@pytest.fixture
def site(new_server):
    return new_server(authenticate=by_header)


@pytest.fixture
def skip(monkeypatch):
    """Put the wall clock forward, and have the server tidy up."""

    def skip(seconds, server=None):
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + seconds)
        if server is not None:
            server.check()

    return skip


def known(server, user="alice"):
    return {client.id for client in server.mailbox(user).status().clients}


# Anonymous visitors


@on_shared_stores
def test_a_visitor_never_reads_the_mail_of_a_store_that_has_served_a_login(site, new_server):
    public = new_server()
    squatter = Peer(public, id="1")
    Peer(site, "1").close()
    site.send("1", "secret"), site.send("2", "secret")
    for name in "123":
        assert "users who log in" in Peer(public, id=name).greeting["error"]
    assert not squatter.post().get("messages")
    assert Peer(site, "1").drain() == ["secret"]


@on_shared_stores
def test_a_process_that_only_sends_leaves_an_anonymous_store_open(new_server):
    new_server(authenticate=lambda request: None).send("kiosk", "hello")
    assert Peer(new_server(), id="kiosk").drain() == ["hello"]


@on_every_store
def test_a_forgotten_anonymous_user_leaves_their_channels(new_server):
    server = new_server()
    leaver, stayer = Peer(server), Peer(server)
    for peer in leaver, stayer:
        server.join(peer.id, "room"), server.join(peer.id, "hall")
    server.publish("room", "unread")
    leaver.close()
    assert server.members("room") == server.members("hall") == [stayer.id]


@on_our_clock
def test_an_anonymous_page_keeps_its_channels_over_a_reload_but_not_for_ever(new_server, skip):
    server = new_server()
    page = Peer(server)
    server.join(page.id, "room")
    page.leave_page()
    skip(60, server)
    assert server.members("room") == [page.id]
    skip(3600, server)
    eventually(lambda: server.members("room") == server.users() == [])


# Absent clients


@pytest.mark.slow
@on_our_clock
def test_random_ids_are_forgotten_first_and_live_clients_never(site, skip):
    site.on()(lambda message: None)
    Peer(site, id="printer").close()
    till = Peer(site)
    site.send("alice", "prices")
    assert till.drain() == ["prices"]
    for _ in range(MAX_ABSENT + 5):  # each is killed before it has confirmed its reply
        script = Peer(site)
        script.post({"type": "user", "id": f"{script.fields['stream']}.1"}, poll=False)
    assert len(known(site)) == MAX_ABSENT + 7
    skip(30), till.post(), skip(30, site)
    eventually(lambda: len(known(site)) == MAX_ABSENT + 1)
    assert till.id in known(site)
    printer = Peer(site, id="printer")
    assert (printer.fetch(), printer.missed) == (["prices"], False)


@pytest.mark.slow
def test_a_forgotten_client_with_a_chosen_id_is_told(site):
    tab = Peer(site)
    for number in range(MAX_ABSENT + 1):
        Peer(site, id=f"device {number}").close()
    site.send("alice", 1)
    assert tab.drain() == [1]
    peers = [Peer(site, id=id) for id in ("device 0", "device 1", "newcomer")]
    assert [(peer.fetch(), peer.missed) for peer in peers] == [([], True), ([1], False), ([], False)]


@on_our_clock
def test_a_page_that_leaves_is_online_for_ten_seconds_and_known_for_an_hour(site, skip):
    changes, page = watch(site, "connected", "disconnected"), Peer(site)
    page.leave_page()
    skip(5, site)
    page = Peer(site, client=page.id)
    page.leave_page()
    assert site.online() == ["alice"]
    skip(11, site)
    assert site.online() == [] and len(changes.wait(2)) == 2
    skip(3500, site)
    assert known(site) == {page.fields["client"]}
    skip(100, site)
    eventually(lambda: site.users() == [])


def test_a_page_stays_known_for_as_long_as_it_asks_up_to_seven_days(site, skip):
    page = Peer(site)
    page.post(bye=True, chosen=True, poll=False, away=30 * 86_400)
    skip(6 * 86_400, site)
    assert known(site) == {page.fields["client"]}
    skip(86_401, site)
    eventually(lambda: site.users() == [])


def test_a_page_with_a_chosen_id_stays_online_as_others_do_and_keeps_its_place(site, skip):
    Peer(site, id="desk").post(bye=True, poll=False, away=3600)
    assert site.online() == ["alice"]
    skip(7200, site)
    assert site.online() == [] and [client.id for client in site.mailbox("alice").status().clients] == [
        "desk"
    ]


@on_every_store
@pytest.mark.parametrize("is_known", [True, False], ids=["a displaced run", "a run never heard of"])
def test_a_courier_has_its_messages_run_and_leaves_the_id_to_the_run_that_has_it(site, is_known):
    ran = []
    site.on()(lambda message: ran.append(message.body))
    earlier = Peer(site, id="page", chosen=False).fields["run"]
    page = Peer(site, id="page", chosen=False)
    run = earlier if is_known else "unheard"
    courier = Peer(site, id="page", chosen=False, stream=run, run=run, courier=True)
    for _ in range(2):
        courier.post({"type": "user", "id": f"{run}.1", "body": "left"}, poll=False)
    courier.close()
    site.send("alice", "mail")
    assert site.online() == ["alice"] and page.drain() == ["mail"] and not page.missed and ran == ["left"]


@on_every_store
@pytest.mark.parametrize(
    "ran_first", [[1], [1, 2]], ids=["all that ran is settled", "a later batch overlaps"]
)
def test_a_streams_author_is_told_when_a_courier_has_taken_an_outcome(site, ran_first):
    def outcomes(peer, *numbers):
        messages = ({"type": "user", "id": f"s.{number}", "body": number} for number in numbers)
        return [ack.get("error") for ack in peer.post(*messages, floor=numbers[0], poll=False)["messages"]]

    @site.on()
    def decline_the_first(message):
        if message.body == 1:
            raise simpleio.Reject("declined")

    page = Peer(site, id="page", chosen=False, stream="s", author=True)
    courier = Peer(site, id="page", chosen=False, stream="s", run=page.fields["run"], courier=True)
    assert outcomes(courier, *ran_first)[0] == "declined" == outcomes(page, *ran_first)[0]
    assert outcomes(courier, 2, 3) == [None, None]
    first, *rest = outcomes(page, 1, 2, 3)
    assert "unknown" in first and rest == [None, None]
    assert outcomes(courier, 1) == [None]  # nobody waits for that outcome there


@on_our_clock
def test_a_courier_does_not_displace_a_page_that_is_in_an_outage(site, skip):
    page = Peer(site, id="page", chosen=False)
    skip(60, site)
    courier = Peer(site, id="page", chosen=False, courier=True)
    assert "session" in courier.greeting and site.online() == []
    site.send("alice", "mail")
    assert page.drain() == ["mail"] and not page.missed


@on_every_store
def test_forget_removes_a_client_or_a_user(site):
    phone, _ = Peer(site, id="phone"), Peer(site, id="laptop").close()
    site.join("alice", "room"), site.join("bob", "room")
    site.send("alice", 1)
    assert phone.drain() == [1] and site.mailbox("alice").status().size
    site.forget("alice", "laptop")
    assert known(site) == {"phone"} and not site.mailbox("alice").status().size
    laptop = Peer(site, id="laptop")
    assert (laptop.fetch(), laptop.missed) == ([], True)

    left, waiting = watch(site, "disconnected"), site.send("alice", 2)
    site.forget("alice")
    assert isinstance(waiting.exception(PATIENCE), simpleio.Expired) and left.wait(1) == ["alice"]
    assert site.users() == site.online() == [] and site.members("room") == ["bob"]
    assert "session" not in phone.post()


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_a_message_costs_little_more_for_absent_clients(site, store):
    from redis import Redis

    def traffic(user, absent):
        for number in range(absent):
            Peer(site, user, id=f"device {number}").close()
        tab = Peer(site, user)
        with Redis.from_url(store) as redis:
            before = redis.info("stats")
            for number in range(50):
                site.send(user, number)
                assert tab.drain() == [number]
            after = redis.info("stats")
        return sum(after[key] - before[key] for key in ("total_net_input_bytes", "total_net_output_bytes"))

    assert traffic("fleet", 200) < 2 * traffic("single", 0)


# Presence


@on_our_clock
def test_after_a_disconnect_a_user_is_offline_within_seconds_unless_a_client_returns(site, skip):
    _, bob = [Peer(site), Peer(site)], Peer(site, "bob")
    site.disconnect("alice"), site.disconnect("bob")
    skip(2), bob.post(), skip(4)
    assert site.online() == ["bob"]


@on_our_clock
def test_a_user_who_returns_before_the_sweep_has_both_signals(site, skip):
    changes = []
    site.signals.connected.connect(lambda _, user: changes.append("in"))
    site.signals.disconnected.connect(lambda _, user: changes.append("out"))
    peer = Peer(site)
    skip(41)
    assert site.online() == []
    peer.post()
    eventually(lambda: changes == ["in", "out", "in"])


@on_every_store
def test_signals_alternate_whichever_thread_commits(site):
    changes = []
    site.signals.connected.connect(lambda _, user: changes.append(True))
    site.signals.disconnected.connect(lambda _, user: changes.append(user == "last" and None))

    def come_and_go():
        for _ in range(15):
            Peer(site).close()

    threads = [threading.Thread(target=come_and_go) for _ in range(4)]
    [each.start() for each in threads], [each.join() for each in threads]
    Peer(site, "last").close()
    eventually(lambda: changes[-1:] == [None])
    assert changes[:-2] == [True, False] * (len(changes) // 2 - 1)

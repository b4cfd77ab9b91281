"""What every store provides, tested on the store itself."""

import contextlib
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from support import Seen, on_every_store, on_shared_stores

from simpleio.server import stores
from simpleio.server.log.records import RESERVED, STATUSES, Entry
from simpleio.server.mailbox.records import KnownClient, Place, Run
from simpleio.server.rules import Timings
from simpleio.server.stores.contract import Skipped

FAR = 9e9
#: Redis and PostgreSQL refuse a commit that comes a second late, and its action runs again.
UNHURRIED = Timings(commit_tolerance=100)


class Listener(Seen):
    origin = "Some-origin_"
    announced = Seen.add

    def is_waiting(self):
        return True


@pytest.fixture
def open_store(stack, store):
    """Each call gives another process's handle on the same data."""
    opener = stores.opener(store)

    def open_store(listener=None):
        return stack.enter_context(contextlib.closing(opener(Listener() if listener is None else listener)))

    return open_store


def silence_alarms(monkeypatch):
    """A server sweeps and collects outcomes in the background, on the connections that its sends use."""
    monkeypatch.setattr("simpleio._system.threads.Alarm.set", lambda *_: None)


def add(transaction, *bodies, origin="here", token="t", expires=FAR, **fields):
    state = transaction.state
    numbered = enumerate(bodies, state.next)
    entries = [Entry(n, token, 0, expires, 1, origin, body=body, **fields) for n, body in numbered]
    transaction.append(entries)
    state.next += len(bodies)
    state.size += len(bodies)
    state.counts[entries[0].status] += len(bodies)
    state.due = max(FAR, expires)


def drop(transaction, seqs):
    entries = transaction.get(seqs)
    transaction.drop(entries)
    for entry in entries:
        transaction.state.size -= 1
        transaction.state.counts[entry.status] -= 1


def change(transaction, seqs, **fields):
    for entry in transaction.get(seqs):
        transaction.replace([replace(entry, **fields)])
        transaction.state.counts[entry.status] -= 1
        transaction.state.counts[fields["status"]] += 1


def body_of(seq):
    return b"%d" % seq + b" " * (2000 if seq % 3 == 0 else 0)


@on_every_store
@pytest.mark.parametrize("key", ["u", f"{RESERVED}queue q", RESERVED + "é\0" * 200], ids=range(3))
def test_entries_behave_as_a_table_within_and_across_transactions(open_store, key):
    def play(transaction, table, dice):
        """Returns the table as it should be afterwards."""
        for _ in range(4):
            seqs = sorted(dice.sample(range(1, transaction.state.next + 4), 3))
            expires, status = dice.choice([FAR + dice.random(), math.inf]), dice.choice(STATUSES)
            match dice.randrange(3):
                case 0:
                    new = range(transaction.state.next, transaction.state.next + 3)
                    add(transaction, *map(body_of, new), expires=expires, status=status)
                    table |= dict.fromkeys(new, (status, expires))
                case 1:
                    change(transaction, seqs, status=status, expires=expires)
                    table |= dict.fromkeys(table.keys() & seqs, (status, expires))
                case 2:
                    drop(transaction, seqs)
                    table = {seq: row for seq, row in table.items() if seq not in seqs}
            if not table:
                add(transaction, body_of(transaction.state.next))
                table = {transaction.state.next - 1: (0, FAR)}
            wanted = [seq for seq in sorted(table) if table[seq][0] == status and seq > seqs[0] // 2][:4]
            found = transaction.scan(status, seqs[0] // 2, 4)
            assert [entry.seq for entry in found] == wanted
            assert transaction.bodies(found) == list(map(body_of, wanted))
            assert [entry.seq for entry in transaction.get(seqs)] == sorted(table.keys() & seqs)
            assert transaction.next_to_expire().expires == min(row[1] for row in table.values())
        return table

    store, table = open_store(), {}
    for step in range(40):
        table = store.update(
            key, lambda t, n=step, was=table: play(t, dict(was), random.Random(f"{key} {n}"))
        )


@on_every_store
def test_the_expired_come_first_to_last(open_store):
    def take(transaction):
        seqs = [entry.seq for entry in transaction.expired(2)]
        drop(transaction, sorted(seqs))
        return seqs

    store = open_store()
    for expires in (30, math.inf, 10, 20):
        store.update("u", lambda t, expires=expires: add(t, b"x", expires=expires))
    assert [store.update("u", take) for _ in range(3)] == [[3, 4], [1], []]


@on_every_store
def test_a_published_body_lasts_until_its_last_member_is_done(open_store):
    store, users, body = open_store(), [f"u{n}" for n in range(40)], b'"%s"' % (b"x" * 5000)
    store.update_each(users, lambda t: add(t, body, origin="", token="published"))
    for user in users:
        assert store.update(user, lambda t: t.bodies(t.get([1]))) == [body]
        store.update(user, lambda t: drop(t, [1]))
    assert store.keys("") == []


@on_every_store
def test_large_bodies_stay_distinct_whatever_their_origins_and_aliases(open_store):
    store, bodies = open_store(), [b'"%d%s"' % (n, b"x" * 5000) for n in range(4)]
    store.update("a", lambda t: add(t, *bodies[:2], origin="", token="published"))
    store.update("b", lambda t: add(t, bodies[2], token="one", alias="chosen\0"))
    store.update("c", lambda t: add(t, bodies[3], token="two", alias="chosen\0"))
    found = [store.update(key, lambda t: t.bodies(t.get([1, 2]))) for key in "abc"]
    assert found == [bodies[:2], [bodies[2]], [bodies[3]]]


@on_every_store
def test_reserved_keys_are_swept_but_not_counted_or_listed_as_mailboxes(open_store):
    store, topic = open_store(), f"{RESERVED}topic "
    mailboxes = ["", "\0", RESERVED[:-1], "ann", "anna", "\U0010ffff"]
    topics, queue = [topic, topic + "a", topic + "é" * 300, topic + "\U0010ffff"], f"{RESERVED}queue a"
    for key in [*mailboxes, *topics, queue]:
        store.update(key, lambda t: add(t, b"1", expires=math.inf))
    assert (sorted(store.keys("")), store.count()) == (mailboxes, 6)
    assert (sorted(store.keys("\0")), sorted(store.keys("ann"))) == (mailboxes[1:3], ["ann", "anna"])
    assert (sorted(store.keys(topic)), sorted(store.keys(RESERVED))) == (topics, [queue, *topics])
    assert store.due(0, 9) == []
    store.update(queue, lambda t: setattr(t.state, "due", 1.0))
    assert store.due(0, 9) == [queue]
    store.update(queue, lambda t: drop(t, [1]))
    assert (sorted(store.keys(RESERVED)), store.count()) == (topics, 6)


@on_every_store
def test_notes_belong_to_their_record(open_store):
    store = open_store()
    store.update("u", lambda t: add(t, b"1") or t.set_note("key", b"value"))
    found = store.update_each(["u", "other"], lambda t: t.notes(["none", "key"]))
    assert found == [[None, b"value"], [None, None]]
    assert store.update("u", lambda t: t.set_note("key", None) or t.notes(["key"])) == [None]
    assert store.update("u", lambda t: t.notes(["key"])) == [None]


@on_every_store
def test_transactions_on_one_record_do_not_overlap(open_store):
    first = open_store()
    handles = [first, open_store() if first.shared else first]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: handles[n % 2].update("u", lambda t: add(t, b"x")), range(200)))
    assert [handle.update("u", lambda t: len(t.scan(0, 0, 999))) for handle in handles] == [200, 200]


@on_every_store
def test_a_group_that_may_not_wait_commits_exactly_the_records_that_it_reports(open_store):
    store, users = open_store(), [f"u{n}" for n in range(30)]
    store.update_each(users[::2], lambda t: add(t, b"1"))
    given = store.update_each(users, lambda t: add(t, b"2") or len(t.scan(0, 0, 9)), wait=False)
    results = {user: each for user, each in zip(users, given, strict=True) if not isinstance(each, Skipped)}
    assert results
    for user, before in zip(users, [1, 0] * 15, strict=True):
        assert results.get(user, before + 1) == before + 1
        assert store.update(user, lambda t: t.state.size) == results.get(user, before)


@on_every_store
def test_the_indexes_follow_the_state(open_store):
    def put(user, live, due):
        def action(transaction):
            state, now = transaction.state, transaction.now
            state.clients = (
                {}
                if live is None
                else {"c": KnownClient("c", 1, Run(""), Place(0, 0), live_until=now + live)}
            )
            state.online, state.due = live is not None, now + due

        store.update(user, action)
        return store.online(), store.due(0, 9), store.due(100, 9), store.count()

    store = open_store()
    assert put("u", 50, 50) == (["u"], [], [], 1)
    assert put("u", -1, -50) == ([], ["u"], [], 1)
    assert put("v", -1, -200) == ([], ["v", "u"], ["v"], 2)
    assert store.due(0, 1) == ["v"] and sorted(store.keys("")) == ["u", "v"]
    assert put("v", -1, 50) == ([], ["u"], [], 2)
    assert put("u", None, -50) == ([], [], [], 1)


@on_every_store
def test_members(open_store):
    store = open_store()
    for user, member in [("a", True), ("a", True), ("b", True), ("b", False), ("c", False)]:
        store.set_member("room", user, member)
    assert (store.members("room"), store.members("other")) == (["a"], [])


@on_every_store
def test_a_user_leaves_all_channels_at_once(open_store):
    store, channels = open_store(), ["", "room", "a {b} c"]
    for channel in channels:
        store.set_member(channel, "a", True), store.set_member(channel, "b", True)
    store.leave_channels("a"), store.leave_channels("nobody")
    assert [store.members(channel) for channel in channels] == [["b"]] * 3
    store.set_member("room", "a", True), store.leave_channels("b")
    assert [store.members(channel) for channel in channels] == [[], ["a"], []]


@on_every_store
def test_a_heartbeat_names_just_the_running_requests_of_its_process(open_store):
    def ages(*tokens):
        return reader.update("u", lambda t: [t.since_heartbeat(token) for token in tokens])

    def named(*tokens):
        return [age < math.inf for age in ages(*tokens)]

    other = Listener()
    other.origin = "Other-origin"
    ours, theirs, reader = open_store(), open_store(other), open_store()
    us, them = Listener.origin, other.origin
    assert named(f"{us}.10", "a token with no number") == [False, False]
    began = time.monotonic()
    ours.heartbeat([f"{us}.{number}" for number in range(10, 5000)]), theirs.heartbeat([f"{them}.1"])
    assert named(f"{us}.10", f"{us}.4999", f"{them}.1") == [True] * 3
    assert named(f"{us}.1", f"{us}.5000", f"{them}.10") == [False] * 3
    time.sleep(0.05)
    assert 0.04 < ages(f"{us}.10")[0] < time.monotonic() - began + 0.01
    began = time.monotonic()
    ours.heartbeat([f"{us}.10"])
    assert ages(f"{us}.10")[0] < time.monotonic() - began + 0.01 and named(f"{us}.11") == [False]
    ours.heartbeat([])
    assert named(f"{us}.10", f"{them}.1") == [False, True] and reader.keys("") == []


@on_shared_stores
def test_an_announcement_is_heard_only_by_the_process_that_it_is_for(open_store):
    first, second, sender = Listener(), Listener(), open_store()
    second.origin, key = first.origin.lower(), f"{RESERVED}topic u v"
    for news in (first, second):
        open_store(news).listen()
        assert news.wait(1) == [None]
    sender.update(key, lambda t: add(t, b"1") or t.announce(first.origin, "one"))
    sender.update(key, lambda t: add(t, b"2") or t.announce(second.origin, "two"))
    assert first.wait(2)[1] == (key, "one")
    assert second.wait(2)[1] == (key, "two")

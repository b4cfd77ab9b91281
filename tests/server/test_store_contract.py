"""What every store provides, tested on the store itself."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Seen, on_every_store, on_shared_stores

from simpleio.server import stores
from simpleio.server.core.records import Entry


@pytest.fixture
def open_store(stack, store):
    """Each call gives another process's handle on the same data."""
    opener = stores.opener(store)
    return lambda listener=lambda news: None: stack.enter_context(contextlib.closing(opener(listener)))


def add(transaction, *bodies):
    state = transaction.state
    transaction.append([Entry(n, 9e9, "", len(b), body=b) for n, b in enumerate(bodies, state.next)])
    state.next += len(bodies)
    state.count += len(bodies)
    state.size += sum(map(len, bodies))
    state.due = 9e9


@on_every_store
def test_entries_come_back_in_order_within_a_budget(open_store):
    store = open_store()
    store.update("u", lambda t: add(t, b"11", b"22", b"33", b"44"))
    store.update("u", lambda t: t.drop([(2, 3)]))

    def read(budget):
        return store.update("u", lambda t: [entry.body for entry in t.read([(1, 2), (3, 5)], budget)])

    assert (read(100), read(4), read(1)) == ([b"11", b"33", b"44"], [b"11", b"33"], [b"11"])


@on_every_store
def test_notes_belong_to_their_user(open_store):
    store = open_store()
    store.update("u", lambda t: add(t, b"1") or t.set_note("key", b"value"))
    assert store.update_each(["u", "other"], lambda t: t.note("key")) == [b"value", None]
    store.update("u", lambda t: t.set_note("key", None))
    assert store.update("u", lambda t: t.note("key")) is None


@on_every_store
def test_transactions_on_one_user_do_not_overlap(open_store):
    first = open_store()
    handles = [first, open_store() if first.shared else first]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: handles[n % 2].update("u", lambda t: add(t, b"x")), range(200)))
    assert first.update("u", lambda t: t.state.next) == 201


@on_every_store
def test_the_indexes_follow_the_state(open_store):
    def change(online, due):
        def action(transaction):
            transaction.state.online, transaction.state.due = online, transaction.now + due

        store.update("u", action)
        return store.online(), store.due(0), store.due(100), store.count()

    store = open_store()
    assert change(True, 50) == (["u"], [], [], 1)
    assert change(True, -50) == (["u"], ["u"], [], 1)
    assert change(False, -50) == ([], [], [], 0)


@on_every_store
def test_members(open_store):
    store = open_store()
    for user, member in [("a", True), ("a", True), ("b", True), ("b", False), ("c", False)]:
        store.set_member("room", user, member)
    assert (store.members("room"), store.members("other")) == (["a"], [])


@on_shared_stores
def test_another_process_hears_an_announcement(open_store):
    news = Seen()
    open_store(news.add).listen()
    assert news.wait(1) == [None]
    open_store().update("u", lambda t: add(t, b"1") or t.announce("topic"))
    assert news.wait(2)[1] == ("u", "topic")

"""Credentials that change while a poll is held, and what a timeout says about a user."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from support import (
    PATIENCE,
    PATIENT_CLIENT,
    Seen,
    eventually,
    on_every_store,
    on_shared_stores,
    watch,
)

import simpleio
from simpleio.server.rules import Timings


@pytest.fixture
def serve(serve):
    """Its logins are always stale."""
    return lambda **options: serve(timings=Timings(login_fresh=0), **options)


@pytest.mark.parametrize(
    "then", [lambda: None, lambda: "bob", lambda: 1 / 0], ids=["none", "other", "raises"]
)
def test_a_held_poll_gets_nothing_once_its_login_has_changed(serve, new_client, any_mode, then):
    login = [lambda: "alice"]
    running, got = serve(authenticate=lambda request: login[0]()), Seen()
    client = new_client(running.url, **any_mode)
    client.on()(got.body)
    client.connect()
    eventually(lambda: running.server.stats()["held"])
    requests_made, login[0] = client.stats()["requests"], then
    delivery = running.server.send("alice", "secret")
    eventually(lambda: client.stats()["requests"] > requests_made)
    assert not got and not client.stats()["received"]
    login[0] = lambda: "alice"
    client.open()
    delivery.result(PATIENCE)
    assert got.wait(1) == ["secret"]


def test_only_a_few_logins_are_checked_at_once(serve, new_client):
    checking, most = set(), []

    def authenticate(request):
        if request.environ.get("checked"):
            checking.add(threading.get_ident())
            time.sleep(0.02)
            most.append(len(checking))
            checking.remove(threading.get_ident())
        request.environ["checked"] = True
        return "alice"

    running = serve(authenticate=authenticate)
    clients = [new_client(running.url).connect() for _ in range(12)]
    eventually(lambda: running.server.stats()["held"] == 12)
    running.server.send("alice", 1)
    assert [client.receive(PATIENCE).body for client in clients] == [1] * 12 and max(most) <= 4


@on_shared_stores
def test_disconnect_ends_one_users_polls_on_another_worker(running, new_server):
    def poll(name):
        return requests.post(running.url, json={"client": name}, timeout=PATIENCE).json()

    with ThreadPoolExecutor() as pool:
        hers, his = pool.submit(poll, "alice"), pool.submit(poll, "bob")
        eventually(lambda: running.server.online() == ["alice", "bob"])
        new_server().disconnect("alice")
        assert hers.result(10)["messages"] == [] and hers.result()["pause"] > 0 and not his.done()
        running.server.close()


@on_every_store
def test_a_timeout_names_the_store_and_an_unknown_user(running, server, store, new_client):
    client = new_client(running.url).connect()
    client.wait_connected(PATIENCE)
    with pytest.raises(TimeoutError, match="no known client") as caught:
        server.send("mistyped").result(0.01)
    assert store.removeprefix("sqlite:///") in str(caught.value)
    with pytest.raises(TimeoutError, match="no client has answered"):
        server.send(client.id).result(0.01)


def test_pairs_share_a_server_and_need_no_login(new_server):
    server = new_server(authenticate=lambda request: None)
    server.on()(lambda message: message.user)
    came = watch(server, "connected")
    for name in ("alice", "bob"):
        with simpleio.testing.pair(server, user=name, timings=PATIENT_CLIENT) as (_, client):
            assert client.send().result(PATIENCE) == name
    assert came.wait(2) == ["alice", "bob"] and server.online() == []


def test_a_tokens_user_may_be_a_uuid(serve, new_client):
    user = uuid.uuid4()
    running = serve(authenticate=simpleio.server.bearer_tokens({"secret": user}))
    running.server.send(user, "hello")
    client = new_client(running.url, headers={"Authorization": "Bearer secret"}).connect()
    assert client.receive(PATIENCE).body == "hello" and running.server.online() == [str(user)]


@pytest.mark.parametrize("driver", ["wsgi", "asgi"], indirect=True)
def test_tokens_from_a_function_rotate_and_it_may_block(serve):
    tokens, asked, go_on = {"old": "alice"}, Seen(), threading.Event()

    def user_of(token):
        asked.add(token)
        if token == "slow":
            go_on.wait(2 * PATIENCE)
        return tokens.get(token)

    url = serve(authenticate=simpleio.server.bearer_tokens(user_of)).url

    def status(credentials):
        headers = {"Authorization": credentials, "Prefer": "wait=0"}
        return requests.post(url, json={"client": "c"}, headers=headers, timeout=PATIENCE).status_code

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(status, "Bearer slow")
        asked.wait(1)
        assert [status(each) for each in ("Bearer old", "Bearer new", "Basic old")] == [200, 401, 401]
        tokens["new"] = tokens.pop("old")
        assert [status(each) for each in ("Bearer old", "Bearer new")] == [401, 200]
        go_on.set()
        assert slow.result() == 401


@pytest.mark.parametrize("driver", ["asgi"], indirect=True)
def test_a_function_for_tokens_may_be_async(serve, new_client):
    async def user_of(token):
        return token.upper()

    running = serve(authenticate=simpleio.server.bearer_tokens(user_of))
    running.server.send("ANN", "hello")
    client = new_client(running.url, headers={"Authorization": "Bearer ann"}).connect()
    assert client.receive(PATIENCE).body == "hello"

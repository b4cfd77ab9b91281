"""Requests that come together share transactions, and each still gets only its own messages and refusals."""

import asyncio
import gc
import json

import pytest
import redis
from support import PATIENCE, Seen, eventually, on_shared_stores, watch

import simpleio
from simpleio.server.stores.redis.scripts import record_keys, tag_of


@on_shared_stores
@pytest.mark.parametrize("driver", ["asgi"], indirect=True)
def test_a_publish_reaches_each_client_once_and_in_order(serve, new_client):
    users = ["alice", "alice", "bob", "carol", "dave"]
    running = serve(authenticate=simpleio.server.bearer_tokens({user: user for user in users}))
    server, inboxes = running.server, [Seen() for _ in users]
    for user, inbox in zip(users, inboxes, strict=True):
        client = new_client(running.url, headers={"Authorization": f"Bearer {user}"})
        client.on()(inbox.body)
        client.connect().wait_connected(PATIENCE)
        server.join(user, "all")
    eventually(lambda: server.stats()["held"] == len(users))
    for number in range(20):
        for user in set(users):
            server.send(user, user)
        assert server.publish("all", number) == []
    for user, inbox in zip(users, inboxes, strict=True):
        assert inbox.wait(40) == [body for number in range(20) for body in (user, number)]


async def post(server, user, **fields):
    """One request, straight to the ASGI application, so that those of one `gather` share a turn."""
    body, sent = json.dumps({"stream": "s", "run": "s", **fields}).encode(), []
    headers = {"content-type": "application/json", "prefer": "wait=0", "x-user": user}
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(event):
        sent.append(event)

    await server.asgi(
        {"type": "http", "method": "POST", "query_string": b"", "headers": pairs}, receive, send
    )
    return sent[0]["status"], json.loads(sent[1]["body"])


@on_shared_stores
def test_a_refusal_in_a_group_is_for_its_own_request(new_server):
    async def authenticate(request):
        return request.headers["X-User"]

    server, users = new_server(authenticate=authenticate), ["alice", "bob", "carol"]

    async def scenario():
        greetings = await asyncio.gather(*[post(server, user, client="c") for user in users])
        sessions = {user: answer["session"] for user, (_, answer) in zip(users, greetings, strict=True)}
        newer = {"client": "c", "stream": "t", "run": "t"}
        await post(server, "bob", **newer, session=(await post(server, "bob", **newer))[1]["session"])
        deliveries = [server.send(user, user * 500) for user in users]  # large enough to be kept apart

        def all_post(messages):
            asks = [post(server, u, client="c", session=sessions[u], messages=messages[u]) for u in users]
            return asyncio.gather(*asks)

        polls = await all_post(dict.fromkeys(users))
        assert [status for status, _ in polls] == [200, 409, 200]
        assert [polls[at][1]["messages"][0]["body"] for at in (0, 2)] == ["alice" * 500, "carol" * 500]
        await all_post({u: [{"type": "ack", "id": d.id}] for u, d in zip(users, deliveries, strict=True)})
        return [delivery.done() for delivery in deliveries]

    assert asyncio.run(scenario()) == [True, False, True]


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_a_locked_user_keeps_nobody_in_the_group_waiting(new_server, store):
    async def authenticate(request):
        return request.headers["X-User"]

    server, lock = new_server(authenticate=authenticate), record_keys(tag_of("bob"), "bob")[-1]
    came = watch(server, "connected")

    async def scenario(database):
        database.set(lock, "a worker that was killed")
        bob, alice = (asyncio.create_task(post(server, user, client="c")) for user in ("bob", "alice"))
        assert (await alice)[0] == 200 and not bob.done()
        database.delete(lock)
        assert (await bob)[0] == 200

    with redis.Redis.from_url(store) as database:
        asyncio.run(scenario(database))
    assert came.wait(2) == ["alice", "bob"]


def echo_server(new_server):
    async def authenticate(request):
        return request.headers["X-User"]

    async def echo(message):
        runs.append((message.user, message.body))
        return message.body

    server, runs = new_server(authenticate=authenticate), []
    server.on()(echo)
    return server, runs


async def ask(server, user, session, number):
    messages = [{"type": "user", "id": f"s.{number}", "body": [user, number]}]
    fields = {"client": "c", "session": session, "poll": False, "floor": number, "messages": messages}
    return [ack["body"] for ack in (await post(server, user, **fields))[1]["messages"]]


@on_shared_stores
def test_messages_that_come_together_run_once_whichever_worker_has_them(new_server):
    (first, ran_first), (second, ran_second) = echo_server(new_server), echo_server(new_server)
    users = [f"user {number}" for number in range(300)]

    async def talk(user):
        session = (await post(first, user, client="c"))[1]["session"]
        for number, server in enumerate([first, second, second, first], 1):  # so that cached states go stale
            assert await ask(server, user, session, number) == [[user, number]]
            assert await ask(first, user, session, number) == [[user, number]]  # a repeat

    async def scenario():
        await asyncio.gather(*map(talk, users))

    asyncio.run(scenario())
    assert sorted(ran_first + ran_second) == [(u, [u, n]) for u in sorted(users) for n in range(1, 5)]


def test_a_message_leaves_nothing_for_the_garbage_collector(new_server):
    """Its full passes take longer with each held request, so cycles would cost a busy worker a third."""
    server, _ = echo_server(new_server)

    async def scenario():
        session = (await post(server, "alice", client="c"))[1]["session"]
        gc.collect()
        for number in range(1, 1001):
            await ask(server, "alice", session, number)
        return gc.collect()

    gc.disable()
    try:
        assert asyncio.run(scenario()) < 5000  # other tests' threads may leave some
    finally:
        gc.enable()


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_one_users_failed_commit_fails_no_other_in_its_group(new_server, store):
    server, _ = echo_server(new_server)
    users = [f"user {number}" for number in range(40) if tag_of(f"user {number}") != tag_of("bob")]

    async def scenario(database):
        sessions = {user: (await post(server, user, client="c"))[1]["session"] for user in [*users, "bob"]}
        acks = [{"type": "ack", "id": server.send("bob", 1).id}]
        database.set(record_keys(tag_of("bob"), "bob")[1], "of the wrong type")
        asks = [ask(server, user, sessions[user], 1) for user in users]
        asks.insert(20, post(server, "bob", client="c", session=sessions["bob"], messages=acks))
        return await asyncio.gather(*asks)

    with redis.Redis.from_url(store) as database:
        answers = asyncio.run(scenario(database))
    assert answers.pop(20)[0] == 503 and answers == [[[user, 1]] for user in users]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_handlers_result_is_recorded_although_the_loop_then_stops(new_server):
    (server, _), (other, runs), loop = (
        echo_server(new_server),
        echo_server(new_server),
        asyncio.new_event_loop(),
    )

    @server.on()
    async def stop(message):
        loop.stop()
        return "done"

    session = loop.run_until_complete(post(server, "alice", client="c"))[1]["session"]
    request = loop.create_task(ask(server, "alice", session, 1))
    loop.run_forever()
    eventually(lambda: asyncio.run(ask(other, "alice", session, 1)) == ["done"])
    assert loop.run_until_complete(request) == ["done"] and not runs
    loop.close()

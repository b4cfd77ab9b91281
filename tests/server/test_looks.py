"""Streams that wake together share transactions, and each still gets only its own messages."""

import pytest
from support import PATIENCE, Seen, eventually, on_shared_stores

import simpleio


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

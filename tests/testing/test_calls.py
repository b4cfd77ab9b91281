import asyncio
import dataclasses
import threading

import pytest
from support import PATIENCE

import simpleio
from simpleio.testing import call, clear, pair


@dataclasses.dataclass
class Order:
    item: str


def test_a_call_runs_on_this_thread_and_passes_through_json(new_server):
    server = new_server()
    server.on("order", body=Order)(lambda m: (m.body, m.user, m.headers, threading.get_ident()))
    reply = call(server, 7, {"item": "tea"}, event="order", headers={"a": "b"})
    assert reply == [{"item": "tea"}, "7", {"a": "b"}, threading.get_ident()]


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("event", "body"),
    [("order", {"item": 1}), ("unknown", 1), ("bug", 1), ("no", 1), ("odd reply", 1), ("order", object())],
)
def test_a_call_raises_what_a_client_gets(new_server, event, body):
    server = new_server()
    server.on("order", body=Order)(print)
    server.on("bug")(lambda message: fail(KeyError("secret")))
    server.on("no")(lambda message: fail(simpleio.Reject("no", data=(1, 2))))
    server.on("odd reply")(lambda message: object())
    with pytest.raises((simpleio.RemoteError, TypeError)) as called:
        call(server, "alice", body, event)
    with pair(server, user="alice") as (_, client), pytest.raises(called.type) as sent:
        client.send(body, event).result(PATIENCE)
    assert (str(called.value), vars(called.value)) == (str(sent.value), vars(sent.value))


def test_a_call_raises_a_retry(new_server):
    server = new_server()
    server.on(retry_on=OSError)(lambda message: fail(OSError()))
    with pytest.raises(simpleio.Retry):
        call(server, "alice")


def test_a_call_on_an_event_loop_says_what_to_do(new_server):
    async def main():
        call(new_server(), "alice")

    with pytest.raises(simpleio.Error, match="to_thread"):
        asyncio.run(main())


def test_async_handlers_and_hooks_are_served(new_server):
    server, loops = new_server(), set()

    @server.may_subscribe
    async def may_subscribe(user, topic):
        loops.add(asyncio.get_running_loop())
        return True

    @server.on("double")
    async def double(message):
        loops.add(asyncio.get_running_loop())
        await server.topic("doubles").apublish(2 * message.body)
        return 2 * message.body

    with pair(server, user="alice") as (_, client):
        assert client.send(2, "double").result(PATIENCE) == 4
        heard = threading.Event()
        client.subscribe("doubles", lambda message: heard.set(), history=1)
        assert heard.wait(PATIENCE)
    assert [loop.is_closed() for loop in loops] == [True]
    assert call(server, "alice", 3, "double") == 6


def test_clear_empties_memory_and_nothing_else(new_server, tmp_path):
    server, durable = new_server(), new_server(f"sqlite:///{tmp_path}/store.db")
    for each in server, durable:
        each.send("alice", 1)
        each.join("alice", "all")
        each.topic("news").publish(1)
        each.queue("work").submit(1, id="a")
    clear(server)
    assert server.users() == server.members("all") == server.topics() == server.queues() == []
    server.topic("news").publish(2)
    server.queue("work").submit(2, id="a")
    assert [each.body for each in [*server.topic("news").history(), *server.queue("work").peek()]] == [2, 2]
    with pytest.raises(simpleio.Error, match="only memory"):
        clear(durable)
    assert durable.users() == ["alice"]

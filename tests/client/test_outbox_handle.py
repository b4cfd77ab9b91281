"""`Client.outbox`."""

import pytest
from support import PATIENCE, Seen

import simpleio


def test_there_is_none_without_an_outbox(running, new_client):
    assert new_client(running.url).outbox is None


def test_failures_are_retried_in_order_with_new_ids(run, server):
    client, got = run(), Seen()

    @server.on()
    def second_time(message):
        got.add(message)
        if len(got) <= 3:
            raise simpleio.Reject("not yet")

    sent = [client.send(1, "a"), client.send(2, "b", headers={"tenant": "t"}), client.send(3, "b")]
    client.connect()
    assert all(each.exception(PATIENCE) for each in sent)
    assert [(each.id, each.error) for each in client.outbox.failed()] == [(d.id, "not yet") for d in sent]
    client.disconnect()
    assert client.outbox.retry(sent[2].id) == 1 and client.outbox.retry() == 2 and client.outbox.retry() == 0
    client.close(0)
    client = run()
    assert [each.body for each in client.outbox.peek()] == [3, 1, 2] and client.outbox.failed() == []
    assert client.connect().flush(PATIENCE)
    assert [(each.event, each.body) for each in got[3:]] == [("b", 3), ("a", 1), ("b", 2)]
    assert got[5].headers == {"tenant": "t"} and len({each.id for each in got}) == 6
    assert client.outbox.status().size == 0


def test_a_dropped_message_fails_and_is_never_sent(run, server):
    client, got = run(), Seen()
    server.on()(got.body)
    first, second, third = client.send_many(["a", "b", "c"])
    status = client.outbox.status()
    assert (status.waiting, status.size, status.failed) == (3, 9, 0) and 0 <= status.oldest < 600
    assert client.outbox.drop(second.id) == 1 and client.outbox.drop(second.id) == 0
    assert isinstance(second.exception(0), simpleio.Expired) and not second.sent
    assert [each.id for each in client.outbox.peek()] == [first.id, third.id]
    assert client.connect().flush(PATIENCE) and got == ["a", "c"]
    client.disconnect()
    last = client.send("d")
    assert client.outbox.drop() == 1 and last.exception(0)
    client.close(0)
    assert client.outbox.status().waiting == 0
    with pytest.raises(simpleio.Closed):
        client.outbox.drop()

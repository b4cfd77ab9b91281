"""The Python client's subscriptions, against real servers."""

import pytest
from support import Seen, eventually

on_both_drivers = pytest.mark.parametrize("driver", ["wsgi", "asgi"], indirect=True)
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture
def new_site(serve):
    def new_site(**options):
        running = serve(**options)
        running.server.may_subscribe(lambda user, topic: topic != "secret")
        return running

    return new_site


@pytest.fixture
def site(new_site):
    return new_site()


def follow(client, topic, **options):
    """A started subscription, and its bodies and signals in the order in which they came."""
    seen = Seen()
    subscription = client.subscribe(topic, lambda message: seen.add(message.body), **options)
    subscription.signals.missed.connect(lambda _: seen.add("missed"))
    subscription.signals.error.connect(lambda _, error: seen.add(error))
    client.connect()
    eventually(lambda: subscription.position or seen)
    return subscription, seen


@on_both_drivers
@streamed_or_not
def test_a_start_has_the_keys_and_the_history_and_then_all_follows_in_order(site, new_client, stream):
    topic = site.server.topic("t")
    topic.publish("state", key="k"), topic.publish_many(["old", "recent"])
    client = new_client(site.url, stream=stream)
    subscription, seen = follow(client, "t", history=1)
    topic.publish_many(range(3))
    eventually(lambda: subscription.position == topic.position())
    assert seen == ["state", "recent", 0, 1, 2]
    _, later = follow(client, "t", since=subscription.position)
    topic.publish(3)
    eventually(lambda: later == [3] and seen[-1] == 3)
    subscription.close()
    topic.drop(), topic.publish("anew", key="k")
    eventually(lambda: later == [3, "missed", "anew"])
    assert seen[-1] == 3 and repr(subscription) == "<Subscription to 't', closed>"

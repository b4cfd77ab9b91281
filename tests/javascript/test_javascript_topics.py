"""The JavaScript client's subscriptions, in Node. Its half of each test is in topics.mjs."""

import subprocess
from pathlib import Path

import pytest
from programs import need

SCENARIOS = Path(__file__).with_name("topics.mjs")


@pytest.fixture
def running(serve):
    running = serve(authenticate=lambda request: request.headers.get("X-User"))
    server = running.server
    server.may_subscribe(lambda user, topic: topic != "secret")
    server.on("drop")(lambda message: server.topic(message.body).drop())

    @server.on("publish")
    def publish(message):
        topic = server.topic(message.body["topic"])
        for body in message.body["bodies"]:
            topic.publish(body, **message.body["options"])
        return topic.position()

    return running


def node(scenario, url):
    command = [need("node"), SCENARIOS, scenario, url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "scenario",
    [
        "start",
        "sharing",
        "errors",
        "login",
        "slow",
        "framing",
        "old",
        pytest.param("buffered", marks=pytest.mark.slow),
    ],
)
def test_subscriptions(running, scenario):
    node(scenario, running.url + "?site=1")


def test_each_message_comes_once_and_in_order_across_cuts(running, new_link):
    link = new_link(running.url, cut_after=(2000, 8000), seed=1)
    node("cuts", link.url)
    assert link.cuts > 5


def test_a_backlog_drains_through_a_link_that_cuts_long_responses(running, new_link):
    running.server.topic("a").publish_many([f"{n:01000}" for n in range(500)])
    node("backlog", new_link(running.url, cut_after=(400_000, 400_000), seed=1).url)

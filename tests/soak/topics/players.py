"""The publisher and the Python readers of the soak's topics. They write to ``topics.log``.

A message's body is its number. Each topic has one publisher, so the numbers give the topic's order.
"""

import http.client
import random
import time
from contextlib import closing, suppress
from itertools import count
from urllib.parse import urlsplit

import simpleio

from ..basics import log_to, turns
from .checker import HISTORY, KEEP

RATE = 15  # publishes a second, on each topic
DROP_EVERY = 40  # publishes, on the topic that keeps little

log = log_to("topics.log")


def publish(server, name, seconds, seed):
    """It ends with a message that every reader must get."""
    topic, chance = server.topic(name, keep=KEEP[name]), random.Random(f"{seed} {name}")
    start, numbers = time.monotonic(), count()

    def offer(size, key=None):
        bodies = [next(numbers) for _ in range(size)]
        log("publishing", name, bodies, key)
        with suppress(simpleio.StoreError):
            topic.publish_many(bodies, key=key)
            log("published", name, bodies)
            return True

    for turn in turns(seconds, RATE):
        if name == "short" and turn % DROP_EVERY == DROP_EVERY - 1:
            log("dropping", name)
            with suppress(simpleio.StoreError):
                topic.drop()
        if chance.random() < 0.5:  # some keys change often, and some hardly ever
            offer(1, f"k{int(chance.expovariate(0.2))}")
        else:
            offer(chance.choices([1, 5, 30], [12, 6, 1])[0])
        time.sleep(max(0, start + turn / RATE - time.monotonic()))
    while True:
        with suppress(simpleio.StoreError):
            if offer(1):
                kept = topic.history(2 * KEEP["long"])
                return log("holds", name, {each.key: each.body for each in kept if each.key})
        time.sleep(0.1)


def subscribe(client, reader):
    for name in KEEP:
        log("subscribed", name, reader)
        subscription = client.subscribe(
            name, lambda message: log("got", message.topic, reader, message.body), history=HISTORY
        )
        subscription.signals.missed.connect(lambda each: log("missed", each.topic, reader), weak=False)


def read_plainly(url, name, reader="plain"):
    """As an ``EventSource`` does: it resumes after any cut, and stops for good at any status but 200."""
    log("subscribed", name, reader)
    last_id, retry_ms = "", 1000
    while True:
        headers = {"User": reader, "Accept": "text/event-stream"}
        with (
            suppress(OSError, http.client.HTTPException),
            closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection,
        ):
            headers |= {"Last-Event-ID": last_id} if last_id else {}
            connection.request("GET", f"/?topic={name}&history={HISTORY}", headers=headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    return log("refused", name, reader, response.status)
                for event in whole_events(response):
                    last_id, retry_ms = event.get("id", last_id), int(event.get("retry", retry_ms))
                    if event.get("event") == "simpleio:missed":
                        log("missed", name, reader)
                    elif "data" in event:
                        log("got", name, reader, int(event["data"]))
        time.sleep(retry_ms / 1000)


def whole_events(lines):
    fields = {}
    for line in lines:
        if line == b"\n":
            yield fields
            fields = {}
        else:
            name, _, value = line.decode().partition(":")
            fields[name] = value.strip()

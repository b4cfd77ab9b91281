"""Subscribers of topics: a crowd of bare sockets on one uvicorn worker, and one Python client."""

import asyncio
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import simpleio

from ..processes import gunicorn
from ..trials import CheckFailed
from .crowds import Line
from .interface import End
from .remote import App, AsgiApp, RemoteEnd, controlled, controlled_asgi


class Subscriber(Line):
    """It logs in with a token of its own, and resumes from its position."""

    application = "subscribers:crowd"
    position: str | None = None

    @property
    def topic(self) -> str:
        return "all"

    def greet(self) -> Iterator[None]:
        wanted = {"topic": self.topic, "since": self.position}
        headers = f"Accept: text/event-stream, application/json\r\nAuthorization: Bearer {self.number}\r\n"
        self.ask("POST", "/?simpleio=subscribe", json.dumps({"run": "r", "subscribe": [wanted]}), headers)
        yield
        if b"text/event-stream" not in self.head():
            raise CheckFailed("a subscription was not held as a stream")
        self.note(self.event())

    def note(self, event: bytes) -> list[Any]:
        """Returns its bodies."""
        bodies = []
        for part in json.loads(event.removeprefix(b"data:"))["parts"]:
            if "error" in part or "missed" in part:
                raise CheckFailed(f"a subscriber was told {part}")
            self.position = part["position"]
            bodies += [message["body"] for message in part.get("messages", ())]
        return bodies


class LoneSubscriber(Subscriber):
    application = "subscribers:loners"

    @property
    def topic(self) -> str:
        return f"topic-{self.number}"


class _Publisher:
    def __init__(self) -> None:
        hold = float(os.environ["BENCHMARK_PERIOD"])
        users = simpleio.server.bearer_tokens({str(number): f"user-{number}" for number in range(10_000)})
        self.server = simpleio.Server(
            os.environ["BENCHMARK_STORE"], authenticate=users, hold=hold, offline_after=2 * hold
        )
        self.server.may_subscribe(lambda user, topic: True)
        self.topics = [self.server.topic("all")]

    def enrol(self, count: int) -> None:
        """The server is told nothing of its audience."""

    async def publish(self, body: str) -> None:
        await asyncio.gather(*(topic.apublish(body, "data") for topic in self.topics))

    async def publish_keyed(self, count: int, gap: float) -> float:
        """Returns the share of a core that this process took meanwhile, in percent."""
        start, used = time.monotonic(), time.process_time()
        for number in range(count):
            await self.topics[0].apublish({"n": number, "value": 0.5}, key=f"gauge {number % 5}")
            await asyncio.sleep(start + (number + 1) * gap - time.monotonic())
        return 100 * (time.process_time() - used) / (time.monotonic() - start)


class _LonersPublisher(_Publisher):
    def enrol(self, count: int) -> None:
        self.topics = [self.server.topic(f"topic-{number}") for number in range(count)]


def crowd() -> AsgiApp:
    return controlled_asgi(publisher := _Publisher(), publisher.server.asgi)


def loners() -> AsgiApp:
    return controlled_asgi(publisher := _LonersPublisher(), publisher.server.asgi)


class _TopicEnd(End):
    def __init__(self, server: simpleio.Server, many: bool) -> None:
        super().__init__()
        self._topic, self._many = server.topic("burst", keep=100_000), many

    def send_all(self, bodies: Sequence[Any]) -> None:
        self.began = time.monotonic()
        if self._many:
            return self._topic.publish_many(bodies)
        for body in bodies:
            self._topic.publish(body)

    def begin_burst(self, template: Any, count: int) -> float:
        """Returns when its first publish was made."""
        self.burst(template, count)
        return self.began


def application(many: bool) -> App:
    server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
    server.may_subscribe(lambda user, topic: True)
    return controlled(_TopicEnd(server, many), server)


class OneSubscriber(End):
    def __init__(self, server: RemoteEnd) -> None:
        super().__init__()
        self._server = server

    def send_all(self, bodies: Sequence[Any]) -> None:
        raise NotImplementedError

    def rate(self, template: Any, count: int) -> float:
        """Messages a second, from the first publish to the last handler."""
        began = self._server.call("begin_burst", template, count)
        return count / float(self.arrival_times(template, count)[-1] - began)


@contextmanager
def one(many: bool) -> Iterator[OneSubscriber]:
    with gunicorn(f"{__name__}:application({many})") as served, simpleio.Client(served.url) as client:
        end = OneSubscriber(RemoteEnd(served.url))
        subscription = client.subscribe("burst", lambda message: end.arrived(message.body))
        while subscription.position is None:
            time.sleep(0.01)
        yield end

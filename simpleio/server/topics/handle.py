"""What `Server.topic` gives: a handle with which to publish to one topic, and to look at it."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ... import observer, options
from ...errors import QueueFull
from ...protocol import topics as wire
from ...protocol.bodies.codec import Codec
from ...protocol.headers import checked
from ...protocol.messages import TopicMessage
from ..log.log import ENTRIES_A_STEP
from ..log.records import Sent
from ..runtime import ServerRuntime
from ..stores.contract import Store
from ..transactor import Transactor
from . import subscribers
from .topic import MAX_KEYS, PREFIX, Item, Topic, key_of


class TopicHandle:
    """A topic, from `Server.topic`. Every method is safe from any thread.

    Those that are not async block on the store. All may raise ``StoreError`` and ``Closed``.
    """

    def __init__(self, runtime: Callable[[], ServerRuntime], codec: Codec, name: str, keep: int) -> None:
        self.name = name
        self._runtime = runtime  # asked each time, so that a handle outlives a fork
        self._codec = codec
        self._key = key_of(name)
        self._keep = keep

    def __repr__(self) -> str:
        return f"<Topic {self.name!r}>"

    def publish(
        self,
        body: Any = None,
        event: str | None = None,
        ttl: float | None = None,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        transaction: object = None,
    ) -> None:
        """Append a message, for whoever subscribes now or later.

        With a ``key`` it replaces the earlier message with that key, and has no ttl unless it is given one.
        A body of None then ends the key. ``headers`` and ``transaction`` are as for `Server.send`. Raises
        ``QueueFull`` if the topic's keys leave no room, and what `Server.send` does for a bad body.
        """
        self._publish([self._codec.encode(body)], event, ttl, key, headers, transaction)

    def publish_many(
        self,
        bodies: Iterable[Any],
        event: str | None = None,
        ttl: float | None = None,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        transaction: object = None,
    ) -> None:
        """Like `publish` for each body, in one commit."""
        encoded = self._codec.encode_all(bodies)
        self._publish(encoded if key is None else encoded[-1:], event, ttl, key, headers, transaction)

    async def apublish(
        self,
        body: Any = None,
        event: str | None = None,
        ttl: float | None = None,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`publish`, without blocking the event loop. If it is cancelled, the message may still be stored."""
        await self._runtime().use_store(partial(self.publish, body, event, ttl, key=key, headers=headers))

    def _publish(
        self,
        bodies: list[bytes],
        event: str | None,
        ttl: float | None,
        key: str | None,
        headers: Mapping[str, str] | None,
        transaction: object,
    ) -> None:
        if event is not None or ttl is not None:
            _check_message(event, ttl)
        runtime = self._runtime()
        sent = Sent(runtime.sender.token(), "", bodies, event, ttl or runtime.rules.ttl, keep=self._keep)
        if key is not None:
            sent.key = options.text("key", key, wire.MAX_KEY)
            if ttl is None and sent.holds_a_key:
                sent.ttl = math.inf
        if headers is not None:
            sent.headers = checked(headers)
        if not bodies:
            return
        if (watcher := observer.current) is None:
            return self._store(runtime, sent, transaction, sent.headers)
        watcher.publish(event, sent.headers, partial(self._store, runtime, sent, transaction), len(bodies))

    def _store(
        self, runtime: ServerRuntime, sent: Sent, transaction: object, headers: observer.Headers
    ) -> None:
        sent.headers = headers
        if transaction is not None:
            runtime.staging.append(self._key, sent, transaction)
        elif not runtime.transact(self._key, sent.offer_to):
            raise QueueFull(f"the topic has {MAX_KEYS:,} keys, or its keys fill max_mailbox_bytes")

    def position(self) -> str:
        """An opaque, URL-safe string for the present end of the topic, from which a page can subscribe."""
        return str(self._runtime().transact(self._key, Topic.head))

    def history(self, limit: int = 100) -> list[TopicMessage]:
        """The latest ``limit`` messages that are kept, with a key or without, oldest first."""
        options.count("limit", limit)
        items, now = self._runtime().transact(self._key, lambda topic: (topic.latest(limit), topic.now))
        return [self._message(item, now) for item in items]

    def _message(self, item: Item, now: float) -> TopicMessage:
        each = subscribers.published(item, now)
        return wire.message_of(self.name, each, self._codec.decode(each.body))

    def drop(self) -> int:
        """Remove all its messages, and return how many. Subscribers are then told ``missed``."""
        return drop(self._runtime().transactor, self._key)


def topic_names(store: Store) -> list[str]:
    return sorted(key.removeprefix(PREFIX) for key in store.keys(PREFIX))


def drop(transactor: Transactor, key: str) -> int:
    transactor.transact(key, Topic.accept_staged)
    count, before = 0, transactor.transact(key, lambda topic: topic.state.next)
    while (dropped := transactor.transact(key, partial(Topic.drop_before, number=before))) == ENTRIES_A_STEP:
        count += dropped
    return count + dropped


def _check_message(event: str | None, ttl: float | None) -> None:
    """An event's name becomes a line of a plain event stream."""
    options.message(event, ttl)
    if event is not None and (event.startswith(wire.RESERVED_EVENTS) or "\n" in event or "\r" in event):
        raise ValueError(f"a topic's event must not begin with {wire.RESERVED_EVENTS!r} or have a line break")

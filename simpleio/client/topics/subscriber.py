"""Drives the topics' core: its requests on lanes, and its news to the subscriptions on the dispatch thread.

The lock is taken once for each turn of the dispatch thread, and not for each message. That is safe because
only that thread takes from the inbox, or looks into the news at its front.

Invariant: news is handed over in the order in which it came, and only while the client is connected.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from ... import observer
from ..._system import forks
from ..._system.threads import let_others_run
from ...errors import Closed, Error, ProtocolError
from ...protocol.bodies.codec import parse
from ...protocol.ids import new_token
from ...protocol.messages import TopicMessage
from ...protocol.topics import QUERY, SubscribeResponse
from ...protocol.wire import Encoded
from .. import clock
from ..drivers import Driver, Host
from ..link.retry import RetryState
from ..monitor import CLOSED, TURN_S
from .protocol import Answer, News, Reader, SubscribeCall, TopicLane, TopicsProtocol
from .subscription import Subscription

_responses = msgspec.json.Decoder(SubscribeResponse)


class Subscriber(Driver):
    def __init__(self, host: Host) -> None:
        settings = host.config.settings
        retry = RetryState(settings.backoff, settings.disconnected_after)
        self._core = TopicsProtocol[Subscription](
            new_token(), retry, settings.poll_timeout, settings.event_streams, settings.timings
        )
        super().__init__(host, self._core, list(TopicLane))
        self._scheduled = self._in_turn = False

    def subscribe(
        self,
        topic: str,
        handler: Callable[[TopicMessage], object],
        since: str | None,
        history: int,
        decode: Callable[[Any], Any],
    ) -> Subscription:
        subscription = Subscription(topic, handler, since, decode, self._remove)
        with self._host.monitor.lock, self._host.monitor.changing:
            if self._core.is_over:
                raise Closed(CLOSED)
            self._core.add(Reader(subscription, topic, since, history))
            self._progressed()
        return subscription

    def _remove(self, subscription: Subscription) -> None:
        with self._host.monitor.lock, self._host.monitor.changing:
            self._core.remove(subscription)
            self._progressed()

    # For the runtime

    @property
    def busy(self) -> bool:
        return self._in_turn

    @property
    def backlog(self) -> int:
        return self._core.backlog

    def hurry(self) -> None:
        self._core.hurry()
        self._progressed()

    def wind_up(self, deadline: float) -> None:
        self._core.is_over = True
        for reader in self._core.readers:
            reader.owner._closed = True
        self._progressed()

    # For the lanes

    def _encode(self, call: SubscribeCall) -> Encoded:
        return Encoded(msgspec.json.encode(call.request), QUERY)

    def _decode(self, call: SubscribeCall, data: bytes) -> Answer:
        try:
            response = parse(_responses, data)
        except ProtocolError as error:
            raise ProtocolError(f"the answer is not one to a subscription: {error}") from None
        for part in response.parts:
            if not 0 <= part.at < len(call.readers) or (part.position is None and part.error is None):
                raise ProtocolError("a part of the answer has no subscription, or no position")
        return Answer(response, len(data))

    def _report(self, error: Error | None) -> None:
        retry = self._core.retry
        self._warn_once(retry.is_down, "Subscriptions are retrying until it works: %s", retry.last_error)
        super()._report(error)

    def _progressed(self) -> None:
        super()._progressed()
        if self._core.inbox and self._lanes is not None and not self._scheduled:
            with suppress(RuntimeError):  # no thread can be started, so the next answer tries again
                self._host.dispatcher.submit(self._take_turn)
                self._scheduled = True

    # On the dispatch thread

    def _take_turn(self) -> None:
        monitor, inbox, generation = self._host.monitor, self._core.inbox, forks.generation
        until = clock.now() + TURN_S
        with monitor.lock:
            self._in_turn = True
        try:
            while inbox and self._hand_over(inbox[0], until, generation):
                with monitor.lock:
                    self._core.handed_over()
        finally:
            if forks.generation == generation:  # or else a handler forked, and this is the child
                with monitor.lock:
                    self._in_turn = self._scheduled = False
                    if self._core.is_over:
                        monitor.changed.notify_all()
                    self._progressed()
        if inbox:
            let_others_run()

    def _hand_over(self, news: News[Subscription], until: float, generation: int) -> bool:
        """False if the turn must end before all of it is done."""
        subscription, messages = news.reader.owner, news.messages
        if subscription._closed:
            return True
        if self._lanes is None:
            return False
        if news.error is not None:
            subscription._refused(news.error)
        if news.missed:
            news.missed, subscription.position = False, None
            subscription._missed()
        handle, received = subscription._handle, news.received
        for at in range(news.handled, len(messages)):
            moment = clock.now()
            if (
                moment > until
                or subscription._closed
                or self._lanes is None
                or forks.generation != generation
            ):
                return False
            each, news.handled = messages[at], at + 1
            if (watcher := observer.current) is None:
                handle(each, moment - received)
            else:
                subscription._handle_observed(each, moment - received, watcher)
            subscription.position = each.position
        if news.position is not None:
            subscription.position = news.position
        return forks.generation == generation

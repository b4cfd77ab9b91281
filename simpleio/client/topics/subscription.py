"""One subscription as the program sees it, and the calls into the program's code for it.

Invariant: whatever that code raises, a message is offered to it once, and the next one follows.
"""

import logging
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from ... import observer
from ..._system.log_limits import LogLimiter, kind_of
from ..._system.process import Birthplace
from ..._system.threads import forked_in_handler
from ...errors import Error
from ...protocol.messages import Ack, Failure, TopicMessage
from ...protocol.topics import Published, message_of
from ...signals import Signal

_NULL = Raw(b"null")


class SubscriptionSignals:
    def __init__(self) -> None:
        self.missed = Signal("It may have missed some messages, and starts afresh: (subscription)")
        self.error = Signal("It was refused, or a message or its handler failed: (subscription, error=...)")


class Subscription:
    """What `Client.subscribe` returns. It lasts until `close`, whether or not you keep it.

    ``position`` is just after the last message that was handled, for a later ``since=``. Without ``since``
    it is None until the subscription has started, and so it is after ``missed``. ``signals`` has ``missed``
    and ``error``.
    """

    def __init__(
        self,
        topic: str,
        handler: Callable[[TopicMessage], object],
        since: str | None,
        decode: Callable[[Any], Any],
        remove: Callable[["Subscription"], None],
    ) -> None:
        self.topic = topic
        self.position = since
        self.signals = SubscriptionSignals()
        self._handler = handler
        self._decode = decode
        self._remove = remove
        self._closed = False
        self._birthplace = Birthplace()
        self._log_limiter = LogLimiter()

    def close(self) -> None:
        """Handle no more messages. It does not block, so a handler that is under way still finishes."""
        self._closed = True
        if self._birthplace.here:
            self._remove(self)

    def __repr__(self) -> str:
        state = "not started" if self.position is None else f"at {self.position}"
        is_closed = self._closed or not self._birthplace.here
        return f"<Subscription to {self.topic!r}, {'closed' if is_closed else state}>"

    # On the dispatch thread, without the lock

    def _handle(self, each: Published, waited: float) -> Ack | None:
        """Returns the failure, if there was one."""
        try:
            ends_a_key = each.key is not None and each.body == _NULL  # whatever type the bodies have
            message = message_of(self.topic, each, None if ends_a_key else self._decode(each.body))
            if message.ttl is not None:
                message.ttl = message.ttl - waited if message.ttl > waited else 0.0
            self._handler(message)
        except BaseException as error:  # even KeyboardInterrupt: this thread has nobody to pass it to
            if forked_in_handler():
                raise
            text = "A message of topic %r failed"
            self._log_limiter.log(logging.ERROR, text, self.topic, error=error, kind=kind_of(error))
            self.signals.error.emit(self, error=error)
            return Failure.of(each.position, "the handler failed", error)
        return None

    def _handle_observed(self, each: Published, waited: float, watcher: observer.Observer) -> None:
        run = watcher.handle("client", each.event, False, each.headers)
        with run.active():
            failure = self._handle(each, waited)
        run.end(failure or Ack(each.position))

    def _missed(self) -> None:
        if self.signals.missed.offer(self) is None:
            self._log_limiter.log(logging.WARNING, "Messages of topic %r may have been missed", self.topic)

    def _refused(self, error: Error) -> None:
        if self.signals.error.offer(self, error=error) is None:
            self._log_limiter.log(logging.WARNING, "Cannot subscribe to topic %r: %s", self.topic, error)

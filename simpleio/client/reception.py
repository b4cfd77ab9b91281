"""Hands the inbox to the user: to handlers on the dispatch thread, or to `receive`."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial

from .._system.threads import Dispatcher, forked_in_handler, log, report
from ..errors import Error
from ..protocol.messages import Ack, Envelope, Message
from .config import Config
from .inbox import Inbox


class Reception:
    def __init__(
        self,
        config: Config,
        inbox: Inbox,
        lock: "threading.RLock",
        dispatcher: Dispatcher,
        owner: Callable[[], object],
        progressed: Callable[[], None],
    ) -> None:
        self._config = config
        self._inbox = inbox
        self._lock = lock
        self._dispatcher = dispatcher
        self._owner = owner
        self._progressed = progressed
        self._scheduled = False
        self.accepting = False  # while false, only messages that are already confirmed are handled
        self.busy = False  # a handler is running

    @property
    def has_work(self) -> bool:
        """Whether handlers have something to do. Needs the lock, as do `schedule` and `take`."""
        allowed = self.accepting or self._inbox.ack_on_arrival
        return allowed and bool(self._inbox.envelopes) and bool(self._config.handlers)

    def schedule(self) -> None:
        if not self._scheduled and self.has_work:
            self._scheduled = True
            self._dispatcher.submit(self._drain)

    def take(self) -> Message | None:
        """The next message for `receive`, acknowledged."""
        while not self._config.handlers and (envelope := self._inbox.take()) is not None:
            try:
                body = self._config.codec.decode(envelope.body)
            except Error as error:
                self._dispatcher.submit(partial(log.warning, "A message failed: %s", error))
                self._done(envelope, Ack(envelope.id, error=str(error)))
            else:
                self._done(envelope, Ack(envelope.id))
                return Message(envelope.id, envelope.event, body, envelope.date)
        return None

    def _done(self, envelope: Envelope, ack: Ack) -> None:
        inbox = self._inbox
        cramped = not inbox.roomy
        if inbox.handled(envelope, ack) or (cramped and inbox.roomy) or not self.accepting:
            self._progressed()

    def _drain(self) -> None:
        """Handle messages for a moment, then go to the back of the queue so that callbacks get a turn."""
        inbox, run, owner = self._inbox, self._config.handlers.run, self._owner()
        replies = not inbox.ack_on_arrival
        until, pid = time.monotonic() + 0.01, os.getpid()
        with self._lock:
            envelope = self._next(until)
        while envelope is not None:
            try:
                ack = run(owner, envelope, replies, envelope.date)
            except BaseException as error:  # such as KeyboardInterrupt; this thread has nobody to pass it to
                if forked_in_handler():
                    raise
                report("A handler failed", error)
                ack = Ack(envelope.id, error="the handler failed")
            if os.getpid() != pid:
                return
            with self._lock:
                self.busy = False
                self._done(envelope, ack)
                envelope = self._next(until)

    def _next(self, until: float) -> Envelope | None:
        in_time = time.monotonic() < until
        envelope = self._inbox.take() if in_time and self.has_work else None
        self.busy = envelope is not None
        if envelope is None:
            self._scheduled = False
            if not in_time:
                self.schedule()
        return envelope

"""Hands the server's messages to the user: to handlers on the dispatch thread, or to `receive`.

Invariant: one message is out at a time, and the core gets exactly one ack for it, whatever its handler
raises. Without that ack the message would keep its place in the window for good. Handlers run outside the
lock, so that they can use the client.
"""

import threading
import time
from collections.abc import Callable

from .._system.process import Birthplace
from .._system.threads import Dispatcher, forked_in_handler, report
from ..handlers import Handlers
from ..protocol.messages import Ack, Envelope, Message
from .core.protocol import ClientProtocol

TURN = 0.01  # seconds for which handlers run before callbacks get a turn


class Reception:
    """A part of the runtime. Its public methods need the lock."""

    def __init__(
        self,
        core: ClientProtocol,
        handlers: Handlers,
        lock: "threading.RLock",
        dispatcher: Dispatcher,
        progressed: Callable[[], None],
    ) -> None:
        self._core = core
        self._handlers = handlers
        self._lock = lock
        self._dispatcher = dispatcher
        self._progressed = progressed
        self._birthplace = Birthplace()
        self._scheduled = False

    def schedule(self) -> None:
        """Have the dispatch thread run handlers, if they have something to do."""
        if self._scheduled:
            return
        if self._core.has_work_for_handlers and self._handlers:
            self._scheduled = True
            self._dispatcher.submit(self._take_turn)

    def take(self) -> Message | None:
        """The next message for `receive`, acknowledged."""
        handlers = self._handlers
        while not handlers and (envelope := self._core.take_for_receive()) is not None:
            opened = handlers.open(handlers.owner(), envelope, envelope.date, defer=self._dispatcher.submit)
            if isinstance(opened, Message):
                self._done(envelope, Ack(envelope.id), time.monotonic())
                return opened
            self._done(envelope, opened, time.monotonic())
        return None

    def _done(self, envelope: Envelope, ack: Ack, now: float) -> None:
        if self._core.handled(envelope, ack, now):
            self._progressed()

    def _take_turn(self) -> None:
        run, owner = self._handlers.run, self._handlers.owner()
        replies = not self._core.inbox.ack_on_arrival
        until = time.monotonic() + TURN
        with self._lock:
            envelope = self._next(in_time=True)
        while envelope is not None:
            try:
                ack = run(owner, envelope, replies, envelope.date)
            except BaseException as error:  # such as KeyboardInterrupt; this thread has nobody to pass it to
                if forked_in_handler():
                    raise
                report("A handler failed", error)
                ack = Ack(envelope.id, error="the handler failed")
            if not self._birthplace.here:  # the handler forked, and this is the child
                return
            with self._lock:
                now = time.monotonic()
                self._done(envelope, ack, now)
                envelope = self._next(now < until)

    def _next(self, in_time: bool) -> Envelope | None:
        envelope = self._core.take_for_handler() if in_time and self._handlers else None
        if envelope is None:
            self._scheduled = False
            if not in_time:
                self.schedule()
        return envelope

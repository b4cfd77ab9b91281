"""Events both ways on one duplex stream."""

import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .. import options
from .._system.threads import spawn
from ..errors import Closed, MessageTooLarge, ProtocolError, Timeout
from ..protocol.sse import MAX_EVENT_SIZE, SSEParser, SSEvent, encode_event
from ..signals import Signal
from .pipe import CHUNK, Pipe

LINGER_S = 1.0  # that a peer gets to close its end, after we have closed ours
RECHECK_S = 0.1  # between looks for a receiver while events wait: subscribing cannot wake a read
MAX_BACKLOG = 4 << 20  # bytes read for events that nobody has taken


class SSESignals:
    def __init__(self) -> None:
        self.event = Signal("Each event, in order: (sse, event=SSEvent)")


class SSE:
    """Owns a socket or a binary duplex file. Every method is safe from any thread.

    Events go to the receivers of ``signals.event``, on one thread. While none would be called they wait
    for `receive`, or for a receiver.
    """

    def __init__(
        self, stream: Any, *, max_event_size: int = MAX_EVENT_SIZE, write_timeout: float = 10
    ) -> None:
        self._parser = SSEParser(max_event_size)
        self._size = min(CHUNK, max_event_size)  # so that no whole event comes in a chunk that is refused
        self._write_timeout = options.seconds("write_timeout", write_timeout)
        self._pipe = Pipe(stream)
        self._changed = threading.Condition()
        self._events: deque[SSEvent] = deque()
        self._backlog = self._taken = 0
        self._keeping = False  # the peer ended the stream, so `receive` still gives what came before
        self._reading = self._pumping = self._ended = self._spoken = False
        self._failure: Exception | None = None
        self._signals: SSESignals | None = None
        self._screen: Callable[[bytes], None] | None = None
        self.closed = False

    @property
    def signals(self) -> SSESignals:
        with self._changed:
            if self._signals is None:  # most streams never need them
                self._signals = SSESignals()
                self._signals.event.on_new_receiver(self._subscribed)
            return self._signals

    def send_event(self, data: str, type: str = "message", id: str | None = None) -> None:
        """Block until the event is written. Raises ``Closed``.

        A peer that does not take it within ``write_timeout`` is dropped.
        """
        self._write(encode_event(data, type, id))

    def receive(self, timeout: float | None = None) -> SSEvent:
        """Block for the next event. Raises ``TimeoutError``, ``Closed`` or ``MessageTooLarge``."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._changed:
            while not self._events or (self.closed and not self._keeping):
                if self._ended or self._failure or self.closed:
                    raise self._failure or Closed("the stream is closed")
                if not self._fill(deadline) and not self._events:
                    raise Timeout("no event in time")
            if self._pumping and len(self._events) == 1:
                self._changed.notify_all()  # it may have stopped reading until the backlog is gone
            self._taken += 1
            return self._events.popleft()

    def __iter__(self) -> Iterator[SSEvent]:
        """`receive` until the stream ends."""
        while True:
            try:
                event = self.receive()
            except Closed:
                return
            yield event

    def close(self) -> None:
        """End the stream. Waits for a write in progress, then up to a second, so that nothing is cut off."""
        self.end()
        deadline = time.monotonic() + LINGER_S
        with self._changed:
            self._changed.wait_for(lambda: not self._reading, LINGER_S)
            idle = not self._reading
        if idle and not self._ended:
            self._pipe.drain(deadline - time.monotonic())
        self._pipe.close()

    def __enter__(self) -> "SSE":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, data: bytes, last: bool = False, deadline: float = math.inf) -> None:
        with self._pipe.writing:
            if self.closed:
                raise Closed("the stream is closed")
            try:
                self._pipe.write(data, min(deadline, time.monotonic() + self._write_timeout))
            except OSError as error:
                if isinstance(error, TimeoutError):  # otherwise the peer's last events can still be read
                    self._abort()
                raise Closed(f"the write failed: {error}") from error
            finally:
                if last:
                    self.end()
        if not self._spoken and not last:
            with self._changed:
                self._spoken = True
                self._changed.notify_all()

    def end(self) -> None:
        """Say that we have finished. An event that is being written is not cut."""
        with self._pipe.writing, self._changed:
            if not self.closed:
                self.closed = True
                self._pipe.shut(socket.SHUT_WR)
                self._changed.notify_all()

    def _abort(self) -> None:
        with self._changed:
            self.closed = True
            self._pipe.shut()
            self._changed.notify_all()

    def _fill(self, deadline: float) -> bool:
        """Read once, or wait for the thread that is reading. Needs ``_changed``. False at the deadline."""
        if self._reading:
            self._changed.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
            return time.monotonic() < deadline
        self._reading = True
        self._changed.release()
        try:
            chunk = self._pipe.read(deadline, self._size)
        finally:
            self._changed.acquire()
            self._reading = False
            self._changed.notify_all()
        if chunk is not None:
            self._take(chunk)
        return self._ended or time.monotonic() < deadline

    def _take(self, chunk: bytes) -> None:
        self._ended = not chunk
        if self._pipe.discarding:  # the writer may have taken the bytes before these
            return
        self._backlog = self._backlog + len(chunk) if self._events else 0
        try:
            if self._screen is not None:
                self._screen(chunk)
            self._events += self._parser.feed(chunk)
        except (MessageTooLarge, ProtocolError) as error:
            self._failure = error

    def _subscribed(self, *_: object, **__: object) -> None:
        with self._changed:
            self._changed.notify_all()
            if not self._pumping:
                self._pumping = True
                spawn("sse", self._pump, recover=lambda error: self._abort())

    def _pump(self) -> None:
        """Give events to receivers, until the stream ends."""
        signal = self.signals.event
        while (event := self._next_for(signal)) is not None:
            if signal.offer(self, event=event) is None:  # the last receiver has just left, or been muted
                with self._changed:
                    self._events.appendleft(event)
                    self._changed.notify_all()

    def _next_for(self, signal: Signal) -> SSEvent | None:
        with self._changed:
            while not self.closed:
                if self._events and signal.has_receiver_for(self):
                    return self._events.popleft()
                if self._events and (self._ended or self._failure or self._backlog > MAX_BACKLOG):
                    if not self._wait_for_taker(signal):
                        if not self._ended and self._failure is None:
                            self._failure = ProtocolError("nobody is taking this stream's events")
                        break
                elif self._ended or self._failure:
                    break
                else:
                    self._fill(time.monotonic() + RECHECK_S if self._events else math.inf)
            return None

    def _wait_for_taker(self, signal: Signal) -> bool:
        """False if no event is taken in time. Needs ``_changed``."""
        taken = self._taken
        return self._changed.wait_for(
            lambda: self.closed or self._taken != taken or signal.has_receiver_for(self),
            LINGER_S if self._ended else self._write_timeout,
        )

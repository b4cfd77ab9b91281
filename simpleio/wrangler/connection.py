"""One client's stream, as the wrangler holds it."""

import logging
import re
from collections.abc import Callable
from typing import Any

from ..errors import Closed, Error, ProtocolError
from ..protocol.sse import SSEvent, encode_event
from .stream import LINGER_S, SSE

log = logging.getLogger("simpleio")

SUCCESS, ERROR = "replySuccess", "replyError"
FIRST_REPLY_S = 0.5  # that a half-closed appConnect client waits for the server to speak

Callback = Callable[[str | None], object]

_REQUEST_LINE = re.compile(rb"[\r\n]*[^\s:]+ \S+ HTTP/")
_LINE_END = re.compile(rb"[\r\n]")


class AppConnection(SSE):
    """The wrangler's thread reads and closes it. ``later(self, seconds, action)`` sets its one timer."""

    def __init__(
        self, stream: Any, max_event_size: int, write_timeout: float, later: Callable[..., None]
    ) -> None:
        super().__init__(stream, max_event_size=max_event_size, write_timeout=write_timeout)
        self._later = later
        self._pumping = True
        self._opening = bytearray()
        self._screen = self._refuse_http
        self.answered = False
        self.fired = False  # its fireAndForget is being run, so closing does not refuse it

    def close(self) -> None:
        """Drop the client. What was sent to it is not cut off, and ``disconnect`` follows."""
        self.end()
        with self._changed:
            self._keeping = False
        self._later(self, LINGER_S, self._abort)

    def _refuse_http(self, chunk: bytes) -> None:
        """SSE would skip the headers and run the body, and any web page can POST to a loopback port."""
        self._opening += chunk
        if _LINE_END.search(chunk):
            self._screen = None
            if _REQUEST_LINE.match(self._opening):
                self.answered = True  # it gets no reply; `end` would take the locks in the wrong order here
                raise ProtocolError("this is not an HTTP server")
            self._opening.clear()

    def first_event(self, timeout: float) -> SSEvent | None:
        """None once the client has been told why there is none."""
        try:
            return self.receive(timeout)
        except TimeoutError:
            self.refuse(f"no whole first event came within {timeout} s: a blank line must end it")
        except Closed:
            self.refuse("the first event is unfinished: a blank line must end it")
        except Error as error:
            self.refuse(str(error))
        return None

    def refuse(self, why: str) -> None:
        self.answer(ERROR, why)

    def send_success(self, text: str = "", callback: Callback | None = None) -> None:
        """Reply, from any thread. ``callback`` gets None, or a string that says what went wrong."""
        _report(self.answer(SUCCESS, text), callback)

    def send_error(self, text: str, callback: Callback | None = None) -> None:
        """Like ``send_success``, with ``replyError``."""
        _report(self.answer(ERROR, text), callback)

    def answer(self, type: str, text: str) -> str | None:
        """Write the last event. Returns what went wrong."""
        data = encode_event(text, type)
        with self._changed:
            if self.answered:
                return "already answered"
            self.answered = self._pipe.discarding = True
        try:
            self._write(data, last=True)
        except Closed as error:
            return str(error)
        return None

    def time_out(self) -> None:
        self.refuse("no reply came within reply_timeout")

    def wait_answered(self) -> None:
        with self._changed:
            while not self.closed:
                self._changed.wait()

    def converse(self) -> None:
        """Pass events on until either side ends the stream."""
        self._pump()
        with self._changed:
            self._keeping = not self.closed
        if self._failure is not None:
            log.warning("Dropped a wrangler client: %s", self._failure)
            self.refuse(str(self._failure))
        with self._changed:
            self._changed.wait_for(lambda: self._spoken or self.closed, FIRST_REPLY_S)

    def finish(self) -> None:
        """Give the descriptor back."""
        if not self._ended:
            if self._reading:
                self._later(self, LINGER_S, self._abort)
            self._pipe.drain(LINGER_S)
        self._pipe.close()

    def evict(self, why: str) -> None:
        """End it now, whatever it is doing."""
        if not (self.answered or self._spoken or self.fired) and self._pipe.writing.acquire(blocking=False):
            try:
                self._write_timeout = 0
                self.refuse(why)
            finally:
                self._pipe.writing.release()
        self._abort()


def _report(problem: str | None, callback: Callback | None) -> None:
    if callback is not None:
        callback(problem)
    elif problem is not None:
        log.warning("A reply to a one-shot command was not delivered: %s", problem)

"""A connected socket that several threads may read, write and close, each with a deadline."""

import contextlib
import io
import math
import selectors
import socket
import threading
import time
from functools import partial
from typing import Any

from .._system.threads import spawn

CHUNK = 1 << 16

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # needs no descriptor of its own


class Pipe:
    def __init__(self, stream: Any) -> None:
        self._socket = _as_socket(stream)
        self._socket.setblocking(False)
        self._reading = threading.Lock()
        self._closing = threading.Lock()
        self.writing = threading.RLock()
        self.discarding = False  # input no longer matters, but a peer that is stuck sending it would not read

    def read(self, deadline: float, size: int = CHUNK) -> bytes | None:
        """Empty at the end of the stream, however it ended. None at the deadline."""
        with self._reading:
            while True:
                try:
                    return self._socket.recv(size)
                except BlockingIOError:
                    if not self._wait(selectors.EVENT_READ, deadline):
                        return None
                except OSError:
                    return b""

    def write(self, data: bytes, deadline: float) -> None:
        """Needs ``writing``. Raises ``OSError``, which at the deadline is a ``TimeoutError``."""
        rest, events = memoryview(data), selectors.EVENT_WRITE
        if self.discarding:
            events |= selectors.EVENT_READ
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                if not self._wait(events, deadline):
                    raise TimeoutError("the peer is not reading") from None
                if self.discarding and not self._discard():
                    events = selectors.EVENT_WRITE

    def _discard(self) -> bool:
        """False at the end of the stream. It takes no ``_reading``, which a reader may hold for ever."""
        try:
            return bool(self._socket.recv(CHUNK))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def _wait(self, events: int, deadline: float) -> bool:
        left = deadline - time.monotonic()
        if left <= 0:
            return False
        with _Selector() as selector:
            selector.register(self._socket, events)
            selector.select(None if left == math.inf else min(left, 86_400))
        return True

    def drain(self, seconds: float) -> None:
        """Closing with unread input resets the connection, and can cut off what we wrote."""
        deadline = time.monotonic() + seconds
        while self.read(deadline) and time.monotonic() < deadline:
            pass

    def shut(self, how: int = socket.SHUT_RDWR) -> None:
        """Shutting both ways wakes every thread that is waiting."""
        with self._closing:
            try:  # noqa: SIM105  # on a hot path
                self._socket.shutdown(how)
            except OSError:
                pass

    def close(self) -> None:
        self.shut()
        with self.writing, self._reading, self._closing:
            self._socket.close()


def _as_socket(file: Any) -> socket.socket:
    """A file can be neither timed out nor woken, so two threads copy it to and from a socket."""
    if isinstance(file, socket.socket):
        if hasattr(file, "do_handshake"):
            raise TypeError("a TLS socket cannot be read and written by two threads: end TLS in a proxy")
        return file
    if isinstance(file, io.TextIOBase) or not (hasattr(file, "read") and hasattr(file, "write")):
        raise TypeError(f"the stream must be a socket or a binary duplex file, not {type(file).__name__}")
    near, far = socket.socketpair()
    spawn("file-in", partial(_copy_in, file, far.dup()))
    spawn("file-out", partial(_copy_out, far, file))
    return near


def _copy_in(file: Any, sink: socket.socket) -> None:
    read = getattr(file, "read1", file.read)
    with sink:
        with contextlib.suppress(OSError, ValueError):
            while data := read(CHUNK):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def _copy_out(source: socket.socket, file: Any) -> None:
    with contextlib.suppress(OSError, ValueError), contextlib.closing(file), source:
        try:
            while data := source.recv(CHUNK):
                while data:
                    written = file.write(data)
                    if written is None and not isinstance(file, io.RawIOBase):
                        break  # only a raw file means by this that it took nothing
                    data = data[written:]
                file.flush()
        finally:
            source.shutdown(socket.SHUT_RDWR)

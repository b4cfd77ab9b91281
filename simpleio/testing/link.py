"""A TCP proxy on loopback that misbehaves on request."""

import contextlib
import random
import re
import socket
import struct
import threading
import time
from collections import deque
from functools import partial
from urllib.parse import urlsplit, urlunsplit

from .. import options
from .._system.threads import join, spawn

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class _Connection:
    def __init__(self, near: socket.socket, far: socket.socket) -> None:
        self.near = near
        self.far = far
        self.budget: int | None = None  # bytes that pass, in both directions together, before the cut
        self.pumps = 2
        self.ended = False
        self.request = bytearray()
        self.active_at = time.monotonic()
        self.forgotten = False

    def end(self) -> None:
        self.ended = True
        for end in (self.near, self.far):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class FaultyLink:
    """Stands between a client and the server at ``url``. Point the client at this object's ``url``.

    With ``cut_after=(low, high)``, each connection is cut after a random number of bytes in that range,
    counting both directions; a request or response above ``high`` never gets through. With
    ``late_copies``, that share of plain HTTP requests reaches the server a second time, after later ones.
    With ``upload_rate``, all connections share that many bytes a second towards the server. With
    ``forget_after``, a connection that is idle for that many seconds passes nothing more, and neither end
    is told, as with a NAT. All four are attributes that may be changed at any time. ``cuts`` and ``copies``
    count what was done, and ``uploaded`` the bytes that went towards the server.
    """

    def __init__(
        self,
        url: str,
        *,
        cut_after: tuple[int, int] | None = None,
        late_copies: float = 0,
        upload_rate: int | None = None,
        forget_after: float | None = None,
        seed: int | None = None,
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("url must be a full URL whose scheme is http:// or https://")
        if cut_after is not None:
            low = options.count("cut_after's low", cut_after[0])
            options.count("cut_after's high", cut_after[1], least=low)
        if not 0 <= late_copies <= 1:
            raise ValueError(f"late_copies must be from 0 to 1, not {late_copies}")
        self.upload_rate = None if upload_rate is None else options.count("upload_rate", upload_rate)
        self.forget_after = None if forget_after is None else options.seconds("forget_after", forget_after)
        self.cut_after = cut_after
        self.late_copies = late_copies
        self.cuts = self.copies = self.uploaded = 0
        self._line_free_at = 0.0
        self._target = (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
        self._random = random.Random(seed)
        self._changed = threading.Condition()
        self._stalled = self._refusing = self._closed = False
        self._connections: set[_Connection] = set()
        self._old_requests: deque[bytes] = deque()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._address = self._listener.getsockname()
        self.url = urlunsplit(parts._replace(netloc=f"127.0.0.1:{self._address[1]}"))
        self._threads: list[threading.Thread] = []
        self._acceptor = spawn("link", self._accept)

    def cut(self) -> None:
        """Cut every open connection now."""
        with self._changed:
            for connection in self._connections:
                self._cut(connection)

    def stall(self) -> None:
        """Keep connections open, and pass nothing, until `restore`."""
        with self._changed:
            self._stalled = True

    def refuse(self) -> None:
        """Cut every connection, and reset each new one, until `restore`."""
        with self._changed:
            self._refusing = True
            self.cut()

    def restore(self) -> None:
        """End a stall or a refusal."""
        with self._changed:
            self._stalled = self._refusing = False
            self._changed.notify_all()

    def close(self) -> None:
        """Close every connection, and stop listening."""
        with self._changed:
            if self._closed:
                return
            self._closed = True
            for connection in self._connections:
                connection.end()
            self._changed.notify_all()
        socket.create_connection(self._address).close()  # wakes `accept`
        join([self._acceptor, *self._threads], 2)
        self._listener.close()

    def __repr__(self) -> str:
        return f"<FaultyLink on port {self._address[1]}, {self.cuts} cuts>"

    def __enter__(self) -> "FaultyLink":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _accept(self) -> None:
        while not self._closed:
            near = self._listener.accept()[0]
            far = None if self._refusing or self._closed else self._dial()
            with self._changed:
                if far is None or self._refusing or self._closed:
                    near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    near.close()
                    if far is not None:
                        far.close()
                    continue
                connection = _Connection(near, far)
                self._connections.add(connection)
                for source, sink in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._start(partial(self._pump, connection, source, sink))

    def _start(self, work: "partial[None]") -> None:
        self._threads = [*filter(threading.Thread.is_alive, self._threads), spawn("link", work)]

    def _dial(self) -> socket.socket | None:
        try:
            far = socket.create_connection(self._target, timeout=5)
        except OSError:
            return None
        far.settimeout(None)
        return far

    def _cut(self, connection: _Connection) -> None:
        self.cuts += not connection.ended
        connection.end()
        self._changed.notify_all()

    def _pump(self, connection: _Connection, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while self._forward(connection, source.recv(1 << 16), sink):
                pass
        with self._changed:
            connection.end()
            self._changed.notify_all()
            connection.pumps -= 1
            if not connection.pumps:
                self._connections.remove(connection)
                connection.near.close()
                connection.far.close()

    def _forward(self, connection: _Connection, data: bytes, sink: socket.socket) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: not self._stalled or connection.ended)
            if connection.ended or not data:
                return False
            if self._forgets(connection):
                return True
            if sink is connection.far:
                self._upload(connection, len(data))
            if self.late_copies and sink is connection.far:
                self._copy(connection.request, data)
            allowed = len(data)
            if cut_after := self.cut_after:
                budget = self._random.randint(*cut_after) if connection.budget is None else connection.budget
                allowed = min(allowed, budget)
                connection.budget = budget - allowed
        sink.sendall(data[:allowed])
        if allowed < len(data):
            with self._changed:
                self._cut(connection)
        return allowed == len(data)

    def _forgets(self, connection: _Connection) -> bool:
        now = time.monotonic()
        if self.forget_after is not None and now - connection.active_at > self.forget_after:
            connection.forgotten = True
        connection.active_at = now
        return connection.forgotten

    def _upload(self, connection: _Connection, size: int) -> None:
        """Wait until the line has had time for these bytes, after those that are ahead of them."""
        self.uploaded += size
        if self.upload_rate is not None:
            now = time.monotonic()
            self._line_free_at = max(self._line_free_at, now) + size / self.upload_rate
            self._changed.wait_for(lambda: connection.ended, self._line_free_at - now)
            connection.active_at = time.monotonic()

    def _copy(self, request: bytearray, data: bytes) -> None:
        """Keep some whole requests, and let an old one go whenever a few newer ones are kept."""
        request += data
        head = request.find(b"\r\n\r\n") + 4
        declared = _CONTENT_LENGTH.search(request, 0, head)
        if head < 4 or len(request) < head + (int(declared[1]) if declared else 0):
            return
        if self._random.random() < self.late_copies:
            self._old_requests.append(bytes(request))
            if len(self._old_requests) > 3:
                self._old_requests.rotate(self._random.randrange(4))
                self.copies += 1
                self._start(partial(self._replay, self._old_requests.pop()))
        request.clear()

    def _replay(self, request: bytes) -> None:
        if (far := self._dial()) is not None:
            with far, contextlib.suppress(OSError):
                far.settimeout(0.2)  # long enough for the server to take it
                far.sendall(request)
                far.recv(1)

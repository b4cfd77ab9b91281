"""A listening socket, TCP or Unix, and the thread that accepts from it."""

import contextlib
import errno
import ipaddress
import logging
import os
import selectors
import socket
import socketserver
import stat
import threading
from collections.abc import Callable
from typing import Any

from .._system import forks
from .._system.process import Birthplace
from .._system.threads import join, spawn

log = logging.getLogger("simpleio")

Address = tuple[str, int] | str | os.PathLike[str]


class _Server(socketserver.TCPServer):
    """Hands each connection over. It has its own loop: ``serve_forever`` polls, and is slow to stop."""

    request_queue_size = socket.SOMAXCONN
    allow_reuse_address = os.name == "posix"

    def __init__(self, family: int, address: Any, take: Callable[[socket.socket], object]) -> None:
        self.address_family = family
        self._take = take
        super().__init__(address, socketserver.BaseRequestHandler)

    def server_bind(self) -> None:
        forks.keep_from_children(self.socket)
        super().server_bind()

    def server_activate(self) -> None:
        if isinstance(self.server_address, str):
            os.chmod(self.server_address, 0o600)  # nobody can connect before `listen`
        else:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        self.socket.setblocking(False)
        super().server_activate()

    def process_request(self, request: Any, client_address: Any) -> None:
        forks.keep_from_children(request)
        self._take(request)

    def serve_until(self, stop: socket.socket, stopped: threading.Event) -> None:
        with selectors.DefaultSelector() as selector, stop:
            selector.register(self, selectors.EVENT_READ)
            selector.register(stop, selectors.EVENT_READ)
            failing = False
            while selector.select() and not stopped.is_set():
                try:
                    self.process_request(*self.get_request())
                    failing = False
                except (BlockingIOError, ConnectionError):
                    pass
                except OSError as error:  # such as too many open files
                    if not failing:
                        log.warning("The wrangler cannot accept a client: %s", error)
                    failing = not stopped.wait(0.05)


class Listener:
    """``address`` is ``(host, port)``, with the port that was taken, or a Unix socket's path."""

    def __init__(self, address: Address, public: bool, take: Callable[[socket.socket], object]) -> None:
        self.address: tuple[str, int] | str
        self._file: tuple[str, os.stat_result] | None = None
        if isinstance(address, tuple):
            self._server = _Server(*_resolve(address, public), take)
            self.address = self._server.socket.getsockname()[:2]
        else:
            self.address = path = os.fspath(address)
            _remove_if_stale(path)
            self._server = _Server(socket.AF_UNIX, path, take)
            self._file = os.path.abspath(path), os.stat(path)
        self._birthplace = Birthplace()
        self._stopped = threading.Event()
        self._closing = threading.Lock()
        self._waker, stop = socket.socketpair()
        self._thread = spawn("listener", lambda: self._server.serve_until(stop, self._stopped))

    @property
    def closed(self) -> bool:
        return self._stopped.is_set()

    def close(self) -> None:
        """Stop accepting, at once. Clients that are already in carry on."""
        if not self._birthplace.here or not self._closing.acquire(blocking=False):
            return
        self._stopped.set()
        with self._waker:
            self._waker.shutdown(socket.SHUT_WR)
            join([self._thread], 1)
        if self._file is not None:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(self._file[0]), self._file[1]):
                    os.unlink(self._file[0])
        with contextlib.suppress(OSError):  # a child forked from C still has a copy, and the address
            self._server.socket.shutdown(socket.SHUT_RDWR)
        self._server.server_close()

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _resolve(address: tuple[str, int], public: bool) -> tuple[int, Any]:
    host, port = address[:2]
    found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    family, *_, resolved = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not public and not ipaddress.ip_address(resolved[0]).is_loopback:
        raise ValueError(
            f"{host!r} is not loopback, and the protocol has no authentication: pass public=True"
        )
    return family, resolved


def _remove_if_stale(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise FileExistsError(errno.EEXIST, "this exists, and is not a socket", path)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "another program is listening here", path)
    os.unlink(path)

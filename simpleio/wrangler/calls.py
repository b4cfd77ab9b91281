"""The client's end. A target is ``(host, port)``, a Unix socket's path, or a wrangler in this process."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator

from .. import options
from .._system import forks
from ..errors import Closed, ProtocolError, RemoteError, TransportError
from ..protocol.sse import SSEvent, encode_event
from .connection import ERROR, SUCCESS
from .listener import Address
from .stream import SSE
from .wrangler import APP_CONNECT, FIRE_AND_FORGET, ONE_SHOT_COMMAND, ClientWrangler

Target = Address | ClientWrangler

CONNECT_TIMEOUT_S = 10.0
FORGET_AFTER_S = 1.0


def fire_and_forget(target: Target, lines: str) -> None:
    """Send ``lines``. Waits up to a second for the wrangler to take them, so that calls stay in order.

    Raises ``RemoteError`` if it refuses in that time, and ``TransportError``.
    """
    with (
        _call(target, FIRE_AND_FORGET, lines, CONNECT_TIMEOUT_S) as sse,
        contextlib.suppress(Closed, TimeoutError),
    ):
        _text_of(sse.receive(FORGET_AFTER_S))


def one_shot_command(target: Target, lines: str, timeout: float = 60) -> str:
    """Block for the reply's text. Raises ``RemoteError``, ``TransportError`` or ``TimeoutError``."""
    deadline = time.monotonic() + options.seconds("timeout", timeout)
    with _call(target, ONE_SHOT_COMMAND, lines, timeout) as sse:
        try:
            return _text_of(sse.receive(deadline - time.monotonic()))
        except Closed:
            raise TransportError("the connection ended before the reply") from None


def app_connect(target: Target, lines: str) -> SSE:
    """Open a two-way stream. A refusal arrives as a ``replyError`` event. Raises ``TransportError``.

    The stream belongs to this process. In a forked child it raises ``Closed``.
    """
    return _open(target, APP_CONNECT, lines, CONNECT_TIMEOUT_S)


@contextlib.contextmanager
def _call(target: Target, purpose: str, lines: str, timeout: float) -> Iterator[SSE]:
    sse = _open(target, purpose, lines, timeout)
    try:
        yield sse
    finally:
        sse._pipe.close()  # with no lingering: only a reply could come, and we want none now


def _text_of(event: SSEvent) -> str:
    if event.type == ERROR:
        raise RemoteError(event.data)
    if event.type != SUCCESS:
        raise ProtocolError(f"the reply is an event of type {event.type[:60]!r}")
    return event.data


def _open(target: Target, purpose: str, lines: str, timeout: float) -> SSE:
    first = encode_event(lines, purpose)
    deadline = time.monotonic() + timeout
    near = _connect(target, timeout)
    forks.keep_from_children(near)  # or the wrangler would not see this process die
    sse = SSE(near, write_timeout=timeout)
    try:
        sse._write(first, deadline=deadline)
    except Closed as error:  # a refusal may be waiting to be read, and it says more
        if sse.closed:
            sse._pipe.close()
            raise TransportError(f"the wrangler did not take the event: {error}") from error
    return sse


def _connect(target: Target, timeout: float) -> socket.socket:
    if isinstance(target, ClientWrangler):
        near, far = socket.socketpair()
        forks.keep_from_children(far)
        target.new_client(far)
        return near
    try:
        if isinstance(target, tuple):
            near = socket.create_connection(target[:2], timeout)
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return near
        with contextlib.ExitStack() as stack:
            near = stack.enter_context(socket.socket(socket.AF_UNIX))
            near.settimeout(timeout)
            near.connect(os.fspath(target))
            stack.pop_all()
            return near
    except OSError as error:
        raise TransportError(f"cannot connect to {target}: {error}") from error

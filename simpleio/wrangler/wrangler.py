"""Takes clients in, and tells subscribed servers what each has come for."""

import logging
import socket
import threading
from functools import partial
from typing import Any

from .. import options
from .._system.log_limits import LogLimiter
from .._system.process import PerProcess
from .._system.threads import join, report
from ..handlers import public_text
from ..signals import Signal
from .connection import AppConnection
from .listener import Address, Listener
from .pool import ThreadPool
from .stream import SSE

log = logging.getLogger("simpleio")

FIRE_AND_FORGET, ONE_SHOT_COMMAND, APP_CONNECT = "fireAndForget", "oneShotCommand", "appConnect"

ROOM_WAIT_S = 0.1  # that a client waits for room: one that has had its reply may be just leaving
MAX_REFUSING = 256  # clients past the limit that are refused politely, each on a thread, at one time
JOIN_S = 0.5  # that `close` waits for receivers


class WranglerSignals:
    def __init__(self) -> None:
        self.fire_and_forget = Signal("(wrangler, lines=...)")
        self.one_shot_command = Signal("(wrangler, lines=..., send_success=..., send_error=...)")
        self.app_connect = Signal("(wrangler, lines=..., sse=..., drop_connection=...)")
        self.disconnect = Signal("Once for every client: (wrangler, sse=...)")


class _Clients:
    """What a wrangler has open in one process."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.pool = ThreadPool()
        self.listeners: list[Listener] = []
        self.connections: set[AppConnection] = set()
        self.admitted = 0


class ClientWrangler:
    """Stands between clients on raw streams and servers that subscribe to its ``signals``.

    Each client has a thread, on which its signals fire. Making a wrangler starts nothing.
    """

    def __init__(
        self,
        max_clients: int = 1024,
        first_event_timeout: float = 10,
        reply_timeout: float = 60,
        max_event_size: int = 1 << 20,
        write_timeout: float = 10,
    ) -> None:
        self._max_clients = options.count("max_clients", max_clients)
        self._first_event_timeout = options.seconds("first_event_timeout", first_event_timeout)
        self._reply_timeout = options.seconds("reply_timeout", reply_timeout)
        self._max_event_size = options.count("max_event_size", max_event_size)
        self._write_timeout = options.seconds("write_timeout", write_timeout)
        self.signals = WranglerSignals()
        self._clients = PerProcess(_Clients)
        self._log_limiter = LogLimiter()

    def listen(self, address: Address, public: bool = False) -> Listener:
        """Accept clients in the background, on ``(host, port)`` or a Unix socket's path.

        The protocol has no authentication, so a host that is not loopback raises ``ValueError`` unless
        ``public`` is true. An address that is in use raises ``OSError``.
        """
        listener, clients = Listener(address, public, self._accept), self._clients.get()
        with clients.lock:
            clients.listeners = [*(other for other in clients.listeners if not other.closed), listener]
        return listener

    def _accept(self, connection: socket.socket) -> None:
        """A failure with one client must not end the listener's thread."""
        try:
            self.new_client(connection)
        except Exception as error:
            connection.close()
            report("The wrangler could not take a client in", error, self._log_limiter)

    def new_client(self, stream: Any) -> SSE:
        """Take over a connected socket or a binary duplex file, and return its `SSE` at once."""
        clients = self._clients.get()
        with clients.lock:
            pool = clients.pool
            connection = AppConnection(stream, self._max_event_size, self._write_timeout, pool.later)
            swamped = len(clients.connections) >= self._max_clients + MAX_REFUSING
            clients.connections.add(connection)
        if not swamped:
            try:
                pool.run(partial(self._admit, clients, pool, connection))
                return connection
            except RuntimeError:
                log.warning("The wrangler cannot start another thread")
        connection.evict("the wrangler has too many clients")
        self._end(clients, pool, connection)
        return connection

    def close(self) -> None:
        """Close every listener and drop every client, at once. The wrangler can be used again afterwards."""
        clients = self._clients.get()
        with clients.lock:
            listeners, clients.listeners = clients.listeners, []
        for listener in listeners:
            listener.close()
        with clients.lock:
            connections, pool, clients.pool = list(clients.connections), clients.pool, ThreadPool()
        for connection in connections:
            connection.evict("the wrangler is closing")
        join(pool.dismiss(), JOIN_S)

    def __enter__(self) -> "ClientWrangler":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit(self, clients: _Clients, pool: ThreadPool, connection: AppConnection) -> None:
        with clients.lock:
            admitted = clients.lock.wait_for(lambda: clients.admitted < self._max_clients, ROOM_WAIT_S)
            clients.admitted += admitted
        try:
            if admitted:
                self._serve(pool, connection)
            else:
                connection.refuse(f"the wrangler already has max_clients={self._max_clients} clients")
        finally:
            with clients.lock:
                clients.admitted -= admitted
                clients.lock.notify()
            self._end(clients, pool, connection)

    def _end(self, clients: _Clients, pool: ThreadPool, connection: AppConnection) -> None:
        connection.end()
        if self.signals.disconnect.receivers:
            self.signals.disconnect.emit(self, sse=connection)
        connection.finish()
        pool.cancel(connection)
        clients.connections.discard(connection)

    def _serve(self, pool: ThreadPool, connection: AppConnection) -> None:
        event = connection.first_event(self._first_event_timeout)
        if event is None:
            return
        signals, lines = self.signals, event.data
        if event.type == ONE_SHOT_COMMAND:
            pool.later(connection, self._reply_timeout, connection.time_out)
            replies = {"send_success": connection.send_success, "send_error": connection.send_error}
            self._tell(connection, event.type, signals.one_shot_command, lines=lines, **replies)
            connection.wait_answered()
        elif event.type == FIRE_AND_FORGET:
            connection.fired = True
            self._tell(connection, event.type, signals.fire_and_forget, lines=lines)
        elif event.type != APP_CONNECT:
            known = f"{FIRE_AND_FORGET}, {ONE_SHOT_COMMAND} or {APP_CONNECT}"
            connection.refuse(f"unknown first event {event.type[:60]!r}: it must be {known}")
        elif self._tell(
            connection,
            event.type,
            signals.app_connect,
            lines=lines,
            sse=connection,
            drop_connection=connection.close,
        ):
            connection.converse()

    def _tell(self, connection: AppConnection, purpose: str, signal: Signal, **arguments: Any) -> bool:
        """Whether the subscribers took it. If not, the client has been told why."""
        failures = signal.offer(self, **arguments)
        if failures is None:
            self._log_limiter.log(logging.WARNING, "Nobody subscribes to %s", purpose, kind=purpose)
            connection.refuse(f"nobody subscribes to {purpose}")
            return False
        if failures:
            connection.refuse(public_text(failures[0]))
        return not failures


#: One shared wrangler for the process.
default_wrangler = ClientWrangler()

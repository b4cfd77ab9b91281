"""Takes clients in, and tells subscribed servers what each has come for."""

import logging
import socket
import threading
from functools import partial
from typing import Any

from .. import options
from ..echoes import Damper
from ..handlers import public_text
from ..process import PerProcess
from ..signals import Signal
from ..threads import join, report
from .crew import Crew
from .guest import Guest
from .listener import Address, Listener
from .stream import SSE

log = logging.getLogger("simpleio")

FIRE_AND_FORGET, ONE_SHOT_COMMAND, APP_CONNECT = "fireAndForget", "oneShotCommand", "appConnect"

ROOM_WAIT = 0.1  # seconds that a client waits for room: one that has had its reply may be just leaving
MAX_REFUSING = 256  # clients past the limit that are refused politely, each on a thread, at one time
JOIN = 0.5  # seconds that `close` waits for receivers


class WranglerSignals:
    def __init__(self) -> None:
        self.fire_and_forget = Signal("(wrangler, lines=...)")
        self.one_shot_command = Signal("(wrangler, lines=..., send_success=..., send_error=...)")
        self.app_connect = Signal("(wrangler, lines=..., sse=..., drop_connection=...)")
        self.disconnect = Signal("Once for every client: (wrangler, sse=...)")


class _Floor:
    """What a wrangler has open in one process."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.crew = Crew()
        self.listeners: list[Listener] = []
        self.guests: set[Guest] = set()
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
        self._floors = PerProcess(_Floor)
        self._damper = Damper()

    def listen(self, address: Address, public: bool = False) -> Listener:
        """Accept clients in the background, on ``(host, port)`` or a Unix socket's path.

        The protocol has no authentication, so a host that is not loopback raises ``ValueError`` unless
        ``public`` is true. An address that is in use raises ``OSError``.
        """
        listener, floor = Listener(address, public, self._accept), self._floors.get()
        with floor.lock:
            floor.listeners = [*(other for other in floor.listeners if not other.closed), listener]
        return listener

    def _accept(self, connection: socket.socket) -> None:
        """A failure with one client must not end the listener's thread."""
        try:
            self.new_client(connection)
        except Exception as error:
            connection.close()
            report("The wrangler could not take a client in", error, self._damper)

    def new_client(self, stream: Any) -> SSE:
        """Take over a connected socket or a binary duplex file, and return its `SSE` at once."""
        floor = self._floors.get()
        with floor.lock:
            crew = floor.crew
            guest = Guest(stream, self._max_event_size, self._write_timeout, crew.later)
            swamped = len(floor.guests) >= self._max_clients + MAX_REFUSING
            floor.guests.add(guest)
        if not swamped:
            try:
                crew.run(partial(self._attend, floor, crew, guest))
                return guest
            except RuntimeError:
                log.warning("The wrangler cannot start another thread")
        guest.evict("the wrangler has too many clients")
        self._see_off(floor, crew, guest)
        return guest

    def close(self) -> None:
        """Close every listener and drop every client, at once. The wrangler can be used again afterwards."""
        floor = self._floors.get()
        with floor.lock:
            listeners, floor.listeners = floor.listeners, []
        for listener in listeners:
            listener.close()
        with floor.lock:
            guests, crew, floor.crew = list(floor.guests), floor.crew, Crew()
        for guest in guests:
            guest.evict("the wrangler is closing")
        join(crew.dismiss(), JOIN)

    def __enter__(self) -> "ClientWrangler":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attend(self, floor: _Floor, crew: Crew, guest: Guest) -> None:
        with floor.lock:
            admitted = floor.lock.wait_for(lambda: floor.admitted < self._max_clients, ROOM_WAIT)
            floor.admitted += admitted
        try:
            if admitted:
                self._serve(crew, guest)
            else:
                guest.refuse(f"the wrangler already has max_clients={self._max_clients} clients")
        finally:
            with floor.lock:
                floor.admitted -= admitted
                floor.lock.notify()
            self._see_off(floor, crew, guest)

    def _see_off(self, floor: _Floor, crew: Crew, guest: Guest) -> None:
        guest.end()
        if self.signals.disconnect.receivers:
            self.signals.disconnect.emit(self, sse=guest)
        guest.finish()
        crew.cancel(guest)
        floor.guests.discard(guest)

    def _serve(self, crew: Crew, guest: Guest) -> None:
        event = guest.first_event(self._first_event_timeout)
        if event is None:
            return
        signals, lines = self.signals, event.data
        if event.type == ONE_SHOT_COMMAND:
            crew.later(guest, self._reply_timeout, guest.time_out)
            replies = {"send_success": guest.send_success, "send_error": guest.send_error}
            self._tell(guest, event.type, signals.one_shot_command, lines=lines, **replies)
            guest.wait_answered()
        elif event.type == FIRE_AND_FORGET:
            guest.fired = True
            self._tell(guest, event.type, signals.fire_and_forget, lines=lines)
        elif event.type != APP_CONNECT:
            known = f"{FIRE_AND_FORGET}, {ONE_SHOT_COMMAND} or {APP_CONNECT}"
            guest.refuse(f"unknown first event {event.type[:60]!r}: it must be {known}")
        elif self._tell(
            guest, event.type, signals.app_connect, lines=lines, sse=guest, drop_connection=guest.close
        ):
            guest.converse()

    def _tell(self, guest: Guest, envelope: str, signal: Signal, **arguments: Any) -> bool:
        """Whether the subscribers took it. If not, the client has been told why."""
        failures = signal.offer(self, **arguments)
        if failures is None:
            self._damper.log(envelope, logging.WARNING, "Nobody subscribes to %s", envelope)
            guest.refuse(f"nobody subscribes to {envelope}")
            return False
        if failures:
            guest.refuse(public_text(failures[0]))
        return not failures


#: One shared wrangler for the process.
default_wrangler = ClientWrangler()

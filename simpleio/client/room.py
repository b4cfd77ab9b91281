"""Makes a sender wait while the client holds too much.

Invariant: the messages that are pending, together with those on their way into the outbox, stay within
``max_pending`` and ``max_pending_bytes``. Otherwise an outage would use up the program's memory. An empty
queue takes any number of bytes, or a message that is larger than the limit could never be sent.
"""

from collections.abc import Callable
from typing import TypeVar

from .._system.threads import Dispatcher
from ..errors import QueueFull
from . import clock
from .config import Config
from .mailbox.sender import Sender
from .monitor import Monitor

T = TypeVar("T")

LOOK_EVERY_S = 0.05  # between looks for room, because a callback that ends notifies nobody


class Room:
    """A part of the runtime. `fits` and `wait` need the lock."""

    def __init__(self, sender: Sender, config: Config, monitor: Monitor, dispatcher: Dispatcher) -> None:
        self._sender = sender
        self._config = config
        self._monitor = monitor
        self._dispatcher = dispatcher
        self._max_callbacks = max(config.max_pending, 1000)
        self._storing: dict[object, tuple[int, int]] = {}  # counts and sizes on their way into the outbox

    def fits(self, count: int, size: int) -> bool:
        sender, config = self._sender, self._config
        if self._dispatcher.backlog > self._max_callbacks and not self._dispatcher.is_current:
            return False  # slow callbacks hold on to their deliveries
        if self._storing:
            for more, bytes_more in self._storing.copy().values():
                count, size = count + more, size + bytes_more
        if len(sender.pending) + count > config.max_pending:
            return False
        return sender.size + size <= config.max_pending_bytes or not sender.pending

    def wait(self, count: int, size: int) -> None:
        """Raises ``QueueFull`` after ``queue_timeout``, or ``Closed``."""
        monitor = self._monitor
        monitor.require_open()
        if self.fits(count, size):
            return
        # A lane sends when a logging handler does. It may not wait, because it is the one that makes room.
        timeout = 0 if monitor.on_a_lane else self._config.queue_timeout
        deadline = clock.now() + timeout
        while not self.fits(count, size):
            if (left := deadline - clock.now()) <= 0:
                why, cause = monitor.explain()
                ahead = f"{len(self._sender.pending)} messages and {self._dispatcher.backlog} callbacks"
                raise QueueFull(f"no room after {timeout} s, behind {ahead}: {why}") from cause
            monitor.changed.wait(min(left, LOOK_EVERY_S))
            monitor.require_open()

    def reserve_for(self, count: int, size: int, store: Callable[[], T]) -> T:
        """Wait for room, and keep it while ``store`` runs without the lock."""
        try:
            with self._monitor.lock:
                self.wait(count, size)
                self._storing[store] = count, size
            return store()
        finally:
            self._storing.pop(store, None)  # in one step, which no interrupt can come before

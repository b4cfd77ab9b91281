"""The user's view of the queues in which a client's messages and acks wait."""

from collections.abc import Callable
from typing import Any, Protocol

from .. import options
from .._system.threads import new_lock
from ..signals import Signal


class MultiplexerSignals:
    def __init__(self) -> None:
        self.messages = Signal("Each batch that leaves: (multiplexer, messages=[...])")


class Holder(Protocol):
    """A client's `Sending`, which has the queues."""

    def queued(self) -> list[Any]: ...

    def cancel_queued(self) -> list[Any]: ...

    def collect_for(self, duration: float) -> None: ...


class Multiplexer:
    """A thread-safe queue that lets its contents go in batches. No method waits for the network.

    With ``duration=0`` a batch leaves as soon as the line is free. A larger duration collects for that
    many seconds from the first arrival; a bad one raises ``ValueError`` or ``TypeError``.
    ``signals.messages`` fires for each batch, on the client's dispatch thread. One multiplexer serves one
    client, which does all the adding.
    """

    def __init__(self, duration: float = 0) -> None:
        self.signals = MultiplexerSignals()
        self._lock = new_lock()
        self._items: list[Any] = []  # while it serves no client
        self._client: Callable[[], Holder] | None = None
        self.duration = duration

    @property
    def duration(self) -> float:
        """The seconds for which a batch collects. A new value applies from the next batch."""
        return self._duration

    @duration.setter
    def duration(self, seconds: float) -> None:
        self._duration = options.seconds("Multiplexer duration", seconds, zero=True)
        if self._client is not None:
            self._client().collect_for(seconds)

    def add(self, item: Any) -> bool:
        """Queue ``item``. Returns whether the queue was empty.

        Raises ``TypeError`` once a client has this multiplexer: only ``client.send`` can number a message.
        """
        if self._client is not None:
            raise TypeError("this multiplexer belongs to a client: call client.send(body) to add a message")
        with self._lock:
            self._items.append(item)
            return len(self._items) == 1

    def get(self) -> list[Any]:
        """A copy of what is waiting: acks, then messages, each oldest first."""
        return self._items.copy() if self._client is None else self._client().queued()

    def reset(self) -> list[Any]:
        """Empty the queue and return what it held.

        In a client's queue this cancels the messages that have not left. Acks and messages that may have
        arrived stay, because dropping them would break the promise.
        """
        if self._client is not None:
            return self._client().cancel_queued()
        with self._lock:
            items, self._items = self._items, []
            return items

    def __repr__(self) -> str:
        return f"<Multiplexer duration={self._duration:g}>"

    # For the client

    def _in_use(self) -> bool:
        return self._client is not None or bool(self.get())

    def _serve(self, client: Callable[[], Holder]) -> None:
        """From now on show the queues of ``client()``, which is another one after a fork."""
        self._client = client

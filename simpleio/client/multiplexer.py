"""The queue in which messages and acks wait for the line."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Container
from typing import Any

from .. import options
from ..protocol.messages import Ack, ack_weight
from ..signals import Signal


class MultiplexerSignals:
    def __init__(self) -> None:
        self.messages = Signal("Each batch that leaves: (multiplexer, messages=[...])")


class Multiplexer:
    """A thread-safe queue that lets its contents go in batches.

    With ``duration=0`` a batch leaves as soon as the line is free. A larger duration collects for that
    many seconds from the first arrival. ``signals.messages`` fires for each batch, on the client's
    dispatch thread. One multiplexer serves one client, which does all the adding.
    """

    def __init__(self, duration: float = 0) -> None:
        self.duration = options.seconds("Multiplexer duration", duration, zero=True)
        self.signals = MultiplexerSignals()
        self.start_afresh()

    def start_afresh(self) -> None:
        """After a fork, what is queued is the parent's, and the lock may be held."""
        self.messages: deque[Any] = deque()
        self.acks: deque[Ack] = deque()
        self.on_reset: Callable[[], list[Any]] | None = None
        self._lock = threading.RLock()
        self._due = -math.inf

    def add(self, item: Any, now: float | None = None) -> bool:
        """Queue an item. Returns whether it is the first of its kind in the queue.

        Raises ``TypeError`` once a client has this multiplexer: only ``client.send`` can number a message.
        """
        if self.on_reset is not None:
            raise TypeError("this multiplexer belongs to a client: call client.send(body) to add a message")
        return self.put(item, now)

    def put(self, item: Any, now: float | None = None) -> bool:
        """`add`, for the client's own messages and acks."""
        queue = self.acks if type(item) is Ack else self.messages
        with self._lock:
            if self.duration and not self.messages and not self.acks:
                self._due = (time.monotonic() if now is None else now) + self.duration
            queue.append(item)
            return len(queue) == 1

    def get(self) -> list[Any]:
        """A copy of what is waiting: acks, then messages, each oldest first."""
        with self._lock:
            return [*self.acks, *self.messages]

    def reset(self) -> list[Any]:
        """Empty the queue and return what it held.

        In a client's queue this cancels the messages that have not left. Acks and messages that may have
        arrived stay, because dropping them would break the promise.
        """
        if self.on_reset is not None:
            return self.on_reset()
        with self._lock:
            items = self.get()
            self.acks.clear()
            self.messages.clear()
            return items

    @property
    def due(self) -> float:
        """When collecting ends."""
        return self._due

    def hurry(self) -> None:
        self._due = -math.inf

    def take_acks(self, budget: int, at_least_one: bool) -> tuple[list[Ack], int]:
        """Remove acks from the front, up to ``budget`` bytes. Returns them with their weight."""
        taken: list[Ack] = []
        size = 0
        with self._lock:
            for ack in self.acks:
                more = size + ack_weight(ack)
                if more > budget and (taken or not at_least_one):
                    break
                size = more
                taken.append(ack)
            for _ in taken:
                self.acks.popleft()
        return taken, size

    def take_messages(self, budget: int, at_least_one: bool, wanted: Container[str]) -> tuple[list[Any], int]:
        """Likewise for messages. Those whose id is not ``wanted`` are dropped."""
        taken: list[Any] = []
        size = 0
        with self._lock:
            queue = self.messages
            while queue:
                item = queue.popleft()
                if item.id in wanted:
                    if size + item.size > budget and (taken or not at_least_one):
                        queue.appendleft(item)
                        break
                    size += item.size
                    taken.append(item)
        return taken, size

    def put_back(self, messages: list[Any], acks: list[Ack]) -> None:
        """Return a batch to the front. It has been collected once, and does not wait again."""
        if messages or acks:
            with self._lock:
                self.messages.extendleft(reversed(messages))
                self.acks.extendleft(reversed(acks))
                self.hurry()

    def replace_messages(self, messages: list[Any]) -> None:
        with self._lock:
            self.messages.clear()
            self.messages.extend(messages)

"""The client's messages, from `send` until they are settled. Pure."""

import heapq
import math
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ..protocol.messages import Ack, weight
from .multiplexer import Multiplexer


class Outgoing(Struct, gc=False):
    """A message in the multiplexer."""

    id: str
    seq: int
    json: Raw
    event: str | None
    size: int
    deadline: float
    sends: int = 0  # requests that may have carried it to the server
    overdue: int = 0  # times that its ack did not come

    @property
    def body(self) -> Any:
        return msgspec.json.decode(self.json)

    def __repr__(self) -> str:
        return f"<Outgoing {self.id} event={self.event!r} {len(self.json)} bytes>"


class Sender:
    """Each unsettled message is in the multiplexer, in a request, or awaiting a late ack."""

    def __init__(self, queue: Multiplexer, stream: str, ack_timeout: float, next_seq: int = 1) -> None:
        self.queue = queue
        self.stream = stream
        self.next_seq = next_seq
        self.pending: dict[str, Outgoing] = {}  # in the order sent
        self.size = 0
        self.next_expiry = math.inf
        self.ack_timeout = ack_timeout
        self._awaiting: list[tuple[float, int, list[Outgoing]]] = []  # a heap, by when to send again

    @property
    def floor(self) -> int:
        """The lowest unsettled number."""
        for item in self.pending.values():
            return item.seq
        return self.next_seq

    def number(self, body: bytes, event: str | None, deadline: float) -> Outgoing:
        seq = self.next_seq
        self.next_seq = seq + 1
        id = f"{self.stream}.{seq}"
        return Outgoing(id, seq, Raw(body), event, weight(id, body, event), deadline)

    def add(self, item: Outgoing, now: float | None = None) -> bool:
        """Returns whether the queue was empty."""
        first = self.queue.put(item, now)  # before `pending`, so that Ctrl-C in between strands nothing
        self.pending[item.id] = item
        self.size += item.size
        if item.deadline < self.next_expiry:
            self.next_expiry = item.deadline
        return first

    def ready_at(self) -> float:
        """When there will be a batch to send."""
        resend = self._awaiting[0][0] if self._awaiting else math.inf
        return min(self.queue.due, resend) if self.queue.messages and self.pending else resend

    def take(self, budget: int, at_least_one: bool, unbroken: bool, now: float) -> tuple[list[Outgoing], int]:
        """The next batch and its weight. An ``unbroken`` one has consecutive numbers."""
        overdue: list[Outgoing] = []
        while self._awaiting and self._awaiting[0][0] <= now:
            overdue += heapq.heappop(self._awaiting)[2]
        self.put_back(sorted(overdue, key=lambda item: item.seq), overdue=True)
        items, size = self.queue.take_messages(budget, at_least_one, self.pending)
        if unbroken and items and items[-1].seq - items[0].seq >= len(items):
            cut = next(n for n, item in enumerate(items) if item.seq != items[0].seq + n)
            self.put_back(items[cut:])
            del items[cut:]
        for item in items:
            item.sends += 1
        return items, size

    def patience(self, item: Outgoing) -> float:
        """How long to wait for this message's ack: longer each time."""
        return self.ack_timeout * (1 << min(item.overdue, 5))

    def put_back(self, items: list[Outgoing], *, overdue: bool = False, left: bool = True) -> None:
        items = self.unsettled(items)
        for item in items:
            item.overdue += overdue
            item.sends -= not left
        self.queue.put_back(items, [])

    def await_acks(self, items: list[Outgoing], since: float) -> None:
        heapq.heappush(self._awaiting, (since + self.patience(items[0]), items[0].seq, items))

    def rewind(self) -> None:
        """Stop waiting for late acks, and queue those messages again in order."""
        if self._awaiting:
            waiting = [item for _, _, items in self._awaiting for item in items] + list(self.queue.messages)
            self._awaiting.clear()
            self.queue.replace_messages(sorted(self.unsettled(waiting), key=lambda item: item.seq))

    def unsettled(self, items: list[Outgoing]) -> list[Outgoing]:
        return [item for item in items if item.id in self.pending]

    def confirm(self, acks: list[Ack]) -> list[Ack]:
        """Settle what these acks confirm, and return the ones that were news."""
        news = []
        pending = self.pending
        for ack in acks:
            item = pending.get(ack.id)
            if item is not None and item.sends:
                del pending[ack.id]
                self.size -= item.size
                news.append(ack)
        self._tidy()
        return news

    def remove(self, items: list[Outgoing]) -> list[Outgoing]:
        """Give up on messages. Returns the ones that were still unsettled."""
        items = self.unsettled(items)
        for item in items:
            del self.pending[item.id]
            self.size -= item.size
        self._tidy()
        return items

    def expire(self, now: float) -> list[Outgoing]:
        if now < self.next_expiry:
            return []
        expired = self.remove([item for item in self.pending.values() if item.deadline <= now])
        soonest = min((item.deadline for item in self.pending.values()), default=math.inf)
        self.next_expiry = max(soonest, now + 1e-6 * len(self.pending))  # a long queue is scanned less often
        return expired

    def _tidy(self) -> None:
        while self._awaiting and not any(item.id in self.pending for item in reversed(self._awaiting[0][2])):
            heapq.heappop(self._awaiting)
        queued = self.queue.messages
        if len(queued) > 2 * len(self.pending):
            self.queue.replace_messages(self.unsettled(list(queued)))
        while queued and queued[0].id not in self.pending:
            self.queue.take_messages(0, False, self.pending)
        if not self.pending:
            self.size = 0
            self.pending.clear()  # gives back the table of a past burst

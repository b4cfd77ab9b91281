"""The client's messages, from `send` until they are settled: confirmed, expired, cancelled or given up.

Messages are numbered within a stream, and keep their numbers through every retry. That is how the server
tells a repeat, and the floor tells it which numbers it may forget.

Invariant: ``pending`` holds exactly the unsettled messages, in the order of sending, and each leaves
it once. Otherwise the floor would pass a message that is still to come, and the server would skip it. The
queue and the heaps may hold settled messages for a while, since taking one from the middle is slow.
"""

import heapq
from collections.abc import Iterable

from msgspec import Raw

from ...protocol.deadlines import Deadlines
from ...protocol.headers import are_essential, wire_size
from ...protocol.messages import Ack, weight
from ..link.calls import NEVER
from .queues import Outgoing, Queues
from .replay import Leftover, Streams


class Sender:
    """Each unsettled message is in the queue, in a request, or awaiting a late ack."""

    def __init__(self, queues: Queues, stream: str, ack_timeout: float) -> None:
        self.streams = Streams(stream)
        self.next_seq = 1
        self.pending: dict[str, Outgoing] = {}
        self.needing_headers: set[str] = set()  # those of them that must not go without their headers
        self.size = 0  # the weight of what is pending
        self.confirmed = 0  # so far
        self._copied = 0  # the last message that a copy took, which left it in the queue
        self._queues = queues
        self._ack_timeout = ack_timeout
        self._deadlines: Deadlines[str] = Deadlines(self.pending)
        self._awaiting: list[tuple[float, int, list[Outgoing]]] = []  # a heap, by when to send again
        self._held_back: tuple[str, float] | None = None  # whose handler said `Retry`, and until when

    @property
    def next_expiry(self) -> float:
        return self._deadlines.soonest

    @property
    def floor(self) -> int:
        """The lowest unsettled place in the order of sending."""
        for item in self.pending.values():
            return item.seq
        return self.next_seq

    @property
    def stream_floor(self) -> int:
        """The lowest unsettled number in the current stream."""
        return self.streams.floor(next(iter(self.pending), None)) if self.streams.replaying else self.floor

    @property
    def stream_is_over(self) -> bool:
        """Whether the current stream is all settled, and a later one has a message to send."""
        if not (self.streams.replaying and self.pending):
            return False
        return not self.streams.has(next(iter(self.pending)))

    def change_stream(self) -> None:
        self.streams.change_to(next(iter(self.pending)))

    def number(
        self, body: bytes, event: str | None, deadline: float, headers: dict[str, str] | None = None
    ) -> Outgoing:
        seq = self.next_seq
        self.next_seq = seq + 1
        id = f"{self.streams.fresh}.{seq}"
        return Outgoing(id, seq, Raw(body), event, weight(id, body, event), deadline, headers)

    def id_of(self, seq: int) -> str:
        """The id that `number` gives to the message in this place."""
        return f"{self.streams.fresh}.{seq}"

    def add(self, item: Outgoing, now: float) -> bool:
        """Queue the message that `number` has just made. Returns whether a request may now be due sooner."""
        first = self._queues.put_message(item, now)
        self.pending[item.id] = item
        if item.headers is not None:
            item.size += wire_size(item.headers)
            if are_essential(item.headers):
                self.needing_headers.add(item.id)
        self.size += item.size
        if item.deadline != NEVER:
            self._deadlines.add(item.id, item.deadline)
        return first or item.seq == self._copied + 1

    def continue_from(self, seq: int) -> None:
        """Give the next message this number, which an outbox has chosen."""
        self.next_seq = seq

    def restore(self, leftovers: list[Leftover], now: float) -> None:
        """Before any other, queue the messages of earlier runs, which for all we know have been sent."""
        places = self.streams.restore([each.id for each in leftovers])
        for place, each in zip(places, leftovers, strict=True):
            size = weight(each.id, each.body, each.event)
            body = Raw(each.body)
            self.add(Outgoing(each.id, place, body, each.event, size, each.deadline, each.headers, 1), now)

    def was_sent(self, id: str) -> bool:
        item = self.pending.get(id)
        return item is None or item.sends > 0

    def ready_at(self) -> float:
        """When there will be a batch to send."""
        resend = self._awaiting[0][0] if self._awaiting else NEVER
        at = min(self._queues.due, resend) if self._has_queued() else resend
        if self._held_back is not None and self._held_back[0] in self.pending:
            return max(at, self._held_back[1])
        return at

    def _has_queued(self) -> bool:
        queue = self._queues.messages
        if not (queue and self.pending):
            return False
        return not self.streams.replaying or self.streams.has(queue[0].id) or self.stream_is_over

    def hold_back(self, item: Outgoing, until: float) -> None:
        """Send nothing before ``until``, unless this message is settled meanwhile."""
        self._held_back = item.id, until

    def take(self, budget: int, at_least_one: bool, unbroken: bool, now: float) -> tuple[list[Outgoing], int]:
        """The next batch and its weight. An ``unbroken`` one has consecutive numbers."""
        overdue: list[Outgoing] = []
        while self._awaiting and self._awaiting[0][0] <= now:
            overdue += heapq.heappop(self._awaiting)[2]
        self.put_back(sorted(overdue, key=lambda item: item.seq), overdue=True)
        items, size = self._queues.take_messages(budget, at_least_one, self.pending)
        if self.streams.replaying:
            self.put_back([item for item in items if not self.streams.has(item.id)])
            items = [item for item in items if self.streams.has(item.id)]
            size = sum([item.size for item in items])
        has_gap = bool(items) and items[-1].seq - items[0].seq >= len(items)
        if unbroken and has_gap:
            cut = next(n for n, item in enumerate(items) if item.seq != items[0].seq + n)
            self.put_back(items[cut:])
            del items[cut:]
        for item in items:
            item.sends += 1
        return items, size

    @property
    def has_unsent(self) -> bool:
        """Whether the newest message is yet to leave for the first time."""
        return bool(self.pending) and not next(reversed(self.pending.values())).sends

    def copy(self) -> list[Outgoing]:
        """Every unsettled message, for a request that leaves them where they are."""
        items = list(self.pending.values())
        for item in items:
            item.sends += 1
        self._copied = self.next_seq - 1
        return items

    def patience(self, item: Outgoing) -> float:
        """How long to wait for this message's ack: longer each time."""
        return self._ack_timeout * (1 << min(item.overdue, 5))

    def renew_patience(self, items: list[Outgoing]) -> None:
        """The server is making progress, so their acks were not lost."""
        for item in items:
            item.overdue = 0

    def put_back(self, items: list[Outgoing], *, overdue: bool = False, left: bool = True) -> None:
        """Queue messages again. ``left`` is false if their request certainly ran nothing."""
        items = self.unsettled(items)
        for item in items:
            if overdue:
                item.overdue += 1
            if not left:
                item.sends -= 1
        self._queues.put_back(items, [])

    def await_acks(self, items: list[Outgoing], since: float) -> None:
        heapq.heappush(self._awaiting, (since + self.patience(items[0]), items[0].seq, items))

    def stop_awaiting_acks(self) -> None:
        """Stop waiting for late acks, and queue those messages again in order."""
        if self._awaiting:
            waiting = [item for _, _, items in self._awaiting for item in items] + list(self._queues.messages)
            self._awaiting.clear()
            self._queues.replace_messages(sorted(self.unsettled(waiting), key=lambda item: item.seq))

    def requeue_all(self) -> None:
        """With nothing in flight, queue every unsettled message again, wherever it was."""
        self._awaiting.clear()
        self._queues.replace_messages(self.pending.values())

    def recount(self, flying: list[Outgoing]) -> None:
        """Work all else out again from ``pending``. What is neither flying nor awaiting an ack is queued."""
        items = self.pending.values()
        away = {item.id for batch in (flying, *(each[2] for each in self._awaiting)) for item in batch}
        self._queues.replace_messages(item for item in items if item.id not in away)
        self.size = sum(item.size for item in items)
        self.needing_headers = {item.id for item in items if item.headers and are_essential(item.headers)}
        self._deadlines = Deadlines(self.pending)
        for item in items:
            if item.deadline != NEVER:
                self._deadlines.add(item.id, item.deadline)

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
        self.confirmed += len(news)
        if self.needing_headers:
            self.needing_headers.difference_update([ack.id for ack in news])
        self._tidy()
        return news

    def remove(self, items: list[Outgoing]) -> list[Outgoing]:
        """Give up on messages. Returns the ones that were still unsettled."""
        items = self.unsettled(items)
        for item in items:
            self.needing_headers.discard(item.id)
            del self.pending[item.id]
            self.size -= item.size
        self._tidy()
        return items

    def withdraw(self, ids: Iterable[str]) -> list[Outgoing]:
        """Remove and return those of these messages that have never left."""
        return self.remove([self.pending[id] for id in ids if not self.was_sent(id)])

    def expire(self, now: float) -> list[Outgoing]:
        """Remove and return the messages whose ttl is over, in the order sent."""
        return self.remove_in_order(self._deadlines.pop_expired(now))

    def remove_in_order(self, ids: Iterable[str]) -> list[Outgoing]:
        return self.remove(sorted([self.pending[id] for id in ids], key=lambda item: item.seq))

    def _tidy(self) -> None:
        while self._awaiting and not any(item.id in self.pending for item in reversed(self._awaiting[0][2])):
            heapq.heappop(self._awaiting)
        queues = self._queues
        if len(queues.messages) > 2 * len(self.pending):
            queues.replace_messages(self.unsettled(list(queues.messages)))
        if queues.messages and queues.messages[0].id not in self.pending:
            queues.take_messages(0, False, self.pending)  # drops the settled ones at the front
        self._deadlines.tidy()
        if not self.pending:
            self.size = 0
            self.pending.clear()  # gives back the table of a past burst

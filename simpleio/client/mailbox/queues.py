"""The two queues in which messages and acks wait for a request.

With a duration, the first arrival starts a period of collecting, so that a trickle leaves in few requests.

Invariant: each queue is oldest first, and a batch that comes back returns to the front. Otherwise a retry
would let later messages overtake it.
"""

from collections import deque
from collections.abc import Container, Iterable

import msgspec
from msgspec import Raw, Struct

from ...protocol.messages import Ack, ack_weight
from ..link.calls import NOW


class Outgoing(Struct, gc=False):
    """One of the client's messages. Only its `Sender` changes it."""

    id: str
    seq: int  # its place in the order of sending, which in this run's stream is its number
    json: Raw
    event: str | None
    size: int
    deadline: float
    headers: dict[str, str] | None = None
    sends: int = 0  # requests that may have carried it to the server
    overdue: int = 0  # times that its ack did not come

    @property
    def body(self) -> object:
        return msgspec.json.decode(self.json)

    def __repr__(self) -> str:
        return f"<Outgoing {self.id} event={self.event!r} {len(self.json)} bytes>"


class Queues:
    def __init__(self, duration: float = 0) -> None:
        self.messages: deque[Outgoing] = deque()
        self.acks: deque[Ack] = deque()
        self.due = NOW  # when collecting ends
        self.acks_since = NOW  # when the oldest ack was queued
        self.acks_can_wait = False  # nobody waits for any of them
        self._duration = duration

    def collect_for(self, duration: float) -> None:
        """Set the length of later periods of collecting."""
        self._duration = duration

    def hurry(self) -> None:
        """End this period of collecting, and let no queued ack wait for others."""
        self.due = self.acks_since = NOW

    def put_message(self, item: Outgoing, now: float) -> bool:
        """Returns whether it is the only message in the queue."""
        if self._duration:
            self._start_collecting(now)
        self.messages.append(item)
        return len(self.messages) == 1

    def put_ack(self, ack: Ack, now: float, can_wait: bool = False) -> bool:
        """Returns whether the acks may now be due sooner."""
        if self._duration:
            self._start_collecting(now)
        self.acks.append(ack)
        if len(self.acks) == 1:
            self.acks_since, self.acks_can_wait = now, can_wait
            return True
        if self.acks_can_wait and not can_wait:
            self.acks_can_wait = False
            return True
        return False

    def _start_collecting(self, now: float) -> None:
        if not self.messages and not self.acks:
            self.due = now + self._duration

    def take_acks(self, budget: int, at_least_one: bool) -> tuple[list[Ack], int]:
        """Remove acks from the front, up to ``budget`` bytes. Returns them with their weight."""
        taken: list[Ack] = []
        size = 0
        for ack in self.acks:
            more = size + ack_weight(ack)
            if more > budget and not at_least_one:
                break
            size, at_least_one = more, False
            taken.append(ack)
        for _ in taken:
            self.acks.popleft()
        return taken, size

    def take_remarks(self) -> list[Ack]:
        """Remove the acks that have an ``outcome``."""
        remarks = [ack for ack in self.acks if ack.outcome is not None]
        self.acks = deque(ack for ack in self.acks if ack.outcome is None)
        return remarks

    def take_messages(
        self, budget: int, at_least_one: bool, wanted: Container[str]
    ) -> tuple[list[Outgoing], int]:
        """Likewise for messages. Those whose id is not ``wanted`` are dropped."""
        taken: list[Outgoing] = []
        size = 0
        queue = self.messages
        while queue:
            item = queue.popleft()
            if item.id in wanted:
                if size + item.size > budget and not at_least_one:
                    queue.appendleft(item)
                    break
                size, at_least_one = size + item.size, False
                taken.append(item)
        return taken, size

    def put_back(self, messages: list[Outgoing], acks: list[Ack]) -> None:
        """Return a batch to the front. It has been collected once, and does not wait again."""
        if messages or acks:
            self.messages.extendleft(reversed(messages))
            self.acks.extendleft(reversed(acks))
            self.hurry()

    def replace_messages(self, messages: Iterable[Outgoing]) -> None:
        self.messages = deque(messages)

"""What the client has answered, so that a message which comes again is not run again.

A server repeats a message when it has lost the ack, or its store has been restored. Ids say nothing about
order, so they are remembered: in memory by `Answers`, and for the next run by way of a `Journal`.

Invariant: an id is known from its message's arrival until well after its ack is confirmed. Replies are
forgotten before ids are, so large ones cannot cause a repeat to run.
"""

from collections import deque

from ...protocol.limits import RECENT_BYTES
from ...protocol.messages import FORGOTTEN, Ack


class Answers:
    """Forgets a whole request's acks at a time, which costs little for each."""

    def __init__(self) -> None:
        self.by_id: dict[str, Ack | None] = {}  # None for a message that is still to be answered
        self._batches: deque[list[str]] = deque()  # of the ids of confirmed acks
        self._count = 0
        self._replies: deque[tuple[list[str], int]] = deque()  # likewise, with their weight
        self._bytes = 0

    def confirmed(self, acks: list[Ack], replies: list[Ack], size: int) -> None:
        """``replies`` are those of the acks that have a body or an error, and ``size`` is their weight."""
        self._batches.append([ack.id for ack in acks])
        self._count += len(acks)
        if replies:
            self._replies.append(([ack.id for ack in replies], size))
            self._bytes += size
        while self._bytes > RECENT_BYTES:
            ids, size = self._replies.popleft()
            self._bytes -= size
            for id in ids:
                if self.by_id.get(id) is not None:
                    self.by_id[id] = Ack(id, error=FORGOTTEN)

    def trim(self, keep: int) -> None:
        """Keep at least the latest ``keep``. No poll may be open, since it could still bring any of them."""
        by_id = self.by_id
        while self._batches and self._count - len(self._batches[0]) >= keep:
            ids = self._batches.popleft()
            self._count -= len(ids)
            for id in ids:
                if by_id.pop(id, id) is None:  # it has come again since, and is waiting
                    by_id[id] = None


class Journal:
    """How the owed acks differ from those in the outbox. One that is confirmed soon is never written."""

    def __init__(self, login: str | None = None) -> None:
        self.login = login  # stands for the user as whom the outbox's messages are sent
        self.changes: dict[str, Ack | None] = {}  # None for one to erase

    def owed(self, ack: Ack) -> None:
        self.changes[ack.id] = ack

    def confirmed(self, acks: list[Ack]) -> None:
        for ack in acks:
            if self.changes.pop(ack.id, None) is None:
                self.changes[ack.id] = None

    def take(self) -> dict[str, Ack | None]:
        changes, self.changes = self.changes, {}
        return changes

    def put_back(self, changes: dict[str, Ack | None]) -> None:
        """They could not be written."""
        self.changes = changes | self.changes

"""Which stream of messages the client is speaking in.

Each run numbers its messages in a fresh stream, so no number is used twice, whatever is restored or cloned.
But an earlier run's message may have reached the server, and only its own stream's session can tell. So an
outbox's leftovers keep their ids, and the client speaks in their streams first, the oldest first.

Invariant: a request carries the messages of ``current`` only, and that changes only when they are all
settled. Otherwise the server would refuse the request, or a later message could overtake an earlier one.
"""

from msgspec import Struct

from ...protocol.ids import sequence, split


class Leftover(Struct):
    """A message that an earlier run did not settle."""

    id: str
    body: bytes
    event: str | None
    deadline: float
    headers: dict[str, str] | None = None


class Streams:
    def __init__(self, fresh: str) -> None:
        self.fresh = self.current = fresh
        self.replaying = False  # `current` is an earlier run's
        self.end_told = False  # the server has been sent a floor past all of `current`
        self._ends: dict[str, int] = {}  # the number after each earlier stream's last

    def restore(self, ids: list[str]) -> list[int]:
        """Begin with the streams of these leftovers. Returns their places in the order of sending.

        The places are below zero, ahead of the fresh stream's numbers, and consecutive where the ids are.
        """
        places, place, previous = [], -2 * len(ids) - 1, ("", 0)
        for stream, number in map(split, ids):
            place += 1 if previous == (stream, number - 1) else 2
            places.append(place)
            previous = stream, number
            self._ends[stream] = number + 1
        if ids:
            self.change_to(ids[0])
        return places

    def has(self, id: str) -> bool:
        """Whether this message belongs to the current stream."""
        return sequence(id, self.current) > 0

    def floor(self, oldest: str | None) -> int:
        """The lowest unsettled number of an earlier run's stream, given the oldest unsettled id of all."""
        return sequence(oldest or "", self.current) or self._ends[self.current]

    def told(self, floor: int) -> None:
        if floor == self._ends.get(self.current):
            self.end_told = True

    def change_to(self, id: str) -> None:
        self.current = split(id)[0]
        self.replaying = self.current != self.fresh
        self.end_told = False

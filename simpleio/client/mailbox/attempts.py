"""One request as the core sees it, and what came of it."""

from collections.abc import Iterator
from enum import Enum

from msgspec import Struct

from ...errors import Error
from ...protocol.messages import Ack, Request, Response
from ..link.calls import HttpCall
from .queues import Outgoing


class Lane(Enum):
    """A connection, which carries one request at a time. Without overlap, POLL carries everything."""

    POLL = "poll"
    SEND = "send"
    ACK = "ack"
    COPY_1 = "copy-1"
    COPY_2 = "copy-2"
    COPY_3 = "copy-3"
    COPY_4 = "copy-4"

    __hash__ = object.__hash__  # Enum's own is written in Python, and lanes are looked up at every event

    def __init__(self, value: str) -> None:
        self.copies = value.startswith("copy")  # see `copies`


COPY_LANES = tuple(lane for lane in Lane if lane.copies)


class Attempt(HttpCall, frozen=True):
    """A call that carries the mailbox's request."""

    lane: Lane
    request: Request
    items: list[Outgoing]
    crowded: bool  # something that was ready did not fit

    @property
    def count(self) -> int:
        """Of messages and acks together."""
        return len(self.items) + len(self.request.acks)

    @property
    def has_bodies(self) -> bool:
        """Whether it carries anything that the user wrote: a message, a reply or a handler's error."""
        return bool(self.items) or any(ack.body or ack.error for ack in self.request.acks)

    @property
    def timed(self) -> bool:
        """Whether its duration tells of the network. A poll's tells only how long it was held."""
        return bool(self.items) or not self.wait

    @property
    def is_idle_poll(self) -> bool:
        """Whether it asked to be held, and carries no message."""
        return self.lane is Lane.POLL and not self.timed

    def was_acted_on(self, response: Response) -> bool:
        """The server ignores what a request carries, if that was made in another session."""
        return response.extra.session == self.request.extra.session

    def forget_acks(self) -> None:
        """An event of its stream has dealt with them, so its end must not queue them again."""
        self.request.acks = []

    def ids(self) -> Iterator[str]:
        yield from (ack.id for ack in self.request.acks)
        yield from (item.id for item in self.items)


class AttemptReport(Struct):
    """What the runtime has to tell the user about an attempt."""

    confirmed: list[Ack] = []
    refused: list[tuple[Outgoing, Error]] = []
    missed: bool = False
    error: Error | None = None

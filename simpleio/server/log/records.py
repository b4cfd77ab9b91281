"""What the store keeps for any log: one small state, and an entry for each message.

Durable stores save these structures as arrays, so their fields are a format. A new field goes at the end,
with a default. What is known of a message is in its `Entry`, and never in the state. So the cost of a
transaction does not depend on how many messages are stored, or on the order in which they leave.
"""

import math
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from ...protocol.headers import wire_size
from ...protocol.ids import new_token
from ...protocol.limits import OVERHEAD

#: Each kind of log gives these its own meanings. A store can list the entries that have one, in order.
STATUSES = (0, 1, 2, 3, 4)

#: A mailbox's key in the store is its user's name. That of any other record begins with this.
RESERVED = "\0simpleio "

ALIAS_MARK = "~"  # which is in none of our tokens

Amount = Annotated[int, Meta(ge=0)]
Counts = Annotated[list[Amount], Meta(min_length=len(STATUSES), max_length=len(STATUSES))]


class JobFacts(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """What the entry of a job has besides."""

    ttl: float  # for which it may wait, each time that it is due
    attempt: int = 0  # how often it has been started
    deaths: int = 0  # of workers that held its claim
    worker: str = ""  # the client id of the one that runs it, or that ended it
    waited: float = 0.0  # before its latest start
    progress: bytes = b""  # JSON
    ending: str = ""  # done, failed, cancelled or expired


class Entry(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """A stored message. Its id ends in its number, and that is how an ack finds it."""

    seq: int
    token: str  # random for each append, so that an id is never used twice, whatever is restored
    sent: Annotated[float, Meta(ge=0, le=1e11)]  # here and below, bounds are there to show damage
    expires: float
    size: int
    origin: str  # the process that waits for its outcome; empty if none does, as when it was published
    event: str | None = None
    body: bytes = b""
    body_key: str = ""  # where a durable store keeps the body instead: see `Transaction.bodies`
    headers: dict[str, str] | None = None
    client: str = ""  # the one client id that it is for
    status: Annotated[int, Meta(ge=0, lt=len(STATUSES))] = 0
    # What receivers have said of it. A mailbox names them by their `KnownClient.number` or `Run.token`.
    answered: tuple[int, ...] = ()  # by these clients, besides those whose floor covers it
    passed: tuple[str, ...] = ()  # see `Run.passer`
    births: int | None = None  # once it has been answered: later clients than this are not given it
    starts: tuple[str, ...] = ()  # the runs that have said that they start its handler, and no more
    error: str | None = None  # of a refusal: one that is pending, or the one that made it fail
    data: bytes = b""  # the JSON that came with the error, or a job's result
    alias: str = ""  # its id, if that was needed before it had a number: see `Log.find`
    key: str = ""  # in a topic; or the id that a job's submitter chose
    job: JobFacts | None = None

    @property
    def id(self) -> str:
        return self.alias or f"{self.token}.{self.seq}"


class Sent(Struct, gc=False):
    """What one call that sends, publishes or submits stores. Only a published one has no ``origin``."""

    token: str
    origin: str
    bodies: list[bytes]
    event: str | None
    ttl: float
    client: str = ""
    headers: dict[str, str] | None = None
    staged: bool = False  # it was sent in a caller's transaction, so its messages have aliases
    key: str = ""  # see `Entry.key`
    keep: int = 0  # how many messages with no key a topic is to hold
    delay: float = 0.0  # before a job is due, and its ttl begins

    def age_by(self, seconds: float) -> None:
        """It has waited so long for its caller's transaction."""
        self.ttl = max(0.0, self.ttl - max(0.0, seconds - self.delay))
        self.delay = max(0.0, self.delay - max(0.0, seconds))

    def offer_to(self, log: Any) -> int:
        """An action: see `Log.accept`."""
        return log.accept(self)  # type: ignore[no-any-return]

    @property
    def holds_a_key(self) -> bool:
        """A message with a key and a null body ends that key instead."""
        return bool(self.key) and self.bodies != [b"null"]

    def size(self) -> int:
        return sum(map(len, self.bodies)) + self.overhead() * len(self.bodies)

    def overhead(self) -> int:
        """At least the bytes that the wire adds to each body. An escaped character can take six."""
        size = 2 * OVERHEAD  # the id, the date and the ttl are ours to add
        if self.event or self.key:
            size += 6 * len((self.event or "") + self.key)
        return size + wire_size(self.headers) if self.headers else size

    def aliases(self) -> list[str]:
        return [f"{ALIAS_MARK}{self.token}.{number}" for number in range(1, len(self.bodies) + 1)]


class Uncollected(Struct, array_like=True):
    """Numbers the notes that hold outcomes for another process to collect."""

    since: float
    count: int = 0


class LogState(Struct, array_like=True):
    """Each kind of log extends this, under a tag of its own."""

    token: str = field(default_factory=new_token)  # of this log, so that a cursor shows which it is for
    next: int = 1  # the number of the next entry
    last_token: str = ""  # of the latest append
    counts: Counts = field(default_factory=lambda: [0] * len(STATUSES))  # of entries, by status
    size: Amount = 0  # of all entries
    aliased: int = 0  # entries that have an alias
    expiry: float = math.inf  # when to look for expired entries
    due: float = math.inf  # when it next needs tidying
    uncollected: dict[str, Uncollected] = {}  # by origin
    online: bool = False  # the store lists it in `Store.online`, until `online_until`
    listeners: dict[str, float] = {}  # until when each origin is told of its news: see `Log.listen`

    @property
    def empty(self) -> bool:
        """Whether the store may remove it."""
        return not (self.size or self.uncollected or self.online)

    @property
    def online_until(self) -> float:
        return 0.0

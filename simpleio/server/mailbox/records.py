"""What the server keeps about a user. Durable stores save these structures, so their fields are a format.

Each is saved as an array: a new field goes at the end, with a default.

A message's status is in its `Entry`, and never in the user's one `State`. So the cost of a transaction does
not depend on how many messages are stored, or on the order in which they expire or are answered.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct, field

from ...protocol.ids import new_token

# The statuses of an entry. A store can list the entries that have one, in order.
WAITING = 0  # no client has answered
PASSED = 1  # likewise, and at least one had no handler for it
REFUSED = 2  # a client has refused it, but another may yet succeed
CONFIRMED = 3  # its sender has the outcome, but some known client is still to get it
FAILED = 4  # it is given to nobody, and kept for the operator
STATUSES = (WAITING, PASSED, REFUSED, CONFIRMED, FAILED)
UNSETTLED = (WAITING, PASSED, REFUSED)
DELIVERABLE = (*UNSETTLED, CONFIRMED)

Amount = Annotated[int, Meta(ge=0)]
Counts = Annotated[list[Amount], Meta(min_length=len(STATUSES), max_length=len(STATUSES))]  # of entries


class Entry(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """A message in a mailbox. Clients are named by their `Client.number`."""

    seq: int
    token: str  # random for each append, so that an id is never used twice, whatever is restored
    sent: Annotated[float, Meta(ge=0, le=1e11)]  # here and below, bounds are there to show damage
    expires: float
    size: int
    origin: str  # the process that holds its delivery; empty if it was published
    event: str | None = None
    body: bytes = b""
    body_key: str = ""  # where a durable store keeps the body instead: see `Transaction.bodies`
    headers: dict[str, str] | None = None
    client: str = ""  # the one client id that it is for
    status: Annotated[int, Meta(ge=WAITING, le=FAILED)] = WAITING
    answered: tuple[int, ...] = ()  # by these clients, besides those whose floor covers it
    passed: tuple[str, ...] = ()  # see `Client.passer`
    births: int | None = None  # once it has been answered: later clients than this are not given it
    starts: tuple[str, ...] = ()  # the runs that have said that they start its handler, and no more
    error: str | None = None
    data: bytes = b""  # the JSON that came with the error
    alias: str = ""  # its id, if that was given out before it had a number: see `aliases`

    @property
    def id(self) -> str:
        return self.alias or f"{self.token}.{self.seq}"


class Tries(Struct, array_like=True):
    """The history of the message at the head of a session's line."""

    id: str
    runs: int = 0
    deaths: int = 0  # of workers, while it ran alone
    retry_at: float = 0.0
    retry_until: float = math.inf


class Remembered(Struct, array_like=True):
    """Counts the batches that are on record for a peer whose ids say nothing of their order."""

    oldest: int = 0
    oldest_with_replies: int = 0
    next: int = 0
    ids: int = 0
    size: int = 0  # of the replies


class Session(Struct, array_like=True, omit_defaults=True):
    """One stream of a client's messages: what has run, and what is running."""

    token: str
    number: int  # names its notes
    seen: float = 0.0
    done: int = 0  # its messages up to this number are never run again
    owed: bool = False  # the client may not have seen the acks that are on record
    lease: str = ""  # the token of the request that is running its batch
    lease_until: float = 0.0
    overdue: bool = False  # the lease has run out, and is in its grace
    leased: int = 0  # messages in that batch
    suspects: int = 0  # messages that go one at a time, because one of them may have killed a worker
    tries: Tries | None = None
    remembered: Remembered | None = None
    settled: int = 0  # a client has said that it needs no acks up to this number


class Client(Struct, array_like=True, omit_defaults=True):
    """One client id, and its position in the mailbox. A run is one client object that uses the id."""

    id: str
    number: int
    run: str  # the current one; empty for a peer that has no sessions
    sessions: dict[str, Session]  # by stream
    floor: int  # no message up to this number is owed to it
    handed: int  # it may have fetched the messages up to this number
    receives: bool = True
    chosen: bool = False  # its id is the user's choice, so a later run can resume here
    anonymous: bool = False  # its id is the user
    seen: float = 0.0
    live_until: float = 0.0
    poll: str = ""  # the newest poll's token
    poll_until: float = 0.0
    lost: int = 0  # the last message that was removed while it was owed to this client
    told: int = 0  # it knows of the losses up to this number
    handed_before: int = 0  # to its earlier runs
    handed_to_others: int = 0  # when it came
    started: int = 0  # the message that it last said that it starts
    displaced: tuple[str, ...] = ()  # earlier runs
    misfits: tuple[str, ...] = ()  # the latest cursors of its that did not fit
    handed_token: str = ""  # of the append in the furthest cursor that it was given
    rewinds: int = 0  # times that this run has asked again for what it had passed
    rewinds_due: int = 0  # it is to rewind until it has done so this often, since a message was taken from it
    lost_in_hand: bool = False  # it held a message that was removed, and will miss it if it fetches anew
    since: float = 0.0  # when it became known
    is_page: bool = False  # it has left, and the tab's next page may resume here
    lost_while_absent: bool = False  # so it will be told `missed`, whatever else it loses before it returns
    handed_at_bye: int = 0  # a goodbye takes `handed` back, but the client may keep its cursor

    @property
    def passer(self) -> str:
        """Names it in `Entry.passed`. A new run or a rewind fetches those again, and may run them."""
        return f"{self.run} {self.rewinds}"


class Uncollected(Struct, array_like=True):
    """Numbers the notes that hold outcomes for another process to collect."""

    since: float
    count: int = 0


class Absent(Struct, array_like=True):
    """What most transactions need to know of a user's absent clients: see `absent`."""

    count: int
    due: float  # when one of them next needs tidying
    last: Client | None = None  # the number and the floor of the receiver that is furthest behind
    handed: int = 0  # none has a message in hand above this number
    untold: int | None = None  # the lowest floor of those that have lost nothing in their absence


class State(Struct, array_like=True):
    token: str = field(default_factory=new_token)  # of this mailbox, for cursors
    next: int = 1
    last_token: str = ""  # of the latest append
    counts: Counts = field(default_factory=lambda: [0] * len(STATUSES))
    size: Amount = 0
    expiry: float = math.inf  # when to look for expired messages
    clients: dict[str, Client] = {}  # those that are live, or were at the last tidying
    births: int = 0  # numbers clients and sessions
    uncollected: dict[str, Uncollected] = {}  # by origin
    online: bool = False
    due: float = math.inf  # when this user next needs tidying
    releasing: int | None = None  # confirmed entries after this number may no longer be owed to anybody
    aliased: int = 0  # entries that have an alias
    disconnected: float = 0.0  # when its polls were last ended by the site
    absent: Absent | None = None
    direct_until: int = 0  # no waiting entry up to this number was published

    @property
    def empty(self) -> bool:
        return not (self.size or self.known_clients or self.uncollected or self.online)

    @property
    def known_clients(self) -> int:
        return len(self.clients) + (0 if self.absent is None else self.absent.count)

    @property
    def online_until(self) -> float:
        """When the user goes offline, unless a client is heard from. 0 if that has been noticed."""
        return (
            max([client.live_until for client in self.clients.values()], default=0.0) if self.online else 0.0
        )

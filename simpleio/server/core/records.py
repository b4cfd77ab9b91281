"""What the server keeps about a user. Durable stores save these structures, so their fields are a format."""

import math

from msgspec import Struct, field

from ...protocol.ids import new_token
from .spans import Spans


class Entry(Struct, array_like=True, gc=False):
    """A message in a mailbox. ``origin`` names the process that holds its Delivery, if any does."""

    seq: int
    expires: float
    origin: str
    size: int
    sent: float = 0.0
    event: str | None = None
    body: bytes = b""


class Session(Struct):
    """One client object: a client id and, for our own client, a stream."""

    client: str
    session: str
    born: int
    acked: Spans  # messages that it has answered, or need not get
    receives: bool = True
    proven: bool = False  # it has used its session, so it is more than a late copy of a first request
    live_until: float = 0.0
    poll: str = ""  # the newest poll's token
    poll_until: float = 0.0
    offered: int = 0  # the last message put in a response, for a client with no cursor
    done: int = 0  # its messages up to this number are never run again
    owed: bool = False  # it may not have seen the acks of its last batch
    lease: str = ""  # the token of the request that is running its batch
    lease_until: float = 0.0
    overdue: bool = False  # the lease has run out, and is in its grace


class Uncollected(Struct):
    """Numbers the notes that hold outcomes for another process to collect."""

    since: float
    count: int = 0


class State(Struct):
    stream: str = field(default_factory=new_token)
    next: int = 1
    count: int = 0
    size: int = 0
    gone: Spans = []  # no longer stored
    settled: Spans = []  # gone, or its sender has been given the outcome
    refused: Spans = []  # unsettled, with an error in a note
    expiry: float = math.inf  # when to look for expired messages
    peers: dict[str, Session] = {}
    births: int = 0
    posts: dict[str, Uncollected] = {}
    online: bool = False
    due: float = math.inf  # when this user next needs tidying

    @property
    def empty(self) -> bool:
        return not (self.count or self.peers or self.posts or self.online)

"""What the store keeps of a client's messages on their way up. These fields are a format too."""

import math

from msgspec import Struct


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

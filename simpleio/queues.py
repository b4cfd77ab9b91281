"""What an operator sees of a queue, which is a user's mailbox, a client's outbox or a job queue.

Each has the methods of `Queue`, so one tool serves them all. Times are Unix times.
"""

import sys
from abc import ABC, abstractmethod
from typing import Any

from msgspec import Raw, Struct

from . import options
from .errors import Error
from .protocol.bodies.codec import Codec

DROPPED = "it was dropped by an operator"
KEEP_FAILED_S = 7 * 86_400.0  # for which a failed message is kept

_codec = Codec(sys.maxsize)  # what is stored has passed its sender's limit


class ClientStatus(Struct, frozen=True):
    """A client that a mailbox knows. On an anonymous server its ``id`` is a secret, so repr omits it."""

    id: str
    live: bool
    last_seen: float

    def __repr__(self) -> str:
        return f"<ClientStatus live={self.live} last_seen={self.last_seen}>"


class QueueStatus(Struct, frozen=True):
    """``waiting`` counts the unsettled messages, and ``failed`` the failures that are kept.

    ``size`` is the bytes of all that is stored. ``oldest`` is the age in seconds of the first waiting
    message, or None. An outbox has no ``clients``.
    """

    waiting: int
    size: int
    oldest: float | None
    failed: int
    clients: tuple[ClientStatus, ...] = ()


class QueuedMessage(Struct, frozen=True):
    """A copy of a stored message.

    ``time`` is when it was queued or, for an outbox's failure, when it failed. ``expires`` is when it will
    be removed, or None. ``error`` says why it failed, or what holds it up. ``client`` is the one client id
    that it is for, or None. A ``body`` that cannot be decoded is given as its text.
    """

    id: str
    event: str | None
    body: Any
    headers: dict[str, str]
    time: float
    expires: float | None
    error: str | None = None
    client: str | None = None

    def __repr__(self) -> str:
        return f"<QueuedMessage {self.id} event={self.event!r} body={self.body!r:.200} error={self.error!r}>"


def readable(body: bytes) -> Any:
    """One bad body must not hide the messages around it."""
    try:
        return _codec.decode(Raw(body))
    except Error:
        return body.decode(errors="replace")


class Queue(ABC):
    """Every method blocks, is safe from any thread, and may raise ``StoreError``."""

    @abstractmethod
    def status(self) -> QueueStatus:
        """How much is waiting and has failed."""

    def peek(self, limit: int = 100) -> list[QueuedMessage]:
        """The first ``limit`` waiting messages, oldest first. They stay where they are."""
        return self._list(options.count("limit", limit), failed=False)

    def failed(self, limit: int = 100) -> list[QueuedMessage]:
        """The first ``limit`` failed messages, oldest first. They stay where they are."""
        return self._list(options.count("limit", limit), failed=True)

    def retry(self, id: str | None = None) -> int:
        """Queue the failed message ``id`` again, or all failed ones. Returns how many.

        Each becomes a new message at the end of the queue, with a new id and a fresh ttl, in the commit
        that removes the failure. A job keeps its id. A running client's full outbox raises ``QueueFull``.
        """
        return self._retry(_checked(id))

    def drop(self, id: str | None = None) -> int:
        """Remove the message ``id``, or all messages, waiting or failed. Returns how many.

        An unsettled delivery fails with ``Expired``. A message that has already left may still be handled.
        """
        return self._drop(_checked(id))

    @abstractmethod
    def _list(self, limit: int, *, failed: bool) -> list[QueuedMessage]: ...

    @abstractmethod
    def _retry(self, id: str | None) -> int: ...

    @abstractmethod
    def _drop(self, id: str | None) -> int: ...


def _checked(id: str | None) -> str | None:
    return None if id is None else options.name("id", id, sys.maxsize)

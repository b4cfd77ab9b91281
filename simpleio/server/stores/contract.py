"""What a store provides. It keeps records under keys and runs transactions; it knows nothing of the protocol.

A record is a state, its entries and its notes. A key is any text, NUL included. What an entry's status means
is for its kind of log to say, and its expiry may be infinite.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

from ...errors import StoreError
from ..log.records import Sent
from ..log.transaction import Damaged, Transaction

T = TypeVar("T")

HEARTBEAT_KEPT_S = 600
ASK_AGAIN_S = 0.5  # before background work asks a store that has failed


class Skipped(StoreError):
    """The record has certainly not been committed, and may be given to `Store.update`."""


class StoreListener(Protocol):
    origin: str  # a token that names this process: it is told only what is announced to that name

    def announced(self, announcement: tuple[str, str] | None) -> None:
        """``(key, news)`` from another process, or None when some announcements may have been lost."""

    def is_waiting(self) -> bool:
        """While this is false, a store that has to poll for announcements may doze until `Store.listen`."""


class Store(Protocol):
    """One process's handle on a store. Every method is thread-safe, and may raise StoreError."""

    name: str  # for messages to people: it holds no secret
    shared: bool  # other processes see the same data

    def update(self, key: str, action: Callable[[Transaction], T]) -> T:
        """Run ``action`` alone on this record, commit, and return its result.

        The action has no side effects, so a store may run it again. It raises only before any change,
        unless the record is `Damaged`. A commit whose fate is unknown is never repeated.
        """

    def update_each(
        self, keys: Sequence[str], action: Callable[[Transaction], T], wait: bool = True
    ) -> list[T | StoreError]:
        """Likewise for each of these distinct keys, in few commits. `Damaged` is given as a record's result.

        Unless it may ``wait`` for a single record, it raises no StoreError at all, but gives each as a
        result: `Skipped`, or that of a commit which failed or whose fate is unknown.
        """

    def listen(self) -> None:
        """The listener has begun to wait for something. This is called often, so it is cheap."""

    def due(self, lag: float, limit: int) -> list[str]:
        """Up to ``limit`` records whose ``state.due`` passed at least ``lag`` seconds ago, earliest first."""

    def postpone(self, key: str, seconds: float) -> None:
        """Leave a record that is `Damaged` out of `due` for a while."""

    def count(self) -> int:
        """How many mailboxes there are: the length of ``keys("")``."""

    def keys(self, prefix: str) -> list[str]:
        """The keys that begin so. Those that begin with `RESERVED` are left out, unless ``prefix`` does."""

    def online(self) -> list[str]:
        """The users whose ``state.online_until`` is still to come."""

    def set_member(self, channel: str, user: str, member: bool) -> None: ...

    def members(self, channel: str) -> list[str]: ...

    def leave_channels(self, user: str) -> None:
        """End all of a user's memberships. It costs no more for those of other users."""

    def heartbeat(self, tokens: list[str]) -> None:
        """Note, in one trip, that the listener's process is now running just these requests.

        Each token is the listener's origin, a dot and a number. See `Transaction.since_heartbeat`. A full
        store takes a heartbeat too. One that is `HEARTBEAT_KEPT_S` seconds old is removed, sooner or later.
        """

    def close(self) -> None:
        """Let go of threads and connections. A request that is still running may yet call `update`."""


#: Runs a statement, with ``%s`` for its parameters, on the caller's connection. Returns its rows.
Execute = Callable[[str, Sequence[Any]], Sequence[Sequence[Any]]]


class Stage(Protocol):
    """Where messages wait between a caller's transaction and `Transaction.take_staged`.

    A method that is given ``execute`` works on the caller's connection, and avoids waiting for another.
    """

    def require_same_database(self, execute: Execute, address: Callable[[], tuple[str, ...]]) -> None:
        """Raises ``ValueError`` or StoreError, and leaves the caller's transaction usable."""

    def members(self, execute: Execute, channel: str) -> list[str]: ...

    def look(
        self, execute: Execute, keys: list[str], action: Callable[[Transaction, int, int], T]
    ) -> dict[str, T | Damaged]:
        """Run ``action`` on each record as the caller sees it, and commit nothing.

        It is also given the count and size of its staged messages. A record is left out if it
        changed each time that it was being read.
        """

    def put(self, execute: Execute, keys: list[str], sent: Sent) -> int:
        """Returns the number of the caller's transaction, or of its savepoint."""

    def fates(self, transactions: list[int]) -> dict[int, bool]:
        """For those that have ended, whether they committed."""

    def keys(self, limit: int) -> list[str]:
        """Some of the keys that have committed messages here."""

    def first_time(self, execute: Execute, key: bytes) -> bool:
        """Record ``key`` in the caller's transaction. False if it is on record already."""

    def prune(self) -> None:
        """Remove one step of what is no longer needed."""


@runtime_checkable
class StoreWithStage(Protocol):
    """A store in a database that callers' transactions can write to."""

    stage: Stage


#: Gives a handle, and starts nothing. A process may have several.
Opener = Callable[[StoreListener], Store]

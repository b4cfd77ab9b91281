"""What a store provides. It keeps data and runs transactions; it knows nothing of the protocol."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import msgspec

from ...errors import StoreError
from ..spans import Spans
from ..state import Entry, State

T = TypeVar("T")

#: Told ``(user, topic)`` of other processes' announcements, or None when some may have been lost.
Listener = Callable[[tuple[str, str] | None], None]


class Damaged(StoreError):
    """One user's data cannot be read. The rest of the store works."""


class Shelf(Protocol):
    """One user's data inside a transaction. Spans name only entries stored before it, and not dropped."""

    shared: bool  # as its store
    now: float  # the store's clock, which all its processes share
    state: State  # saved when the transaction ends; if it is then empty, the user is forgotten

    def append(self, entries: list[Entry]) -> None: ...

    def heads(self, spans: Spans) -> list[Entry]:
        """Entries in order, with at least their first four fields."""

    def read(self, spans: Spans, budget: int) -> list[Entry]:
        """Whole entries in order, while their sizes fit in ``budget``, and at least one."""

    def drop(self, spans: Spans) -> None: ...

    def note(self, key: str) -> bytes | None: ...

    def set_note(self, key: str, value: bytes | None) -> None: ...

    def announce(self, topic: str) -> None:
        """Have other processes' listeners told, once this transaction is committed."""


class Store(Protocol):
    """One process's handle on a store. Every method is thread-safe, and may raise StoreError."""

    name: str  # for messages to people: it holds no secret
    shared: bool  # other processes see the same data

    def update(self, user: str, action: Callable[[Shelf], T]) -> T:
        """Run ``action`` once, alone on this user's data, and commit. It does not call the store itself."""

    def update_each(self, users: Sequence[str], action: Callable[[Shelf], T]) -> list[T]:
        """Likewise for each user, in as few commits as the store allows."""

    def listen(self) -> None:
        """Start telling the listener of announcements."""

    def due(self, lag: float) -> list[str]:
        """The users whose ``state.due`` passed at least ``lag`` seconds ago."""

    def count(self) -> int:
        """How many users it keeps anything about, besides their channels."""

    def online(self) -> list[str]:
        """The users whose ``state.online`` is true."""

    def set_member(self, channel: str, user: str, member: bool) -> None: ...

    def members(self, channel: str) -> list[str]: ...

    def close(self) -> None:
        """Let go of threads and connections. A request that is still running may yet call `update`."""


#: Gives each process its handle, and starts nothing.
Opener = Callable[[Listener], Store]


def decode(decoder: Callable[[bytes], T], data: bytes) -> T:
    try:
        return decoder(data)
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError) as error:
        raise Damaged(f"a user's data in the store is damaged: {error}") from None


def within(entries: Sequence[Entry], budget: int) -> int:
    """How many of these entries `Shelf.read` returns."""
    for count, entry in enumerate(entries):
        budget -= entry.size
        if budget < 0:
            return max(count, 1)
    return len(entries)

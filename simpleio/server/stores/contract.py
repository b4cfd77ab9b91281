"""What a store provides. It keeps data and runs transactions; it knows nothing of the protocol."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from ..core.records import Entry
from ..core.transaction import Transaction

T = TypeVar("T")

#: Told ``(user, topic)`` of other processes' announcements, or None when some may have been lost.
Listener = Callable[[tuple[str, str] | None], None]


class Store(Protocol):
    """One process's handle on a store. Every method is thread-safe, and may raise StoreError."""

    name: str  # for messages to people: it holds no secret
    shared: bool  # other processes see the same data

    def update(self, user: str, action: Callable[[Transaction], T]) -> T:
        """Run ``action`` alone on this user's data, commit, and return its result.

        The action has no side effects, so a store may run it again. It raises only before any change.
        """

    def update_each(self, users: Sequence[str], action: Callable[[Transaction], T]) -> list[T]:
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


def within(entries: Sequence[Entry], budget: int) -> int:
    """How many of these entries `Transaction.read` returns."""
    for count, entry in enumerate(entries):
        budget -= entry.size
        if budget < 0:
            return max(count, 1)
    return len(entries)

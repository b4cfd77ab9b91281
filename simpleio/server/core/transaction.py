"""What the core asks of a store: one user's data, inside a transaction."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import msgspec

from ...errors import StoreError
from .records import Entry, State
from .spans import Spans

T = TypeVar("T")


class Damaged(StoreError):
    """One user's data cannot be read. The rest of the store works."""


class Transaction(Protocol):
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


def decode(decoder: Callable[[bytes], T], data: bytes) -> T:
    try:
        return decoder(data)
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError) as error:
        raise Damaged(f"a user's data in the store is damaged: {error}") from None

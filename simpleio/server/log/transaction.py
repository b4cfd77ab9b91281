"""What a log asks of a store: one record, with its entries and notes, inside a transaction."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import msgspec

from ...errors import StoreError
from ...protocol.messages import Ack
from .records import Entry, LogState

T = TypeVar("T")

# What one process can announce to another about a record.
WAKE = "polls"  # the requests that it holds should look again
COLLECT = "outcomes"  # it has outcomes to collect
CANCELS = "cancels"  # with a run after it: that worker should look again, though it has no free slot
RESULTS = "results"  # a job has ended

_acks = msgspec.json.Decoder(list[Ack]).decode


class Damaged(StoreError):
    """One record cannot be read. The rest of the store works."""


def damaged(what: object = "messages are missing") -> Damaged:
    return Damaged(f"a user's data in the store is damaged: {what}", "damaged")


class Transaction(Protocol):
    """Reads see this transaction's own changes. No call costs more for the entries that it leaves alone."""

    key: str  # of the record; a mailbox's is its user's name
    shared: bool  # as its store
    now: float  # the store's clock, which all its processes share
    state: LogState  # saved when the transaction ends; if it is then empty, the record is removed
    behind: bool  # the store has refused an append, since it would overtake staged messages

    def get(self, seqs: list[int]) -> list[Entry]:
        """Those of these entries that are stored. The numbers are distinct and rising."""

    def scan(self, status: int, after: int, limit: int) -> list[Entry]:
        """The first ``limit`` entries with this status whose number is above ``after``."""

    def expired(self, limit: int) -> list[Entry]:
        """The first ``limit`` entries to have expired by `now`. The caller drops or postpones them."""

    def next_to_expire(self) -> Entry | None: ...

    def bodies(self, entries: list[Entry]) -> list[bytes]:
        """Use this and not `Entry.body`, since a store may keep a body apart from its entry."""

    def append(self, entries: list[Entry]) -> None:
        """Add entries of one status, whose numbers are above all others."""

    def replace(self, entries: list[Entry]) -> None:
        """Put these in place of the entries with their numbers, which this transaction has read."""

    def drop(self, entries: list[Entry]) -> None:
        """Remove entries that this transaction has read."""

    def take_staged(self) -> list[tuple[float, bytes]]:
        """What callers' transactions have committed for this record, in order: a time and a packed `Sent`.

        It leaves the stage when this transaction commits. A second call gives nothing.
        """

    def since_heartbeat(self, token: str) -> float:
        """The age in seconds of the latest heartbeat of this request's process, if it names the request.

        Otherwise infinity. It is read afresh at each call.
        """

    def notes(self, keys: list[str]) -> list[bytes | None]: ...

    def set_note(self, key: str, value: bytes | None) -> None: ...

    def announce(self, origin: str, news: str) -> None:
        """Have the listener with this origin told, once this transaction is committed."""


def decode(decoder: Callable[[bytes], T], data: bytes) -> T:
    try:
        return decoder(data)
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError) as error:
        raise damaged(error) from None


def load_acks(transaction: Transaction, keys: list[str]) -> list[list[Ack]]:
    """The acks in each of these notes."""
    return [decode(_acks, note or b"[]") for note in transaction.notes(keys)]


def save_acks(transaction: Transaction, key: str, acks: list[Ack]) -> None:
    transaction.set_note(key, msgspec.json.encode(acks) if acks else None)

"""Ids for messages that need one before they have their place in a mailbox.

An id normally ends in its entry's number, and that is how an ack finds the entry. A message that is sent in a
caller's transaction gets its number only after the commit, but its delivery needs an id at once. So it has an
alias, which is its id everywhere outside the store. A note leads from the alias to the number, for exactly as
long as the entry is stored. `State.aliased` counts those notes, so that other mailboxes never look for one.
"""

from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from ...protocol.ids import numbers
from ..mailbox.records import Entry
from .transaction import Transaction, decode

MARK = "~"  # which is in none of our tokens

_number = msgspec.json.Decoder(int).decode


def ids(token: str, count: int) -> list[str]:
    return [f"{MARK}{token}.{number}" for number in range(1, count + 1)]


def is_alias(id: str) -> bool:
    return id.startswith(MARK)


def give(transaction: Transaction, entries: list[Entry]) -> list[Entry]:
    """The entries of one append, with their aliases."""
    aliases = ids(entries[0].token, len(entries))
    named = [replace(entry, alias=alias) for entry, alias in zip(entries, aliases, strict=True)]
    for entry in named:
        transaction.set_note(_key(entry.alias), b"%d" % entry.seq)
    transaction.state.aliased += len(named)
    return named


def forget(transaction: Transaction, dropped: list[Entry]) -> None:
    for entry in dropped:
        if entry.alias:
            transaction.set_note(_key(entry.alias), None)
            transaction.state.aliased -= 1


def numbers_of(transaction: Transaction, ids: Collection[str]) -> set[int]:
    """The numbers of the entries that may have these ids."""
    if not transaction.state.aliased:
        return numbers(ids)
    notes = transaction.notes([_key(id) for id in ids if is_alias(id) and id.isprintable()])
    return numbers(id for id in ids if not is_alias(id)) | {decode(_number, note) for note in notes if note}


def _key(alias: str) -> str:
    return f"alias {alias}"

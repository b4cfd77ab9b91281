"""A user's absent clients, kept apart so that a message costs the same however many there are.

The user's `State` is rewritten with each message, so it has only the live clients. The others are in one
note, the `Roster`. `State.absent` says enough about them that most transactions never read it.

Invariant: a known client is in exactly one of the two, and `save` follows each change to the roster.
"""

import zlib

import msgspec
from msgspec import Struct

from ..log.transaction import Transaction, damaged, decode
from .records import Absent, Client

_NOTE = "absent clients"


class Roster(Struct, array_like=True):
    clients: dict[str, Client] = {}  # with the keys of `State.clients`
    due: float = 0.0  # when one of them next needs tidying
    forgotten: set[int] = set()  # the `fingerprint` of each chosen id that has lost its place


_roster = msgspec.msgpack.Decoder(Roster).decode


def fingerprint(id: str) -> int:
    """Short, so that a set of them is bounded. Two ids may share one, which costs a needless ``missed``."""
    return zlib.crc32(id.encode()) & 0xFFFF


def load(transaction: Transaction) -> Roster:
    if transaction.state.absent is None:
        return Roster()
    if (note := transaction.notes([_NOTE])[0]) is None:
        raise damaged("its absent clients are missing")
    return decode(_roster, note)


def save(transaction: Transaction, roster: Roster) -> None:
    if not (roster.clients or roster.forgotten):
        if transaction.state.absent is not None:
            transaction.set_note(_NOTE, None)
        transaction.state.absent = None
        return
    transaction.set_note(_NOTE, msgspec.msgpack.encode(roster))
    summary = transaction.state.absent = Absent(len(roster.clients), roster.due)
    if receivers := [client for client in roster.clients.values() if client.receives]:
        last = min(receivers, key=lambda client: client.floor)
        summary.last = Client("", last.number, "", {}, last.floor, last.floor)
        summary.handed = max([each.handed for each in receivers if each.handed > each.floor], default=0)
        summary.untold = min([each.floor for each in receivers if not each.lost_while_absent], default=None)

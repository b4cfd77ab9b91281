"""A user's absent clients, kept apart so that a message costs the same however many there are.

The user's state is rewritten with each message, so it has only the live clients. The others are in one
note, the `Roster`. Its ``absent`` says enough about them that most transactions never read it.

Invariant: a known client is in exactly one of the two, and `save` follows each change to the roster.
"""

import zlib

import msgspec
from msgspec import Struct

from ..log.log import Log
from ..log.transaction import damaged, decode
from .records import Absent, KnownClient, MailboxState, Place, Run

_NOTE = "absent clients"


class Roster(Struct, array_like=True):
    clients: dict[str, KnownClient] = {}  # with the keys of `MailboxState.clients`
    due: float = 0.0  # when one of them next needs tidying
    forgotten: set[int] = set()  # the `fingerprint` of each chosen id that has lost its place


_roster = msgspec.msgpack.Decoder(Roster).decode


def fingerprint(id: str) -> int:
    """Short, so that a set of them is bounded. Two ids may share one, which costs a needless ``missed``."""
    return zlib.crc32(id.encode()) & 0xFFFF


def load(box: Log[MailboxState]) -> Roster:
    if box.state.absent is None:
        return Roster()
    if (note := box.transaction.notes([_NOTE])[0]) is None:
        raise damaged("its absent clients are missing")
    return decode(_roster, note)


def save(box: Log[MailboxState], roster: Roster) -> None:
    if not (roster.clients or roster.forgotten):
        if box.state.absent is not None:
            box.transaction.set_note(_NOTE, None)
        box.state.absent = None
        return
    box.transaction.set_note(_NOTE, msgspec.msgpack.encode(roster))
    summary = box.state.absent = Absent(len(roster.clients), roster.due)
    if receivers := [client for client in roster.clients.values() if client.receives]:
        places = [client.place for client in receivers]
        last = min(receivers, key=lambda client: client.place.floor)
        summary.last = KnownClient("", last.number, Run(""), Place(last.place.floor, last.place.floor))
        summary.handed = max([place.handed for place in places if place.handed > place.floor], default=0)
        untold = [client.place.floor for client in receivers if not client.losses.while_absent]
        summary.untold = min(untold, default=None)

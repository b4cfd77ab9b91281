"""Says how far a client has got, in a way that shows when the store has gone back in time.

After a restore, a mailbox gives out its numbers again. A cursor that was only a number would then skip new
messages. So it also names the mailbox, and the append that its number belongs to. If that message is no
longer stored, only the furthest cursor that this client was given can be checked. With any other it starts
again from the oldest message that it is owed, which costs only repeats that it knows by their ids.

The cursor also carries the last loss that its client was told of, so ``missed`` repeats until it is echoed.
Nothing here changes the mailbox.
"""

from msgspec import Struct

from ...protocol.ids import TOKEN_LENGTH, split
from ..log.log import Log
from .records import KnownClient, MailboxState, Place

_UNKNOWN = "_" * TOKEN_LENGTH


class Bookmark(Struct, gc=False):
    """A cursor, as it has been read or is to be written."""

    seq: int
    token: str = ""  # of the message with that number, if it is known
    missed: bool = False
    is_new_misfit: bool = False  # the cursor is from a history that a restore has undone


def write(state: MailboxState, client: KnownClient, bookmark: Bookmark) -> str:
    return f"{state.token}{bookmark.token or _UNKNOWN}{client.losses.last or ''}.{bookmark.seq}"


def read(box: Log[MailboxState], client: KnownClient, cursor: str | None) -> Bookmark:
    """Without a cursor that fits, a client starts at the oldest message that it is owed."""
    place, losses = client.place, client.losses
    if cursor is None:
        return Bookmark(place.floor, missed=losses.last > losses.told)
    head, seq = split(cursor)
    mailbox, rest = head[:TOKEN_LENGTH], head[TOKEN_LENGTH:]
    token, told = rest[:TOKEN_LENGTH], rest[TOKEN_LENGTH:]
    token = "" if token == _UNKNOWN else token or mailbox  # a client may have run since format version 1
    if mailbox != box.state.token or (seq > place.floor and cursor in place.misfits):
        return Bookmark(place.floor, missed=True)
    known = _is_our_history(box, place, seq, token)
    if known is False:
        return Bookmark(place.floor, missed=True, is_new_misfit=True)
    missed = losses.last > max(seq, int(told) if told.isdecimal() else 0)
    if seq < place.floor or (known is None and seq > place.floor):
        return Bookmark(place.floor, missed=missed)
    return Bookmark(seq, token, missed)


def _is_our_history(box: Log[MailboxState], place: Place, seq: int, token: str) -> bool | None:
    """None if it may be, but nothing is left to show it."""
    state = box.state
    if seq >= state.next:
        return False
    if token and seq == state.next - 1:
        return token == state.last_token
    if token and seq > place.floor and state.size:
        for entry in box.transaction.get([seq]):
            return token == entry.token
    if seq > max(place.handed, place.floor):
        return False
    return True if token and token == place.handed_token else None

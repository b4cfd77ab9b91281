"""Says how far a client has got, in a way that shows when the store has gone back in time.

After a restore, a mailbox gives out its numbers again. A cursor that was only a number would then skip new
messages. So it also names the mailbox, and the append that its number belongs to. If that message is no
longer stored, only the furthest cursor that this client was given can be checked. With any other it starts
again from the oldest message that it is owed, which costs only repeats that it knows by their ids.

A cursor that did not fit is remembered, since the answer that says ``missed`` may be lost.

The cursor also carries the last loss that its client was told of, so ``missed`` repeats until it is echoed.
"""

from msgspec import Struct

from ...protocol.ids import TOKEN_LENGTH, split
from .moves import Mailbox
from .records import Client

MOST_MISFITS = 4  # more than one, since late copies of requests bring older cursors

_UNKNOWN = "_" * TOKEN_LENGTH


class Position(Struct, gc=False):
    seq: int
    token: str = ""  # of the message with that number, if it is known
    missed: bool = False


def write(box: Mailbox, client: Client, position: Position) -> str:
    if position.seq == client.handed:
        client.handed_token = position.token
    return f"{box.state.token}{position.token or _UNKNOWN}{client.lost or ''}.{position.seq}"


def locate(box: Mailbox, client: Client, cursor: str | None) -> Position:
    """Without a cursor that fits, a client starts at the oldest message that it is owed."""
    if cursor is None:
        return Position(client.floor, missed=client.lost > client.told)
    head, seq = split(cursor)
    mailbox, rest = head[:TOKEN_LENGTH], head[TOKEN_LENGTH:]
    token, told = rest[:TOKEN_LENGTH], rest[TOKEN_LENGTH:]
    token = "" if token == _UNKNOWN else token or mailbox  # in format version 1, the two were the same
    if mailbox != box.state.token or (seq > client.floor and cursor in client.misfits):
        return Position(client.floor, missed=True)
    known = _is_our_history(box, client, seq, token)
    if known is False:
        client.misfits = (*client.misfits, cursor)[-MOST_MISFITS:]
        return Position(client.floor, missed=True)
    missed = client.lost > max(seq, int(told) if told.isdecimal() else 0)
    if seq < client.floor or (known is None and seq > client.floor):
        return Position(client.floor, missed=missed)
    return Position(seq, token, missed)


def _is_our_history(box: Mailbox, client: Client, seq: int, token: str) -> bool | None:
    """None if it may be, but nothing is left to show it."""
    state = box.state
    if seq >= state.next:
        return False
    if token and seq == state.next - 1:
        return token == state.last_token
    if token and seq > client.floor and state.size:
        for entry in box.transaction.get([seq]):
            return token == entry.token
    if seq > max(client.handed, client.floor):
        return False
    return True if token and token == client.handed_token else None

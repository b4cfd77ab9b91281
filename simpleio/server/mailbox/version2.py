"""Reads a user's state as release 0.2 wrote it: format 2 of SQLite and Redis, and 1 of PostgreSQL.

The migrations leave these records as they are. Each is converted when it is read, and saved in the current
form at its next commit. Entries and notes have not changed.
"""

import math

import msgspec
from msgspec import Struct

from ..inbound.records import Session
from ..log.records import Amount, Counts, Uncollected
from .records import KnownClient, Losses, MailboxState, Place, Run


class _Client(Struct, array_like=True):
    id: str
    number: int
    run: str
    sessions: dict[str, Session]
    floor: int
    handed: int
    receives: bool = True
    chosen: bool = False
    anonymous: bool = False
    seen: float = 0.0
    live_until: float = 0.0
    poll: str = ""
    poll_until: float = 0.0
    lost: int = 0
    told: int = 0
    handed_before: int = 0
    handed_to_others: int = 0
    started: int = 0
    displaced: tuple[str, ...] = ()
    misfits: tuple[str, ...] = ()
    handed_token: str = ""
    rewinds: int = 0
    rewinds_due: int = 0
    lost_in_hand: bool = False


class _State(Struct, array_like=True):
    token: str
    next: int
    last_token: str
    counts: Counts
    size: Amount
    expiry: float
    clients: dict[str, _Client]
    births: int
    uncollected: dict[str, Uncollected]
    online: bool
    due: float = math.inf
    releasing: int | None = None
    aliased: int = 0
    disconnected: float = 0.0


_states = msgspec.msgpack.Decoder(_State).decode


def state(saved: bytes) -> MailboxState:
    fields = msgspec.structs.asdict(old := _states(saved))
    return MailboxState(**{**fields, "clients": {key: _client(each) for key, each in old.clients.items()}})


def _client(old: _Client) -> KnownClient:
    return KnownClient(
        old.id,
        old.number,
        Run(old.run, old.displaced, old.started, old.rewinds, old.rewinds_due),
        Place(old.floor, old.handed, old.handed_token, old.handed_before, old.handed_to_others, old.misfits),
        Losses(old.lost, old.told, old.lost_in_hand),
        old.sessions,
        seen=old.seen,
        live_until=old.live_until,
        receives=old.receives,
        chosen=old.chosen,
        anonymous=old.anonymous,
        poll=old.poll,
        poll_until=old.poll_until,
    )

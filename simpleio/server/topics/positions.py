"""A subscriber's place in a topic, which only the subscriber keeps.

After a restore, a topic gives out its numbers again. So a position also names the topic's record, and has the
*stamp* of its message: the time of its append in microseconds, which rises with each one.
"""

import re

from msgspec import Struct

from ..log.records import Entry

_FORM = re.compile(r"([\w-]{12})\.(\d{1,16})\.(\d{1,18})(?:\.(\d{1,16})\.(\d{1,16})\.(\d{1,16}))?", re.ASCII)


class Start(Struct, frozen=True, gc=False):
    """How far a subscriber has got through what was stored when it came."""

    at: int  # it has had what it is to get up to this number
    cutoff: int  # up to this number, it gets only keys
    removals: int  # the topic's count when it came


class Position(Struct, frozen=True, gc=False):
    """Just after the message with this number, or with a ``start``, on the way there."""

    token: str
    seq: int
    stamp: int
    start: Start | None = None

    def __str__(self) -> str:
        text, start = f"{self.token}.{self.seq}.{self.stamp}", self.start
        return text if start is None else f"{text}.{start.at}.{start.cutoff}.{start.removals}"


def parse(text: str) -> Position:
    """Raises ValueError."""
    if (match := _FORM.fullmatch(text.strip())) is None:
        raise ValueError("`since` is not a position that a topic has given")
    start = None if match[4] is None else Start(int(match[4]), int(match[5]), int(match[6]))
    return Position(match[1], int(match[2]), int(match[3]), start)


def after(token: str, entry: Entry) -> Position:
    return Position(token, entry.seq, stamp_of(entry.sent))


def stamp_of(moment: float) -> int:
    return round(moment * 1e6)

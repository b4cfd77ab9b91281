"""A subscriber's place in a topic, which only the subscriber keeps.

After a restore, a topic gives out its numbers again. So a position names a *witness*: the latest message that
the subscriber relies on, by its number and the *stamp* of its time. While the topic's past has that message,
it has all the earlier ones too.

The witness is usually the subscriber's last message. One that skips a number may rely on a replacement
further on. Until it gets there, its witness is the topic's head as it was at that read.
"""

import re

from msgspec import Struct
from msgspec.structs import replace

from ..log.records import Entry

_FORM = re.compile(r"([\w-]{12})\.(#)(?:-(#))?\.(#)(?:\.(#)\.(#)\.(#))?".replace("#", r"\d{1,16}"), re.ASCII)


class Witness(Struct, frozen=True, gc=False):
    seq: int
    stamp: int


class Start(Struct, frozen=True, gc=False):
    """How far a subscriber has got through what was stored when it came."""

    at: int  # it has had what it is to get up to this number
    cutoff: int  # up to this number, it gets only keys
    removal: int  # the topic's when it came


class Position(Struct, frozen=True, gc=False):
    """Just after the message with this number, or with a ``start``, on the way there."""

    token: str
    seq: int
    witness: Witness  # never below ``seq``
    start: Start | None = None

    def __str__(self) -> str:
        seq, stamp, start = self.witness.seq, self.witness.stamp, self.start
        text = f"{self.token}.{seq}.{stamp}" if seq == self.seq else f"{self.token}.{self.seq}-{seq}.{stamp}"
        return text if start is None else f"{text}.{start.at}.{start.cutoff}.{start.removal}"

    @property
    def at(self) -> int:
        """The number above which the subscriber reads on."""
        return self.seq if self.start is None else self.start.at

    def past(self, entry: Entry, head: "Position") -> "Position":
        """Where the subscriber is once it has had this entry next, from a topic with this head."""
        witness = self.witness if entry.seq == self.at + 1 else head.witness
        if self.start is not None and entry.seq < self.seq:
            return Position(self.token, self.seq, witness, replace(self.start, at=entry.seq))
        return (
            Position(self.token, entry.seq, witness) if entry.seq < witness.seq else after(self.token, entry)
        )


NOWHERE = Position("", 0, Witness(0, 0))


def parse(text: str) -> Position:
    """Raises ValueError."""
    if (match := _FORM.fullmatch(text.strip())) is None or int(match[3] or match[2]) < int(match[2]):
        raise ValueError("`since` is not a position that a topic has given")
    start = None if match[5] is None else Start(int(match[5]), int(match[6]), int(match[7]))
    return Position(match[1], int(match[2]), Witness(int(match[3] or match[2]), int(match[4])), start)


def after(token: str, entry: Entry) -> Position:
    """The position that has this entry as its own witness. It is also the message's id."""
    return Position(token, entry.seq, Witness(entry.seq, stamp_of(entry.sent)))


def stamp_of(moment: float) -> int:
    """Four bytes of a time in microseconds. Stamps are only compared for equality, so a clock may jump."""
    return round(moment * 1e6) % 2**32

"""Message ids and cursors, which both have the form ``<token>.<number>``. This is their only parser."""

from binascii import b2a_base64
from collections.abc import Iterable
from random import SystemRandom

MAX_DIGITS = 16
TOKEN_LENGTH = 12  # characters in our own tokens

_random_bytes = SystemRandom().randbytes
_URL_SAFE = bytes.maketrans(b"+/", b"-_")


def new_token() -> str:
    """A name that no other stream or session will have."""
    return new_tokens(1)[0]


def new_tokens(count: int) -> list[str]:
    text = b2a_base64(_random_bytes(9 * count), newline=False).translate(_URL_SAFE).decode()
    return [text[start : start + TOKEN_LENGTH] for start in range(0, len(text), TOKEN_LENGTH)]


def split(id: str) -> tuple[str, int]:
    """The token and the number. An id of any other form gives an empty token and 0."""
    token, _, number = id.rpartition(".")
    if number.isdecimal() and len(number) <= MAX_DIGITS:
        return token, int(number)
    return "", 0


def numbers(ids: Iterable[str]) -> set[int]:
    """The numbers of those ids that have one."""
    tails = [id.rpartition(".")[2] for id in ids]
    return {int(tail) for tail in tails if tail.isdecimal() and len(tail) <= MAX_DIGITS}


def sequence(id: str, stream: str) -> int:
    """The number in ``<stream>.<number>``, or 0 if the id is not of that stream."""
    token, _, number = id.rpartition(".")  # not through `split`: this runs for every message and ack
    return int(number) if token == stream and number.isdecimal() and len(number) <= MAX_DIGITS else 0

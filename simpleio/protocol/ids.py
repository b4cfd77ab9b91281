"""Message ids and cursors, which both have the form ``<token>.<number>``. This is their only parser."""

from base64 import urlsafe_b64encode
from secrets import token_bytes

MAX_DIGITS = 16
TOKEN_LENGTH = 12  # characters in our own tokens


def new_token() -> str:
    """A name that no other stream or session will have."""
    return urlsafe_b64encode(token_bytes(9)).decode()


def split(id: str) -> tuple[str, int]:
    """The token and the number. An id of any other form gives an empty token and 0."""
    token, _, number = id.rpartition(".")
    if number.isdecimal() and len(number) <= MAX_DIGITS:
        return token, int(number)
    return "", 0


def sequence(id: str, stream: str) -> int:
    """The number in ``<stream>.<number>``, or 0 if the id is not of that stream."""
    token, _, number = id.rpartition(".")  # not through `split`: this runs for every message and ack
    return int(number) if token == stream and number.isdecimal() and len(number) <= MAX_DIGITS else 0

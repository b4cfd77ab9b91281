"""Checks for the values that callers pass in. Each error names the option."""

import sys
from uuid import UUID

from .protocol.limits import MAX_EVENT


def seconds(name: str, value: float, *, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 <= value <= sys.float_info.max or (value == 0 and not zero):
        raise ValueError(f"{name} must be finite and {'0 or more' if zero else 'above 0'}, not {value!r}")
    return value


def count(name: str, value: int, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def text(name: str, value: str, longest: int) -> str:
    """Check a name. It may be a secret, so the error does not repeat it."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if not 0 < len(value) <= longest:
        raise ValueError(f"{name} must have 1 to {longest} characters, not {len(value)}")
    if not value.isascii():
        value.encode()  # refuses a lone surrogate
    return value


def name(kind: str, value: str | int | UUID, longest: int) -> str:
    """A user or a channel. A whole number or a UUID, such as a primary key, stands for its text."""
    if type(value) is str and 0 < len(value) <= longest and value.isascii():
        return value
    is_key = type(value) is int or isinstance(value, UUID)
    return text(kind, str(value) if is_key else value, longest)  # type: ignore[arg-type]


def message(event: str | None, ttl: float | None) -> None:
    is_plain = type(event) is str and 0 < len(event) <= MAX_EVENT and event.isascii()  # saves a send a call
    if event is not None and not is_plain:
        text("event", event, MAX_EVENT)
    if ttl is not None:
        seconds("ttl", ttl)

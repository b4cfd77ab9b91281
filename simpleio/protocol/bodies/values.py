"""Turns a body into plain values, on which msgspec and ``json`` agree.

msgspec is several times faster than ``json``, but we cannot give it just any body. It writes NaN as null,
spells some keys differently, ignores an ``OrderedDict``'s order, and would encode a date without asking
``json_default``. So it gets only what `is_plain` has passed or `simplify` has made.

Invariant: whatever ``json.dumps`` takes keeps the JSON value that ``json.dumps`` gives it.
"""

import dataclasses
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec

from ..limits import SAFE_RECURSION
from . import models

Default = Callable[[Any], Any] | None

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})
_AS_TEXT = (bytes, bytearray, memoryview, datetime, date, time, timedelta, UUID, Decimal)


def is_plain(value: Any, depth: int) -> bool:
    """Whether it is a dict, list or tuple of exact JSON types, nested at most ``depth`` deep."""
    kind = type(value)
    if kind is dict:
        for key in value:
            if type(key) is not str:
                return False
        value = value.values()
    elif kind is not list and kind is not tuple:
        return False
    for item in value:
        kind = type(item)
        if kind in _AS_THEY_ARE:
            continue
        if kind is float:
            if item - item:  # which is zero unless it is NaN or infinite, and saves a call
                return False
        elif depth == 1 or not is_plain(item, depth - 1):
            return False
    return True


def simplify(value: Any, default: Default, room: int) -> Any:
    """A plain copy. Each level and each conversion uses one of ``room``, and then it is a RecursionError."""
    kind = type(value)  # as for `json`, a proxy's `__class__` does not count
    if kind in _AS_THEY_ARE:
        return value
    if room < 0:
        raise RecursionError
    room -= 1
    if issubclass(kind, dict):
        return {
            key if type(key) is str else _key(key): (
                item if type(item) in _AS_THEY_ARE else simplify(item, default, room)
            )
            for key, item in value.items()
        }
    if issubclass(kind, (list, tuple)):
        return [item if type(item) in _AS_THEY_ARE else simplify(item, default, room) for item in value]
    if issubclass(kind, float):
        return _finite(float.__float__(value))
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, int):
        return int.__int__(value)
    return simplify(_convert(value, default, room), default, room)


def _finite(number: float | Decimal) -> float | Decimal:
    if not (number.is_finite() if isinstance(number, Decimal) else math.isfinite(number)):
        raise ValueError("NaN and infinity are not JSON")
    return number


def _key(key: Any) -> str:
    if isinstance(key, Enum) and not isinstance(key, str | int | float):
        key = key.value
    if not (key is None or isinstance(key, (str, int, float, *_AS_TEXT))):
        raise TypeError(f"a {type(key).__name__} cannot be a key in JSON")
    plain = simplify(key, None, 1)
    if isinstance(plain, str):
        return plain
    return repr(plain) if isinstance(plain, float) else msgspec.json.encode(plain).decode()


def _convert(value: Any, default: Default, room: int) -> Any:
    """One step towards JSON, for a type that ``json`` does not know. ``default`` passes by TypeError."""
    declined = None
    if default is not None:
        try:
            return default(value)
        except TypeError as error:
            declined = error
    if models.is_model(type(value)):
        require_finite(
            value, room
        )  # pydantic may turn NaN into None. This also loads an expired SQLModel row
        return models.write(value)
    if isinstance(value, Decimal):
        return str(_finite(value))
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return list(value)

    def convert_part(part: Any) -> Any:
        if part is value:
            raise declined or TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
        return simplify(part, default, room)

    if sys.getrecursionlimit() > SAFE_RECURSION:  # msgspec recurses in C
        require_finite(value, room)
    left_for_later = () if isinstance(value, _AS_TEXT) else _AS_TEXT
    return msgspec.to_builtins(value, builtin_types=left_for_later, enc_hook=convert_part)


def require_finite(value: Any, room: int, kinds: tuple[type, ...] = (float, Decimal)) -> None:
    """Refuse deep nesting, and NaN and infinity of these ``kinds``, in what another library converts."""
    if room < 0:
        raise RecursionError
    if isinstance(value, float | Decimal):
        if isinstance(value, kinds):
            _finite(value)
    elif type(value) not in _AS_THEY_ARE:
        for part in _parts(value):
            require_finite(part, room - 1, kinds)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, Enum):
        return [value.value]
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    kind = type(value)
    if models.is_model(kind):
        return models.written_values(value)
    fields = (
        dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else getattr(kind, "__attrs_attrs__", ())
    )
    return [getattr(value, field.name, None) for field in fields]

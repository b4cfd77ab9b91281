"""Decodes a body as the type that its handler asked for.

A refusal goes to the sender and to the log, and a body may hold secrets. So it names the field and never the
value. Of msgspec's reasons we pass on only the kinds that quote no value, and of pydantic's only the code.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec
import msgspec.inspect

from ..errors import ProtocolError
from .values import is_model

Decode = Callable[[Any], Any]

_PLACE = re.compile(r" - at `(?:key` in `)?\$[^`]*`\Z")
_QUOTES_NO_VALUE = re.compile(r"Expected `|Object missing required field `|Invalid field `")


def decoder(kind: Any) -> Decode:
    """A function from JSON to a ``kind``, which raises ProtocolError. Raises TypeError for a bad ``kind``."""
    try:
        decode = msgspec.json.Decoder(kind, dec_hook=_to_model).decode
        _require_known(msgspec.inspect.type_info(kind), set())
    except (TypeError, NameError) as error:
        raise TypeError(f"body={kind!r} cannot be used: {error}") from None

    def decode_or_refuse(data: Any) -> Any:
        try:
            return decode(data)
        except msgspec.ValidationError as error:
            raise ProtocolError(f"the body does not fit: {_reason(str(error))}") from None
        except (msgspec.DecodeError, UnicodeError):
            raise
        except Exception as error:  # a fault in the type's own checks
            raise ProtocolError("the body could not be checked") from error

    return decode_or_refuse


def _require_known(info: object, seen: set[int]) -> None:
    """msgspec takes any class here, and would then refuse every message."""
    if isinstance(info, msgspec.inspect.CustomType):
        if not (is_model(info.cls) or info.cls is object):
            raise TypeError(f"JSON cannot be decoded as {info.cls!r}")
    elif isinstance(info, tuple):
        for part in info:
            _require_known(part, seen)
    elif isinstance(info, msgspec.Struct) and id(info) not in seen:
        seen.add(id(info))
        _require_known(msgspec.structs.astuple(info), seen)


def _to_model(kind: Any, value: Any) -> Any:
    if kind is object:
        return value
    try:
        return kind.model_validate_json(msgspec.json.encode(value))  # a strict model takes dates only so
    except ValueError as error:
        first = error.errors()[0]  # type: ignore[attr-defined]
        raise ValueError(
            f"Invalid field `{'.'.join(map(str, first['loc'])) or '$'}` ({first['type']})"
        ) from None


def _reason(text: str) -> str:
    if _QUOTES_NO_VALUE.match(text):
        return text
    place = _PLACE.search(text)
    what = "Unknown field" if text.startswith("Object contains unknown field") else "Invalid value"
    return what + (place[0] if place else "")

"""Decodes a body as the type that its handler asked for.

A refusal goes to the sender and to the log, and a body may hold secrets. So it names the field and never the
value. Of msgspec's reasons we pass on only the kinds that quote no value, and of pydantic's only the code.
"""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import msgspec.inspect

from ...errors import ProtocolError
from ..limits import MAX_DEPTH
from . import models
from .values import require_finite

Decode = Callable[[Any], Any]

_PLACE = re.compile(r" - at `(?:key` in `)?\$[^`]*`\Z")
_QUOTES_NO_VALUE = re.compile(r"Expected `|Object missing required field `|Invalid field `")
_MAY_BE_NO_NUMBER = re.compile(rb'(?:nan\d*|inf(?:inity)?)\s*"|\\u', re.IGNORECASE)
_WITH_FIELDS = (
    msgspec.inspect.DataclassType,
    msgspec.inspect.StructType,
    msgspec.inspect.TypedDictType,
    msgspec.inspect.NamedTupleType,
)


def decoder(kind: Any) -> Decode:
    """A function from JSON to a ``kind``, which raises ProtocolError. Raises TypeError for a bad ``kind``."""
    try:
        decode = msgspec.json.Decoder(kind, dec_hook=_to_model).decode
        parts = list(_parts(msgspec.inspect.type_info(kind), set()))
        for part in parts:
            _require_checkable(part)
        _require_no_pydantic_constraints(kind)
        for part in parts:
            if isinstance(part, _WITH_FIELDS):
                for hint in get_type_hints(get_origin(part.cls) or part.cls, include_extras=True).values():
                    _require_no_pydantic_constraints(hint)
    except (TypeError, NameError) as error:
        raise TypeError(f"body={kind!r} cannot be used: {error}") from None

    has_decimals = any(isinstance(part, msgspec.inspect.DecimalType) for part in parts)

    def decode_or_refuse(data: Any) -> Any:
        try:
            body = decode(data)
        except msgspec.ValidationError as error:
            raise ProtocolError(f"the body does not fit: {_reason(str(error))}") from None
        except (msgspec.DecodeError, UnicodeError):
            raise
        except Exception as error:  # a fault in the type's own checks
            raise ProtocolError("the body could not be checked") from error
        if has_decimals and _MAY_BE_NO_NUMBER.search(data):  # a default that is not finite is no fault
            require_finite(body, MAX_DEPTH + 1, (Decimal,))
        return body

    return decode_or_refuse


def _parts(info: object, seen: set[int]) -> Iterator[object]:
    if isinstance(info, tuple):
        for part in info:
            yield from _parts(part, seen)
    elif isinstance(info, msgspec.Struct) and id(info) not in seen:
        seen.add(id(info))
        yield info
        yield from _parts(msgspec.structs.astuple(info), seen)


def _require_checkable(part: object) -> None:
    """msgspec takes any class, and would then refuse every message, or skip the checks of pydantic's."""
    if isinstance(part, msgspec.inspect.CustomType) and part.cls is not object:
        if not models.is_model(part.cls):
            raise TypeError(f"JSON cannot be decoded as {part.cls!r}")
        models.require_checks(part.cls)
    if isinstance(part, _WITH_FIELDS):
        kind = get_origin(part.cls) or part.cls
        members = [member for base in kind.__mro__ for member in vars(base).values()]
        members += [field.default for field in part.fields]
        if hasattr(kind, "__pydantic_validator__") or any(map(_is_pydantic_check, members)):
            raise TypeError(f"the checks of {part.cls!r} would be skipped: make it a pydantic model")
        for field in getattr(kind, "__attrs_attrs__", ()):
            if field.name.startswith("_") and field.init:
                raise TypeError(f"{kind.__name__}.{field.name} is private, so msgspec would not send it")


def _is_pydantic_check(value: object) -> bool:
    """Whether it is a ``Field`` or a validator, and not data such as a model or a URL."""
    checks = "pydantic.fields", "pydantic._internal._decorators", "sqlmodel.main"
    return not isinstance(value, type) and type(value).__module__ in checks


def _require_no_pydantic_constraints(hint: object) -> None:
    for note in getattr(hint, "__metadata__", ()):
        if type(note).__module__.partition(".")[0] in ("pydantic", "annotated_types"):
            raise TypeError(
                f"{type(note).__name__} is checked only inside a pydantic model: use msgspec.Meta"
            )
    for argument in get_args(hint):
        _require_no_pydantic_constraints(argument)


def _to_model(kind: Any, value: Any) -> Any:
    if kind is object:
        return value
    try:
        return models.read(kind, value)
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        first = error.errors()[0]
        raise ValueError(
            f"Invalid field `{'.'.join(map(str, first['loc'])) or '$'}` ({first['type']})"
        ) from None


def _reason(text: str) -> str:
    if _QUOTES_NO_VALUE.match(text):
        return text
    place = _PLACE.search(text)
    what = "Unknown field" if text.startswith("Object contains unknown field") else "Invalid value"
    return what + (place[0] if place else "")

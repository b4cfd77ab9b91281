"""Reads and writes pydantic models, so that what a handler gets equals what was sent.

pydantic does not promise that a model can read what it writes. It may write a field under one name and look
for it under another, leave a field out, or mask a secret, and a default then hides the loss. So `read` also
takes the names that `write` uses, and `write` refuses a model that `read` would turn into another.

Invariant: ``read(type(model), write(model))`` has the data of ``model``, or one of the two raises.

pydantic is imported only once the program has given us a model.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from .model_schemas import ModelSchema, schema_of

_SEQUENCES = (list, tuple, deque)


def is_model(kind: object) -> bool:
    """Whether it is a pydantic model's class."""
    return hasattr(kind, "__pydantic_validator__") and hasattr(kind, "model_dump")


def read(kind: Any, value: Any) -> Any:
    """The model for a plain JSON value. Raises ValueError, which is pydantic's if the checks fail."""
    data = msgspec.json.encode(_checked_schema(kind).rename(value))
    return kind.model_validate_json(data)  # a strict model takes dates only as JSON


def require_checks(kind: Any) -> None:
    """Raise TypeError if this model, or one inside it, skips its checks."""
    if kind.model_rebuild(raise_errors=False) is not False:  # or it names a class that is yet to be defined
        _checked_schema(kind)


def _checked_schema(kind: Any) -> ModelSchema:
    schema = schema_of(kind)
    if schema.tables:
        name = schema.tables[0].__name__
        raise TypeError(f"{name} has table=True, so SQLModel skips its checks: use a model without it")
    return schema


def write(model: Any) -> Any:
    """The plain JSON value of a model. Raises TypeError if that would pass for a different model."""
    kind = type(model)
    value = model.model_dump(mode="json", by_alias=True)
    try:
        copy = read(kind, value)
    except Exception:  # a handler would refuse it too, so this is for a reader of plain values
        if _has_secret(model):
            raise TypeError(f"{kind.__name__} has a secret, which would arrive masked: send a dict") from None
        return value
    if (place := _difference(model, copy)) is not None:
        raise TypeError(
            f"{kind.__name__}{place} would arrive changed, as a secret or an excluded field does."
            ' If that is meant, send model_dump(mode="json", by_alias=True)'
        )
    return value


def _fields_of(value: Any) -> dict[str, Any]:
    """The fields of a model or a dataclass by name. Anything else has none."""
    kind: Any = type(value)
    if is_model(kind):
        extra = getattr(value, "model_extra", None) or {}
        return {name: getattr(value, name, None) for name in kind.model_fields} | extra
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {name: getattr(value, name, None) for name in names}


def written_values(model: Any) -> list[Any]:
    """What `write` converts: the fields that are not excluded, and the computed ones."""
    kind: Any = type(model)
    values = [getattr(model, name, None) for name in _written_names(kind)]
    return [*values, *(getattr(model, "__pydantic_extra__", None) or {}).values()]


@lru_cache(maxsize=1024)
def _written_names(kind: Any) -> list[str]:
    names = [name for name, field in kind.model_fields.items() if not field.exclude]
    return [*names, *kind.__pydantic_decorators__.computed_fields]


def _has_secret(value: Any) -> bool:
    if hasattr(type(value), "get_secret_value"):
        return True
    if is_model(type(value)):
        value = written_values(value)
    elif not isinstance(value, (*_SEQUENCES, set, frozenset)):
        value = [*value, *value.values()] if isinstance(value, dict) else _fields_of(value).values()
    return any(map(_has_secret, value))


def _difference(sent: Any, copy: Any) -> str | None:
    """The fields that lead to the first difference, such as ".login.password", or None if there is none."""
    with suppress(Exception):  # an array has no single answer to ==
        if sent == copy or isinstance(sent, Iterator):  # which `write` has used up
            return None
    if (fields := _fields_of(sent)) and (copied := _fields_of(copy)):
        if type(sent) is not type(copy) or fields.keys() != copied.keys():
            return ""
        parts = [(f".{name}", value, copied[name]) for name, value in fields.items()]
    elif isinstance(sent, _SEQUENCES) and isinstance(copy, _SEQUENCES) and len(sent) == len(copy):
        parts = [("", *pair) for pair in zip(sent, copy, strict=True)]
    elif isinstance(sent, dict) and isinstance(copy, dict) and sent.keys() == copy.keys():
        parts = [("", value, copy[key]) for key, value in sent.items()]
    else:
        return None if _is_same_json(sent, copy) else ""
    for step, value, other in parts:
        if (place := _difference(value, other)) is not None:
            return step + place
    return None


def _is_same_json(sent: Any, copy: Any) -> bool:
    """A field of type ``Any`` does not say what it held, so a date in it rightly comes back as text."""
    from pydantic_core import to_jsonable_python

    first, second = (to_jsonable_python(each, serialize_unknown=True) for each in (sent, copy))
    return first == second and not _has_secret(sent)

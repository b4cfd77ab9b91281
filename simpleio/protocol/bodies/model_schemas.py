"""What a pydantic model's core schema says about the names that it writes and reads, at every depth.

Invariant: `ModelSchema.rename` moves only a key that no field reads, and only to a field that the value does
not give otherwise. So a sender that uses the names which the model reads is never affected.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

Schema = dict[str, Any]  # a part of a core schema; a model's or dataclass's "config" holds for its fields

_WITH_NAMES = ("model-fields", "dataclass-args", "typed-dict")
_INNER = (
    *("schema", "json_schema", "lax_schema", "items_schema", "values_schema", "arguments_schema"),
    *("fields", "choices", "steps", "definitions"),
)


class ModelSchema:
    """``tables`` has the SQLModel tables among the model and those inside it."""

    def __init__(self, schema: Schema) -> None:
        parts = list(_walk(schema, {}))
        classes = [part["cls"] for part, _ in parts if part["type"] == "model"]
        self.tables = [each for each in classes if getattr(each, "model_config", {}).get("table")]
        self._schema = schema
        self._by_ref = {part["ref"]: part for part, _ in parts if "ref" in part}
        self._renames = any(_unread(part, config) for part, config in parts if part["type"] in _WITH_NAMES)

    def rename(self, value: Any) -> Any:
        """A plain JSON value, with the names that the model writes replaced by those that it reads."""
        return self._rename(value, self._schema, {}) if self._renames else value

    def _rename(self, value: Any, schema: Schema, config: Schema) -> Any:
        if not isinstance(value, dict | list):
            return value
        kind, config, inner = schema["type"], schema.get("config", config), _inner(schema)
        if kind == "definition-ref":
            return self._rename(value, self._by_ref[schema["schema_ref"]], config)
        if not inner:
            return value
        if kind in _WITH_NAMES:
            return self._rename_fields(value, schema, config) if isinstance(value, dict) else value
        if "choices" in schema:
            return self._rename_in_union(value, schema, config)
        if "values_schema" in schema:
            if not isinstance(value, dict):
                return value
            return {key: self._rename(item, inner[0], config) for key, item in value.items()}
        if "items_schema" in schema or kind in ("named-tuple", "arguments"):
            if not isinstance(value, list):
                return value
            # A tuple has a schema for each place. The last, or a list's only one, serves for the rest.
            inner += inner[-1:] * len(value)
            return [self._rename(item, part, config) for item, part in zip(value, inner, strict=False)]
        return self._rename(value, inner[0], config)

    def _rename_fields(self, value: dict[str, Any], schema: Schema, config: Schema) -> dict[str, Any]:
        renamed, unread = dict(value), _unread(schema, config)
        for name, field in _fields(schema).items():
            written = field.get("serialization_alias", name)
            if written in value and (written in unread or [written] in _paths(name, field, config)):
                renamed[written] = self._rename(value[written], field, config)
        for written, paths in unread.items():
            if written in value and not any(path[0] in value for path in paths):
                item = renamed.pop(written)
                if paths:
                    _put(renamed, min(paths, key=len), item)
        return renamed

    def _rename_in_union(self, value: Any, schema: Schema, config: Schema) -> Any:
        """Without a tag, only pydantic knows which member it will choose. So all must agree."""
        name = schema.get("discriminator")
        tag = value.get(name) if isinstance(value, dict) and isinstance(name, str) else None
        is_tagged = isinstance(tag, str | int) and tag in schema["choices"]
        members = [schema["choices"][tag]] if is_tagged else _inner(schema)
        first, *others = (self._rename(value, member, config) for member in members)
        if any(other != first for other in others):
            raise ValueError("Invalid field `$` (a union's members differ on an alias)")
        return first


@lru_cache(maxsize=1024)
def schema_of(model: Any) -> ModelSchema:
    return ModelSchema(dict(model.__pydantic_core_schema__))


def _put(value: dict[Any, Any], path: list[Any], item: Any) -> None:
    """Place an item where a field looks for it. The dicts on the way are new ones."""
    if not all(isinstance(key, str) for key in path):
        raise ValueError(f"Invalid field `{path[0]}` (missing)")  # a list cannot be made from one item
    for key in path[:-1]:
        value = value.setdefault(key, {})
    value[path[-1]] = item


def _inner(schema: Schema) -> list[Schema]:
    """The schemas directly inside one. Each key of `_INNER` has one of them, or a list or dict of them."""
    found = []
    for key in _INNER:
        part = schema.get(key, [])
        if isinstance(part, dict):
            part = list(part.values()) if key in ("fields", "choices") else [part]
        found += [each[0] if isinstance(each, tuple) else each for each in part]  # a choice may have a label
    return [{"type": None, **each} for each in found if isinstance(each, dict)]


def _walk(schema: Schema, config: Schema) -> Iterator[tuple[Schema, Schema]]:
    config = schema.get("config", config)
    yield schema, config
    for part in _inner(schema):
        yield from _walk(part, config)


def _fields(schema: Schema) -> dict[str, Schema]:
    fields = schema["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _paths(name: str, field: Schema, config: Schema) -> list[list[Any]]:
    """Where a field is looked for, in order. A path is a key, and then keys or indexes inside its value."""
    alias = field.get("validation_alias")
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    return [*paths, [name]] if config.get("validate_by_name") or config.get("populate_by_name") else paths


def _unread(schema: Schema, config: Schema) -> dict[str, list[list[Any]]]:
    """The keys that are written and that no field reads, each with the paths of its field.

    A computed field has no paths. It matters only to a model that keeps or forbids unknown keys.
    """
    written = {
        field.get("serialization_alias", name): _paths(name, field, config)
        for name, field in _fields(schema).items()
        if not field.get("serialization_exclude")
    }
    if config.get("extra_fields_behavior") in ("allow", "forbid"):
        written |= {
            each.get("alias", each["property_name"]): [] for each in schema.get("computed_fields", ())
        }
    read = {path[0] for name, field in _fields(schema).items() for path in _paths(name, field, config)}
    return {key: paths for key, paths in written.items() if key not in read}

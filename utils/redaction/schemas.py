"""Rewrites the text in a JSON schema, and keeps what the schema means."""

from typing import Any

from utils import jsontext
from utils.redaction.change import Change, is_name, path_to

_NAMES = ("type", "format", "required", "dependentRequired", "contentEncoding", "propertyName", "$anchor")
_LITERALS = ("enum", "const", "default", "$id", "$schema", "contentMediaType")
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions", "dependentSchemas", "dependencies")


def rewritten(schema: Any, change: Change, path: str) -> Any:
    if isinstance(schema, str):
        return change.text(schema)
    if isinstance(schema, list):
        return [rewritten(item, change, f"{path}[{index}]") for index, item in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    keyword = jsontext.distinct(change.name)
    return {
        keyword(name): _keyword(name, value, change, path_to(path, name)) for name, value in schema.items()
    }


def _keyword(name: str, value: Any, change: Change, path: str) -> Any:
    match name, value:
        case _ if name in _NAMES:
            return _names(value, change)
        case _ if name in _LITERALS:
            return change.literals(value)
        case "examples" | "example", _:
            return change.data(value)
        case "pattern", str():
            return change.code(value, path)
        case "$ref", str():
            return _reference(value, change)
        case "discriminator", {"mapping": dict() as mapping, **rest}:
            references = {change.literal(tag): _reference(str(mapping[tag]), change) for tag in mapping}
            return {**rewritten(rest, change, path), "mapping": references}
        case "patternProperties", dict():
            return {change.code(key, path): rewritten(value[key], change, path) for key in value}
        case _, dict() if name in _SCHEMAS_BY_NAME:
            return {
                _property(key, change, path): _member(value[key], change, path_to(path, key)) for key in value
            }
    return rewritten(value, change, path)


def _property(name: str, change: Change, path: str) -> str:
    """A caller looks for it in the answer, so it cannot be changed."""
    return name if is_name(name) else change.code(name, path)


def _member(value: Any, change: Change, path: str) -> Any:
    """In `dependencies`, a list of names may stand in place of a schema."""
    return _names(value, change) if isinstance(value, list) else rewritten(value, change, path)


def _names(value: Any, change: Change) -> Any:
    return jsontext.change_value(value, change.name, change.name, change.name)


def _reference(reference: str, change: Change) -> str:
    if not reference.startswith("#"):
        return change.literal(reference)
    return "#" + "/".join(map(change.name, reference[1:].split("/")))

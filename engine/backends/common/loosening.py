"""Any JSON Schema as one that chat templates and the engines' own tool grammars can read.

What is lost is said in `description`. `constraints/` holds the calls to the schema as it was given.
"""

import re
from typing import Any, NoReturn

from engine.backends.common import fields
from engine.backends.common.schema_checks import parts_of, resolved
from utils import jsonio
from utils.errors import InvalidRequest

_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
_ANY = [kind for kind in _TYPES if kind != "integer"]
_FORMATS = ("date", "time", "date-time", "uuid")
_BOUNDS = {
    "string": ("minLength", "maxLength", 0, 1999),
    "array": ("minItems", "maxItems", 0, 600),
    "integer": ("minimum", "maximum", -(2**31), 2**31 - 1),
}
_IMPLIED = {"properties": "object", "additionalProperties": "object", "items": "array", "pattern": "string"}
_UNSAID = ("$schema", "$id", "$ref", "$defs", "definitions", "$comment", "title", "allOf", "oneOf")
_SHAPES = ("type", "properties", "required", "items", "additionalProperties", "anyOf")
_NOTES = ("description", "title", "default", "examples", "$schema", "$comment")
_MOST_PARTS = 2000
_MOST_RECURSIONS = 2

# The engines' compiler writes a broken grammar for extra keys beside a key whose name is not like this.
PLAIN_NAME = re.compile("[a-zA-Z0-9_ ]{1,60}")


def loosened(schema: Any, param: str) -> dict[str, Any]:
    """Raises InvalidRequest, naming `param`, for what is no schema at all."""
    result = _Loosener(schema, param).part(schema, ())
    if result.get("type") == "object":
        return result
    return {"type": "object", "description": jsonio.dumps(result).decode()}


def is_plain(schema: Any) -> bool:
    """Whether it holds only what every engine's grammar compiler knows."""
    loosener = _Loosener(schema, "")
    try:
        loosener.part(schema, ())
    except InvalidRequest:
        return False
    return not loosener.has_lost


def limits_values(schema: Any) -> bool:
    """Whether it says more than the names and types of the arguments."""
    return any(part.keys() - {*_SHAPES, *_NOTES} for part in parts_of(schema))


def _refuse(param: str, fault: str) -> NoReturn:
    raise InvalidRequest(f"`{param}` is not accepted: {fault}.", param=param)


class _Loosener:
    def __init__(self, root: Any, param: str) -> None:
        self.has_lost = False
        self._root = root
        self._param = param
        self._parts = 0

    def part(self, given: Any, within: tuple[Any, ...]) -> dict[str, Any]:
        """References are written out. `within` has those that led here, so that a recursive schema ends."""
        self._parts += 1
        schema, within = self._flat(given, within)
        kept: dict[str, Any] = {name: schema[name] for name in ("default", "const") if name in schema}
        kept |= self._shape(schema, within)

        known = (*kept, *_UNSAID, "description", "type")
        lost = {key: value for key, value in schema.items() if key not in known}
        if "oneOf" in schema and "anyOf" not in kept:
            lost["oneOf"] = schema["oneOf"]
        if lost or "allOf" in schema:  # the compiler may never finish writing out an `allOf`
            self.has_lost = True

        sentences = []
        if schema.get("description"):
            sentences.append(str(schema["description"]))
        if lost:
            sentences.append(f"It must also meet {jsonio.dumps(lost).decode()}")
        if sentences:
            kept["description"] = " ".join(sentences)
        return kept

    def _shape(self, schema: dict[str, Any], within: tuple[Any, ...]) -> dict[str, Any]:
        """The keywords that are kept of an enumeration, a union, or a value of one or more types."""
        implied = [kind for key, kind in _IMPLIED.items() if key in schema][:1]
        kinds = fields.listed(schema.get("type", implied))
        if not all(kind in _TYPES for kind in kinds):
            _refuse(self._param, "it has an unknown `type`")
        given_type = {"type": schema["type"]} if "type" in schema else {}
        if _list_in(schema, "enum"):
            return {"enum": schema["enum"], **given_type}
        if "const" in schema:
            return {}
        options = _list_in(schema, "anyOf") or _list_in(schema, "oneOf")
        if options and "properties" not in schema:
            typed = [given_type | option if isinstance(option, dict) else option for option in options]
            return {"anyOf": [self.part(option, within) for option in typed]}

        kept: dict[str, Any] = {"type": kinds[0] if len(kinds) == 1 else kinds or _ANY}
        for kind in kinds:
            kept |= self._of_type(kind, schema, within)
        return kept

    def _flat(self, given: Any, within: tuple[Any, ...]) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The schema with its reference and its `allOf` written into it, and the references followed."""
        if isinstance(given, bool):
            return {}, within
        if not isinstance(given, dict):
            _refuse(self._param, "a schema must be an object")
        others = _list_in(given, "allOf")
        if "$ref" in given:
            target = resolved(self._root, given["$ref"])
            has_room = within.count(given["$ref"]) < _MOST_RECURSIONS and self._parts < _MOST_PARTS
            if target is not None and has_room:
                others = [target, *others]
                within = (*within, given["$ref"])
            else:
                self.has_lost = True
        schema = dict(given)
        for other in others:
            self._parts += 1
            flat, within = self._flat(other, within)
            _merge(schema, flat)
        return schema, within

    def _of_type(self, kind: str, schema: dict[str, Any], within: tuple[Any, ...]) -> dict[str, Any]:
        if kind == "object":
            return self._object(schema, within)
        kept: dict[str, Any] = _bounds(kind, schema)
        if kind == "string" and schema.get("format") in _FORMATS and not kept:
            kept["format"] = schema["format"]
        if kind == "array":
            is_tuple = "prefixItems" in schema or isinstance(schema.get("items"), list)
            kept["items"] = self.part(True if is_tuple else schema.get("items", True), within)
        return kept

    def _object(self, schema: dict[str, Any], within: tuple[Any, ...]) -> dict[str, Any]:
        named = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        properties = {name: self.part(part, within) for name, part in named.items()}
        required = [name for name in named if name in _list_in(schema, "required")]
        others = schema.get("additionalProperties", not named) or "patternProperties" in schema
        if others and not all(map(PLAIN_NAME.fullmatch, named)):
            others = False
            self.has_lost = True
        if not isinstance(others, bool):
            others = self.part(others, within)
        return {"properties": properties, "required": required, "additionalProperties": others}


def _list_in(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _merge(schema: dict[str, Any], other: dict[str, Any]) -> None:
    """The schema's own keywords win, but the properties of both count."""
    for key, value in other.items():
        own = schema.get(key)
        if key == "properties" and isinstance(own, dict) and isinstance(value, dict):
            schema[key] = value | own
        elif key == "required" and isinstance(own, list) and isinstance(value, list):
            schema[key] = own + value
        else:
            schema.setdefault(key, value)


def _bounds(kind: str, schema: dict[str, Any]) -> dict[str, int]:
    """Those of a length, a count or an integer that the compiler can count to."""
    if kind not in _BOUNDS:
        return {}
    lower, upper, least, most = _BOUNDS[kind]
    kept = {}
    for keyword in (lower, upper):
        if type(schema.get(keyword)) is int and least <= schema[keyword] <= most:
            kept[keyword] = schema[keyword]
    return kept if kept.get(lower, least) <= kept.get(upper, most) else {}

"""Any JSON Schema as one that chat templates and the engines' own tool grammars can read.

What is lost is said in `description`. `constraints/` holds the calls to the schema as it was given.
"""

import re
from typing import Any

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

# The engines' compiler writes a broken grammar for extra keys beside any other name.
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


def _describing(description: Any, lost: dict[str, Any]) -> str:
    said = [description, lost and f"It must also meet {jsonio.dumps(lost).decode()}"]
    return " ".join(map(str, filter(None, said)))


class _Loosener:
    def __init__(self, root: Any, param: str) -> None:
        self._root, self._param, self._parts = root, param, 0
        self.has_lost = False

    def part(self, given: Any, within: tuple[Any, ...]) -> dict[str, Any]:
        """References are written out. `within` has those that led here, so that a recursive schema ends."""
        self._parts += 1
        schema, within = self._flat(given, within)
        kept: dict[str, Any] = {name: schema[name] for name in ("default", "const") if name in schema}
        choices = schema.get("anyOf") or schema.get("oneOf")
        implied = [kind for key, kind in _IMPLIED.items() if key in schema][:1]
        kinds = fields.listed(schema.get("type", implied))
        if not all(kind in _TYPES for kind in kinds):
            raise InvalidRequest(
                f"`{self._param}` is not accepted: it has an unknown `type`.", param=self._param
            )
        if isinstance(schema.get("enum"), list) and schema["enum"]:
            kept |= {"enum": schema["enum"], **({"type": schema["type"]} if "type" in schema else {})}
        elif isinstance(choices, list) and choices and "properties" not in schema and "const" not in schema:
            common = {"type": schema["type"]} if "type" in schema else {}
            kept["anyOf"] = [
                self.part({**common, **one} if isinstance(one, dict) else one, within) for one in choices
            ]
        elif "const" not in schema:
            kept["type"] = kinds[0] if len(kinds) == 1 else kinds or _ANY
            for kind in kinds:
                kept |= self._of_type(kind, schema, within)
        lost = {
            key: value for key, value in schema.items() if key not in (*kept, *_UNSAID, "description", "type")
        }
        self.has_lost |= "allOf" in schema  # which the compiler may write out for ever
        lost |= {"oneOf": choices} if "oneOf" in schema and "anyOf" not in kept else {}
        self.has_lost |= bool(lost)
        description = _describing(schema.get("description"), lost)
        return kept | ({"description": description} if description else {})

    def _flat(self, given: Any, within: tuple[Any, ...]) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """With its reference and its `allOf` written into it."""
        if isinstance(given, bool):
            return {}, within
        if not isinstance(given, dict):
            raise InvalidRequest(
                f"`{self._param}` is not accepted: a schema must be an object.", param=self._param
            )
        schema, others = dict(given), given["allOf"] if isinstance(given.get("allOf"), list) else []
        if "$ref" in given:
            target = resolved(self._root, given["$ref"])
            if (
                target is not None
                and within.count(given["$ref"]) < _MOST_RECURSIONS
                and self._parts < _MOST_PARTS
            ):
                others = [target, *others]
                within = (*within, given["$ref"])
            else:
                self.has_lost = True
        for other in others:
            self._parts += 1
            flat, within = self._flat(other, within)
            for key, value in flat.items():
                held = schema.setdefault(key, value)
                if key in ("properties", "required") and type(held) is type(value) and held is not value:
                    schema[key] = {**value, **held} if isinstance(held, dict) else [*held, *value]
        return schema, within

    def _of_type(self, kind: str, schema: dict[str, Any], within: tuple[Any, ...]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        if kind in _BOUNDS:
            low, high, least, most = _BOUNDS[kind]
            kept = {
                key: schema[key]
                for key in (low, high)
                if type(schema.get(key)) is int and least <= schema[key] <= most
            }
            kept = kept if kept.get(low, least) <= kept.get(high, most) else {}
        if kind == "string" and schema.get("format") in _FORMATS and not kept:
            kept["format"] = schema["format"]
        if kind == "array":
            is_tuple = "prefixItems" in schema or isinstance(schema.get("items"), list)
            kept["items"] = self.part(True if is_tuple else schema.get("items", True), within)
        if kind == "object":
            named = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
            kept["properties"] = {name: self.part(part, within) for name, part in named.items()}
            required = schema["required"] if isinstance(schema.get("required"), list) else []
            kept["required"] = [name for name in named if name in required]
            others = schema.get("additionalProperties", not named) or "patternProperties" in schema
            if others and not all(map(PLAIN_NAME.fullmatch, named)):
                others = False
                self.has_lost = True
            kept["additionalProperties"] = others if isinstance(others, bool) else self.part(others, within)
        return kept

"""Any JSON Schema as one that llama.cpp and Ollama can read. What is lost is said in `description`."""

from typing import Any

from engine.backends.common import fields, schemas
from engine.backends.common.schema_checks import check_schema, resolved
from utils import jsonio
from utils.errors import InvalidRequest

_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
_ANY = [kind for kind in _TYPES if kind != "integer"]
_FORMATS = ("date", "time", "date-time", "uuid")
_BOUNDS = {
    "string": ("minLength", "maxLength", 0, schemas.MAX_COUNT),
    "array": ("minItems", "maxItems", 0, schemas.MAX_ITEMS),
    "integer": ("minimum", "maximum", -(2**31), 2**31 - 1),
}
_IMPLIED = {"properties": "object", "additionalProperties": "object", "items": "array", "pattern": "string"}
_UNSAID = ("$schema", "$id", "$ref", "$defs", "definitions", "$comment", "title", "allOf", "oneOf")
_MOST_PARTS, _MOST_REFERENCES_DEEP = 2000, 4


def loosened(schema: Any, param: str) -> dict[str, Any]:
    """Raises InvalidRequest, naming `param`, for what is no schema at all."""
    result = _Loosener(schema, param).part(schema, 0)
    if result.get("type") == "object":
        return result
    return {"type": "object", "description": jsonio.dumps(result).decode()}


def is_plain(schema: Any) -> bool:
    """Whether it holds only what every engine's grammar compiler knows."""
    loosener = _Loosener(schema, "")
    try:
        check_schema(schema, "")
        loosener.part(schema, 0)
    except InvalidRequest:
        return False
    return not loosener.has_lost


class _Loosener:
    def __init__(self, root: Any, param: str) -> None:
        self._root, self._param, self._parts = root, param, 0
        self.has_lost = False

    def part(self, given: Any, depth: int) -> dict[str, Any]:
        """`depth` counts references, which are written out, so that a recursive schema ends."""
        self._parts += 1
        schema, depth = self._flat(given, depth)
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
                self.part({**common, **one} if isinstance(one, dict) else one, depth) for one in choices
            ]
        elif "const" not in schema:
            kept["type"] = kinds[0] if len(kinds) == 1 else kinds or _ANY
            for kind in kinds:
                kept |= self._of_type(kind, schema, depth)
        lost = {
            key: value for key, value in schema.items() if key not in (*kept, *_UNSAID, "description", "type")
        }
        lost |= {"oneOf": choices} if "oneOf" in schema and "anyOf" not in kept else {}
        self.has_lost |= bool(lost)
        description = schemas.describing(schema.get("description"), lost)
        return kept | ({"description": description} if description else {})

    def _flat(self, given: Any, depth: int) -> tuple[dict[str, Any], int]:
        """With its reference and its `allOf` written into it."""
        if isinstance(given, bool):
            return {}, depth
        if not isinstance(given, dict):
            raise InvalidRequest(
                f"`{self._param}` is not accepted: a schema must be an object.", param=self._param
            )
        schema, others = dict(given), given["allOf"] if isinstance(given.get("allOf"), list) else []
        if "$ref" in given and depth < _MOST_REFERENCES_DEEP and self._parts < _MOST_PARTS:
            others, depth = [resolved(self._root, given["$ref"]) or True, *others], depth + 1
        for other in others:
            self._parts += 1
            for key, value in self._flat(other, depth)[0].items():
                held = schema.setdefault(key, value)
                if key in ("properties", "required") and type(held) is type(value) and held is not value:
                    schema[key] = {**value, **held} if isinstance(held, dict) else [*held, *value]
        return schema, depth

    def _of_type(self, kind: str, schema: dict[str, Any], depth: int) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        if kind in _BOUNDS:
            low, high, least, most = _BOUNDS[kind]
            kept = {
                key: schema[key]
                for key in (low, high)
                if type(schema.get(key)) is int and least <= schema[key] <= most
            }
            kept = kept if kept.get(low, least) <= kept.get(high, most) else {}
        if kind == "string" and schema.get("format") in _FORMATS:
            kept["format"] = schema["format"]
        if kind == "array":
            is_tuple = "prefixItems" in schema or isinstance(schema.get("items"), list)
            kept["items"] = self.part(True if is_tuple else schema.get("items", True), depth)
        if kind == "object":
            named = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
            kept["properties"] = {name: self.part(part, depth) for name, part in named.items()}
            required = schema["required"] if isinstance(schema.get("required"), list) else []
            kept["required"] = [name for name in named if name in required]
            others = schema.get("additionalProperties", not named) or "patternProperties" in schema
            kept["additionalProperties"] = others if isinstance(others, bool) else self.part(others, depth)
        return kept

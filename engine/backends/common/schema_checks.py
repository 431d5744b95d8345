"""Limits on the size of schemas and grammars, and ways to walk a schema."""

from collections.abc import Iterator
from typing import Any, NoReturn

from utils import jsonio
from utils.errors import InvalidRequest

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # each maps names to schemas
_DATA = ("const", "enum", "default", "examples")  # these hold values, and no schemas

MAX_BYTES = 1_000_000
MAX_PARTS = 20_000
MAX_PATTERN_CHARS = 10_000

_SCHEMA_FIELDS = ("tools", "response_format", "json_schema", "format", "grammar", "guided_choice")


def check_sizes(body: dict[str, Any]) -> None:
    """Schemas are rewritten on the loop that serves every job, and compiled by the engine that runs them."""
    for name in filter(body.get, _SCHEMA_FIELDS):
        try:
            raw = jsonio.dumps(body[name])
        except TypeError:
            _refuse(name, "a value that JSON cannot hold")
        if len(raw) > MAX_BYTES:
            _refuse(name, f"more than the limit of {MAX_BYTES:,} bytes")
        if raw.count(b"{") + raw.count(b"[") > MAX_PARTS:
            _refuse(name, f"more than the limit of {MAX_PARTS:,} objects and arrays")
        patterns = [part.get("pattern") for part in parts_of(body[name])] if b'"pattern"' in raw else []
        if sum(len(pattern) for pattern in patterns if isinstance(pattern, str)) > MAX_PATTERN_CHARS:
            _refuse(name, f"patterns of more than the limit of {MAX_PATTERN_CHARS:,} characters in all")


def parts_of(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema, and every schema within it."""
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            for key, value in part.items():
                if key in _BY_NAME and isinstance(value, dict):
                    pending += value.values()
                elif key not in _DATA:
                    pending.append(value)


def resolved(root: Any, ref: Any) -> Any:
    """What a `$ref` names. None if it names nothing."""
    if not isinstance(ref, str) or not ref.startswith("#"):
        return None
    try:
        for step in ref.split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def _refuse(param: str, fault: str) -> NoReturn:
    raise InvalidRequest(f"`{param}` is not accepted: it has {fault}.", param=param)

"""Refuses schemas and grammars that no answer can meet.

The compiler in llama.cpp and Ollama does not check for them. At a lower bound above the upper one it takes
memory until the machine has none, and the others kill Ollama's runner with every job in it.
"""

import math
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, NoReturn

from utils import jsonio
from utils.errors import InvalidRequest

COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
DATA = ("const", "enum", "default", "examples")

MAX_BYTES, MAX_PARTS, MAX_PATTERN_CHARS = 1_000_000, 20_000, 10_000

_SCHEMA_FIELDS = ("tools", "response_format", "json_schema", "format", "grammar", "guided_choice")
_MAX_INT = 2**31 - 1
_UNIONS = ("anyOf", "oneOf", "allOf")
# Literals, sets and comments are matched only to be passed over.
_RANGE = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|\{\s*(\d+)\s*,\s*(\d+)\s*\}')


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


def check_schema(schema: Any, param: str) -> None:
    """Raise InvalidRequest, naming `param`."""
    parts = list(parts_of(schema))
    for part in parts:
        _check_bounds(part, param)
        for key in ("type", "enum", *_UNIONS):
            if part.get(key) == []:
                _refuse(param, f"an empty `{key}`")
        if isinstance(pattern := part.get("pattern"), str):
            _check_ranges(re.findall(r"(?<!\\)\{(\d+),(\d+)\}", pattern), param)
    if _has_bare_cycle(schema, parts):
        _refuse(param, "a `$ref` that leads back to itself with no object or array between")
    if _has_cycle_of_all_of(schema, parts):
        _refuse(param, "an `allOf` that joins a schema into a part of itself")


def check_grammar(grammar: Any) -> None:
    if isinstance(grammar, str):
        _check_ranges(_RANGE.findall(grammar), "grammar")


def parts_of(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema, and every schema within it."""
    pending = [schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict):
            yield part
            for key, value in part.items():
                if key not in DATA:
                    pending.append([*value.values()] if key in BY_NAME and isinstance(value, dict) else value)


def _check_bounds(part: dict[str, Any], param: str) -> None:
    numbers = {key: value for key, value in part.items() if isinstance(value, int | float)}
    for key in COUNTS:
        if not 0 <= numbers.get(key, 0) <= _MAX_INT:
            _refuse(param, f"a `{key}` that is not from 0 to {_MAX_INT}")
    for low, high in (("minLength", "maxLength"), ("minItems", "maxItems"), ("minimum", "maximum")):
        if numbers.get(low, -math.inf) > numbers.get(high, math.inf):
            _refuse(param, f"a `{low}` above its `{high}`")
    # As the compiler reads them: an inclusive bound hides the exclusive one.
    least = numbers.get("minimum", numbers.get("exclusiveMinimum", -math.inf) + 1)
    most = numbers.get("maximum", numbers.get("exclusiveMaximum", math.inf) - 1)
    if part.get("type") == "integer" and least > most:
        _refuse(param, "bounds with no integer between them")


def _check_ranges(ranges: list[tuple[str, str]], param: str) -> None:
    if any(low and float(low) > float(high) for low, high in ranges):
        _refuse(param, "a count `{m,n}` with m above n")


def _has_bare_cycle(root: Any, parts: list[dict[str, Any]]) -> bool:
    stands_for = {}
    for part in parts:
        others = [one for key in _UNIONS if isinstance(part.get(key), list) for one in part[key]]
        stands_for[id(part)] = [id(one) for one in (*others, resolved(root, part.get("$ref")))]
    return _is_cyclic(stands_for)


def _has_cycle_of_all_of(root: Any, parts: list[dict[str, Any]]) -> bool:
    """The compiler writes out in place what `allOf` refers to. A lone reference is unwrapped for it."""
    if not any(isinstance(part.get("allOf"), list) for part in parts):
        return False
    written_out = {}
    for part in parts:
        inner = [value for key, value in part.items() if key not in (*DATA, "$defs", "definitions")]
        values = [
            [*one.values()] if one is part.get("properties") and isinstance(one, dict) else one
            for one in inner
        ]
        within = [one for value in values for one in (value if isinstance(value, list) else [value])]
        joined = part["allOf"] if isinstance(part.get("allOf"), list) and not is_wrapper(part) else []
        named = [resolved(root, one.get("$ref")) for one in joined if isinstance(one, dict)]
        written_out[id(part)] = [id(one) for one in (*within, *named) if isinstance(one, dict)]
    return _is_cyclic(written_out)


def is_wrapper(part: dict[str, Any]) -> bool:
    """Whether it is a reference inside an `allOf` of one, as pydantic 1 writes it."""
    match part:
        case {"allOf": [{"$ref": _}]}:
            return not {"$ref", "properties"} & part.keys()
    return False


def _is_cyclic(graph: dict[int, list[int]]) -> bool:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def resolved(root: Any, ref: Any) -> Any:
    """What a `$ref` names. The engine reports one that names nothing."""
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

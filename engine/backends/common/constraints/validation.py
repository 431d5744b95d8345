"""Checks a value against the caller's own schema, within a time limit."""

import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from engine.backends.common.constraints import formats
from engine.backends.common.schema_checks import parts_of
from utils import jsonio

MAX_ITEMS = 600  # an item takes three of the 2,000 repeats that the engines can count

Errors = Iterator[Exception]


class Checker:
    """With `mends`, it drops the items that an array repeats or has too many of, in place of failing it.

    With `checks_formats`, a string must have the form that the grammar of its `format` would give it.
    """

    def __init__(
        self, root: Any, limit_s: float, *, mends: bool = False, checks_formats: bool = False
    ) -> None:
        import jsonschema
        import referencing

        self._deadline = time.monotonic() + limit_s
        self._error = jsonschema.ValidationError
        parts = list(parts_of(root))
        draft: Any = jsonschema.Draft202012Validator
        self._standard = draft.VALIDATORS
        self._old = jsonschema.Draft7Validator.VALIDATORS
        own = {
            "type": self._type,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": self._multiple_of,
            "items": self._items,
            "additionalItems": self._old["additionalItems"],
            "dependencies": self._old["dependencies"],
        }
        if any(part.get(key) is True for part in parts for key in ("exclusiveMinimum", "exclusiveMaximum")):
            own |= {key: jsonschema.Draft4Validator.VALIDATORS[key] for key in ("minimum", "maximum")}
        if checks_formats:
            own["format"] = self._format
        if mends:
            own |= {"uniqueItems": _drop_repeats, "maxItems": _drop_surplus}
        keywords = {name: self._guarded(name, check) for name, check in {**self._standard, **own}.items()}
        kind = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
        if isinstance(root, dict):  # `$schema` would bring the library's own keywords back
            root = {key: value for key, value in root.items() if key != "$schema"}
        self._validator = kind(root, registry=referencing.Registry())  # which fetches nothing for a `$ref`

    def fault(self, value: Any, part: Any = None) -> str | None:
        """What the value breaks in the schema, or in this part of it. Raises TimeoutError."""
        validator = self._validator if part is None else self._validator.evolve(schema=part)
        error = next(validator.iter_errors(value), None)
        if error is None:
            return None
        return f"`{error.validator}` at #/{'/'.join(map(str, error.absolute_schema_path))}"[:300]

    def visit(self, value: Any) -> None:
        """Apply every keyword, as mending must. Raises TimeoutError."""
        list(self._validator.iter_errors(value))

    def _left_s(self) -> float:
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            raise TimeoutError
        return left_s

    def _guarded(self, name: str, check: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(validator: Any, wanted: Any, value: Any, part: Any) -> Any:
            self._left_s()
            is_absent = wanted is None and name != "const"
            is_flag = name.startswith("exclusive") and isinstance(wanted, bool)
            return None if is_absent or is_flag else check(validator, wanted, value, part)

        return guarded

    def _matches(self, pattern: str, text: str) -> bool:
        import regex  # unlike `re`, it can be interrupted

        return bool(regex.search(pattern, text, regex.ASCII, timeout=self._left_s(), concurrent=True))

    def _type(self, validator: Any, kinds: Any, value: Any, part: Any) -> Errors:
        if not (value is None and part.get("nullable")):  # as OpenAPI allows null
            yield from self._standard["type"](validator, kinds, value, part)

    def _pattern(self, validator: Any, pattern: str, value: Any, part: Any) -> Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield self._error("")

    def _format(self, validator: Any, name: str, value: Any, part: Any) -> Errors:
        if name in formats.PATTERNS:
            yield from self._pattern(validator, rf"^(?:{formats.PATTERNS[name]})\Z", value, part)

    def _pattern_properties(self, validator: Any, by_pattern: Any, value: Any, part: Any) -> Errors:
        for name in value if isinstance(value, dict) else ():
            for pattern, schema in by_pattern.items():
                if self._matches(pattern, name):
                    yield from validator.descend(value[name], schema, schema_path=pattern)

    def _additional_properties(self, validator: Any, schema: Any, value: Any, part: Any) -> Errors:
        for name in value if isinstance(value, dict) else ():
            is_matched = any(self._matches(pattern, name) for pattern in part.get("patternProperties") or ())
            if not is_matched and name not in (part.get("properties") or ()):
                yield from [self._error("")] if schema is False else validator.descend(value[name], schema)

    def _multiple_of(self, validator: Any, step: Any, value: Any, part: Any) -> Errors:
        # In fractions, because 19.99 / 0.01 is inexact in binary.
        if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
            yield self._error("")

    def _items(self, validator: Any, items: Any, value: Any, part: Any) -> Errors:
        keywords = self._old if isinstance(items, list) else self._standard  # a list is pydantic 1's tuple
        yield from keywords["items"](validator, items, value, part)


def identity(value: Any) -> Any:
    """Equal for the values that JSON Schema holds to be equal."""
    if isinstance(value, dict):
        return frozenset((name, identity(inner)) for name, inner in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return jsonio.dumps(value) if isinstance(value, bool) else value


def _drop_repeats(validator: Any, is_unique: Any, value: Any, part: Any) -> None:
    if is_unique and isinstance(value, list) and part.get("minItems", 0) <= 1:
        value[:] = {identity(item): item for item in value}.values()


def _drop_surplus(validator: Any, most: int, value: Any, part: Any) -> Errors:
    import jsonschema

    if isinstance(value, list) and len(value) > most:
        if most <= MAX_ITEMS:
            yield jsonschema.ValidationError("")
        else:
            del value[int(most) :]

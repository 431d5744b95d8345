"""Reads a schema as a list of cases, with its references and its unions written out."""

import urllib.parse
from collections.abc import Iterator
from typing import Any, NamedTuple

from engine.backends.common import fields
from engine.backends.common.constraints.validation import identity

KINDS = ("object", "array", "string", "number", "integer", "boolean", "null")
_KIND_OF_TYPE = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}
_MAX_STEPS = 100_000

_SCHEMA = (dict, bool)
_NUMBER = (int, float)
# Every keyword that limits a value, by the kind of value that it limits, with the types that it may have.
# Any other keyword is a description.
KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {
    "any": {
        **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf"), (list,)),
        **dict.fromkeys(("not", "if", "then", "else"), _SCHEMA),
        **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef"), (str,)),
        "type": (str, list),
    },
    "object": {
        **dict.fromkeys(("properties", "patternProperties"), (dict,)),
        **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), (dict,)),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties", "propertyNames"), _SCHEMA),
        **dict.fromkeys(("minProperties", "maxProperties"), _NUMBER),
        "required": (list,),
    },
    "array": {
        **dict.fromkeys(("additionalItems", "unevaluatedItems", "contains"), _SCHEMA),
        **dict.fromkeys(("minItems", "maxItems"), _NUMBER),
        "items": (*_SCHEMA, list),
        "prefixItems": (list,),
        "uniqueItems": (bool,),
    },
    "string": {"pattern": (str,), "format": (str,), "minLength": _NUMBER, "maxLength": _NUMBER},
    "number": {
        **dict.fromkeys(("minimum", "maximum", "multipleOf"), _NUMBER),
        **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*_NUMBER, bool)),
    },
}
_TYPES = {keyword: types for group in KEYWORDS.values() for keyword, types in group.items()}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")


class Part(NamedTuple):
    """A schema within the caller's."""

    schema: Any
    place: str  # in the caller's schema, such as #/properties/age

    def inner(self, *steps: str | int) -> "Part":
        schema = self.schema
        for step in steps:
            schema = schema[step]
        return Part(schema, "/".join([self.place, *map(str, steps)]))


class Invalid(Exception):
    """What is wrong with a schema, and where."""


class Case(NamedTuple):
    """A value fits if it meets the own keywords of all the parts, and fits nothing that is excluded."""

    parts: tuple[Part, ...] = ()
    excluded: tuple[tuple[str, Part], ...] = ()  # each with the keyword that excludes it

    def having(self, keyword: str) -> list[Part]:
        return [part for part in self.parts if part.schema.get(keyword) is not None]

    def values(self, keyword: str) -> list[Any]:
        return [part.schema[keyword] for part in self.having(keyword)]

    def inner(self, keyword: str) -> list[Part]:
        return [part.inner(keyword) for part in self.having(keyword)]

    def place(self, keyword: str) -> str:
        return next((part.place for part in (*self.having(keyword), *self.parts)), "#")

    def kinds(self) -> list[str]:
        """The types that it allows. Where `number` is among them, `integer` is too."""
        kinds = list(KINDS)
        for part in self.having("type"):
            named = set(fields.listed(part.schema["type"]))
            if "number" in named:
                named.add("integer")
            if part.schema.get("nullable"):
                named.add("null")
            kinds = [kind for kind in kinds if kind in named]
        return kinds

    def constants(self) -> list[Any] | None:
        """The values that `const` and `enum` leave, or None if it has neither."""
        lists = [[part.schema["const"]] for part in self.parts if "const" in part.schema]
        lists += self.values("enum")
        if not lists:
            return None
        others = [set(map(identity, values)) for values in lists[1:]]
        kinds = self.kinds()
        common = [value for value in lists[0] if all(identity(value) in other for other in others)]
        return [value for value in common if kind_of(value) in kinds]

    def required(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.values("required") for name in names))

    def named(self, name: str) -> list[Part]:
        """The schemas that `properties` gives for this key."""
        return [part.inner("properties", name) for part in self.parts if name in _properties(part)]


def _properties(part: Part) -> Any:
    return part.schema.get("properties") or {}


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _KIND_OF_TYPE.get(type(value), "null")


class Reader:
    def __init__(self, root: Any) -> None:
        self._root = Part(root, "#")
        self._steps = 0

    def _count_steps(self, count: int) -> None:
        self._steps += count
        if self._steps > _MAX_STEPS:
            raise Invalid("too many parts, or too many ways to combine them")

    def cases(self, parts: list[Part], within: tuple[str, ...] = ()) -> list[Case]:
        """The cases of a value that meets all the parts. `within` has the references that led here."""
        cases = [Case()]
        for part in parts:
            for options in self._factors(part, within):
                self._count_steps(len(cases) * len(options))
                cases = [Case(a.parts + b.parts, a.excluded + b.excluded) for a in cases for b in options]
        return cases

    def _factors(self, part: Part, within: tuple[str, ...]) -> Iterator[list[Case]]:
        """Lists of cases. A value meets the part if it fits one case of each list."""
        if isinstance(part.schema, bool):
            yield [Case()] if part.schema else []
            return
        _check_keywords(part)
        schema = part.schema
        excluded = () if schema.get("not") is None else (("not", part.inner("not")),)
        yield [Case((part,), excluded)]
        ref = schema.get("$ref")
        if ref is not None:
            if ref in within:
                raise Invalid(
                    f"a `$ref` at {part.place} that leads back to itself with no object or array between"
                )
            yield self.cases([self._target(ref, part.place)], (*within, ref))
        if schema.get("allOf"):
            yield self.cases(_branches(part, "allOf"), within)
        if schema.get("anyOf"):
            yield [case for branch in _branches(part, "anyOf") for case in self.cases([branch], within)]
        if schema.get("oneOf"):
            yield list(self._exactly_one(_branches(part, "oneOf"), within))

    def _exactly_one(self, branches: list[Part], within: tuple[str, ...]) -> Iterator[Case]:
        for branch in branches:
            self._count_steps(len(branches))
            rivals = tuple(("oneOf", other) for other in branches if other is not branch)
            for case in self.cases([branch], within):
                yield Case(case.parts, case.excluded + rivals)

    def _target(self, ref: str, place: str) -> Part:
        first, *steps = urllib.parse.unquote(ref).split("/")
        target = self._root
        try:
            if first != "#":
                raise LookupError
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target.inner(int(name) if isinstance(target.schema, list) else name)
        except (LookupError, TypeError, ValueError):
            raise Invalid(f"a `$ref` at {place} that names no part of it") from None
        return target


def _branches(part: Part, keyword: str) -> list[Part]:
    return [part.inner(keyword, index) for index in range(len(part.schema[keyword]))]


def _check_keywords(part: Part) -> None:
    if not isinstance(part.schema, dict):
        raise Invalid(f"something other than a schema at {part.place}")
    for keyword, value in part.schema.items():
        if keyword in _TYPES and value is not None and not _is_valid(keyword, value):
            raise Invalid(f"a `{keyword}` at {part.place} that is not valid")


def _is_valid(keyword: str, value: Any) -> bool:
    if type(value) not in _TYPES[keyword]:
        return False
    if keyword == "type":
        return bool(value) and all(kind in KINDS for kind in fields.listed(value))
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    if keyword in _COUNTS:
        return bool(value >= 0 and value % 1 == 0)
    if keyword == "multipleOf":
        return bool(value > 0)
    if keyword in ("enum", "allOf", "anyOf", "oneOf"):
        return bool(value)
    return True

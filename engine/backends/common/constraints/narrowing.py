"""Rewrites any JSON Schema in the few forms that llama.cpp and Ollama enforce exactly, or refuses it.

Whatever the result allows, the caller's schema allows too, once `answers` has finished the text.
"""

import contextlib
import functools
import itertools
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from engine.backends.common.constraints import formats, numbers, strings
from engine.backends.common.constraints.cases import KEYWORDS, Case, Invalid, Part, Reader, kind_of
from engine.backends.common.constraints.patterns import Unenforceable
from engine.backends.common.constraints.validation import MAX_ITEMS, Checker, identity
from engine.backends.common.loosening import PLAIN_NAME
from utils.errors import InvalidRequest, Unsupported

Schema = dict[str, Any]

MAX_TUPLE = 32
_CHECK_LIMIT_S = 0.5
_MAX_DEPTH_APART = 2  # of the keys by which the objects of a `oneOf` are told apart
_MAX_PATTERN_CHARS = 1_000_000
_ALL_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_NO_GRAMMAR = {
    "any": ("if", "$dynamicRef", "$recursiveRef"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas"),
    "array": ("contains", "unevaluatedItems"),
}
_ALL_KEYWORDS = {keyword for group in KEYWORDS.values() for keyword in group}
# The keywords that a constant must be checked against. `Reader` and `Case` have applied the others.
_LIMITS = _ALL_KEYWORDS - {"type", "enum", "$ref", "anyOf", "allOf", "oneOf"}


@dataclass(frozen=True)
class Narrowed:
    root: Schema
    defs: dict[str, Schema]
    needs_mending: bool  # an array may repeat an item, or have too many
    quotes_numbers: bool

    def whole(self) -> Schema:
        # Older compilers resolve no reference in a `$defs` that stands beside a `$ref`.
        return {"anyOf": [self.root], "$defs": self.defs}


class _NoValue(Invalid):
    """No value meets this part. The schema may still be met, if the part is optional or one of a union."""


class _Refused(Exception):
    """The keyword that cannot be enforced, and its place."""


def narrowed(
    schema: Any, param: str, subject: str = "", prefix: str = "d", is_strict: bool = True
) -> Narrowed:
    """Unless `is_strict`, what cannot be enforced is passed over. Definitions begin with `prefix`."""
    narrower = _Narrower(schema, prefix, is_strict)
    subject = subject or f"`{param}`"
    try:
        root = narrower.value([Part(schema, "#")])
    except _Refused as error:
        message = f"{subject} has {str(error)[:400]}, which this engine cannot enforce."
        raise Unsupported(message, param=param) from None
    except Invalid as error:
        raise InvalidRequest(f"{subject} is not accepted: it has {str(error)[:400]}.", param=param) from None
    except (RecursionError, TimeoutError, OverflowError):
        raise InvalidRequest(f"{subject} is not accepted: it is too complex.", param=param) from None
    return Narrowed(root, narrower.defs, narrower.needs_mending, narrower.quotes_numbers)


class _Narrower:
    def __init__(self, root: Any, prefix: str, is_strict: bool) -> None:
        self.defs: dict[str, Schema] = {}
        self.needs_mending = False
        self.quotes_numbers = False
        self._root = root
        self._prefix = prefix
        self._is_strict = is_strict
        self._reader = Reader(root)
        self._names: dict[frozenset[str], str] = {}  # of the definitions, by the places of their parts
        self._failures: dict[str, _NoValue] = {}  # by name
        self._reused: set[str] = set()
        self._pattern_chars = 0

    @functools.cached_property
    def _checker(self) -> Checker:
        return Checker(self._root, _CHECK_LIMIT_S)

    def _refuse(self, keyword: str, place: str, detail: object = "") -> None:
        """Returns if the schema is not strict, and the caller then passes over the keyword."""
        if not self._is_strict:
            return
        words = f"`{keyword}` at {place}"
        raise _Refused(f"{words} with {detail}" if detail else words)

    def value(self, parts: list[Part]) -> Schema:
        """A reference to the definition of a value that meets all the parts."""
        key = frozenset(part.place for part in parts)
        name = self._names.get(key)
        if name:
            self._reused.add(name)
        else:
            name = f"{self._prefix}{len(self._names)}x"
            self._names[key] = name
            try:
                self.defs[name] = self._union(parts)
            except _NoValue as error:
                if name in self._reused:  # a part within it already refers to it
                    raise Invalid(str(error)) from None
                self._failures[name] = error
        if name in self._failures:
            raise self._failures[name]
        return {"$ref": f"#/$defs/{name}"}

    def _union(self, parts: list[Part]) -> Schema:
        options = []
        failure = _NoValue(f"a schema at {parts[0].place if parts else '#'} that no value can meet")
        for case in _without_decimal_text(self._reader.cases(parts)):
            for kind in _kinds_to_write(case):
                try:
                    options.append(self._of_kind(kind, case))
                except _NoValue as error:
                    failure = error
        if not options:
            raise failure
        options = _quoted_alike(options)
        self.quotes_numbers |= any(map(numbers.forms_of, options))
        self._pattern_chars += sum(len(option.get("pattern", "")) for option in options)
        if self._pattern_chars > _MAX_PATTERN_CHARS:
            raise Invalid("too many patterns, formats and ranges")
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _of_kind(self, kind: str, case: Case) -> Schema:
        if kind in ("constant", "boolean", "null"):
            return self._constants(kind, case)
        self._check_exclusions(kind, case)
        for keyword in (*_NO_GRAMMAR["any"], *_NO_GRAMMAR.get(kind, ())):
            if any(value != {} for value in case.values(keyword)):
                self._refuse(keyword, case.place(keyword))
        if kind == "object":
            return self._object(case)
        if kind == "array":
            return self._array(case)
        return self._string(case) if kind == "string" else self._number(kind, case)

    def _check_exclusions(self, kind: str, case: Case) -> None:
        """A grammar cannot exclude, so a `not` or a `oneOf` holds only if nothing has to be excluded."""
        for keyword, other in case.excluded:
            rivals = self._reader.cases([other])
            if any(_takes_all(kind, rival) for rival in rivals):
                raise _NoValue(f"a `{keyword}` at {other.place} that leaves no value")
            if not all(self._are_apart([kind], case, rival) for rival in rivals):
                self._refuse(keyword, other.place, "a schema that other allowed values may also meet")

    def _constants(self, kind: str, case: Case) -> Schema:
        candidates = _ALL_VALUES.get(kind) or case.constants() or []
        limits = [part.schema for part in case.parts if _LIMITS & part.schema.keys()]
        excluded = [other.schema for _, other in case.excluded]

        def fits(value: Any) -> bool:
            if any(self._checker.fault(value, schema) for schema in limits):
                return False
            return all(self._checker.fault(value, schema) for schema in excluded)

        try:
            values = list(filter(fits, candidates))
        except TimeoutError:
            raise
        except Exception:  # the library has no one error for a schema that it cannot apply
            raise Invalid(f"a schema at {case.place('enum')} that is not valid") from None
        if not values:
            raise _NoValue(f"a schema at {case.place('enum')} that no value can meet")
        return {"enum": values}

    def _are_apart(self, kinds: list[str], case: Case, other: Case, depth: int = 0) -> bool:
        """Whether it is certain that no value of these kinds which is written for `case` fits `other`."""
        written = {*kinds, "integer"} if "number" in kinds else set(kinds)
        shared = written & set(other.kinds())
        ours = case.constants()
        theirs = other.constants()
        if theirs is not None and ours is not None:
            return set(map(identity, ours)).isdisjoint(map(identity, theirs))
        if theirs is not None:
            shared &= set(map(kind_of, theirs))
        if not shared:
            return True
        if shared <= {"number", "integer"}:
            lower, upper = _bounds(Case(case.parts + other.parts))
            return numbers.narrowed(lower, upper, None) is None
        return (
            shared == {"object"} and depth <= _MAX_DEPTH_APART and self._objects_are_apart(case, other, depth)
        )

    def _objects_are_apart(self, case: Case, other: Case, depth: int) -> bool:
        """By a key that one requires and the other lacks, or by the values of a required key."""
        if not _is_open(case) and not set(other.required()) <= set(_names(case)):
            return True
        for name in case.required():
            pairs = itertools.product(
                self._reader.cases(case.named(name)), self._reader.cases(other.named(name))
            )
            if all(self._are_apart(ours.kinds(), ours, theirs, depth + 1) for ours, theirs in pairs):
                return True
            if not other.named(name) and False in other.values("additionalProperties"):
                return not other.having("patternProperties")
        return False

    def _string(self, case: Case) -> Schema:
        patterns = set(filter(None, case.values("pattern")))
        forms = set(case.values("format")) & formats.PATTERNS.keys()
        if len(forms) > 1 or any(form in formats.REFUSED for form in case.values("format")):
            self._refuse("format", case.place("format"))
        if len(patterns) > 1:
            self._refuse("pattern", case.place("pattern"), "a second one for the same string")
        least, most = _counts(case, "minLength", "maxLength")
        try:
            schema = strings.narrowed(min(patterns, default=None), min(forms, default=None), least, most)
        except re.error:
            raise Invalid(f"a `pattern` at {case.place('pattern')} that is not valid") from None
        except Unenforceable as error:
            keyword = next(filter(case.having, ("pattern", "format")), "minLength")
            self._refuse(keyword, case.place(keyword), error)
            return {"type": "string"}
        if schema is None:
            place = case.place("maxLength")
            raise _NoValue(f"a `minLength` or `maxLength` at {place} that no string can meet")
        return schema

    def _number(self, kind: str, case: Case) -> Schema:
        whole = Fraction(1) if kind == "integer" else None
        step = whole
        for given in case.values("multipleOf"):
            other = Fraction(str(given))
            step = other * (step / other).numerator if step else other  # their least common multiple
        try:
            schema = numbers.narrowed(*_bounds(case), step)
        except Unenforceable as error:
            self._refuse("multipleOf", case.place("multipleOf"), error)
            schema = numbers.narrowed(*_bounds(case), whole)
        if schema is None:
            raise _NoValue(f"a `minimum` or `maximum` at {case.place('minimum')} that no {kind} can meet")
        return schema

    def _array(self, case: Case) -> Schema:
        least, most = _counts(case, "minItems", "maxItems")
        if least > most:
            raise _NoValue(f"a `minItems` above its `maxItems` at {case.place('minItems')}")
        if least > MAX_ITEMS:
            self._refuse("minItems", case.place("minItems"), f"a count above {MAX_ITEMS}")
            least = MAX_ITEMS
        if any(case.values("uniqueItems")) and most > 1:
            if least > 1:
                self._refuse("uniqueItems", case.place("uniqueItems"), "a `minItems` above 1")
            self.needs_mending = True
        size = max((len(_head(part)) for part in case.parts), default=0)
        if size:
            return self._tuple(case, size, least, most)
        try:
            schema = {"type": "array", "items": self.value(_item_parts(case, 0)), "minItems": least}
        except _NoValue:
            if least:
                raise
            most = 0
        if most == 0:
            return {"enum": [[]]}
        if most <= MAX_ITEMS:
            schema["maxItems"] = most
        elif most < math.inf:
            self.needs_mending = True
        return schema

    def _tuple(self, case: Case, size: int, least: int, most: float) -> Schema:
        """The compiler knows only tuples of one length, so each length is an option."""
        describes_the_rest = any(
            isinstance(part.schema, dict) and part.schema for part in _item_parts(case, size)
        )
        if not describes_the_rest:
            most = min(most, max(size, least))
        if most - least > MAX_TUPLE:
            self._refuse("prefixItems", case.place("prefixItems"), f"more than {MAX_TUPLE} possible lengths")
            most = least + MAX_TUPLE
        items = []
        for index in range(int(most)):
            try:
                items.append(self.value(_item_parts(case, index)))
            except _NoValue:
                if index < least:
                    raise
                break
        options: list[Schema] = []
        for length in range(least, len(items) + 1):
            options.append({"type": "array", "prefixItems": items[:length]} if length else {"enum": [[]]})
        return {"anyOf": options}

    def _object(self, case: Case) -> Schema:
        required = case.required()
        keys = self._allowed_keys(case)
        properties = self._properties(case, keys)
        # The grammar of further keys would let in a named key that was left out for having no value.
        can_add_keys = all(name in properties and PLAIN_NAME.fullmatch(name) for name in _names(case))
        extra: Schema | bool = False
        if keys is None and can_add_keys and _is_open(case):
            extra = self._extra(case)

        least, most = _counts(case, "minProperties", "maxProperties")
        if least > len(required):
            self._refuse("minProperties", case.place("minProperties"), "fewer keys in `required`")
        if most < (math.inf if extra else len(properties)):
            self._refuse("maxProperties", case.place("maxProperties"), "more keys allowed")
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": extra,
        }

    def _properties(self, case: Case, keys: list[str] | None) -> dict[str, Schema]:
        """The named keys and the allowed `keys`, without the optional ones that can have no value."""
        required = set(case.required())
        allowed = None if keys is None else set(keys)
        properties = {}
        for name in dict.fromkeys([*_names(case), *(keys or ())]):
            try:
                if allowed is not None and name not in allowed:
                    place = case.place("propertyNames")
                    raise _NoValue(f"a `propertyNames` at {place} that forbids a required key")
                properties[name] = self.value(self._property_parts(case, name))
            except _NoValue:
                if name in required:
                    raise
        return properties

    def _allowed_keys(self, case: Case) -> list[str] | None:
        """The keys that `propertyNames` allows; None for any."""
        rules = case.inner("propertyNames")
        options = self._reader.cases(rules)
        if any(_takes_all("string", option) for option in options):
            return None
        if all(option.constants() is not None for option in options):
            keys = [key for option in options for key in option.constants() or () if isinstance(key, str)]
        elif not _is_open(case):
            keys = _names(case)
        else:
            self._refuse("propertyNames", case.place("propertyNames"), "no list of keys")
            return None
        return [key for key in keys if not any(self._checker.fault(key, rule.schema) for rule in rules)]

    def _property_parts(self, case: Case, name: str) -> list[Part]:
        parts = []
        for part in case.parts:
            own = Case((part,)).named(name)
            for pattern in part.schema.get("patternProperties") or ():
                if not self._checker.fault(name, {"pattern": _valid(pattern, part)}):
                    own.append(part.inner("patternProperties", pattern))
            parts += own or Case((part,)).inner("additionalProperties")
        return parts or case.inner("unevaluatedProperties")

    def _extra(self, case: Case) -> Schema | bool:
        """The value of a key that is not named. Whatever the key is, it meets every rule that may apply."""
        by_pattern = [one.inner(pattern) for one in case.inner("patternProperties") for pattern in one.schema]
        rules = case.inner("additionalProperties") or case.inner("unevaluatedProperties")
        with contextlib.suppress(_NoValue):
            return self.value(rules + by_pattern)
        if by_pattern:
            self._refuse("patternProperties", case.place("patternProperties"), "keys that must match it")
        return bool(by_pattern)


def _valid(pattern: str, part: Part) -> str:
    try:
        re.compile(pattern)
    except re.error:
        raise Invalid(f"a `patternProperties` at {part.place} that is not valid") from None
    return pattern


def _kinds_to_write(case: Case) -> list[str]:
    """With no `type`, the other keywords imply one: `properties` asks for an object, say."""
    if case.constants() is not None:
        return ["constant"]
    kinds = [kind for kind in case.kinds() if kind != "integer" or "number" not in case.kinds()]
    if case.having("type"):
        return kinds
    implied = [kind for kind in kinds if any(map(case.having, KEYWORDS.get(kind, ())))]
    return implied or kinds


def _takes_all(kind: str, case: Case) -> bool:
    """Whether every value of this kind fits."""
    group = "number" if kind == "integer" else kind
    keywords = (*KEYWORDS[group], *_NO_GRAMMAR["any"])
    is_limited = case.excluded or case.constants() is not None or any(map(case.having, keywords))
    return kind in case.kinds() and not is_limited


def _without_decimal_text(cases: list[Case]) -> list[Case]:
    """pydantic lets a Decimal be a number or a string, and gives its bounds only for the number."""
    as_number = [case for case in cases if "number" in case.kinds() and case.constants() is None]
    is_bounded = any(case.having(keyword) for case in as_number for keyword in KEYWORDS["number"])

    def is_decimal_text(case: Case) -> bool:
        has_its_pattern = any(one.startswith(strings.PYDANTIC_DECIMAL) for one in case.values("pattern"))
        return case.kinds() == ["string"] and (has_its_pattern or (is_bounded and _takes_all("string", case)))

    return [case for case in cases if not (as_number and is_decimal_text(case))]


def _quoted_alike(options: list[Schema]) -> list[Schema]:
    """Beside a quoted number, constants are quoted too. Else a model that means a number would pick null."""
    forms = [form for form in map(numbers.forms_of, options) if form]
    if not forms:
        return options
    others = []
    for option in options:
        constants = [numbers.form_of_value(value) for value in option.get("enum", ())]
        if constants and all(constants):
            forms += filter(None, constants)
        elif not numbers.forms_of(option):
            others.append(option)
    return [numbers.quoted(forms), *others]


def _counts(case: Case, lower: str, upper: str) -> tuple[int, float]:
    least = int(max(case.values(lower), default=0))
    most = min(map(int, case.values(upper)), default=math.inf)
    return least, most


def _bounds(case: Case) -> tuple[list[numbers.Bound], list[numbers.Bound]]:
    """The lower bounds, and the upper ones."""

    def side(inclusive: str, exclusive: str) -> list[numbers.Bound]:
        bounds = []
        for part in case.having(inclusive):
            is_exclusive = part.schema.get(exclusive) is True  # as draft 4 writes it
            bounds.append(numbers.Bound(Fraction(str(part.schema[inclusive])), is_exclusive))
        for value in case.values(exclusive):
            if not isinstance(value, bool):
                bounds.append(numbers.Bound(Fraction(str(value)), is_exclusive=True))
        return bounds

    return side("minimum", "exclusiveMinimum"), side("maximum", "exclusiveMaximum")


def _head(part: Part) -> list[Part]:
    """The schemas of a tuple's first items, in either draft's spelling."""
    keyword = "items" if isinstance(part.schema.get("items"), list) else "prefixItems"
    return [part.inner(keyword, index) for index in range(len(part.schema.get(keyword) or ()))]


def _item_parts(case: Case, index: int) -> list[Part]:
    parts = []
    for part in case.parts:
        rest = "additionalItems" if isinstance(part.schema.get("items"), list) else "items"
        parts += _head(part)[index : index + 1] or Case((part,)).inner(rest)
    return parts


def _names(case: Case) -> list[str]:
    described = [name for properties in case.values("properties") for name in properties]
    return list(dict.fromkeys([*described, *case.required()]))


def _is_open(case: Case) -> bool:
    """Whether keys that are not named are wanted. Beside named ones, the schema has to say so."""
    rules = case.values("additionalProperties") + case.values("unevaluatedProperties")
    if case.having("patternProperties"):
        return True
    return False not in rules and (bool(rules) or not any(case.values("properties")))

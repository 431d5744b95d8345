"""Schemas as real generators write them, and requests that bring llama.cpp down."""

import datetime
import decimal
import enum
import ipaddress
import uuid
from typing import Annotated, Literal

import pydantic
from hypothesis import strategies as st
from pydantic import v1

# Stoker does not know these two beforehand. They are faults of the build in `models.pinned_command`.
KILLS = {"grammar": 'root ::= "a"', "logit_bias": [[token, False] for token in range(17)]}
HANGS = {"grammar": "root ::= ([a-z]?){0,200}"}


class Colour(enum.Enum):
    RED, QUOTED = "red", 'a "b" \\c'


def _models(library):
    class Node(library.BaseModel):
        flag: bool
        next: "Node | None" = library.Field(None, description="The one after it")

    class Form(library.BaseModel):
        colour: Colour = library.Field(..., description="Its colour")
        pair: tuple[bool, Literal["x", "y"]]
        share: float = library.Field(..., ge=0, le=1)
        count: int = library.Field(..., gt=0, lt=10)
        key: uuid.UUID

    if library is v1:
        Node.update_forward_refs(Node=Node)
        return {"recursive, pydantic 1": Node.schema(), "form, pydantic 1": Form.schema()}
    return {"recursive, pydantic 2": Node.model_json_schema(), "form, pydantic 2": Form.model_json_schema()}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = pydantic.Field(max_length=1)


class Open(pydantic.BaseModel, extra="allow"):
    prénom: Literal["Zoé"]
    âge: int = pydantic.Field(ge=18, le=20)


def _field(kind, **limits):
    return Annotated[kind, pydantic.Field(**limits)]


# Types that people write every day, each with values that the model must stay free to give.
EVERYDAY = {
    "share": (_field(float, ge=0, le=1), [0, 1, 0.5, 0.875, 1.0, 1e-05]),
    "price": (_field(float, gt=0), [19.99, 3, 1234567.5, 0.001]),
    "latitude": (_field(float, gt=-90, lt=90) | None, [-33.8688, 0, 89.99, None]),
    "rating": (_field(float, ge=0.5, le=4.75) | Literal["n/a"], [0.5, 4.75, 3, "n/a"]),
    "cents": (_field(float, ge=0, le=500, multiple_of=0.01), [19.99, 500, 0.1, 7]),
    "halves": (_field(float, ge=-2, le=1000, multiple_of=0.5), [-1.5, 0, 4.5, 999.5]),
    "fives": (_field(int, multiple_of=5), [0, -15, 12345]),
    "sevens": (_field(int, gt=0, lt=100, multiple_of=7), [7, 98]),
    "timestamp": (_field(int, ge=101), [101, 1_700_000_000_000]),
    "decimal": (_field(decimal.Decimal, ge=0), [12.5]),
    "colour": (Colour, ["red"]),
    "set": (set[Literal["a", "b"]], [[], ["b", "a"]]),
    "tuple": (tuple[int, bool], [[3, True]]),
    "list": (pydantic.conlist(bool, min_length=1, max_length=1000), [[True]]),
    "dict": (dict[str, _field(float, ge=0, le=1)], [{}, {"é": 0.25}]),
    "dict by enum": (dict[Colour, bool], [{"red": True}]),
    "date": (datetime.date, ["2024-02-29", "1999-12-31"]),
    "datetime": (datetime.datetime, ["2024-01-31T23:59:00Z", "2024-01-31T10:00:00.5+01:00"]),
    "timedelta": (datetime.timedelta, ["P3DT4H", "PT90S"]),
    "uuid": (pydantic.UUID4, ["0f8fad5b-d9cb-469f-a165-70867728950e"]),
    "email": (pydantic.EmailStr, ["jane.o-neil+x@mail.example.co.uk"]),
    "url": (pydantic.HttpUrl, ["https://example.com", "http://a-b.org:8080/x/y%20z?q=1&r=2#top"]),
    "address": (ipaddress.IPv4Address | ipaddress.IPv6Address, ["10.0.0.255", "fe80::1"]),
    "code": (pydantic.constr(pattern=r"^[A-Z]+\d*$", min_length=3, max_length=5), ["ABC", "A12", "ABCD1"]),
    "slug": (pydantic.constr(pattern=r"^[a-z]+(-[a-z]+)*$", max_length=50), ["a", "how-to-bake-good-bread"]),
    "long text": (pydantic.constr(min_length=1, max_length=5000), ["a", 'say "é"\n' * 600]),
    "pet": (_field(Cat | Dog, discriminator="kind"), [{"kind": "dog", "friends": []}]),
    "open": (Open, [{"prénom": "Zoé", "âge": 19}]),
}


def record(fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


ENFORCEABLE = {
    **{name: schema for library in (v1, pydantic) for name, schema in _models(library).items()},
    "refers to its root": record({"inner": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}),
    "1,999 items": record({"list": {"type": "array", "maxItems": 1999, "items": {"enum": [1, 2]}}}),
    "names to escape": record({'a"b': {"const": 1}, "c\\d": {"const": 'x"\\y'}, "é f": {"type": "boolean"}}),
}
_LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": 3, "maximum": 40, "multipleOf": 7},
    {"type": "integer", "exclusiveMinimum": -3, "exclusiveMaximum": 3},
    {"type": "string", "minLength": 1, "maxLength": 3},
    {"type": "string", "pattern": r"^\d{2}-[a-c]$"},
    {"enum": ["a", "\b", "/", '"', None]},
    {"type": ["boolean", "null"], "not": {"const": True}},
]
_NAMES = st.sampled_from(["a", "a b", "a-b", "root", "space", "", 'q"', "\\", "é", "\n"])
GENERATED = st.recursive(
    st.sampled_from(_LEAVES),
    lambda inner: st.one_of(
        st.dictionaries(_NAMES, inner, min_size=1, max_size=2).map(record),
        st.builds(
            lambda items, unique: {"type": "array", "items": items, "minItems": 2, "maxItems": 2, **unique},
            inner,
            st.sampled_from([{}, {"uniqueItems": True}]),
        ),
        st.builds(
            lambda key, parts: {key: parts},
            st.sampled_from(["anyOf", "oneOf", "allOf"]),
            st.lists(inner, min_size=1, max_size=2),
        ),
    ),
    max_leaves=3,
).map(lambda schema: record({"value": schema}))

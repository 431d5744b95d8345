"""Schemas as real generators write them, and requests that bring llama.cpp down."""

import enum
import uuid
from typing import Literal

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


def record(fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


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

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.backends.common import fields
from engine.backends.common.schemas import portable
from engine.backends.llamacpp import requests
from engine.calls.request import Request
from utils.errors import InvalidRequest
from utils.routes import CHAT

PATTERNS = [
    r"^\d{3}-\d{2}$",
    r"^(?:ab|cd)+?\.x$",
    r"^(?P<user>[\w.+-]+)@[^\s@]+$",
    r"^a$|^b\/c$",
    r'^"\\\S.\n$',
    r"[\u0041-\u0043\]]é{2,}",
    r"^([a-c]+ ?)*(x*){1,3}$",
    "",
]


@pytest.mark.parametrize("pattern", PATTERNS)
@settings(max_examples=20)
@given(st.data())
def test_what_a_rewritten_pattern_allows_is_json_that_the_original_allows(pattern, data):
    rewritten = portable({"pattern": pattern})["pattern"]
    assert not re.search(r"\(\?|\\[^xu]", rewritten)
    written = data.draw(st.from_regex(re.compile(rewritten[1:-1]), fullmatch=True))
    assert re.search(pattern, json.loads(f'"{written}"'), re.ASCII)


@pytest.mark.parametrize(
    "pattern",
    ["^(?=a)b$", r"^(a)\1$", r"\bword", "^[a$", "^(a$", "*a", "a{5000}", "a\\", "(a*)*", "(a|b?c{0,2})+"],
)
def test_a_pattern_that_cannot_be_enforced_is_refused(pattern):
    with pytest.raises(InvalidRequest, match=r"`response_format`.*`pattern`"):
        portable({"type": "array", "items": {"pattern": pattern}})


def test_only_keywords_are_rewritten():
    data = {"const": {"pattern": "("}}
    schema = portable({"properties": {"pattern": data, "default": {"pattern": r"\d"}}})
    assert schema == {"properties": {"pattern": data, "default": {"pattern": "^[0-9]$"}}}


IMPOSSIBLE = [
    {"type": "string", "minLength": 5, "maxLength": 2},
    {"type": "string", "minLength": 5, "maxLength": True},
    {"type": "string", "minLength": 5, "maxLength": 2**32 + 1},
    {"type": "string", "pattern": "^a{5,2}$"},
    {"type": "array", "items": {}, "minItems": 3, "maxItems": 1},
    {"type": "integer", "minimum": 5, "maximum": 2},
    {"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2},
    {"anyOf": []},
    {"anyOf": [{"$ref": "#/properties/field"}, {"type": "null"}]},
]


def for_llama_cpp(path, **body):
    request = Request(path, body)
    requests.translate(request, requests.Model())
    return request.fields


# These are not sent to a real engine: if one got through, it would take all of the machine's memory.
@pytest.mark.parametrize("field", IMPOSSIBLE)
def test_a_schema_that_no_answer_can_meet_never_reaches_the_engine(field):
    schema = {"type": "object", "properties": {"field": field}}
    with pytest.raises(InvalidRequest, match="`response_format` is not accepted"):
        portable(schema)
    function = {"name": "f", "parameters": schema}
    with pytest.raises(InvalidRequest, match="`tools` is not accepted: it has"):
        for_llama_cpp(CHAT, tools=[{"function": {**function, "strict": True}}])
    (offered,) = for_llama_cpp(CHAT, tools=[{"function": function}])["tools"]
    assert portable(offered["function"]["parameters"]) != schema


def test_a_recursive_schema_and_data_that_looks_like_bounds_pass():
    following = {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}
    share = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
    node = {"properties": {"next": following, "share": share}, "default": {"minimum": 2, "maximum": 1}}
    schema = {"$defs": {"node": node}, "$ref": "#/$defs/node"}
    assert portable(schema) == schema


def test_a_grammar_may_have_a_backward_count_only_as_text():
    assert for_llama_cpp(CHAT, grammar='root ::= "{5,2}" [{5,2}]{2,5} # {5,2}')
    with pytest.raises(InvalidRequest, match="`grammar`"):
        for_llama_cpp(CHAT, grammar='root ::= "a"{5, 2}')


def test_an_empty_stop_string_is_dropped_and_a_penalty_window_is_bounded():
    request = Request(CHAT, {"stop": ["", "x"], "repeat_last_n": 2**31 - 1})
    fields.normalise(request, penalty="repeat_penalty")
    assert request.fields == {"stop": ["x"], "repeat_last_n": 2**20}

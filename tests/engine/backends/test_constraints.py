"""What the engines are given for a schema or a grammar, and what is refused before they see it."""

import itertools
import json
import random
import re
from fractions import Fraction

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.backends.common import fields, schema_checks
from engine.backends.common.constraints import numbers, patterns
from engine.backends.common.constraints.narrowing import narrowed
from engine.backends.common.constraints.rules import Rule
from engine.backends.llamacpp import requests
from engine.calls.request import Request
from tests.support.schemas import ENFORCEABLE, EVERYDAY, GENERATED, formatted, record
from utils.errors import InvalidRequest
from utils.routes import CHAT, COMPLETIONS

HI = [{"role": "user", "content": "Hi"}]


def some_text(schema, defs, chance, depth=0):
    """JSON text that the engines' grammar for a narrowed schema allows."""

    def inner(part):
        return some_text(part, defs, chance, depth + 1)

    match schema:
        case {"$ref": ref}:
            return inner(defs[ref.rpartition("/")[2]])
        case {"anyOf": options}:
            return inner(chance.choice(options) if depth < 12 else options[-1])
        case {"enum": values}:
            return json.dumps(chance.choice(values))
        case {"pattern": pattern}:
            return f'"{some_match(patterns.PARSER.parse(pattern), chance)}"'
        case {"type": "string"}:
            return json.dumps("a" * schema.get("minLength", 0))
        case {"prefixItems": items}:
            return f"[{','.join(map(inner, items))}]"
        case {"items": item, "minItems": least}:
            count = min(least + chance.randrange(3), schema.get("maxItems", 999))
            return f"[{','.join(inner(item) for _ in range(count))}]"
        case {"properties": named, "required": required, "additionalProperties": extra}:
            kept = {name: part for name, part in named.items() if name in required or chance.random() < 0.5}
            kept |= {"more": extra} if extra else {}
            return f"{{{','.join(f'{json.dumps(name)}:{inner(part)}' for name, part in kept.items())}}}"
    return str(chance.choice([schema.get("minimum", 0), schema.get("maximum", 7)]))


def some_match(items, chance):
    text = ""
    for kind, value in items:
        match str(kind):
            case "LITERAL":
                text += chr(value)
            case "RANGE":
                text += chr(chance.choice(value))
            case "IN":
                text += some_match([chance.choice(value)], chance)
            case "BRANCH":
                text += some_match(chance.choice(value[1]), chance)
            case "SUBPATTERN":
                text += some_match(value[3], chance)
            case "MAX_REPEAT":
                count = chance.choice([value[0], min(value[1], value[0] + 2), min(value[1], value[0] + 100)])
                text += "".join(some_match(value[2], chance) for _ in range(count))
    return text


def samples(schema, count=30):
    """Finished answers, as a model might write them that cares for nothing but the grammar."""
    rule = Rule(schema, "response_format")
    chance = random.Random(0)
    for _ in range(count):
        text = some_text(rule.narrowed().root, rule.narrowed().defs, chance)
        value = json.loads("".join(numbers.unquoted([text])))
        assert rule.fault(value) is None
        yield value


def allows(schema, value):
    """Whether the model may give this value."""

    def of_type(validator, kind, value, part):
        is_quoted = numbers.forms_of(part)
        yield from () if is_quoted else standard.VALIDATORS["type"](validator, kind, value, part)

    def pattern(validator, wanted, value, part):
        text = json.dumps(value, ensure_ascii=False).removeprefix('"').removesuffix('"')
        if not re.fullmatch(wanted, "\t" + text if numbers.forms_of(part) else text):
            yield jsonschema.ValidationError("")

    standard = jsonschema.Draft202012Validator
    kind = jsonschema.validators.extend(standard, {"type": of_type, "pattern": pattern})
    return kind(narrowed(schema, "response_format").whole()).is_valid(value)


@pytest.mark.parametrize("name", EVERYDAY)
def test_an_everyday_type_allows_its_natural_values_and_only_what_pydantic_takes(name):
    kind, natural = EVERYDAY[name]
    model = pydantic.create_model("Answer", value=kind)
    for value in natural:
        assert allows(model.model_json_schema(), {"value": value}), value
    for answer in samples(model.model_json_schema()):
        if name not in ("email", "url") or len(answer["value"]) < 250:  # longer ones have limits of their own
            model.model_validate_json(json.dumps(answer))


@pytest.mark.parametrize("name", ENFORCEABLE)
def test_other_generators_schemas_are_enforced(name):
    schema = ENFORCEABLE[name]
    draft = jsonschema.Draft7Validator if "definitions" in schema else jsonschema.Draft202012Validator
    assert all(map(draft(schema).is_valid, samples(schema)))


@settings(max_examples=60)
@given(GENERATED)
def test_any_schema_is_met_or_refused_by_keyword_and_place(schema):
    try:
        answers = list(samples(schema, 3))
    except InvalidRequest as error:
        assert "#/properties/value" in error.message
    else:
        assert all(map(jsonschema.Draft202012Validator(schema).is_valid, answers))


@pytest.mark.parametrize(
    ("pattern", "natural"),
    [
        ("@", ["jane@example.com", "@"]),
        (r"\S", [" two words"]),
        (r"\.com$", ["example.com"]),
        ("^https://", ["https://a.b"]),
        (r"^a|b$|^c\/d$", ["ax", "xb", "c/d"]),
        (r"(^|\s)cat(s$|,)", ["cats", "a cat, a dog"]),
        (r"^(?:ab|cd)+?\.x$", ["abcd.x"]),
        (r"^(?P<user>[\w.+-]+)@[^\s@]+$", ["a.b@é"]),
        (r'^"\\\S.\n$', ['"\\a \n']),
        (r"[\u0041-\u0043\]]é{2,}", ["x]ééx"]),
        (r"^([a-c]+ ?)*(x*){1,3}$", ["ab c", ""]),
        (r"(?i)^yes$", ["YES", "Yes"]),
        (r"^[\s\S]{250,2500}$", ["\n" * 250, "a" * 2500, "a" * 1234]),
        ("", ["anything"]),
    ],
)
def test_a_pattern_matches_anywhere_unless_it_is_anchored(pattern, natural):
    schema = {"type": "string", "pattern": pattern}
    assert all(allows(schema, text) for text in natural)
    assert all(re.search(pattern, text, re.ASCII) for text in samples(schema))


@settings(max_examples=40)
@given(st.sampled_from(["@", r"^\d+-\w*$", r"^(ab?)+c*$"]), st.integers(0, 9), st.integers(2, 40))
def test_lengths_hold_beside_a_pattern(pattern, least, more):
    schema = {"type": "string", "pattern": pattern, "minLength": least, "maxLength": least + more}
    assert all(map(jsonschema.Draft202012Validator(schema).is_valid, samples(schema, 5)))


@settings(max_examples=60)
@given(
    st.lists(st.integers(-3000, 3000), min_size=2, max_size=2, unique=True),
    st.sampled_from([("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")]),
    st.sampled_from([None, 0.01, 0.25, 2, 0.3]),
)
def test_a_range_allows_exactly_its_numbers(ends, keywords, step):
    low, high = sorted(ends)
    schema = {"type": "number", keywords[0]: low / 100, keywords[1]: high / 100, "multipleOf": step}
    near = [*range(low - 30, low + 30), *range(high - 30, high + 30), *range(-3100, 3100, 50)]
    inside = range(low, high + 1) if keywords[0] == "minimum" else range(low + 1, high)
    wanted = {
        count for count in near if count in inside and not Fraction(count, 100) % Fraction(str(step or 0.01))
    }
    if wanted:
        (written,) = narrowed(schema, "response_format").defs.values()
        pattern = numbers.forms_of(written) or "|".join(map(str, written["enum"]))
        assert {count for count in near if re.fullmatch(pattern, f"{count / 100:g}")} == wanted


def test_a_decimal_of_older_pydantic_is_a_number():
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    assert [*narrowed({"anyOf": [{"type": "number"}, text]}, "").defs.values()] == [{"type": "number"}]


@given(st.lists(st.integers(0, 40)))
def test_quoted_numbers_are_unquoted_however_the_text_is_cut(cuts):
    text = '{"a": "\t1.5", "b\\"": ["\tnull", "\tn/a", ""]}'
    places = [0, *sorted(cuts), len(text)]
    finished = ""
    held = []
    for start, end in itertools.pairwise(places):
        held.append(text[start:end])
        if not numbers.is_open("".join(held)):
            finished += "".join(numbers.unquoted(held))
            held = []
    assert json.loads(finished) == {"a": 1.5, 'b"': [None, "n/a", ""]}


def for_llama_cpp(path=CHAT, **body):
    request = Request(path, {"messages": HI, "prompt": "Hi", **body})
    requests.translate(request, requests.Model())
    return request.fields


PATTERNS = [
    "^(?=a)b$",
    r"^(a)\1$",
    r"\bword",
    "^[a$",
    "^(a$",
    "*a",
    "a\\",
    "(a*)*",
    "a^b",
    "^a{5,2}$",
    r"\p{L}",
]
REFUSED = [
    *(("pattern", {"type": "string", "pattern": pattern}) for pattern in PATTERNS),
    ("pattern", {"type": "string", "pattern": "^(([a-z]?){12}){12}$"}),
    ("pattern", {"type": "string", "pattern": "^https:", "format": "uri"}),
    ("maxLength", {"type": "string", "minLength": 5, "maxLength": 2}),
    ("maxLength", {"type": "string", "minLength": 5, "maxLength": True}),
    ("maxLength", {"type": "string", "format": "date", "maxLength": 8}),
    ("format", {"type": "string", "format": "regex"}),
    ("minItems", {"type": "array", "items": {}, "minItems": 3, "maxItems": 1}),
    ("minItems", {"type": "array", "minItems": 601}),
    ("uniqueItems", {"type": "array", "minItems": 2, "uniqueItems": True}),
    ("contains", {"type": "array", "contains": {"const": 1}}),
    ("minimum", {"type": "integer", "minimum": 5, "maximum": 2}),
    ("minimum", {"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2}),
    ("multipleOf", {"type": "integer", "multipleOf": 7}),
    ("anyOf", {"anyOf": []}),
    ("oneOf", {"oneOf": [{"type": "string", "maxLength": 3}, {"type": "string", "minLength": 2}]}),
    ("not", {"type": "string", "not": {"const": "a"}}),
    ("if", {"type": "string", "if": {"minLength": 2}, "then": {"pattern": "a"}}),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}),
    ("minProperties", {"type": "object", "minProperties": 1}),
    ("propertyNames", {"type": "object", "propertyNames": {"pattern": "^a"}}),
    ("patternProperties", {"patternProperties": {"^a": {}}, "additionalProperties": False}),
    ("$ref", {"anyOf": [{"$ref": "#/properties/field"}, {"type": "null"}]}),
    ("$ref", {"$ref": "#/$defs/missing"}),
]


# These are not sent to a real engine: some would take all of the machine's memory if they got through.
@pytest.mark.parametrize(("keyword", "field"), REFUSED)
def test_what_cannot_be_enforced_is_refused_by_keyword_and_place(keyword, field):
    schema = record({"field": field})
    words = rf"`{re.escape(keyword)}`.* at #/properties/field"
    for path in (CHAT, COMPLETIONS):
        with pytest.raises(InvalidRequest, match=f"`response_format`.*{words}"):
            for_llama_cpp(path, guided_json=schema)
    function = {"name": "f", "parameters": schema}
    with pytest.raises(InvalidRequest, match=f"`f` in `tools`.*{words}"):
        for_llama_cpp(tools=[{"function": {**function, "strict": True}}])
    for choice in ("auto", "required"):  # a tool that is not strict is never refused for these
        (offered,) = for_llama_cpp(tools=[{"function": function}], tool_choice=choice)["tools"]
        assert narrowed(offered["function"]["parameters"], "tools", is_strict=False)


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('root ::= my_rule\nmy_rule ::= "a"', "`_` on line 1"),
        ('start ::= "a"', "no rule named `root`"),
        ('root ::= "a"\n  | "b"', "line 2"),
        ('root ::= "a" b', "no rule named `b`"),
        ('root ::= "a', "left open"),
        (r"root ::= [\d]", "unknown escape"),
        ('root ::= ("a"', r"`\)`"),
        ('root = "a"', "`=` on line 1"),
        ('root ::= * "a"', "repeat of nothing"),
        ('root ::= "a"{5, 2}', "m above n"),
        ('root ::= ("a"{0,50}){40}', "1,999 repeats"),
        ('root ::= " "? root "a" | "b"', "`root`, that begins with itself"),
        ('root ::= ("a" | )*', "repeats what may be empty"),
    ],
)
def test_a_grammar_that_does_not_parse_is_refused(grammar, words):
    with pytest.raises(InvalidRequest, match=f"`grammar`.*{words}"):
        for_llama_cpp(grammar=grammar)


def test_a_grammar_may_hold_any_text_in_literals_sets_and_comments():
    grammar = (
        'root ::= "{5,2}_" [{5,2}]{2,5} ( # {5,2}_\n  a-1 |\n  .\n)+\r\n\na-1 ::=\n  "(" root ")" |\n  ""'
    )
    assert for_llama_cpp(grammar=grammar)["grammar"] == grammar


FORMAT = {"response_format": {"type": "json_object"}}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({**FORMAT, "grammar": 'root ::= "a"'}, "`response_format` or `grammar`"),
        ({**FORMAT, "json_schema": {"type": "string"}}, "`response_format` or `json_schema`"),
        ({"guided_choice": ["a"], "grammar": 'root ::= "a"'}, "`grammar` or `guided_choice`"),
        ({"guided_choice": ["a"], "tools": [TOOL]}, "`guided_choice` cannot be joined with `tools`"),
        ({**FORMAT, "messages": [*HI, {"role": "assistant", "content": "{"}]}, "begun answer"),
        ({"response_format": {"type": "json_schema", "json_schema": record({})}}, "`json_schema.schema`"),
        ({"tools": [TOOL, TOOL]}, r"`tools\[1\]`"),
        ({"path": COMPLETIONS, "tools": [TOOL], "tool_choice": "required"}, "`tool_choice` cannot force"),
    ],
)
def test_fields_that_would_defeat_a_constraint_are_refused(body, words):
    with pytest.raises(InvalidRequest, match=words):
        for_llama_cpp(**body)


def test_an_empty_stop_string_is_dropped_and_a_penalty_window_is_bounded():
    request = Request(CHAT, {"stop": ["", "x"], "repeat_last_n": 2**31 - 1})
    fields.normalise(request, penalty="repeat_penalty")
    assert request.fields == {"stop": ["x"], "repeat_last_n": 2**20}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({**formatted(record({})), "ignore_eos": True}, "ignore_eos", "free to end"),
        ({"grammar": 'root ::= "a"', "ignore_eos": True}, "ignore_eos", "free to end"),
        ({"mirostat": 3}, "mirostat", "0, 1 or 2"),
        ({"samplers": ["top_k", "infill"]}, "samplers", "infill"),
        ({"logprobs": True, "top_logprobs": 50_000}, "top_logprobs", "256"),
        ({"n_probs": 50_000}, "n_probs", "256"),
        ({"guided_choice": ["a\0"]}, "guided_choice", "NUL"),
        (formatted({"type": "string", "pattern": "^([a-z]?){0,200}$"}), "response_format", "may be empty"),
        (formatted({"type": "string", "pattern": "^(([a-z]?){12}){12}$"}), "response_format", "may be empty"),
        (formatted({"allOf": [{"$ref": "#"}, {"type": "object"}]}), "response_format", "itself"),
        (formatted({"type": "string", "pattern": "a" * 300_000}), "response_format", "10,000 characters"),
        (formatted({"anyOf": [{}] * schema_checks.MAX_PARTS}), "response_format", "20,000 objects"),
        (
            {"tools": [{"function": {"name": "f", "description": "a" * 1_000_000}}]},
            "tools",
            "1,000,000 bytes",
        ),
    ],
)
def test_what_is_known_to_hurt_is_refused_beforehand(body, param, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        for_llama_cpp(**body)
    assert refusal.value.param == param


@pytest.mark.parametrize("count", [600, 601, 1999, 2000, 2**31])
@pytest.mark.parametrize("bound", ["minLength", "maxLength", "minItems", "maxItems"])
def test_a_forced_tool_that_is_not_strict_keeps_a_bound_or_is_told_of_it(bound, count):
    field = {"type": "array" if "Items" in bound else "string", bound: count}
    tool = {"type": "function", "function": {"name": "f", "parameters": record({"field": field})}}
    (offered,) = for_llama_cpp(tools=[tool], tool_choice="required")["tools"]
    sent = offered["function"]["parameters"]["properties"]["field"]
    if count <= (600 if "Items" in bound else 1999):
        assert sent[bound] == count
    else:
        assert bound not in sent and f'{{"{bound}":{count}}}' in sent["description"]


def test_a_completion_is_not_read_for_messages():
    assert for_llama_cpp(COMPLETIONS, messages=["x"])["prompt"] == "Hi"


def test_stop_strings_are_dropped_only_beside_what_ends_by_itself():
    assert "stop" not in for_llama_cpp(**FORMAT, stop="}")
    assert "stop" not in for_llama_cpp(guided_choice=["a b"], stop=" ")
    assert for_llama_cpp(grammar="root ::= [a-z ]+", stop=" ")["stop"] == [" "]

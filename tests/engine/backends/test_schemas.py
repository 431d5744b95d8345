"""On the real engines, a schema gives conforming output or a 400, and never costs a restart."""

import json
import os

import jsonschema
import pytest
from hypothesis import given, settings

from engine import Engine
from engine.backends.common import schema_checks
from engine.backends.llamacpp import requests
from engine.calls.request import Request
from engine.pool import Pool
from tests.support import models
from tests.support.schemas import ENFORCEABLE, GENERATED, record
from utils import JobInput
from utils.errors import InvalidRequest
from utils.routes import CHAT, COMPLETIONS
from utils.settings import Settings

ASK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100, "temperature": 0}
UNENFORCED = record(
    {"twice": {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}}
)


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


async def answer(**fields):
    return [output async for output in Engine().generate(JobInput({**ASK, **fields}))][-1]


def generated(count):
    found = []
    settings(max_examples=count)(given(GENERATED)(lambda schema: found.append(schema)))()
    return found


def conforms(reply, schema):
    """False for an answer that ran into the limit."""
    (choice,) = reply["choices"]
    if choice["finish_reason"] == "stop":
        draft = jsonschema.Draft7Validator if "definitions" in schema else jsonschema.Draft202012Validator
        draft(schema).validate(json.loads(choice["message"]["content"]))
    assert choice["message"]["content"].lstrip().startswith("{")
    return choice["finish_reason"] == "stop"


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
async def test_each_schema_is_met_or_refused(engine):
    env = {
        "ENGINE": engine,
        "MODEL_NAME": str(models.demo_gguf()),
        "MAX_MODEL_LEN": "512",
        "MAX_CONCURRENCY": "1",
    }
    flags = {"ENGINE_ARGS": "--num-thread 1"} if engine == "ollama" else {}
    async with Pool(Settings.load({**os.environ, **env, **flags})) as pool:
        for name, schema in ENFORCEABLE.items():
            reply = await answer(**formatted(schema), max_tokens=90 if "form" in name else 24)
            if reply.get("type") == "schema_not_enforced":  # the compiler has no bounds for a fraction
                assert "form" in name and "share" in reply["error"], (name, reply)
            else:
                assert "choices" in reply, (name, reply)
                conforms(reply, schema)
        replies = [(await answer(**formatted(schema), max_tokens=30), schema) for schema in generated(20)]
        assert {reply.get("status", 200) for reply, _ in replies} == {200, 400}
        assert sum(conforms(*pair) for pair in replies if "choices" in pair[0]) >= 5
        price = await answer(**formatted(record({"price": {"enum": [19.99], "multipleOf": 0.01}})))
        assert json.loads(price["choices"][0]["message"]["content"]) == {"price": 19.99}
        for stream in (False, True):
            refusal = await answer(**formatted(UNENFORCED), stream=stream)
            assert (refusal["status"], refusal["type"]) == (400, "schema_not_enforced")
            assert "`uniqueItems` at #/properties/twice" in refusal["error"]
        if engine == "llama.cpp":
            for choice in ('a"\\', "\b\f/", "é\n"):
                assert (await answer(guided_choice=[choice]))["choices"][0]["message"][
                    "content"
                ].strip() == choice.strip()
        assert pool.main.restarts == 0


@pytest.mark.parametrize(
    ("fields", "param", "words"),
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
        (
            formatted(record({"next": {"allOf": [{"$ref": "#"}, {"type": "object"}]}})),
            "response_format",
            "itself",
        ),
        (formatted({"type": "string", "pattern": "a" * 300_000}), "response_format", "10,000 characters"),
        (formatted({"anyOf": [{}] * schema_checks.MAX_PARTS}), "response_format", "20,000 objects"),
        (
            {"tools": [{"function": {"name": "f", "description": "a" * 1_000_000}}]},
            "tools",
            "1,000,000 bytes",
        ),
    ],
)
def test_what_is_known_to_hurt_is_refused_beforehand(fields, param, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        requests.translate(Request(CHAT, {**ASK, **fields}), requests.Model())
    assert refusal.value.param == param


@pytest.mark.parametrize("count", [600, 601, 1999, 2000, 2**31])
@pytest.mark.parametrize("bound", schema_checks.COUNTS)
def test_a_forced_tool_that_is_not_strict_keeps_a_bound_or_is_told_of_it(bound, count):
    field = {"type": "array" if "Items" in bound else "string", bound: count}
    tool = {"type": "function", "function": {"name": "f", "parameters": record({"field": field})}}
    request = Request(CHAT, {**ASK, "tools": [tool], "tool_choice": "required"})
    requests.translate(request, requests.Model())
    sent = request.fields["tools"][0]["function"]["parameters"]["properties"]["field"]
    if count <= (600 if "Items" in bound else 1999):
        assert sent[bound] == count
    else:
        assert bound not in sent and f'{{"{bound}":{count}}}' in sent["description"]


def test_a_completion_is_not_read_for_messages():
    requests.translate(request := Request(COMPLETIONS, {"prompt": "Hi", "messages": ["x"]}), requests.Model())
    assert request.fields["prompt"] == "Hi"

"""Constraints on real llama.cpp and Ollama, with a chat template that opens the reasoning."""

import datetime
import decimal
import json
import re

import pydantic
import pytest
import pytest_asyncio

from tests.support.schemas import ENFORCEABLE, EVERYDAY, formatted, record
from tests.system.conformance import rig
from tests.system.conformance.constraints import user
from tests.system.conformance.rig import call, complete, failure, finish, joined, text
from utils.routes import MESSAGES, RESPONSES

pytestmark = [pytest.mark.real, pytest.mark.asyncio(loop_scope="module")]

ENGINES = ["llama.cpp", pytest.param("ollama", marks=pytest.mark.slow)]
LIKE_R1 = {"chat_template_kwargs": {"always_reasons": True}}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=ENGINES, autouse=True)
async def engine(request):
    async with rig.running(rig.environment(request.param, "reasoning", None)) as supervisor:
        await supervisor.link.ready()
        yield request.param
        assert supervisor.restarts == 0


async def chat(question, how=call, **fields):
    """The demo model would never end its reasoning, so that is turned off."""
    return await rig.chat(
        how, messages=user(question), **{"reasoning_effort": "none", "max_tokens": 70, **fields}
    )


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def order(name, **arguments):
    return f"Reply with <tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def only_call(reply):
    (made,) = reply["choices"][0]["message"]["tool_calls"]
    return made["function"]["name"], json.loads(made["function"]["arguments"])


@pytest.mark.parametrize("pattern", ["@", r"\S", r"\.com$"])
async def test_a_pattern_may_match_anywhere(pattern):
    prompt = '{"to": "jane@example.com"}\n' * 2
    schema = record({"to": {"type": "string", "pattern": pattern}})
    reply = await complete(prompt=prompt, guided_json=schema, max_tokens=12)
    assert json.loads(text(reply)) == {"to": "jane@example.com"}


async def test_a_pydantic_model_gets_the_values_that_were_asked_for():
    class Order(pydantic.BaseModel):
        share: float = pydantic.Field(ge=0, le=1)
        price: decimal.Decimal = pydantic.Field(gt=0)
        day: datetime.date | None

    example = '{"share": 0.85, "price": 12.5, "day": "2024-02-29"}'
    reply = await chat(f"Repeat this: {example}", joined, **formatted(Order.model_json_schema()))
    assert json.loads(text(reply)) == json.loads(example)


async def test_a_number_stays_in_range_whatever_the_prompt_says():
    schema = record({"p": {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.1}})
    reply = await complete(prompt='{"p": 85}\n{"p": 85}\n', guided_json=schema, max_tokens=16)
    assert 0 <= json.loads(text(reply))["p"] <= 1


async def test_the_engine_compiles_every_everyday_type():
    """With a grammar that does not compile, llama.cpp would answer freely."""
    everyday = pydantic.create_model(
        "Answer", **{f"v{i}": kind for i, (kind, _) in enumerate(EVERYDAY.values())}
    )
    for schema in (everyday.model_json_schema(), *ENFORCEABLE.values()):
        assert text(await complete(guided_json=schema, max_tokens=1)).startswith("{")


async def test_open_objects_with_accents_in_their_keys_are_enforced_on_completions():
    schema = {**record({"prénom": {"const": "Zoé"}, "âge": {"const": 7}}), "additionalProperties": True}
    reply = await complete(**formatted(schema), max_tokens=40, stop=[",", "\n"], echo=True)
    assert json.loads(text(reply).removeprefix("1, 2, 3, 4,")) == {"prénom": "Zoé", "âge": 7}


async def test_a_set_has_no_item_twice():
    schema = record({"a": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}})
    reply = await complete(joined, prompt='{"a": [1, 1, 2]}\n' * 2, guided_json=schema, max_tokens=16)
    assert json.loads(text(reply)) == {"a": [1, 2]}


@pytest.mark.slow
async def test_tools_keep_their_own_definitions_of_one_name():
    def kinds(value):
        return {**record({"kind": {"$ref": "#/$defs/Kind"}}), "$defs": {"Kind": {"enum": [value]}}}

    tools = [tool("pet", kinds("cat")), tool("car", kinds("van"))]
    for name, kind in (("pet", "cat"), ("car", "van")):
        reply = await chat(
            order(name, kind=kind), tools=tools, tool_choice="required", parallel_tool_calls=False
        )
        assert only_call(reply) == (name, {"kind": kind})


async def test_a_call_that_breaks_its_strict_schema_is_written_again():
    tools = [tool("f", record({"to": {"type": "string", "pattern": r"^\d$"}}), strict=True)]
    name, arguments = only_call(await chat(order("f", to="x"), tools=tools, parallel_tool_calls=False))
    assert name == "f" and re.fullmatch(r"\d", arguments["to"])


async def test_a_schema_holds_beside_tools_that_are_not_called():
    tools = [tool("f", record({}))]
    reply = await chat("Say yes.", tools=tools, **formatted({"const": "Oslo"}), max_tokens=20)
    assert (json.loads(text(reply)), finish(reply)) == ("Oslo", "stop")


async def test_a_schema_holds_on_messages_and_responses():
    schema = record({"a": {"type": "number", "minimum": 2.5, "maximum": 2.5, "multipleOf": 0.5}})
    form = {"type": "json_schema", "schema": schema}
    asked = {"messages": user("Hi"), "max_tokens": 24, "temperature": 0, "thinking": {"type": "disabled"}}
    reply = await call(MESSAGES, **asked, output_config={"format": form})
    assert json.loads(reply["content"][0]["text"]) == {"a": 2.5}
    asked = {"input": "Hi", "max_output_tokens": 24, "temperature": 0, "reasoning": {"effort": "none"}}
    reply = await call(RESPONSES, **asked, text={"format": {**form, "name": "a"}})
    assert json.loads(reply["output"][0]["content"][0]["text"]) == {"a": 2.5}


async def test_a_grammar_that_does_not_parse_is_a_400():
    error = await failure(chat("Hi", grammar='root ::= my_rule\nmy_rule ::= "a"'))
    assert (error.status, error.param) == (400, "grammar")


@pytest.mark.parametrize("template", [{}, LIKE_R1])
@pytest.mark.parametrize(
    "constraint", [{"guided_choice": ["yes", "no"]}, {"grammar": 'root ::= "yes" | "no"'}]
)
async def test_a_label_is_the_answer_and_not_the_reasoning(engine, constraint, template):
    job = rig.chat(**constraint, **template)
    if engine == "ollama":
        assert (await failure(job)).param in constraint
        return
    message = (await job)["choices"][0]["message"]
    assert message["content"] in ("yes", "no")
    assert not message.get("reasoning_content")


@pytest.mark.parametrize("template", [{}, LIKE_R1])
async def test_a_schema_holds_for_the_answer_after_the_reasoning(engine, template):
    budget = {"thinking_token_budget": 3} if engine == "llama.cpp" else {}
    reply = await rig.chat(**formatted({"type": "string", "pattern": r"^\d$"}), **budget, **template)
    assert re.fullmatch(r"\d", json.loads(text(reply)))


async def test_a_choice_may_hold_any_character(engine):
    for choice in ('a"\\', "\b\f/", "é\nb"):
        job = complete(guided_choice=[choice])
        if engine == "ollama":
            assert (await failure(job)).param == "guided_choice"
        else:
            assert text(await job) == choice

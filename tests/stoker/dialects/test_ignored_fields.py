"""What a dialect cannot honour is refused, and not passed over."""

import pytest

from handler import handler
from stoker.dialects.tgi import parameters
from stoker.testing import ScriptedEngine
from tests.support.fake_queue import events
from tests.support.serving import served


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"parameters": {"adapter_id": "sql"}}, 404, "adapter_id"),
        ({"parameters": {"maxNewTokens": 2}}, 400, "maxNewTokens"),
        ({"max_new_tokens": 2}, 400, "max_new_tokens"),
        ({"Parameters": {"max_new_tokens": 2}}, 400, "Parameters"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused(body, status, param):
    engine = ScriptedEngine()
    error = engine.run(handler, {"route": "/generate", "body": {"inputs": "Hi", **body}}).error
    assert (error.status, error.param, engine.requests) == (status, param, [])


def test_a_wrong_stop_string_is_named():
    body = {"inputs": "Hi", "parameters": {"stop": ["a", 7]}}
    error = ScriptedEngine().run(handler, {"route": "/generate", "body": body}).error
    assert error.param == "stop" and "`stop[1]`" in error.message


def test_a_grammars_type_may_have_any_letter_case():
    _, params = parameters.read(
        {"inputs": "Hi", "parameters": {"grammar": {"type": "JSON", "value": {}}}}, False
    )
    assert params.grammar.type == "json"


def test_a_tool_call_does_not_pass_for_an_empty_answer_in_the_older_output():
    reply = {"choices": [{"message": {"content": "", "tool_calls": [{"function": {"name": "f"}}]}}]}
    result = ScriptedEngine(settings={"OUTPUT_FORMAT": "tokens"}).run(lambda _: reply, {"prompt": "Hi"})
    assert (result.error.param, result.outputs) == ("tools", [])


async def test_the_prompt_is_counted_after_a_stop_string(llama_url):
    body = {"inputs": "The capital of France is", "parameters": {"stop": ["Paris"], "details": True}}
    async with served(llama_url) as server:
        details = events((await server.call("/generate_stream", body)).said)[-1]["details"]
    assert (details["finish_reason"], details["input_length"]) == ("stop_sequence", 5)

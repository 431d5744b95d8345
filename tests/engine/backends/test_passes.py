"""Calls that a model writes freely are checked, and written again under a schema if they must be."""

import json

import pytest

from engine.backends.llamacpp import requests
from engine.backends.llamacpp.backend import LlamaCpp
from engine.calls.profile import Profile
from engine.calls.request import Request
from tests.support.schemas import formatted, record
from utils import deltas
from utils.errors import InvalidRequest
from utils.routes import CHAT
from utils.settings import Settings
from utils.sse import Event

MAIL = record({"to": {"type": "string", "format": "email"}})


def mail(**more):
    return [{"type": "function", "function": {"name": "mail", "parameters": MAIL, **more}}]


def calling(*addresses):
    for index, address in enumerate(addresses):
        yield {"tool_calls": [{"index": index, "id": f"c{index}", "function": {"name": "mail"}}]}
        yield {"tool_calls": [{"index": index, "function": {"arguments": json.dumps({"to": address})}}]}


def writing(value):
    return [{"content": char} for char in json.dumps(value)]


async def answered(*passes, **body):
    """The reply, and the body of each call, where the engine sends these deltas in each pass."""
    bodies = []

    async def ask(body):
        script = list(passes[len(bodies)])
        bodies.append(body)
        for delta in script:
            yield Event(None, {"choices": [{"delta": delta, "finish_reason": None}]})
        reason = "tool_calls" if "tool_calls" in script[-1] else "stop"
        yield Event(None, {"choices": [{"delta": {}, "finish_reason": reason}], "usage": deltas.usage(5, 10)})

    request = Request(CHAT, {"messages": [{"role": "user", "content": "Hi"}], **body})
    requests.translate(request, requests.Model())
    whole = {}
    async for event in LlamaCpp(Settings()).finish(ask, request, Profile({}, 1)):
        deltas.add(whole, event.data)
    return deltas.as_reply(whole), bodies


def addresses(reply):
    calls = reply["choices"][0]["message"]["tool_calls"]
    return [json.loads(call["function"]["arguments"])["to"] for call in calls]


@pytest.mark.parametrize(("is_strict", "address"), [(True, "a@b.org"), (False, "zoé@b.org")])
async def test_a_call_that_meets_its_schema_takes_one_pass(is_strict, address):
    reply, bodies = await answered(calling(address), tools=mail(strict=is_strict))
    assert (addresses(reply), len(bodies)) == ([address], 1)


async def test_only_the_call_that_breaks_its_schema_is_written_again():
    first = [{"reasoning_content": "Hm"}, *calling("a@b.org", "nobody")]
    second = writing([{"name": "mail", "arguments": {"to": to}} for to in ("a@b.org", "c@d.org")])
    reply, bodies = await answered(first, second, tools=mail(strict=True), max_tokens=50)
    assert addresses(reply) == ["a@b.org", "c@d.org"]
    assert reply["choices"][0]["finish_reason"] == "tool_calls"
    assert '{"const": {"to": "a@b.org"}}' in json.dumps(bodies[1]["response_format"])
    assert (bodies[1]["max_tokens"], reply["usage"]["completion_tokens"]) == (49, 11)


async def test_a_required_call_is_held_to_the_types_of_its_arguments():
    tools = [{"function": {"name": "mail", "parameters": record({"to": {"type": "string"}})}}]
    second = writing([{"name": "mail", "arguments": {"to": "7"}}])
    reply, _ = await answered(calling(7), second, tools=tools, tool_choice="required")
    assert addresses(reply) == ["7"]


async def test_a_tool_may_be_called_beside_a_response_format():
    first = [{"content": "Let me see."}, *calling("a@b.org")]
    reply, _ = await answered(first, tools=mail(), **formatted(record({})))
    assert (addresses(reply), reply["choices"][0]["message"]["content"]) == (["a@b.org"], "")


async def test_an_answer_that_the_engine_did_not_constrain_fails():
    with pytest.raises(InvalidRequest, match="`type` at #/properties/to/type") as failure:
        await answered(writing({"to": 7}), **formatted(MAIL))
    assert failure.value.type == "schema_not_enforced"

"""Messages and Responses on top of chat, judged by the official clients' own types."""

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from engine.apis import Bridge
from engine.calls.request import Request
from utils.errors import IncompleteStream, InvalidRequest
from utils.routes import MESSAGES, RESPONSES
from utils.sse import Event

ASKED = {MESSAGES: {"messages": [{"role": "user", "content": "Hi"}]}, RESPONSES: {"input": "Hi"}}
DELTAS = [
    {"reasoning_content": "Hm."},
    {"content": "One "},
    {"content": "moment."},
    {"tool_calls": [{"id": "c1", "function": {"name": "time", "arguments": '{"city":'}}]},
    {"tool_calls": [{"function": {"arguments": '"Oslo"}'}}]},
]


async def chunks(finish_reason="tool_calls"):
    for delta in DELTAS:
        yield Event(None, {"choices": [{"delta": delta}]})
    yield Event(None, {"choices": [{"delta": {}, "finish_reason": finish_reason}]})
    yield Event(
        None, {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12}}
    )


def bridge(route, **more):
    return Bridge(Request(route, {"model": "demo", **ASKED[route], **more}))


@pytest.mark.parametrize(
    ("route", "kind"), [(MESSAGES, RawMessageStreamEvent), (RESPONSES, ResponseStreamEvent)]
)
async def test_every_event_is_one_that_the_official_client_knows(route, kind):
    adapter = TypeAdapter(kind)
    events = [event async for event in bridge(route).events(chunks())]
    assert [adapter.validate_python(event.data).type for event in events] == [event.name for event in events]
    with pytest.raises(IncompleteStream):
        await bridge(route).reply(chunks(None))


async def test_a_message_holds_the_thought_the_text_and_the_call():
    message = Message.model_validate(await bridge(MESSAGES).reply(chunks()))
    thought, text, call = message.content
    assert (thought.thinking, text.text, call.input) == ("Hm.", "One moment.", {"city": "Oslo"})
    assert (message.stop_reason, message.usage.input_tokens, message.usage.output_tokens) == (
        "tool_use",
        5,
        7,
    )


async def test_a_response_holds_the_thought_the_text_and_the_call():
    response = Response.model_validate(await bridge(RESPONSES).reply(chunks()))
    thought, _, call = response.output
    assert (thought.content[0].text, response.output_text) == ("Hm.", "One moment.")
    assert (call.call_id, call.arguments, response.usage.total_tokens) == ("c1", '{"city":"Oslo"}', 12)


def test_a_tool_round_trip_reads_the_same_in_both_dialects():
    used = {"type": "tool_use", "id": "c1", "name": "time", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "noon"}
    turns = [{"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}]
    items = [
        {"type": "function_call", "call_id": "c1", "name": "time", "arguments": '{"city":"Oslo"}'},
        {"type": "function_call_output", "call_id": "c1", "output": "noon"},
    ]
    one = bridge(MESSAGES, system="Be brief.", messages=turns).chat.fields["messages"]
    assert one == bridge(RESPONSES, instructions="Be brief.", input=items).chat.fields["messages"]
    assert [turn["role"] for turn in one] == ["system", "assistant", "tool"]


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        (MESSAGES, "messages", [{"role": "user"}]),
        (MESSAGES, "tools", [{"type": "web_search", "name": "search"}]),
        (RESPONSES, "input", 5),
        (RESPONSES, "previous_response_id", "resp_1"),
    ],
)
def test_what_chat_cannot_carry_is_refused_by_name(route, name, value):
    with pytest.raises(InvalidRequest) as caught:
        bridge(route, **{name: value})
    assert caught.value.param == name

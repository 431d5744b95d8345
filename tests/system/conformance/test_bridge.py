"""Messages and Responses on top of chat, judged by the official clients' own types."""

import collections.abc
import json
import typing

import pytest
import typing_extensions
from anthropic.types import ContentBlockParam, Message, RawMessageStreamEvent, ToolUnionParam
from openai.types.responses import Response, ResponseInputItemParam, ResponseStreamEvent, ToolParam
from pydantic import TypeAdapter

from engine.calls.request import Request
from engine.pipeline.apis import Bridge
from tests.support import strict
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
        (MESSAGES, "tools", [{"name": "search"}]),
        (MESSAGES, "mcp_servers", [{"type": "url"}]),
        (RESPONSES, "tool_choice", {"type": "file_search"}),
        (RESPONSES, "input", 5),
        (RESPONSES, "previous_response_id", "resp_1"),
    ],
)
def test_what_chat_cannot_carry_is_refused_by_name(route, name, value):
    with pytest.raises(InvalidRequest) as caught:
        bridge(route, **{name: value})
    assert caught.value.param == name


def members(kind):
    is_union = typing.get_origin(kind) is typing.Union
    return [one for inner in typing.get_args(kind) for one in members(inner)] if is_union else [kind]


def sample(kind):
    """A value of one of an SDK's types, with its required fields and a `type`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Literal, typing_extensions.Literal):
        return arguments[0]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [sample(arguments[0])]
    if origin is dict or kind is object:
        return {}
    if arguments:
        return sample(arguments[0])
    if not typing_extensions.is_typeddict(kind):
        return {str: "word", bool: False}.get(kind, 1)
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    return {
        name: sample(hint) for name, hint in hints.items() if "Required[" in str(hint)[:30] or name == "type"
    }


def kinds(union):
    return pytest.mark.parametrize(
        "value", list(map(sample, members(union))), ids=lambda value: value.get("type")
    )


HI = ASKED[MESSAGES]["messages"]
# These are encrypted, or change the request and say nothing to the model.
SILENT = ("redacted_thinking", "additional_tools", "configuration_update", "compaction_trigger")


def adds_to_the_prompt(route, name, history):
    plain, longer = (
        bridge(route, **{name: [*HI, *more, *HI]}).chat.fields["messages"] for more in ([], history)
    )
    return len(json.dumps(longer)) > len(json.dumps(plain))


@kinds(ContentBlockParam)
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_each_of_the_sdks_blocks_reaches_the_model_from_a_history(value, role):
    assert adds_to_the_prompt(MESSAGES, "messages", [{"role": role, "content": [value]}]) != (
        value["type"] in SILENT
    )


@kinds(ResponseInputItemParam)
def test_each_of_the_sdks_items_reaches_the_model_from_a_history(value):
    assert adds_to_the_prompt(RESPONSES, "input", [value]) != (value["type"] in SILENT)


@kinds(ToolUnionParam)
def test_each_of_anthropics_tools_is_offered_unless_it_is_hosted(value):
    runs_on_the_client = value.get("type", "custom").startswith(("custom", "bash", "text_editor", "memory"))
    assert len(bridge(MESSAGES, tools=[value]).chat.fields["tools"]) == runs_on_the_client


@kinds(ToolParam)
def test_each_of_openais_tools_is_offered_unless_it_is_hosted(value):
    runs_on_the_client = value["type"] in (
        "function",
        "custom",
        "namespace",
        "local_shell",
        "shell",
        "apply_patch",
    )
    assert len(bridge(RESPONSES, tools=[value]).chat.fields["tools"]) == runs_on_the_client


@pytest.mark.parametrize(
    ("tool", "arguments", "made"),
    [
        ({"type": "custom", "name": "f"}, {"input": "a\nb"}, {"type": "custom_tool_call", "input": "a\nb"}),
        ({"type": "tool_search", "execution": "client"}, {"q": "a"}, {"arguments": {"q": "a"}}),
        ({"type": "local_shell"}, {"command": ["ls"]}, {"type": "local_shell_call"}),
        ({"type": "shell"}, {"commands": ["ls"]}, {"type": "shell_call", "action": {"commands": ["ls"]}}),
        ({"type": "shell"}, {"oops": 1}, {"type": "function_call", "name": "shell"}),
        ({"type": "apply_patch"}, {"type": "delete_file", "path": "a"}, {"type": "apply_patch_call"}),
        (
            {"type": "namespace", "name": "n", "description": "", "tools": [{"type": "custom", "name": "f"}]},
            {"input": ""},
            {"name": "f", "namespace": "n"},
        ),
    ],
)
async def test_a_call_comes_back_as_its_tools_own_item_and_goes_in_again(tool, arguments, made):
    asked = bridge(RESPONSES, tools=[tool])
    function = {"name": asked.chat.fields["tools"][0]["function"]["name"], "arguments": json.dumps(arguments)}

    async def answer():
        delta = {"tool_calls": [{"id": "c", "function": function}]}
        yield Event(None, {"choices": [{"delta": delta, "finish_reason": "tool_calls"}]})

    (item,) = strict.stream(RESPONSES, [event.data async for event in asked.events(answer())])[-1][
        "response"
    ]["output"]
    assert made.items() <= item.items()
    (again,) = bridge(RESPONSES, input=[*HI, item]).chat.fields["messages"][1]["tool_calls"]
    assert again["function"]["name"] == function["name"]
    assert arguments.items() <= json.loads(again["function"]["arguments"]).items()


def test_items_can_add_and_remove_tools():
    first, second = ({"type": "function", "name": name} for name in "ab")
    found = {"type": "tool_search_output", "call_id": "c", "tools": [second]}
    update = {"type": "configuration_update", "tools": {"remove": [first]}, "reasoning": {"effort": "none"}}
    chat = bridge(RESPONSES, tools=[first], input=[found, update, *HI]).chat.fields
    assert ([tool["function"]["name"] for tool in chat["tools"]], chat["reasoning"]["effort"]) == (
        ["b"],
        "none",
    )

"""Messages and Responses as people type them, and as long as agents make them."""

import time
import timeit

import pytest

from engine.pipeline.apis import messages, responses
from engine.pipeline.apis.responses_tools import Toolbox
from engine.pipeline.pictures import places
from engine.pipeline.pictures.history import History
from utils import JobInput, prompts
from utils.errors import InvalidRequest
from utils.routes import CHAT, MESSAGES, RESPONSES

HI = {"role": "user", "content": "Hi"}
URL = "data:image/png;base64,AAAA"
PICTURE = {"type": "image_url", "image_url": URL}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
REQUESTS = {
    MESSAGES: {
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}]},
                    {"type": "document", "source": {"type": "text", "data": "b"}},
                ],
            },
        ],
        "tools": [{"type": "bash_20250124", "name": "bash"}],
        "tool_choice": {"type": "any"},
    },
    RESPONSES: {
        "input": [
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "b"}]},
        ],
        "tools": [{"type": "function", "name": "f"}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": {}}},
    },
}


def as_chat(route, body):
    return messages.as_chat(body) if route == MESSAGES else responses.as_chat(body, Toolbox())


def capitalised(value):
    if isinstance(value, list):
        return list(map(capitalised, value))
    if not isinstance(value, dict):
        return value
    return {
        key: item.title() if key in ("type", "role") else capitalised(item) for key, item in value.items()
    }


@pytest.mark.parametrize("route", REQUESTS)
def test_types_and_roles_mean_the_same_in_any_letter_case(route):
    assert as_chat(route, capitalised(REQUESTS[route])) == as_chat(route, REQUESTS[route])


def test_a_bare_part_and_a_screenshot_reach_the_model_as_pictures():
    screenshot = {"type": "computer_screenshot", "image_url": URL}
    items = [
        {"type": "input_image", "image_url": URL},
        {"type": "computer_call_output", "output": screenshot},
    ]
    _, bare, result = as_chat(RESPONSES, {"input": items})["messages"]
    assert bare == {"role": "user", "content": [PICTURE]}
    assert result["content"][-1] == PICTURE


@pytest.mark.parametrize(
    ("route", "body", "place"),
    [
        (MESSAGES, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0]"),
        (
            MESSAGES,
            {"messages": [HI, {"role": "assistant", "content": "", "tool_calls": [{}]}]},
            "messages[1]",
        ),
        (MESSAGES, {"messages": [HI, {**HI, "content": [PDF, {"type": "text"}]}]}, "messages[1].content[1]"),
        (MESSAGES, {"messages": [HI, {**HI, "content": [PDF]}]}, "messages[1]"),
        (MESSAGES, {"stop_sequences": ["a", 7]}, "stop_sequences[1]"),
        (RESPONSES, {"input": [HI, {**HI, "content": [{"type": "input_file", "file_id": "f"}]}]}, "input[1]"),
        (RESPONSES, {"input": [HI, {}]}, "input[1]"),
    ],
)
def test_what_would_be_lost_is_refused_by_its_item(route, body, place):
    with pytest.raises(InvalidRequest) as caught:
        as_chat(route, {"messages": [HI], **body})
    assert caught.value.message.startswith(f"`{place}` ")


def hoisting(size):
    body = {"messages": [*[{"role": "System", "content": "a"}] * 5 * size, HI]}
    prompts.hoist_system(body)
    assert len(body["system"]) == 5 * size


def redacting(body):
    JobInput({"route": CHAT, "body": body}).rewrite_user(str.strip)


def redacting_turns(size):
    redacting({"messages": [{**HI, "content": [f"a{index}", "b"]} for index in range(size)]})


def redacting_below_a_long_key(size):
    redacting({"messages": [HI], "k" * 200 * size: [{"a": 1}] * size})


def redacting_blank_lines(size):
    redacting({"messages": [{**HI, "content": [{**PICTURE, "image_url": "A" + "\n" * 5 * size + "!"}]}]})


def finding_pictures(size):
    body = {"input": [{"type": "input_image", "image_url": URL}] * size}
    history = History(RESPONSES, body)
    assert sum(not history.takes_a_note(place.part) for place in places.find(RESPONSES, body)) == size


def choosing_tools(size):
    tools = [{"type": "function", "name": f"f{index}"} for index in range(size)]
    body = {
        "input": [*[{"type": "configuration_update"}] * size, HI],
        "tools": tools,
        "tool_choice": {"type": "allowed_tools", "tools": tools},
    }
    assert len(as_chat(RESPONSES, body)["tool_choice"]["allowed_tools"]["tools"]) == size


@pytest.mark.parametrize(
    "work",
    [
        hoisting,
        redacting_turns,
        redacting_below_a_long_key,
        redacting_blank_lines,
        finding_pictures,
        choosing_tools,
    ],
)
def test_time_grows_in_proportion_to_the_request(work):
    def cpu_s(size):
        """timeit turns the garbage collector off, whose pauses depend on the tests that ran before."""
        return timeit.timeit(lambda: work(size), timer=time.thread_time, number=1)

    # Sixteen times the size. Quadratic work would take 256 times as long.
    assert cpu_s(8000) < 64 * cpu_s(500) + 0.05

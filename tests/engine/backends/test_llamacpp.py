"""The request path on a real llama-server."""

import asyncio
import json

import aiohttp
import pytest

from engine import LlamaCPPEngine
from tests.support.fake_queue import events, text
from tests.support.worker import ROOT, llama_cpp
from utils import JobInput, deltas

pytestmark = pytest.mark.real

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
REPEATABLE = {"temperature": 0, "cache_prompt": False}
CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Paris"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": CITY}}


@pytest.fixture(scope="module")
def url():
    with llama_cpp("--chat-template-file", ROOT / "tests/support/tools_template.jinja") as address:
        yield address


@pytest.fixture(autouse=True)
def _attach(url, monkeypatch):
    monkeypatch.setenv("ENGINE_URL", url)


async def call(route, body):
    return [x async for x in LlamaCPPEngine().generate(JobInput({"route": route, "body": body}))]


async def direct(url, route, body=None):
    async with aiohttp.request("POST" if body else "GET", url + route, json=body) as response:
        return await response.json()


async def chat(body, stream):
    """The reply, from a plain call or joined from a streamed one."""
    outputs = await call(CHAT, {**body, "stream": stream})
    if not stream:
        return outputs[0]
    assert outputs[-1] == "data: [DONE]", outputs[-1]
    whole = {}
    for event in events("".join(outputs)):
        deltas.add(whole, event)
    return deltas.as_reply(whole)


def comparable(reply):
    for choice in reply["choices"]:
        for holder in (choice.get("message", {}), choice.get("logprobs") or {}):
            assert holder.pop("refusal", None) is None  # Stoker adds what OpenAI always sends
        choice.setdefault("logprobs", None)
        for tool_call in choice.get("message", {}).get("tool_calls", []):
            assert tool_call.pop("id")
    return {key: True if key in ("id", "created", "timings") else value for key, value in reply.items()}


def after_an_example(question):
    """A model this small makes a call only when it has just seen some."""
    call = {"id": "c0", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    shown = [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": [call]}]
    return [*shown, *shown, shown[0]]


ASK_WEATHER = {"messages": after_an_example("Weather in Paris?"), "max_tokens": 40, **REPEATABLE}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": FRANCE, "max_tokens": 6}),
        (CHAT, {"messages": [{"role": "user", "content": "Say yes."}], "grammar": 'root ::= "Oui 😀 é"'}),
        (CHAT, {"messages": FRANCE, "max_tokens": 2, "logprobs": True, "top_logprobs": 2}),
        (CHAT, {**ASK_WEATHER, "tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}),
        (COMPLETIONS, {"prompt": "1, 2, 3,", "max_tokens": 6}),
        (COMPLETIONS, {"prompt": "1, 2, 3,", "max_tokens": 5, "stop": [" 5, 6"]}),
    ],
    ids=["length", "unicode", "logprobs", "tool-call", "text", "ends-inside-a-stop"],
)
async def test_a_plain_reply_equals_the_engines_own(url, route, body):
    (ours,) = await call(route, {**body, **REPEATABLE})
    assert comparable(ours) == comparable(await direct(url, route, {**body, **REPEATABLE}))


@pytest.mark.parametrize("with_tool", [False, True])
async def test_a_plain_anthropic_reply_equals_the_engines_own(url, with_tool):
    body = {"messages": FRANCE, "max_tokens": 6, "temperature": 0}
    if with_tool:
        use = {"type": "tool_use", "id": "c0", "name": "weather", "input": {"city": "Paris"}}
        shown = [{"role": "user", "content": "Weather in Paris?"}, {"role": "assistant", "content": [use]}]
        tools = [{"name": "weather", "input_schema": CITY}]
        body |= {"messages": [*shown, *shown, shown[0]], "tools": tools, "max_tokens": 28}
    await direct(url, "/v1/messages", body)  # both then find the prompt in the cache, and count it alike
    replies = [*await call("/v1/messages", body), await direct(url, "/v1/messages", body)]
    for part in (*replies, *(block for reply in replies for block in reply["content"] if with_tool)):
        assert part.pop("id")
    assert replies[0] == replies[1]
    assert replies[0]["content"][0]["type"] == ("tool_use" if with_tool else "text")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_forced_tool_call_its_result_and_the_answer(stream):
    forced = {
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
    }
    (choice,) = (await chat({**ASK_WEATHER, "tools": [CLOCK, WEATHER], **forced}, stream))["choices"]
    assert choice["finish_reason"] == "tool_calls"
    (made,) = choice["message"]["tool_calls"]
    assert (made["function"]["name"], json.loads(made["function"]["arguments"])) == (
        "weather",
        {"city": "Paris"},
    )

    for weather in ("sunny", "snowing"):  # the grammar leaves one word open, which only the result can settle
        result = {"role": "tool", "tool_call_id": made["id"], "content": f"It is {weather} in Paris."}
        messages = [ASK_WEATHER["messages"][0], choice["message"], result]
        grammar = 'root ::= "It is " ("sunny" | "snowing")'
        answer = await chat({"messages": messages, "grammar": grammar, **REPEATABLE}, stream)
        assert answer["choices"][0]["message"]["content"] == f"It is {weather}"


@pytest.mark.parametrize(
    ("route", "last"), [("/v1/messages", "message_stop"), ("/v1/responses", "response.")]
)
async def test_named_events_keep_their_names_and_get_no_end_marker(route, last):
    body = (
        {"messages": FRANCE, "max_tokens": 3}
        if "messages" in route
        else {"input": "Hi", "max_output_tokens": 3}
    )
    outputs = await call(route, {**body, "stream": True, "temperature": 0})
    assert all(output.startswith(f"event: {events(output)[0]['type']}\n") for output in outputs)
    assert outputs[-1].startswith(f"event: {last}")


async def test_a_cancelled_plain_job_frees_its_slot_while_another_streams(url):
    async def busy_slots(count):
        while sum(slot["is_processing"] for slot in await direct(url, "/slots")) != count:
            await asyncio.sleep(0.02)

    endless = {"prompt": "1, 2,", "max_tokens": 1000, "ignore_eos": True}
    plain = asyncio.create_task(call(COMPLETIONS, endless))
    streamed = asyncio.create_task(call(COMPLETIONS, {**endless, "max_tokens": 150, "stream": True}))
    await asyncio.wait_for(busy_slots(2), 120)
    plain.cancel()
    await asyncio.wait_for(busy_slots(1), 120)
    assert not streamed.done()
    assert text("".join(await streamed))
    await asyncio.wait_for(busy_slots(0), 5)


async def test_a_cancelled_job_with_a_stop_string_and_logprobs_frees_its_slot(url):
    async def is_busy():
        return any(slot["is_processing"] for slot in await direct(url, "/slots"))

    body = {"prompt": "1, 2,", "max_tokens": 1000, "ignore_eos": True, "stop": "never", "logprobs": 1}
    job = asyncio.create_task(call(COMPLETIONS, body))
    while not await is_busy():
        await asyncio.sleep(0.02)
    job.cancel()
    while await is_busy():
        await asyncio.sleep(0.02)
    assert (
        max(
            slot["next_token"][0]["n_decoded"] for slot in await direct(url, "/slots") if "next_token" in slot
        )
        < 500
    )


async def test_a_stop_string_gives_the_engines_own_text_and_counts(url):
    body = {"prompt": "1, 2, 3,", "max_tokens": 20, "stop": [" 6, 7"], **REPEATABLE}
    (ours,), theirs = await call(COMPLETIONS, body), await direct(url, COMPLETIONS, body)
    assert (ours["choices"], ours["usage"]) == (theirs["choices"], theirs["usage"])


async def test_logprobs_come_beside_tools_and_a_prompt_past_the_context_is_counted():
    body = {"messages": FRANCE, "tools": [WEATHER], "max_tokens": 2, "temperature": 0}
    reply = await chat({**body, "logprobs": True}, False)
    assert len(reply["choices"][0]["logprobs"]["content"]) == 2
    (count,) = await call(
        "/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "word " * 3000}]}
    )
    assert count == {"input_tokens": 3010}

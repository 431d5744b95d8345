"""The routes beside chat and completions, and the choice of a model."""

import base64
import struct

import pytest

from tests.system.conformance.choices import COUNTING, COUNTING_IDS, PROMPT_TOKENS
from tests.system.conformance.constraints import TOO_LONG, overflows
from tests.system.conformance.rig import (
    ADAPTER,
    QUESTION,
    SERVED,
    call,
    chat,
    complete,
    events,
    failure,
    text,
)
from tests.system.conformance.table import feature

ANSWER = "The capital of France is Paris."
STORY = [{"role": "user", "content": "Tell me a long story."}]


async def listed():
    return [entry["id"] for entry in (await call("/v1/models"))["data"]]


@feature("`/v1/models`; with one model, any `model` means it")
async def one_model():
    assert await listed() == [SERVED]
    assert (await complete(model="gpt-4o", max_tokens=1))["model"] == SERVED


@feature("LoRA adapters, chosen by `model`", "LORA_ADAPTERS", setup="adapter")
async def adapters():
    assert await listed() == [SERVED, ADAPTER]
    replies = [await chat(model=name, max_tokens=8) for name in (None, ADAPTER, SERVED)]
    assert [reply["model"] for reply in replies] == [SERVED, ADAPTER, SERVED]
    assert text(replies[0]) == text(replies[2]) == ANSWER != text(replies[1])
    reply = await call("/v1/messages", model=ADAPTER, messages=QUESTION, max_tokens=8, temperature=0)
    assert reply["content"][0]["text"] != ANSWER
    for route, body in (
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 16}),
        ("/v1/responses", {"input": QUESTION}),
    ):
        assert ANSWER in str(await call(route, model=SERVED, temperature=0, **body))
    error = await failure(chat(model="other"))
    assert error.status == 404 and f"{SERVED}, {ADAPTER}" in error.message


@feature("`/v1/messages`; cut short it says `max_tokens`", "/v1/messages")
async def messages():
    for limit, reason, answer in ((16, "end_turn", ANSWER), (2, "max_tokens", "The capital")):
        body = {"messages": QUESTION, "max_tokens": limit, "temperature": 0}
        reply = await call("/v1/messages", **body)
        assert (reply["type"], reply["model"], reply["stop_reason"]) == ("message", SERVED, reason)
        assert [(block["type"], block["text"]) for block in reply["content"]] == [("text", answer)]
        usage = reply["usage"]
        assert usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0) == PROMPT_TOKENS

        first, *middle, ending, last = await events("/v1/messages", **body)
        assert (first["message"]["model"], last["type"]) == (SERVED, "message_stop")
        assert "".join(event["delta"]["text"] for event in middle if "delta" in event) == answer
        assert ending["delta"]["stop_reason"] == reason


@feature("`/v1/messages/count_tokens`", "count_tokens")
async def count_tokens():
    assert (await call("/v1/messages/count_tokens", messages=QUESTION))["input_tokens"] == PROMPT_TOKENS


@feature("`/v1/responses`; cut short it says `incomplete`", "/v1/responses")
async def responses():
    for asked, status in ((QUESTION, "completed"), (STORY, "incomplete")):
        body = {"input": asked[0]["content"], "max_output_tokens": 16, "temperature": 0}
        stream = await events("/v1/responses", **body)
        assert stream[0]["type"] == "response.created"
        assert stream[-1]["type"] in (f"response.{status}", "response.completed")
        streamed = "".join(e["delta"] for e in stream if e["type"] == "response.output_text.delta")
        for reply in (stream[-1]["response"], await call("/v1/responses", **body)):
            assert (reply["object"], reply["model"], reply["status"]) == ("response", SERVED, status)
            if status == "completed":
                assert reply["output"][0]["content"][0]["text"] == streamed == ANSWER
                assert reply["usage"]["input_tokens"] == PROMPT_TOKENS
            else:
                assert reply["incomplete_details"] == {"reason": "max_output_tokens"}


@feature("`/tokenize`, with `prompt` or `content`", "/tokenize")
async def tokenize():
    for name in ("prompt", "content"):
        assert (await call("/tokenize", **{name: COUNTING}))["tokens"] == COUNTING_IDS


@feature("`/v1/embeddings`, as numbers or base64", "/v1/embeddings", setup="embeddings")
async def embeddings():
    reply = await call("/v1/embeddings", input=["A cat sleeps.", "A kitten naps.", "Interest rates rose."])
    assert (reply["model"], [item["index"] for item in reply["data"]]) == (SERVED, [0, 1, 2])
    assert reply["usage"]["prompt_tokens"] > 9
    cat, kitten, rates = (item["embedding"] for item in reply["data"])

    def dot(a, b):
        return sum(x * y for x, y in zip(a, b, strict=True))

    assert dot(cat, cat) == pytest.approx(1, abs=0.01)
    assert dot(cat, kitten) > dot(cat, rates) + 0.3
    (packed,) = (await call("/v1/embeddings", input="A cat sleeps.", encoding_format="base64"))["data"]
    assert struct.unpack("<384f", base64.b64decode(packed["embedding"])) == pytest.approx(cat, abs=0.01)


@feature("An input to embed past the context is `context_length_exceeded`", setup="embeddings")
async def long_embedding():
    await overflows(call("/v1/embeddings", input=["Short.", TOO_LONG]))

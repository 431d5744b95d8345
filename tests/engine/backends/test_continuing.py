"""On real llama.cpp, an answer that pauses or outlives a crash is the one that it would have been."""

import asyncio
import contextlib
import copy
import os
from pathlib import Path

import psutil
import pytest

from engine import Engine
from engine.calls.continuing import PREFILL
from engine.calls.request import Request
from engine.engines import Engines
from engine.link import Link
from tests import support
from tests.support.net import until
from tests.support.worker import llama_cpp
from utils import JobInput, deltas
from utils.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from utils.settings import Settings

pytestmark = pytest.mark.real

TEMPLATE = Path(support.__file__).with_name("reasoning_template.jinja")
SMALL_POOL = ("-kvu", "--chat-template-file", TEMPLATE)
QUESTION = {"role": "user", "content": "Count."}
BEGUN = {"role": "assistant", "content": "1, 2, 3,"}
THINKING = {"role": "assistant", "content": "", "reasoning_content": "1, 2, 3,"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module")
def small_pool():
    """Two slots share 256 tokens, and the template opens the reasoning."""
    with llama_cpp(*SMALL_POOL, slots=2, context=128) as url:
        yield url


@contextlib.asynccontextmanager
async def linked(url):
    link = Link(Settings.load({"ENGINE_URL": url}))
    await link.ready()
    yield link
    await link.client.close()


@contextlib.asynccontextmanager
async def running(**env):
    async with Engines(Settings.load({**os.environ, **env})) as engines:
        await engines.ready()
        yield engines


async def answer(link, body, *, pauses):
    """The chunks of one call, and for each whether the answer could go on. With `pauses`, it then must."""
    request = Request(CHAT if "messages" in body else COMPLETIONS, {"temperature": 0, **body}, stream=True)
    link.backend.translate(request, link.profile)

    def call(one):
        return link.backend.stream(link.client, one, link.profile)

    continuation = link.backend.continuation(call, request, link.profile)
    events = call(request)
    chunks = []
    could_go_on = []
    while event := await anext(events, None):
        if event.name == PREFILL:
            assert not chunks or event.data["usage"]["prompt_tokens"] > 0
            continue
        continuation.see(event)
        chunks.append(event.data)
        could_go_on.append(continuation.is_possible)
        if pauses and continuation.is_possible:
            await events.aclose()
            events = continuation.rest()
    return chunks, could_go_on


def joined(chunks):
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    assert sum("role" in str(chunk["choices"]) for chunk in chunks) <= 1
    whole = {}
    for chunk in copy.deepcopy(chunks):
        deltas.add(whole, chunk)
    (choice,) = whole["choices"]
    tokens = [entry["token"] for entry in (choice.pop("logprobs", None) or {"content": []})["content"]]
    return choice, tokens, whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "The capital of Fra", "logprobs": 0},
        {"prompt": [33, 28, 216, 34, 28]},
        {"prompt": "😀😀😀", "max_tokens": 5},
        {"messages": [QUESTION, BEGUN], "logprobs": True},
        {"messages": [QUESTION, THINKING]},
        {"messages": [QUESTION, BEGUN], "tools": TOOLS},
        {"messages": [QUESTION], "thinking_budget_tokens": 3, "max_tokens": 10},
    ],
    ids=["mid-word", "token ids", "split characters", "begun", "reasoning", "tools", "end of reasoning"],
)
async def test_an_answer_that_pauses_after_every_chunk_is_unchanged(small_pool, body):
    body = {"max_tokens": 4, **body}
    async with linked(small_pool) as link:
        unbroken, _ = await answer(link, body, pauses=False)
        paused, could_go_on = await answer(link, body, pauses=True)
    assert all(could_go_on) and joined(paused) == joined(unbroken)
    choice, tokens, *_ = joined(paused)
    assert bool(tokens) == ("logprobs" in body)
    if "thinking_budget_tokens" in body:
        assert choice["delta"]["reasoning_content"] and choice["delta"]["content"]


@pytest.mark.parametrize(
    "options",
    [{"grammar": "root ::= [0-9, ]+"}, {"mirostat": 2}, {"seed": 1, "temperature": 1}, {"n_indent": 1}],
    ids=str,
)
async def test_a_sampler_with_a_state_is_never_continued(small_pool, options):
    body = {"prompt": "1, 2,", "max_tokens": 2, **options}
    async with linked(small_pool) as link:
        chunks, could_go_on = await answer(link, body, pauses=False)
        assert not link.backend.demand(Request(COMPLETIONS, body)).is_continuable
    assert could_go_on == [bool(chunk["choices"][0]["finish_reason"]) for chunk in chunks]


async def test_a_special_token_that_has_no_text_ends_the_continuing(small_pool):
    body = {"prompt": "Hi<|im_end|>\n", "max_tokens": 3, "ignore_eos": True}
    async with linked(small_pool) as link:
        chunks, could_go_on = await answer(link, body, pauses=False)
    assert deltas.text_of(chunks[0]) == "" != deltas.text_of(chunks[1])
    assert could_go_on[:2] == [True, False]


async def test_an_answer_is_not_continued_once_a_call_has_begun(small_pool):
    calling = {"role": "assistant", "content": '<tool_call>\n{"name": "f", "arguments": {"a": "1, 2,'}
    body = {"messages": [QUESTION, calling], "tools": TOOLS, "max_tokens": 2}
    async with linked(small_pool) as link:
        chunks, could_go_on = await answer(link, body, pauses=False)
    first_call = next(place for place, chunk in enumerate(chunks) if "tool_calls" in str(chunk))
    assert not could_go_on[first_call]


async def streamed(route, body, chunks):
    job = JobInput({"route": route, "body": {"temperature": 0, "stream": True, **body}})
    async for output in Engine().generate(job):
        chunks.append(output.event.data if hasattr(output, "event") else output)
    return chunks


def counting(first, last):
    return "".join(f" {number}," for number in range(first, last + 1))


async def count(first, given, asked):
    """Has the model go on from so many numbers. Each has two digits, and is four tokens."""
    prompt = counting(first, first + given - 1)
    body = {"prompt": prompt, "max_tokens": 4 * asked, "stream_options": {"include_usage": True}}
    *chunks, _ = await streamed(COMPLETIONS, body, [])
    choice, _, prompt_tokens, completion_tokens = joined(chunks)
    assert prompt + choice["text"] == counting(first, first + given + asked - 1)
    assert (prompt_tokens, completion_tokens) == (4 * given, 4 * asked)


async def test_two_answers_that_overflow_an_attached_pool_are_both_whole(small_pool):
    async with running(ENGINE_URL=small_pool) as engines:
        await asyncio.gather(count(10, 30, 4), count(50, 30, 4))
        assert engines.link().scheduler.pool, "it never overflowed"


async def test_of_two_answers_that_outgrow_the_pool_one_pauses_and_both_are_whole():
    async with running(ENGINE_ARGS="-c 256 -np 2 -kvu") as engines:
        await count(10, 5, 1)  # so that short answers are expected, and both are admitted
        await asyncio.gather(count(10, 7, 26), count(50, 7, 26))
        assert engines.link().scheduler.preemptions


async def test_streams_on_every_api_outlive_a_crash_and_one_under_a_grammar_fails():
    begun = [QUESTION, BEGUN]
    bodies = {
        COMPLETIONS: {"prompt": "1, 2, 3,", "stop": " 11,"},
        CHAT: {"messages": [QUESTION, THINKING], "max_tokens": 22},
        MESSAGES: {"messages": begun, "max_tokens": 99, "stop_sequences": [" 11,"]},
        RESPONSES: {"input": begun, "max_output_tokens": 22},
    }
    constrained = {"prompt": "1, 2, 3,", "grammar": "root ::= [0-9, ]+", "max_tokens": 200}
    seen = {route: [] for route in bodies}
    under_grammar = []
    flags = f"--chat-template-file {TEMPLATE}"
    async with running(ENGINE_ARGS=flags, MAX_MODEL_LEN="2048", MAX_CONCURRENCY="5") as engines:
        streams = asyncio.gather(
            streamed(COMPLETIONS, constrained, under_grammar),
            *(streamed(route, body, seen[route]) for route, body in bodies.items()),
        )
        await until(lambda: under_grammar and all(" 4," in text_in(chunks) for chunks in seen.values()))
        assert engines.link().scheduler.running == 5
        psutil.Process(engines.main._process.pid).kill()
        await streams
        assert engines.main.restarts == 1
    assert {text_in(chunks) for chunks in seen.values()} == {counting(4, 10)}
    assert seen[MESSAGES][-2]["delta"]["stop_sequence"] == " 11,"
    assert seen[RESPONSES][-1]["response"]["usage"]["output_tokens"] == 22
    assert under_grammar[-1]["status"] == 503


@pytest.mark.slow
async def test_a_stream_outlives_an_engine_that_hangs():
    chunks = []
    async with running(STALL_TIMEOUT="6", MAX_MODEL_LEN="512") as engines:
        stream = asyncio.create_task(streamed(COMPLETIONS, {"prompt": "1, 2, 3,", "stop": " 11,"}, chunks))
        await until(lambda: " 4," in text_in(chunks))
        psutil.Process(engines.main._process.pid).suspend()
        await stream
        assert engines.main.restarts == 1
    assert text_in(chunks) == counting(4, 10)


def text_in(chunks):
    """The reasoning and the text."""
    choices = (choice for chunk in chunks if "choices" in chunk for choice in chunk["choices"])
    reasoning = "".join(choice.get("delta", {}).get("reasoning_content") or "" for choice in choices)
    return reasoning + "".join(map(deltas.text_of, chunks))

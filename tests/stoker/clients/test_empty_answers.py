"""A reply with no answer in it is a failure, in every way of asking."""

import json
import pickle
from pathlib import Path

import pytest
from aiohttp import web

from stoker.clients import BatchSummary, Client, RequestFailed, VLLMRequestGenerator, aanswer_rows, arun_batch
from tests.stoker.clients.servers import prompts_file, results, saying

CALLS = [{"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}]
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def second_of_two_empty():
    choices = [{"text": text, "finish_reason": "stop"} for text in ("a", "")]
    return web.json_response({"choices": choices, "usage": {"completion_tokens": 2}})


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda: saying("", "length", reasoning_content="Okay,"), "still reasoning.*--max-tokens"),
        (lambda: saying("<think>\nOkay,", "length"), "still reasoning.*--max-tokens"),
        (lambda: saying(None, reasoning="Done."), "stopped after its reasoning"),
        (lambda: saying(" \n"), "The answer is empty"),
        (lambda: saying(None, "tool_calls", tool_calls=CALLS), "called a tool"),
        (lambda: saying(None, refusal="No."), "refused: No"),
        (second_of_two_empty, "Answer 2 of 2 is empty"),
    ],
)
async def test_an_empty_answer_fails_with_its_cause(server, reply, cause):
    server.script = lambda *_: reply()
    async with Client(server.url) as client:
        with pytest.raises(RequestFailed, match=cause) as failed:
            await client.complete({"prompt": "Hi"})
    assert pickle.loads(pickle.dumps(failed.value)).details() == failed.value.details()
    with pytest.raises(RequestFailed, match=cause):
        await VLLMRequestGenerator(server.url).acall("Hi")

    summary = await arun_batch(["Hi"], server.url, "out.jsonl")
    assert (summary.failed, summary.completion_tokens) == (1, 2)
    [line] = results()
    assert line["error"] == failed.value.details()
    assert "text" not in line and line["response"]["choices"]
    assert len(server.bodies) == 3


async def test_the_calls_are_the_answer_of_a_row_that_offers_tools(server):
    rows = [{"prompt": "Hi", "tools": TOOLS}]
    server.script = lambda *_: saying("\n", "tool_calls", tool_calls=CALLS)
    [row] = await aanswer_rows(rows, server.url, chat=True)
    assert (json.loads(row["answer"]), row["error"]) == (CALLS, None)

    server.script = lambda *_: saying(None, "length", tool_calls=CALLS)
    [row] = await aanswer_rows(rows, server.url, chat=True)
    assert row["answer"] is None and "--max-tokens" in row["error"]


async def test_empty_answers_that_an_earlier_release_stored_are_redone(server):
    prompts_file(3)
    await arun_batch("in.txt", server.url, "out.jsonl")
    stored = [line | {"text": text} for line, text in zip(results(), ["", "kept", ["a", " "]], strict=True)]
    for line in stored:
        line.pop("checksum", None)
    Path("out.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in stored))
    assert await arun_batch("in.txt", server.url, "out.jsonl") == BatchSummary(rows=3, resumed=1)
    assert [line["text"] for line in results()] == ["re: p0", "kept", "re: p2"]

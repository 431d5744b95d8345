"""A word in another letter case means the same, and an error about a list names the item."""

import json

import pytest
from aiohttp import web

from stoker.clients import ClientError, VLLMRequestGenerator, aanswer_rows, arun_batch, arun_bench
from stoker.clients.target import Target
from tests.stoker.clients.servers import saying
from tests.stoker.clients.test_inputs import USER, read

JSON_MODE = {"type": "json_object"}


@pytest.mark.parametrize(
    ("row", "body"),
    [
        (
            {"Prompt": "x", "Model": "Big", "Max Tokens": "5", "Response_Format": JSON_MODE, "Mine": 1},
            {"prompt": "x", "model": "Big", "max_tokens": 5, "response_format": JSON_MODE, "Mine": 1},
        ),
        ({"Messages": [{"Role": "USER", "Content": "Hi"}]}, {"messages": USER}),
        ({"Conversations": [{"From": "Human", "Value": "Hi"}]}, {"messages": USER}),
        ({"URL": "/V1/Chat/Completions", "Body": {"Prompt": "Hi"}}, {"messages": USER}),
        ({"Input": {"OpenAI_Route": "/v1/Embeddings", "OpenAI_Input": {"Input": "x"}}}, {"input": "x"}),
    ],
)
def test_a_rows_keys(row, body):
    [found] = read("a.jsonl", json.dumps(row))
    assert (found.problem, found.body({}, chat=False)) == (None, body)


async def test_options(server):
    options = {"dialect": "OpenAI", "format": "TEXT", "extra_body": '{"Temperature": 0, "Mine": 1}'}
    await arun_batch(["a"], server.url, "out.jsonl", **options)
    assert server.bodies[0].items() >= {"temperature": 0, "Mine": 1}.items()
    assert Target.parse("LOCALHOST").base.startswith("http://")


@pytest.mark.parametrize(
    ("said", "choices", "label"), [("GOOD", "Good,Bad", "Good"), ("us", "US,us", "us"), ("Us", "US,us", None)]
)
async def test_a_label(server, said, choices, label):
    server.script = lambda *_: saying(said)
    [row] = await aanswer_rows(["a"], server.url, choices=choices)
    assert row["answer"] == label


@pytest.mark.parametrize(
    ("row", "options", "problem"),
    [
        ({"messages": [*USER, "Hi"]}, {}, "item 2 is not an object"),
        ({"input": ["a", "b", " "]}, {"embed": True}, "item 3 of its list"),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "human"}]}, {}, "turn 2, from"),
    ],
)
def test_the_item_of_a_row(row, options, problem):
    assert problem in read("a.jsonl", json.dumps(row), **options)[0].problem


async def test_the_item_of_an_option_or_a_prompt(server):
    with pytest.raises(ClientError, match="Item 3 of --concurrency, '0', is not accepted"):
        await arun_bench(server.url, concurrency="1,8,0")
    with pytest.raises(ClientError, match="Item 2 of --price-per-million, 'x', is not accepted"):
        await arun_batch(["a"], server.url, "out.jsonl", price_per_million="1,x")
    with pytest.raises(ClientError, match="item 2 is not a dict"):
        await VLLMRequestGenerator(server.url).acall([*USER, "Hi"])


@pytest.mark.parametrize(
    ("second", "error"),
    [
        ({"text": "{", "finish_reason": "stop"}, "Answer 2 of 2 is not JSON"),
        ({"text": "{", "finish_reason": "length"}, "Answer 2 of 2 was cut short"),
        ({"text": "{}", "finish_reason": "content_filter"}, "filter stopped answer 2 of 2"),
    ],
)
async def test_the_answer_of_several(server, second, error):
    choices = [{"text": "{}", "finish_reason": "stop"}, second]
    server.script = lambda *_: web.json_response({"choices": choices})
    [row] = await aanswer_rows(["a"], server.url, n=2, schema={"type": "object"})
    assert error in row["error"]


async def test_the_embedding_of_several(server):
    server.script = lambda *_: web.json_response({"data": [{"embedding": [1.0]}, {"embedding": []}]})
    [row] = await aanswer_rows([{"input": ["a", "b"]}], server.url, embed=True)
    assert row["error"] == "Embedding 2 of 2 is empty."

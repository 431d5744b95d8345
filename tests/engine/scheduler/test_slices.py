"""Long lists of texts reach the engine in slices, which other requests can pass."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from tests.support.net import serve, until
from tests.support.serving import served
from utils.routes import EMBEDDINGS, RERANK

TEXTS = [f"{number} {'word ' * 100}" for number in range(400)]


class Retriever:
    """Takes one call at a time, and as an engine does, finishes it even if its caller has left."""

    def __init__(self, item_s):
        self.item_s, self.calls, self.lock = item_s, [], asyncio.Lock()

    async def work(self, items):
        async with self.lock:
            self.calls.append(items)
            await asyncio.sleep(self.item_s * len(items))

    async def answer(self, request):
        body = await request.json()
        items = body.get("input") or body["documents"]
        await asyncio.shield(self.work(items))
        if any(len(item) > 900 for item in items):
            return web.json_response({"error": "The maximum context length is 200 tokens."}, status=400)
        numbers = enumerate(int(item.split()[0]) for item in items)
        usage = {"prompt_tokens": len(items), "total_tokens": len(items)}
        if "input" in body:
            data = [{"index": index, "embedding": [number]} for index, number in numbers]
            return web.json_response({"data": data, "usage": usage})
        results = [{"index": index, "relevance_score": number / 100 - 2} for index, number in numbers]
        return web.json_response({"results": results, "usage": usage})


@contextlib.asynccontextmanager
async def retrieving(item_s=0.0, **env):
    engine = Retriever(item_s)
    routes = [web.post(path, engine.answer) for path in (EMBEDDINGS, RERANK[0])]
    async with serve(routes) as url, served(url, ENGINE="vllm", **env) as server:
        yield engine, server


async def test_the_slices_replies_are_joined_in_order_and_grow_on_a_quick_engine():
    async with retrieving() as (engine, server):
        reply = (await server.call(EMBEDDINGS, {"input": TEXTS})).said
        assert (await server.metrics())["stoker_prompt_tokens_total"] == 400
    assert [(entry["index"], entry["embedding"]) for entry in reply["data"]] == [(i, [i]) for i in range(400)]
    assert reply["usage"] == {"prompt_tokens": 400, "total_tokens": 400}
    assert len(engine.calls[0]) < 20 and max(map(len, engine.calls)) > 50


async def test_documents_are_ranked_across_slices():
    body = {"query": "Which?", "documents": TEXTS, "top_n": 3, "return_documents": True}
    async with retrieving() as (engine, server):
        results = (await server.call(RERANK[0], body)).said["results"]
    assert len(engine.calls) > 2
    assert [(one["index"], one["document"]["text"]) for one in results] == [
        (index, TEXTS[index]) for index in (399, 398, 397)
    ]


@pytest.mark.parametrize(("route", "field"), [(EMBEDDINGS, "input"), (RERANK[0], "documents")])
async def test_an_item_that_is_too_long_is_named_by_its_place_in_the_whole_list(route, field):
    texts = [*TEXTS[:333], TEXTS[333] * 2, *TEXTS[334:]]
    async with retrieving() as (_, server):
        error = (await server.call(route, {"query": "Which?", field: texts})).said["error"]
    assert f"`{field}[333]`" in error["message"] and error["type"] == "context_length_exceeded"


async def test_a_list_that_takes_longer_than_the_stall_timeout_is_no_hang():
    async with retrieving(item_s=0.008, STALL_TIMEOUT=2) as (_, server):
        assert len((await server.call(EMBEDDINGS, {"input": TEXTS})).said["data"]) == 400


@pytest.mark.parametrize("slots", [1, 8])
async def test_a_short_job_passes_a_long_one_and_a_hang_up_stops_the_work(slots):
    async with retrieving(item_s=0.02, MAX_CONCURRENCY=slots) as (engine, server):
        long = asyncio.create_task(server.call(EMBEDDINGS, {"input": TEXTS}))
        await until(lambda: engine.calls)
        assert (await server.call(EMBEDDINGS, {"input": "7"})).said["data"][0]["embedding"] == [7]
        long.cancel()
        await until(lambda: not server.life.running)
        await server.call(EMBEDDINGS, {"input": "8"})
    assert engine.calls[-1] == ["8"] and sum(map(len, engine.calls)) < 200

"""Servers that Stoker did not start: their scores run from 0 to 1, or their model is refused."""

import pytest
from aiohttp import web

from tests.support import models
from tests.support.net import serve
from tests.support.serving import served
from tests.support.worker import engine_process
from tests.system.retrieval import rig
from utils.routes import EMBEDDINGS, RERANK

pytestmark = pytest.mark.real

PAIR = {"query": "a", "documents": ["b"]}


def llama_server(model, *flags):
    return engine_process(models.llama_server(), "-m", model, "-c", 256, "-np", 1, "--no-warmup", *flags)


async def test_a_bert_reranker_without_segment_ids_is_refused():
    with llama_server(models.rerank_gguf(), "--reranking") as url:
        async with served(url) as worker:
            assert "name it in RERANK_MODEL" in await rig.refusal(worker, "/v1/rerank", PAIR)


async def test_a_chat_model_that_reranks_is_refused_also_if_its_file_is_out_of_sight(tmp_path):
    link = tmp_path / "m.gguf"
    link.symlink_to(models.demo_gguf())
    with llama_server(link, "--reranking") as url:
        async with served(url) as worker:
            assert "it has no classifier" in await rig.refusal(worker, "/v1/rerank", PAIR)
        link.unlink()
        async with served(url) as worker:
            assert "two easy questions" in await rig.refusal(worker, "/v1/rerank", PAIR)
            assert "gives no embeddings" in await rig.refusal(worker, EMBEDDINGS, {"input": "a"})


async def test_a_batch_below_the_context_is_the_limit():
    with llama_server(models.embedding_gguf(), "--embeddings", "-b", 32, "-ub", 32) as url:
        async with served(url) as worker:
            body = {"input": ["a", "b " * 50]}
            assert "32 tokens. However, `input[1]` has 52" in await rig.refusal(worker, EMBEDDINGS, body)
            reply = await worker.call(EMBEDDINGS, {**body, "truncate": True})
    assert reply.said["usage"]["prompt_tokens"] == 3 + 32


@pytest.mark.parametrize(("unrelated", "expected"), [(0.01, 0.5), (-9, 0.6225)])
@pytest.mark.parametrize("field", ["documents", "texts"])
async def test_a_server_of_unknown_kind_gets_one_sigmoid_at_most(field, unrelated, expected):
    """The caller's document scores 0.5, which may be a logit or not."""
    calls = []

    async def rerank(request):
        calls.append(await request.json())
        scores = [0.5 if text == "b" else unrelated for text in calls[-1][field]]
        if field == "texts":
            return web.json_response([{"index": i, "score": one} for i, one in enumerate(scores)])
        results = [{"index": i, "relevance_score": one} for i, one in enumerate(scores)]
        return web.json_response({"results": results})

    routes = [web.post(route, rerank) for route in RERANK]
    async with serve(routes) as url, served(url) as worker:
        for route in RERANK:
            said = (await worker.call(route, {"query": "a", field: ["b"]})).said
            score = said[0]["score"] if field == "texts" else said["results"][0]["relevance_score"]
            assert score == pytest.approx(expected, abs=1e-4)
        assert "check_embedding_ctx_length" in await rig.refusal(worker, EMBEDDINGS, {"input": [[1, 2]]})
    assert len(calls) == len(RERANK) + 1

"""Requests through the real SDK, to a fake engine."""

import asyncio
import io

from aiohttp import web

from tests.support.fake_engine import FakeEngine, words
from tests.support.net import serve
from tests.support.vast import CHAT, COMPLETIONS, QUICK, vast_worker
from tests.support.worker import STOKER

HANDLER = """
from engine import LlamaCPPOpenAIEngine
from utils import JobInput

async def handler(job):
    job_input = JobInput(job["input"])
    if job_input.openai_input.get("user") == "raise":
        raise KeyError("no such tenant")
    if job_input.openai_input.get("user") == "set":
        yield {1, 2}
        return
    async for output in LlamaCPPOpenAIEngine().generate(job_input):
        yield output
"""


def held(**fields):
    return {"prompt": "Hi", "fake": {"fault": "silent"}, **fields}


async def test_the_official_client_retries_only_what_may_pass(tmp_path):
    engine, said = FakeEngine(), []

    async def failing(request):
        status, message = (await request.json())["messages"][0]["content"]
        said.append(message)
        return web.json_response({"error": {"message": message}}, status=status)

    (tmp_path / "mine.py").write_text(HANDLER)
    command = [*STOKER, "vast", "--handler", "mine.py"]
    async with (
        serve([web.post(CHAT, failing), *engine.routes()]) as url,
        vast_worker({**QUICK, "ENGINE_URL": url}, command=command) as vast,
    ):
        for status, message, attempts, final in (
            (400, "wrong role", 1, 400),
            (500, "invalid JSON schema", 1, 424),
            (501, "not built with that", 1, 424),
            (500, "CUDA out of memory", 2, 424),
            (503, "restarting", 2, 424),
        ):
            result = await vast.ask(CHAT, {"messages": [{"role": "user", "content": [status, message]}]})
            assert (result["status"], said.count(message)) == (final, attempts)
            assert result["response"]["error"]["message"] == message
        busy = {"messages": [{"role": "user", "content": [429, "busy"]}]}
        assert [await vast.status(CHAT, busy) for _ in range(3)] == [429] * 3

        for user, cause in (("raise", "no such tenant"), ("set", "JSON cannot hold")):
            for stream in (False, True):
                result = await vast.ask(COMPLETIONS, {"prompt": "Hi", "user": user, "stream": stream})
                assert result["status"] == 424 and cause in result["text"]

        breaks = {"prompt": "Hi", "stream": True, "fake": {"fault": "drop", "at": 2}}
        *tokens, last = (await vast.ask(COMPLETIONS, breaks, stream=True))["response"]
        assert len(tokens) == 2 and last["error"]["type"] == "incomplete_stream"
        assert not vast.scaler.latest("error_msg")


async def test_a_wrong_envelope_is_a_4xx_and_harms_nothing(fake):
    async with vast_worker({**QUICK, "ENGINE_URL": fake.url}) as vast:
        url, good, calls = vast.scaler.worker_url, {"prompt": "Hi", "max_tokens": 2}, len(fake.calls)
        for raw in (b"", b"{", b"[1]", b"\xff\xfe\xfd", b'{"a":' * 5000 + b"1" + b"}" * 5000):
            async with vast.http.post(url + COMPLETIONS, data=io.BytesIO(raw)) as response:
                assert response.status == 400, raw[:10]
        for field in ("reqnum", "request_idx", "signature", "url"):
            auth_data = {**vast.scaler.auth_data(), field: []}
            assert await vast.status(COMPLETIONS, good, auth_data=auth_data) == 422
        assert await vast.status(COMPLETIONS, good, auth_data=None) == 422
        assert await vast.status(COMPLETIONS, "Hi") == 422
        assert await vast.status(COMPLETIONS, {}) == 400
        assert await vast.status("/slots", good) == 404

        assert await vast.status(COMPLETIONS, good, session_id="abc") == 400
        assert await vast.status("/session/create", {}) == 400
        async with vast.http.post(f"http://127.0.0.1:{vast.scaler.second_port}/session/end") as response:
            assert "no sessions" in await response.text()

        result = await vast.ask(COMPLETIONS, {"prompt": "x" * 33_000_000})
        assert result["status"] == 413 and vast.scaler.routed == 1
        assert len(fake.calls) == calls

        result = await vast.ask(COMPLETIONS, {**good, "prompt": "é" * 1_000_000})
        assert result["response"]["choices"][0]["text"] == words(2)
        assert (await vast.ask("/v1/embeddings", {"input": "Hi"}))["response"]["data"]
        assert (await vast.ask("/v1/models", {}))["response"]["data"][0]["id"] == "paced"
        assert "Traceback" not in vast.child.log()


async def test_load_is_reported_and_a_long_queue_refuses_tgi_routes_first(fake):
    fake.gap = 0.05  # at most 40 tokens a second in the benchmark
    env = {**QUICK, "ENGINE_URL": fake.url, "VAST_MAX_WORKLOAD": 3000, "VAST_MAX_QUEUE_TIME": 100_000}
    async with vast_worker(env) as vast:
        payloads = (held(max_tokens=10**9), {"input": held(max_tokens=20, n=3)}, held())
        waiting = [asyncio.create_task(vast.status(COMPLETIONS, payload)) for payload in payloads]
        await vast.child.until(lambda: vast.scaler.latest("cur_load") == 3000 + 60 + 256)
        tgi = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
        assert await vast.status("/generate", tgi) == await vast.status("/generate_stream", tgi) == 429
        assert await vast.status(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1}) == 200

        for task in waiting:
            task.cancel()
        await vast.child.until(lambda: fake.inside == 0)
        assert await vast.status("/generate", tgi) == 200


async def test_more_than_a_hundred_streams_run_at_once_and_end_with_their_callers(fake):
    fake.gate = asyncio.Semaphore(120)
    env = {**QUICK, "ENGINE_URL": fake.url, "MAX_CONCURRENCY": 120, "VAST_MAX_QUEUE_TIME": 100_000}
    async with vast_worker(env) as vast:
        stalls = {"prompt": "Hi", "stream": True, "fake": {"fault": "stall", "at": 1}}
        responses = await asyncio.wait_for(
            asyncio.gather(*(vast.post(COMPLETIONS, stalls) for _ in range(120))), 60
        )
        assert fake.inside == 120
        for response in responses:
            assert response.content_type == "text/event-stream"
            assert b" w0" in await response.content.readline()
            response.close()
        await vast.child.until(lambda: fake.inside == 0, timeout=30)

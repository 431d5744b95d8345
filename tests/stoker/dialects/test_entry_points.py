"""The dialects through the queue, a local run and HTTP, with streams that merge, break and overflow."""

import asyncio
import json

import pytest

from tests.support.fake_engine import words
from tests.support.fake_queue import FakeQueue, events
from tests.support.net import until
from tests.support.serving import served
from tests.support.worker import HANDLER, queue_worker, run

TGI = {"route": "/generate_stream", "body": {"inputs": "Hi", "parameters": {"max_new_tokens": 50}}}
VLLM = {"route": "/generate", "body": {"prompt": "Hi", "max_tokens": 50, "stream": True}}
TOKENS = {"prompt": "Hi", "max_tokens": 50, "stream": True}
BREAKS = {"fake": {"fault": "drop"}}

# TGI's dialect passes no unknown field, so this handler steers the fake engine for it.
STEERING = """
from engine import LlamaCPPEngine
from stoker.entry import main
from utils import JobInput

async def handler(job):
    job_input = JobInput(job["input"])
    if job_input.openai_route:
        job_input.openai_input.update(job_input.params)
    async for output in LlamaCPPEngine().generate(job_input):
        yield output

main(handler)
"""


def tokens_in(outputs):
    return "".join(token for output in outputs for token in output["choices"][0]["tokens"])


@pytest.mark.parametrize("loop", ["stoker", "sdk"])
async def test_queue_streams_merge_into_posts_and_break_in_their_own_form(fake, tmp_path, loop):
    (tmp_path / "steering.py").write_text(STEERING)
    env = {
        "ENGINE_URL": fake.url,
        "OUTPUT_FORMAT": "tokens",
        "GENERATE_DELIMITER": "NUL",
        "WORKER_LOOP": loop,
    }
    async with queue_worker(env, command=[HANDLER[0], "steering.py"], queue=FakeQueue(rtt=0.05)) as worker:
        jobs = (TGI, VLLM, TOKENS)
        tgi, vllm, tokens = await asyncio.gather(*(worker.run(job) for job in jobs))
        assert max(len(job.posts) for job in (tgi, vllm, tokens)) < 25
        assert len(events(tgi.sse)) == 50 and events(tgi.sse)[-1]["generated_text"] == words(50)
        assert json.loads(vllm.sse.split("\0")[-2]) == {"text": ["Hi" + words(50)]}
        assert tokens_in(tokens.posts) == tokens_in(tokens.output) == words(50)
        assert tokens.output[-1]["usage"] == {"input": 5, "output": 50}

        tgi, vllm, tokens = await asyncio.gather(*(worker.run({**job, **BREAKS}) for job in jobs))
        assert {job.error["type"] for job in (tgi, vllm, tokens)} == {"incomplete_stream"}
        assert events(tgi.sse)[-1]["error_type"] == "incomplete_generation"
        *_, last_text, error, _ = vllm.sse.split("\0")
        assert (
            json.loads(last_text) == {"text": ["Hi" + words(3)]}
            and json.loads(error)["error"]["status"] == 502
        )
        assert tokens_in(tokens.posts) == words(3)


async def test_a_cumulative_stream_past_the_result_limit_completes(fake):
    prompt = "x" * 500_000
    async with queue_worker({"ENGINE_URL": fake.url}) as worker:
        job = await worker.run({**VLLM, "body": {**VLLM["body"], "prompt": prompt}, "max_batch_size": 1})
    assert len(job.posts) == 50 and sum(job.post_sizes) > 20_000_000
    assert json.loads(job.output[-1]) == {"text": [prompt + words(50)]}


async def test_a_local_run_names_the_route(fake):
    job = {"input": {"route": "/generate", "body": TGI["body"]}}
    result = await run([*HANDLER, "--test_input", json.dumps(job)], {"ENGINE_URL": fake.url})
    assert json.loads(result.stdout)["output"] == [{"generated_text": words(50)}]


@pytest.mark.parametrize(("setting", "delimiter"), [("", "\n"), ("nul", "\0")])
async def test_a_vllm_stream_over_http_ends_each_object_as_the_setting_says(fake, setting, delimiter):
    async with served(fake.url, GENERATE_DELIMITER=setting) as server:
        *texts, error, rest = (await server.call("/generate", {**VLLM["body"], **BREAKS})).said.split(
            delimiter
        )
    assert [json.loads(text) for text in texts] == [{"text": ["Hi" + words(count)]} for count in (1, 2, 3)]
    assert (json.loads(error)["error"]["type"], rest) == ("incomplete_stream", "")


async def test_a_tgi_stop_string_stops_the_engine_and_its_tokens_are_counted(fake):
    fake.gap = 0.01
    body = {"inputs": "Hi", "parameters": {"max_new_tokens": 10_000, "stop": ["1 w"]}}
    async with served(fake.url) as server:
        assert (await server.call("/generate", body)).said == {"generated_text": " w0 w1 w"}
        await until(lambda: fake.calls[0].cut)
        # The count is the engine's, which writes on until the hang-up reaches it.
        assert 3 <= (await server.metrics())["stoker_completion_tokens_total"] < 1000


async def test_extra_routes_gives_generate_back_to_the_engine(fake):
    async with served(fake.url, EXTRA_ROUTES="/generate") as server:
        await server.call("/generate", {"text": "Hi"})
    assert fake.other_calls[-1] == "/generate" and fake.calls == []

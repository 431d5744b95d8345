"""A pool on real llama.cpp: what is admitted, what must wait, and what stays cached."""

import asyncio
import os

import pytest
import pytest_asyncio

from engine import Engine
from engine.engines import Engines
from engine.scheduler import policy
from handler import handler
from stoker.jobs import Job
from tests.support import models, pictures
from tests.support.net import until
from tests.support.serving import served
from tests.support.worker import engine_process
from utils import JobInput
from utils.routes import COMPLETIONS
from utils.settings import DEMO_MODEL, Settings

pytestmark = [pytest.mark.real, pytest.mark.asyncio(loop_scope="module")]

POOL = 512


def job(words, max_tokens, **more):
    return {"prompt": words, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, **more}


async def answer(fields):
    return [output async for output in Engine().generate(JobInput(fields))][-1]


def settings(**env):
    return Settings.load({**os.environ, "MODEL_NAME": DEMO_MODEL, **env})


def has_overflowed(engines):
    return any("has been exceeded" in line for line in engines.main._process.output)


@pytest_asyncio.fixture(scope="class", loop_scope="module")
async def engines():
    async with Engines(settings(ENGINE_ARGS=f"-c {POOL} -np 8", EXTRA_ROUTES="/completion")) as engines:
        await engines.ready()
        yield engines
        assert not has_overflowed(engines) and not engines.main.restarts


class TestOnePool:
    async def test_choices_that_do_not_fit_together_take_turns(self, engines):
        reply = await answer(job("word " * 170, 4, n=3))
        assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 3

    async def test_a_short_job_passes_a_long_prompt_and_one_past_the_context_is_refused_at_once(
        self, engines
    ):
        scheduler = engines.link().scheduler
        older = asyncio.create_task(answer(job("Once", 400)))
        await until(lambda: scheduler.running)
        long = asyncio.create_task(answer(job("word " * 420, 60)))
        await until(lambda: scheduler.waiting)
        assert engines.intake.room(fetch_s=0) < 7  # only what the rest of the pool would hold
        assert (await answer(job("Hi", 2)))["usage"]["completion_tokens"] == 2
        assert (await answer(job("word " * 600, 1)))["type"] == "context_length_exceeded"
        assert not (older.done() or long.done())
        long.cancel()
        older.cancel()

    async def test_a_dropped_stream_is_recorded_with_the_engines_own_counts(self, engines):
        with Job({"input": job("One two three", 400, stream=True)}, engines) as dropped:
            outputs = dropped.outputs(handler)
            await anext(outputs)
            await outputs.aclose()
        record = dropped.record()
        assert (record.prompt_tokens, record.estimated) == (3, False) and record.completion_tokens >= 1

    async def test_a_conversation_keeps_its_history_while_older_prompts_are_dropped(self, engines):
        history = "Notes: " + "harbour lighthouse " * 30
        await answer(job(history, 1))
        for number in range(5):
            await answer(job(f"{number} " + "telescope " * 90, 1))
            history += " and"
            usage = (await answer(job(history, 1)))["usage"]
            assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] < 5

    @pytest.mark.slow
    async def test_answers_on_an_extra_route_that_do_not_fit_together_take_turns(self, engines):
        bodies = [{"prompt": word, "n_predict": 180, "ignore_eos": True} for word in "abc"]
        bodies[1]["stream"] = True
        replies = await asyncio.gather(*(answer({"route": "/completion", "body": body}) for body in bodies))
        replies[1] = replies[1].event.data
        assert [reply["tokens_predicted"] for reply in replies] == [180] * 3


@pytest.mark.slow
async def test_images_that_do_not_fit_together_take_turns(tmp_path):
    folder = pictures.vision_folder(tmp_path)
    asks = [pictures.asking(pictures.part(pictures.saved(pictures.drawing(seed)))) for seed in range(3)]
    async with Engines(settings(MODEL_NAME=str(folder), ENGINE_ARGS="-c 256 -np 3")) as engines:
        jobs = [{"messages": [turn], "max_tokens": 60, "ignore_eos": True} for turn in asks]
        replies = await asyncio.gather(*map(answer, jobs))
        assert sum(reply["usage"]["total_tokens"] for reply in replies) > 256 and not has_overflowed(engines)


async def test_a_short_job_waits_for_one_turn_of_another_adapter_and_no_longer(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "TURN_TOKENS", 8)
    adapters = f"tuned={models.lora_gguf(tmp_path)}"
    async with Engines(
        settings(LORA_ADAPTERS=adapters, MAX_CONCURRENCY="2", MAX_MODEL_LEN="1024")
    ) as engines:
        scheduler = engines.link().scheduler
        long = asyncio.create_task(answer(job("Once", 900, model="tuned")))
        await until(lambda: scheduler.running)
        assert (await answer(job("1, 2, 3,", 2)))["choices"][0]["text"] == " 4"
        await until(lambda: scheduler.running)
        assert scheduler.preemptions == 1 and not long.done()
        long.cancel()


async def test_a_default_server_at_engine_url_is_taken_for_a_pool():
    with engine_process(models.llama_server(), "-m", models.demo_gguf(), "-c", 256) as url:
        async with served(url) as server:
            assert (server.link.profile.pool, server.link.profile.slots) == (256, 4)
            replies = await asyncio.gather(
                *(server.call(COMPLETIONS, job(word * 140, 9)) for word in (" a", " b"))
            )
            assert [reply.said["usage"]["completion_tokens"] for reply in replies] == [9, 9]
            assert (await server.metrics())["stoker_model_pool_tokens main"] == 256

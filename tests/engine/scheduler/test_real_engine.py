"""The scheduler before real llama.cpp."""

import asyncio
import os

import pytest

from engine import Engine
from engine.engines import Engines
from tests.support import models
from tests.support.net import until
from tests.support.serving import served
from utils import JobInput
from utils.routes import COMPLETIONS, COUNT_TOKENS, TOKENIZE
from utils.settings import Settings

pytestmark = pytest.mark.real

LONG = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True}


async def test_tokens_are_counted_while_every_slot_is_busy(llama_url):
    async with served(llama_url) as server:
        scheduler = server.link.scheduler
        answers = [asyncio.create_task(server.call(COMPLETIONS, LONG)) for _ in range(3)]
        await until(lambda: (scheduler.running, scheduler.waiting) == (2, 1))
        tokenized = await server.call(TOKENIZE, {"prompt": "One two"})
        counted = await server.call(COUNT_TOKENS, {"messages": [{"role": "user", "content": "Hi"}]})
        assert len(tokenized.said["tokens"]) == 2 and counted.said["input_tokens"] > 1
        assert not any(answer.done() for answer in answers)
        for answer in answers:
            answer.cancel()


async def test_a_stream_that_nobody_reads_is_finished_and_frees_its_slot(llama_url):
    job = {**LONG, "max_tokens": 8, "stream": True, "stream_options": {"include_usage": True}}
    async with served(llama_url, MAX_CONCURRENCY=1) as server:
        unread = Engine().generate(JobInput(job))
        await anext(unread)
        assert (await server.call(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1})).status == 200
        *_, usage, done = [output async for output in unread]
    assert (usage.event.data["usage"]["completion_tokens"], done) == (8, "data: [DONE]")


async def test_a_list_in_slices_gets_the_vectors_of_its_texts_and_a_short_job_passes_it():
    texts = [f"Note {number}: {'the harbour was quiet ' * 2}" for number in range(48)]
    async with Engines(Settings.load({**os.environ, "MODEL_NAME": models.EMBEDDING_MODEL})) as engines:
        await engines.ready()
        engines.link().slicer.slice_chars = 200
        engine = Engine()
        whole = asyncio.create_task(engine.embed(texts))
        await until(lambda: engines.link().scheduler.answered)
        last_alone = await engine.embed(texts[-1])
        assert not whole.done()
        vectors = await whole
    assert len(vectors) == 48
    assert vectors[-1] == pytest.approx(last_alone, abs=2e-3) != vectors[-2]

"""Streams are read as fast as the engine writes them, whatever their readers do."""

import asyncio
import random
import tracemalloc

import pytest

from engine.calls.request import Request
from engine.scheduler import buffer as buffer_module
from engine.scheduler import reading
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Part
from stoker.jobs import Job
from tests.stoker.test_jobs import generate, running
from tests.support.fake_engine import words
from tests.support.fake_queue import text
from tests.support.net import until
from utils import deltas
from utils.errors import TooLarge
from utils.sse import Event


@pytest.fixture
def scheduler():
    scheduler = Scheduler()
    scheduler.resize(1)
    scheduler.open()
    return scheduler


def writing(values):
    async def work(run):
        for value in values:
            yield Event(None, value)

    return [Part(Request("/", {}), work)]


async def test_a_handler_that_reads_one_event_and_waits_is_charged_what_the_engine_wrote(fake):
    async def handler(job):
        outputs = generate(job["input"])
        yield await anext(outputs)
        await until(lambda: fake.calls[0].ended and not engines.link().scheduler.running)

    async with running(fake.url, 1) as engines:
        with Job({"input": {"prompt": "Hi", "max_tokens": 1000, "stream": True}}, engines) as job:
            assert len([output async for output in job.outputs(handler)]) == 1
    assert job.record().completion_tokens == 1000


async def test_a_reader_that_comes_back_late_gets_the_whole_answer(fake):
    async with running(fake.url, 1):
        late = generate({"prompt": "Hi", "max_tokens": 1000, "stream": True})
        first = await anext(late)
        (other,) = [reply async for reply in generate({"prompt": "Hi", "max_tokens": 1})]
        *rest, done = [output async for output in late]
    assert (text(first + "".join(rest)), done) == (words(1000), "data: [DONE]")
    assert other["choices"][0]["text"] == words(1)


async def test_an_unread_token_takes_under_fifty_bytes(scheduler):
    head = deltas.new_head("a-model", is_chat=True)
    chunks = ({**head, "choices": [{"index": 0, "delta": {"content": f" w{i}"}}]} for i in range(10_000))
    tracemalloc.start()
    try:
        async with scheduler.scheduled(writing(chunks)) as (sequence,):
            await sequence.done.wait()
            held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < 50 * 10_000


async def test_a_full_buffer_waits_for_its_reader_until_another_request_needs_the_slot(
    scheduler, monkeypatch
):
    monkeypatch.setattr(buffer_module, "MAX_BYTES", 50_000)
    monkeypatch.setattr(reading, "_READER_WAIT_S", 0.05)
    noise = [random.Random(seed).randbytes(1000) for seed in range(1000)]
    async with scheduler.scheduled(writing(noise)) as (slow,):
        await until(lambda: slow.buffer.is_full)
        await asyncio.wait([asyncio.ensure_future(slow.done.wait())], timeout=0.2)
        assert scheduler.running == 1
        assert [event.data async for event in slow.buffer] == noise

    async with (
        scheduler.scheduled(writing(noise)) as (unread,),
        scheduler.scheduled(writing("a")) as (other,),
    ):
        assert [event.data async for event in other.buffer] == ["a"]
        with pytest.raises(TooLarge, match="was not read"):
            async for _ in unread.buffer:
                pass

"""What follows when a sequence gives way, hangs up or leaves, on work that a test controls."""

import asyncio
import contextlib

import pytest

from engine.calls.continuing import Demand
from engine.calls.request import Request
from engine.scheduler import policy, pool
from engine.scheduler.run import CutShort, Run
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Part
from tests.engine.scheduler.test_simulation import PROMPT, Engine, steps
from utils import aio, deltas
from utils.errors import EngineUnavailable
from utils.sse import Event


def opened(slots, pool_tokens=None, **options):
    scheduler = Scheduler(**options)
    scheduler.resize(slots, pool_tokens)
    scheduler.open()
    return scheduler


def part(call, *, streams=True, **demand):
    request = Request("/v1/completions", {}, stream=streams)
    return Part(request, lambda run: run.follow(call), Demand(PROMPT, **demand), True, streams)


async def never():
    await asyncio.Event().wait()
    yield


async def test_an_answer_that_must_begin_again_is_not_starved_by_younger_streams():
    engine, younger_ended = Engine(), []

    async def busy_slots():
        return len(engine.held)

    scheduler = opened(8, 4096, busy_slots=busy_slots)

    async def stream_again_and_again():
        while True:
            async with scheduler.scheduled([part(lambda: engine.call(0, 1100))]) as (stream,):
                younger_ended.append(len([event async for event in stream.buffer]))

    async with scheduler.scheduled([part(lambda: engine.call(0, 2800), streams=False)]) as (old,):
        await aio.first_of(
            old.done.wait(),
            aio.until(lambda: len(younger_ended) > 20),
            *(stream_again_and_again() for _ in range(4)),
        )
        assert old.dropped and old.done.is_set() and old.generated == 2800


async def test_a_sequence_that_is_cut_short_makes_no_further_call_and_its_tokens_count_once():
    calls = []

    async def call():
        calls.append(1)
        for count in range(1, 100):
            yield Event(None, {"id": "a", "object": "chat.completion.chunk", "usage": deltas.usage(5, count)})

    run, endings = Run(), []
    for _ in range(2):
        async for event in run.follow(call):
            if "choices" in event.data:
                endings.append((event.data["choices"][0]["finish_reason"], event.data["usage"]))
            else:
                event.data["usage"]["completion_tokens"] += 100  # as a second pass adds its reasoning
                run.interrupt(CutShort())
    assert len(calls) == 1
    assert endings == [("length", deltas.usage(5, 1)), ("length", deltas.usage(5, 0))]


async def unknown():
    return None


async def broken():
    raise KeyError("is_processing")


@pytest.mark.parametrize("busy_slots", [unknown, broken])
async def test_a_hang_up_stops_counting_even_if_the_engine_never_confirms_it(busy_slots, monkeypatch):
    monkeypatch.setattr(pool, "_MOST_WAIT_S", 0.05)
    engine, scheduler = Engine(), opened(4, 400, busy_slots=busy_slots)

    async def hang_up_at(tokens):
        async with scheduler.scheduled([part(lambda: engine.call(0, 390))]) as (sequence,):
            while sequence.generated < tokens:
                await steps(1)

    await hang_up_at(300)
    assert scheduler.pool.now.leaving > 300
    await aio.within(20, aio.until(lambda: not scheduler.pool.now.leaving))
    await hang_up_at(300)
    await aio.within(20, hang_up_at(1))


async def test_when_a_waiting_sequence_leaves_those_behind_it_start(monkeypatch):
    monkeypatch.setattr(policy, "TURN_WAVES", 0)  # so that none joins the first adapter's turn
    scheduler = opened(4)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(scheduler.scheduled([part(never, adapter="a")]))
        async with scheduler.scheduled([part(never, adapter="b")]):
            await stack.enter_async_context(scheduler.scheduled([part(never, adapter="a")]))
            assert scheduler.running == 1
        await steps(2)
        assert (scheduler.running, scheduler.waiting) == (2, 0)


async def test_a_cancellation_that_arrives_as_a_loss_does_not_bring_the_sequence_back():
    async def hides_cancellation():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise EngineUnavailable("The engine is gone.") from None
        yield

    scheduler = opened(1)
    scheduler.recovers = True
    async with scheduler.scheduled([part(hides_cancellation)]) as (sequence,):
        await steps(3)
        scheduler.hold()
        await aio.within(5, sequence.request.scope.open_calls[sequence]())
    assert (scheduler.running, scheduler.waiting) == (0, 0)

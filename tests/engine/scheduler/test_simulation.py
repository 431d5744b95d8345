"""The scheduler, in a seeded simulation with crashes, hang-ups and a pool that fills."""

import asyncio
import contextlib
import random

import pytest

from engine.calls.continuing import Demand
from engine.calls.request import Request
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Part
from utils import deltas
from utils.errors import EngineUnavailable
from utils.sse import Event

PROMPT = 10


async def steps(count):
    for _ in range(count):
        await asyncio.sleep(0)


class Engine:
    """Token i of every answer is the number i."""

    def __init__(self):
        self.held = {}  # tokens, by open call
        self.most_calls = self.most_held = 0

    async def call(self, start, length):
        key = object()
        try:
            for token in range(start, length):
                self.held[key] = PROMPT + token + 1
                self.most_calls = max(self.most_calls, len(self.held))
                self.most_held = max(self.most_held, sum(self.held.values()))
                await steps(1)
                yield Event(None, {"token": token, "usage": deltas.usage(PROMPT, token + 1)})
        finally:
            self.held.pop(key, None)


class Counting:
    is_possible = True

    def __init__(self, engine, length):
        self.engine, self.length, self.seen = engine, length, 0

    def see(self, event):
        self.seen += 1

    def rest(self):
        return self.engine.call(self.seen, self.length)


@pytest.mark.parametrize("pool", [None, 400])
@pytest.mark.parametrize("seed", range(12))
async def test_each_answer_is_exact_or_an_error_and_no_slot_leaks(seed, pool):
    rng = random.Random(seed)
    engine, outcomes = Engine(), []

    async def busy_slots():
        return len(engine.held)

    scheduler = Scheduler(busy_slots=busy_slots)
    scheduler.recovers = True
    scheduler.resize(rng.randint(3, 5), pool)
    scheduler.open()

    async def caller(length, streams, continues, arrives, reads_every):
        async def work(run):
            continuation = Counting(engine, length) if continues else None
            async with contextlib.aclosing(
                run.follow(lambda: engine.call(0, length), continuation)
            ) as events:
                held = []
                async for event in events:
                    run.usage = event.data["usage"]
                    if streams:
                        yield event
                    else:
                        held.append(event.data["token"])
            if not streams:
                yield Event(None, {"whole": held})

        await steps(arrives)
        request, read, is_cut = Request("/", {}), [], False
        part = Part(request, work, Demand(PROMPT, None, continues), caller_streams=streams)
        try:
            async with scheduler.scheduled([part]) as (sequence,):
                async for event in sequence.buffer:
                    is_cut = "choices" in event.data
                    read += [] if is_cut else event.data.get("whole") or [event.data["token"]]
                    await steps(reads_every)
        except EngineUnavailable:
            assert read == list(range(len(read)))
            assert (read and not continues) or sequence.unexplained_reruns > 2
            outcomes.append("failed")
        else:
            assert not is_cut or (pool and streams and not continues)
            assert read == list(range(len(read) if is_cut else length))
            assert request.scope.completion_tokens == len(read)
            outcomes.append("went on" if sequence.reruns and continues else "answered")
        assert not request.scope.open_calls

    def chance():
        return rng.random() < 0.5

    callers = [
        asyncio.create_task(
            caller(rng.choice([1, 20, 300]), chance(), chance(), rng.randrange(400), 3 * chance())
        )
        for _ in range(40)
    ]
    for _ in range(12):
        await steps(rng.randrange(150))
        rng.choice(callers).cancel()
        if chance():
            scheduler.engine_lost(EngineUnavailable("The engine crashed."))
            await steps(5)
            assert not engine.held
            scheduler.open()
    for task in callers:
        with contextlib.suppress(asyncio.CancelledError):
            await task
    assert (scheduler.running, scheduler.waiting, engine.held) == (0, 0, {})
    assert len(outcomes) >= 28 and "answered" in outcomes
    if pool:
        assert engine.most_calls <= scheduler.slots and engine.most_held <= pool and scheduler.preemptions
    else:
        assert engine.most_calls == scheduler.slots and not scheduler.preemptions

"""Seeded simulations: of the policy alone, and of the scheduler that carries it out."""

import asyncio
import contextlib
import random
from dataclasses import dataclass

import pytest

from engine.calls.request import Request
from engine.scheduler import policy
from engine.scheduler.policy import Capacity, Priority
from engine.scheduler.scheduler import Scheduler
from utils.errors import EngineUnavailable
from utils.sse import Event


@dataclass(eq=False)
class Entry:
    priority: Priority
    number: int
    needs_slot: bool
    steps_left: int
    arrived: int


@pytest.mark.parametrize("seed", range(25))
def test_the_policy_stays_within_capacity_idles_no_slot_and_starves_nobody(seed):
    rng = random.Random(seed)
    slots = rng.randint(1, 6)
    waiting, running, started, arrivals = [], [], [], 0
    for step in range(3000):
        if step < 300:
            for _ in range(rng.choice([0, 0, 1, 3])):
                kind = rng.choice([Priority.NEW] * 5 + [Priority.NO_SLOT])
                waiting.append(Entry(kind, arrivals, kind is Priority.NEW, rng.randint(1, 6), step))
                arrivals += 1
        is_held = step < 300 and step % 50 < 3
        if is_held and step % 50 == 0:  # a crash, and two trials
            for entry in running:
                entry.priority = min(entry.priority, Priority.RESUMED)
            waiting += [*running, *(Entry(Priority.TRIAL, -step - i, True, 1, step) for i in (1, 2))]
            running = []
        capacity = policy.ONE_TRIAL if is_held else Capacity(slots)
        waiting.sort(key=policy.order)
        before = list(waiting), list(running)

        starting = policy.to_start(waiting, running, capacity)

        assert (waiting, running) == before
        running += starting
        waiting = [entry for entry in waiting if entry not in starting]
        in_use = sum(entry.needs_slot for entry in running)
        assert in_use <= capacity.slots
        if is_held:
            assert [entry.priority for entry in running] in ([], [Priority.TRIAL])
        else:
            assert all(entry.needs_slot for entry in waiting)
            assert in_use == slots or not waiting
        started += [entry.number for entry in starting if entry.priority is Priority.NEW]
        for entry in running:
            entry.steps_left -= 1
        running = [entry for entry in running if entry.steps_left]
    assert not waiting and not running
    assert len(started) > 100 and started == sorted(started)


@pytest.mark.parametrize("seed", range(25))
async def test_through_crashes_and_hang_ups_each_answer_is_exact_or_an_error_and_no_slot_leaks(seed):
    rng = random.Random(seed)
    scheduler = Scheduler()
    scheduler.recovers = True
    scheduler.resize(rng.randint(1, 4))
    scheduler.open()
    in_engine, most_in_engine, outcomes = set(), 0, []

    async def steps(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def caller(length, streams, arrives, reads_every):
        async def tokens():
            for token in range(length):
                await steps(token % 2)
                yield Event(None, token)

        async def work(run):
            nonlocal most_in_engine
            in_engine.add(run)
            most_in_engine = max(most_in_engine, len(in_engine))
            try:
                held = []
                async for event in run.follow(tokens()):
                    if streams:
                        yield event
                    else:
                        held.append(event)
                for event in held:
                    yield event
            finally:
                in_engine.remove(run)

        await steps(arrives)
        request, read = Request("/", {}), []
        try:
            async with scheduler.scheduled([(request, work)]) as (sequence,):
                async for event in sequence.buffer:
                    read.append(event.data)
                    await steps(reads_every)
        except EngineUnavailable:
            assert read == list(range(len(read))) and (read or sequence.unexplained_reruns > 2)
            outcomes.append("failed")
        else:
            assert read == list(range(length)) and request.scope.completion_tokens == length
            outcomes.append("run again" if sequence.reruns else "answered")
        assert not request.scope.open_calls

    callers = [
        asyncio.create_task(
            caller(rng.choice([1, 20, 150]), rng.random() < 0.5, rng.randrange(400), rng.choice([0, 3]))
        )
        for _ in range(60)
    ]
    for _ in range(12):
        await steps(rng.randrange(60))
        rng.choice(callers).cancel()
        if rng.random() < 0.6:
            scheduler.engine_lost(EngineUnavailable("The engine crashed."))
            await steps(5)
            assert not in_engine
            scheduler.open()
    for task in callers:
        with contextlib.suppress(asyncio.CancelledError):
            await task
    assert most_in_engine == scheduler.slots
    assert (scheduler.running, scheduler.waiting, in_engine) == (0, 0, set())
    assert len(outcomes) >= 48 and "answered" in outcomes

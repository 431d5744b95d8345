"""The loads and their goals. Playing one gives the seconds that its callers waited."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from benchmarks.card.base import Card, Failed, Seed, Shape, Turn
from benchmarks.card.servers import Server
from utils import aio

_TURNS = 4
_POSTS_BEFORE_CRASH = 3


@dataclass(frozen=True)
class Caller:
    card: Card
    server: Server
    shape: Shape

    def turn(self, role: str, seed: Seed, tokens: int) -> Turn:
        return {"role": role, "content": self.card.text(seed, tokens)}

    async def answer(self, turns: Sequence[Turn], seed: Seed) -> Turn:
        text = await self.card.answer(self.server.post, turns, self.shape, seed)
        return {"role": "assistant", "content": text}

    async def warm_up(self) -> None:
        """On the simulated card, a prompt of this length has a short answer."""
        await self.answer([self.turn("user", "warm-up", 2 * self.shape.period - 40)], "warm-up")


Play = Callable[[Caller], Awaitable[float]]


@dataclass(frozen=True)
class Load:
    description: str
    play: Play
    goal: float | None  # speed over the default server; None if the worker runs alone, and need only answer
    shape: Shape = field(default_factory=Shape)


def _sizes(count: int, least: int, most: int) -> list[int]:
    return [random.Random(seed).randint(least, most) for seed in range(count)]


def _rows(count: int) -> list[int]:
    return _sizes(count, 100, 356)


def _at_once(sizes: Sequence[int]) -> Play:
    async def play(caller: Caller) -> float:
        prompts = [caller.turn("user", seed, size) for seed, size in enumerate(sizes)]
        began = time.perf_counter()
        await aio.all_of([caller.answer([prompt], seed) for seed, prompt in enumerate(prompts)])
        return time.perf_counter() - began

    return play


def _conversations(users: int, *, system_tokens: int, turn_tokens: int, pause_s: float) -> Play:
    """The users' waits are added up, and their pauses between turns are left out."""

    async def converse(caller: Caller, user: int) -> float:
        chance = random.Random(user)
        history = [caller.turn("system", user, system_tokens)]
        waited_s = 0.0
        for number in range(_TURNS):
            await asyncio.sleep(chance.uniform(0, 2 * pause_s))
            seed = f"{user}.{number}"
            history.append(caller.turn("user", seed, chance.randint(turn_tokens // 2, turn_tokens)))
            began = time.perf_counter()
            history.append(await caller.answer(history, seed))
            waited_s += time.perf_counter() - began
        return waited_s

    async def play(caller: Caller) -> float:
        return sum(await aio.all_of([converse(caller, user) for user in range(users)]))

    return play


async def _crash(caller: Caller) -> float:
    worker = caller.server.worker
    sizes = [40, 60]

    def streams_under_way() -> int:
        jobs = worker.queue.jobs.values()
        return sum(len(job.posts) >= _POSTS_BEFORE_CRASH and not job.results for job in jobs)

    answers = asyncio.ensure_future(_at_once(sizes)(caller))
    await aio.until(lambda: answers.done() or streams_under_way() == len(sizes), 0.01)
    if answers.done():
        answers.result()  # raises, if a job has failed
        raise Failed("An answer was too short to kill the engine under it.")
    (engine,) = [process for process in worker.descendants() if "--port" in process.cmdline()]
    engine.kill()
    return await answers


LOADS = {
    "chat": Load(
        "a card that is half busy", _conversations(8, system_tokens=300, turn_tokens=200, pause_s=2), 1.1
    ),
    "agents": Load(
        "ten long histories", _conversations(10, system_tokens=8000, turn_tokens=600, pause_s=1), 1.7
    ),
    "backlog": Load("128 short rows", _at_once(_rows(128)), 2.3),
    "mixed": Load(
        "one document of 40,000 tokens among short jobs", _at_once([*_rows(24), 40000, *_rows(48)]), 1.35
    ),
    "crowd": Load("prompts that do not fit together", _at_once(_sizes(20, 7000, 8000)), 0.95),
    "thinkers": Load(
        "answers that outgrow the card", _at_once(_sizes(48, 50, 300)), 2, Shape(pool=16384, period=800)
    ),
    "crash": Load("the engine is killed under two streams", _crash, None),
}

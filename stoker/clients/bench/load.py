"""Sending requests in a pattern, and keeping what happened to each."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from stoker.clients.client import Client
from stoker.clients.errors import RequestFailed
from stoker.clients.options import MAX_CONCURRENCY
from stoker.clients.reply import Reply
from stoker.clients.running import for_each, task_group
from stoker.clients.transport import Body, built_at

_TICK_S = 0.02


@dataclass
class Sample:
    """Times are `time.perf_counter()` readings. Everything is timed from `due`."""

    due: float
    sent: float
    ended: float = 0.0
    reply: Reply = field(default_factory=Reply)
    failure: RequestFailed | None = None


@dataclass
class Measured:
    samples: list[Sample] = field(default_factory=list)
    most_in_flight: int = 0
    cpu_share: float = 0.0  # of one core, used by the thread that sends and reads
    loop_lags_s: list[float] = field(default_factory=list)
    """How late a timer fired, which is also how late an event may have been noticed."""


async def timed_request(client: Client, body: Body, due: float | None = None) -> Sample:
    """One attempt and no retry, because a retry would pass a failure off as slowness."""
    now = time.perf_counter()
    sample = Sample(due=now if due is None else min(due, now), sent=now)
    try:
        await client.send(body, sample.reply)
    except RequestFailed as failure:
        sample.failure = failure
    sample.ended = time.perf_counter()
    sample.sent = max(now, built_at.get())
    if due is None:
        sample.due = sample.sent
    return sample


def arrivals(rate: float, seed: int) -> Iterator[float]:
    """Seconds from the start at which the requests of a Poisson process are due."""
    rng = random.Random(seed)
    return itertools.accumulate((rng.expovariate(rate) for _ in itertools.count()), initial=0.0)


class Load:
    """One level of a benchmark."""

    def __init__(self, client: Client, bodies: Iterator[Body], advance: Callable[[], None]) -> None:
        self._client = client
        self._bodies = bodies
        self._advance = advance
        self._measured = Measured()
        self._in_flight = 0

    async def run(self, concurrency: int | None, rate: float | None, seed: int) -> Measured:
        began = time.perf_counter()
        cpu_began = time.thread_time()
        async with task_group() as watchers:
            watchers.append(asyncio.create_task(self._watch_the_loop()))
            if rate:
                await self._poisson(rate, seed)
            else:
                await for_each(self._bodies, concurrency or 1, self._send)
        self._measured.cpu_share = (time.thread_time() - cpu_began) / (time.perf_counter() - began)
        self._measured.samples.sort(key=lambda sample: sample.due)
        return self._measured

    async def _poisson(self, rate: float, seed: int) -> None:
        room = asyncio.Semaphore(MAX_CONCURRENCY)
        began = time.perf_counter()
        async with task_group() as tasks:
            for body, offset_s in zip(self._bodies, arrivals(rate, seed), strict=False):
                await asyncio.sleep(max(0, began + offset_s - time.perf_counter()))
                await room.acquire()
                tasks.append(asyncio.create_task(self._send(body, began + offset_s)))
                tasks[-1].add_done_callback(lambda _: room.release())
            await asyncio.gather(*tasks)

    async def _send(self, body: Body, due: float | None = None) -> None:
        self._in_flight += 1
        self._measured.most_in_flight = max(self._measured.most_in_flight, self._in_flight)
        self._measured.samples.append(await timed_request(self._client, body, due))
        self._in_flight -= 1
        self._advance()

    async def _watch_the_loop(self) -> None:
        while True:
            expected = time.perf_counter() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self._measured.loop_lags_s.append(max(0, time.perf_counter() - expected))

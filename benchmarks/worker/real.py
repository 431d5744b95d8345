"""Throughput on a real llama-server: the same jobs, directly and through each worker."""

import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.worker import rig
from benchmarks.worker.rig import Worker
from tests.support.worker import llama_cpp

SLOTS = 4
RTT_S = 0.03
ROUNDS = 3


@dataclass(frozen=True)
class Case:
    jobs: int
    tokens: tuple[int, int]
    stream: bool

    @property
    def name(self) -> str:
        return (
            f"llama.cpp, {self.tokens[0]}-{self.tokens[1]} tokens, {'streamed' if self.stream else 'plain'}"
        )

    def bodies(self) -> list[rig.Body]:
        """Every run does the same work: the lengths are fixed, and the warm-up has cached the template."""
        rng = random.Random(2)
        fixed = {"ignore_eos": True, "temperature": 0}
        lengths = [rng.randint(*self.tokens) for _ in range(self.jobs)]
        return [rig.chat(n, self.stream, f"Tell story {i}.", "smol", **fixed) for i, n in enumerate(lengths)]


CASES = (Case(32, (8, 24), stream=False), Case(32, (8, 24), stream=True), Case(8, (48, 128), stream=True))


async def tokens_per_s(workers: Sequence[Worker], case: Case) -> dict[str, list[float]]:
    """Each caller's rate in each round. They take turns, so that a drift in the machine's speed hits all."""
    bodies = case.bodies()
    tokens = sum(body["max_tokens"] for body in bodies)
    rates: dict[str, list[float]] = {name: [] for name in (rig.DIRECT, *(worker.name for worker in workers))}
    with llama_cpp("-t", "1", "--cache-ram", "0", slots=SLOTS, context=256) as url:
        await rig.call_directly(url, bodies[:SLOTS], SLOTS)  # warm-up
        for _ in range(ROUNDS):
            began = time.perf_counter()
            await rig.call_directly(url, bodies, SLOTS)
            rates[rig.DIRECT].append(tokens / (time.perf_counter() - began))
            for worker in workers:
                rates[worker.name].append(tokens / await _seconds(worker, url, bodies))
    return rates


async def _seconds(worker: Worker, url: str, bodies: Sequence[rig.Body]) -> float:
    """From submitting the jobs to the queue's holding the last result."""
    async with rig.running(worker, url, SLOTS, RTT_S) as child:
        began = time.perf_counter()
        jobs = [child.queue.put(rig.job_input(body)) for body in bodies]
        await asyncio.wait_for(asyncio.gather(*(job.done.wait() for job in jobs)), 600)
        assert all(job.output for job in jobs)
        return float(max(job.ended for job in jobs) - began)


def share_of_direct(rates: dict[str, list[float]], name: str) -> float:
    return statistics.median(own / limit for own, limit in zip(rates[name], rates[rig.DIRECT], strict=True))

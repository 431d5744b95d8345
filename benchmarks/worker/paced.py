"""Throughput, latency, CPU and memory against the paced engine, whose own cost is known."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass

import psutil

from benchmarks.worker import rig
from benchmarks.worker.rig import Worker
from tests.support.fake_engine import words
from tests.support.fake_queue import text
from tests.support.worker import paced_engine
from utils import aio


@dataclass(frozen=True)
class Case:
    slots: int = 8
    stream: bool = True
    rtt_ms: int = 30
    long: bool = False

    @property
    def name(self) -> str:
        kind = f"{'long' if self.long else 'short'}, {'streamed' if self.stream else 'plain'}"
        return f"{self.slots} slot{'s' * (self.slots > 1)}, {kind}, {self.rtt_ms} ms"

    @property
    def gap_s(self) -> float:
        """100 tokens a second for each stream, and 3,200 in all at most: the rig needs CPU of its own."""
        return max(0.01, self.slots / 3200)

    @property
    def window_s(self) -> float:
        return 16 if self.long else 6

    def bodies(self) -> list[rig.Body]:
        """A backlog that outlasts the window, of jobs of 0.2 to 1 s, or of 3 to 8 s."""
        rng = random.Random(1)
        (low_s, high_s) = (3, 8) if self.long else (0.2, 1)
        count = int(self.slots * (3 + 1.5 * self.window_s / ((low_s + high_s) / 2)))
        lengths = (round((rng.uniform(low_s, high_s) - rig.TTFT_S) / self.gap_s) for _ in range(count))
        return [rig.chat(tokens, self.stream) for tokens in lengths]


CASES = (
    *(Case(slots) for slots in (1, 8, 64, 256)),
    *(Case(slots, stream=False) for slots in (1, 8, 64, 256)),
    *(Case(slots, rtt_ms=rtt_ms) for rtt_ms in (5, 100) for slots in (8, 64)),
    Case(8, long=True),
    Case(64, long=True, stream=False),
)


async def _busy_slots(url: str, case: Case) -> tuple[float, float]:
    """The share of slot time in use during the window, and the tokens made in it."""
    await asyncio.sleep(case.window_s + 0.5)
    calls = [(began, ended) for _, began, ended in await rig.get_json(f"{url}/calls") if began]
    first = min(began for began, _ in calls)
    last = min(first + case.window_s, time.perf_counter())
    used_s = sum(max(0, min(ended or last, last) - began) for began, ended in calls)
    return used_s / ((last - first) * case.slots), used_s / case.gap_s


async def direct(case: Case) -> dict[str, float]:
    with paced_engine(case.slots, rig.TTFT_S, case.gap_s) as url:
        calls = asyncio.create_task(rig.call_directly(url, case.bodies(), case.slots))
        busy, _ = await _busy_slots(url, case)
        await aio.cancel(calls)
    return {"busy": busy}


async def through(worker: Worker, case: Case) -> dict[str, float]:
    async with rig.on_paced_engine(worker, case.slots, case.gap_s, case.rtt_ms / 1000) as (url, child):
        process = psutil.Process(child.pid)
        cpu_s = sum(process.cpu_times()[:2])
        jobs = [child.queue.put(rig.job_input(body)) for body in case.bodies()]
        busy, tokens = await _busy_slots(url, case)
        cpu_s = sum(process.cpu_times()[:2]) - cpu_s
        rss_mb = process.memory_info().rss / 1e6
    done = [job for job in jobs if job.results]
    assert done, f"{worker.name} finished no job"
    for job in done:
        said = text(job.sse) if case.stream else job.output[0]["choices"][0]["message"]["content"]
        assert said == words(job.input["openai_input"]["max_tokens"]), f"{worker.name} garbled {job.id}"
    return {"busy": busy, "cpu_us_per_token": cpu_s / tokens * 1e6, "rss_mb": rss_mb}


async def latency(worker: Worker) -> dict[str, float]:
    """An idle worker's delay from receiving a job to calling the engine, and the time of one whole stream."""
    rtt_s = 0.03
    rng = random.Random(0)
    jobs = []
    async with rig.on_paced_engine(worker, 8, 0.01, rtt_s) as (url, child):
        for _ in range(16):
            await asyncio.sleep(rng.uniform(0.1, 0.2))
            jobs.append(await child.run(rig.job_input(rig.chat(1, stream=False))))
        stream = await child.run(rig.job_input(rig.chat(256, stream=True)))
        *calls, (_, began, ended) = await rig.get_json(f"{url}/calls")
    waits_ms = [(call[0] - job.taken - rtt_s / 2) * 1e3 for call, job in zip(calls, jobs, strict=True)]
    return {
        "first_pickup_ms": waits_ms[0],
        "pickup_ms": statistics.median(waits_ms[1:]),
        "stream_x": (stream.ended - stream.taken) / (ended - began + rtt_s),
    }

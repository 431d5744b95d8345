"""What swapping models and adapters costs, on real llama.cpp behind a queue worker. Exits 1 under a goal.

    python -m benchmarks.loading [--before CHECKOUT]

Each case gives one worker the same jobs in two orders, in turns, so that a drift in speed falls on both.
The two models are the demo model twice, on a stated card that holds only one. With `--before`, a worker
with one model is also compared with that of another checkout.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tests.support.fake_queue import FakeQueue
from tests.support.peft import peft_folder
from tests.support.worker import ROOT, queue_worker
from utils.settings import DEMO_MODEL

ROUNDS = 3
START_ROUNDS = 7
ROUND_TRIP_S = 0.03
MOST_SWAPS = 4
MOST_SWAPPING_TIME = 1.25
LEAST_ADAPTER_SPEED = 0.8
NOISE = 1.05
COMMON = {
    "MODEL_NAME": DEMO_MODEL,
    "SERVED_MODEL_NAME": "first",
    "MAX_CONCURRENCY": 4,
    "MAX_MODEL_LEN": 512,
    "LLAMA_ARG_THREADS": 1,
    "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
    "RUNPOD_SKIP_GPU_CHECK": "true",
}

Job = dict[str, Any]


def jobs_for(names: Sequence[str]) -> list[Job]:
    lengths = random.Random(0)
    return [
        {"model": name, "prompt": f"{number}, {number + 1},", "max_tokens": lengths.randint(8, 24)}
        | {"ignore_eos": True}
        for number, name in enumerate(names)
    ]


def by_model(jobs: list[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: job["model"])


async def seconds(worker: Any, inputs: list[Job]) -> float:
    began = time.perf_counter()
    jobs = [worker.queue.put(one) for one in inputs]
    await asyncio.wait_for(asyncio.gather(*(job.done.wait() for job in jobs)), 900)
    taken_s = time.perf_counter() - began
    for job, asked in zip(jobs, inputs, strict=True):
        (reply,) = job.output
        assert (reply["model"], reply["usage"]["completion_tokens"]) == (asked["model"], asked["max_tokens"])
    return taken_s


def report(case: str, ratios: Sequence[float], more: str = "") -> float:
    median = statistics.median(ratios)
    print(f"| {case} | {median:.2f} | {min(ratios):.2f} to {max(ratios):.2f} | {more} |", flush=True)
    return median


async def two_models() -> bool:
    jobs = jobs_for(["first", "second"] * 30)
    env = {**COMMON, "EXTRA_MODELS": f"second={DEMO_MODEL}", "GPU_MEMORY_GB": 1.5}
    ratios = []
    swaps = []
    async with queue_worker(env, queue=FakeQueue(ROUND_TRIP_S)) as worker:
        assert "these are swapped" in worker.log()
        for _ in range(ROUNDS):
            await seconds(worker, jobs[:1])  # each order finds the first model loaded
            grouped_s = await seconds(worker, jobs[0::2]) + await seconds(worker, jobs[1::2])
            await seconds(worker, jobs[:1])
            swaps_before = worker.log().count("Swapping")
            ratios.append(await seconds(worker, jobs) / grouped_s)
            swaps.append(worker.log().count("Swapping") - swaps_before)
    case = "60 jobs that alternate between two models: time, over one group after the other"
    return report(case, ratios, f"swaps: {swaps}") <= MOST_SWAPPING_TIME and max(swaps) <= MOST_SWAPS


async def eight_adapters() -> bool:
    names = [f"adapter-{number}" for number in range(8)]
    jobs = jobs_for(names * 8)
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(names):
            peft_folder(Path(folder, name), seed, spread=0.02)
        async with queue_worker({**COMMON, "LORA_SOURCES": folder}, queue=FakeQueue(ROUND_TRIP_S)) as worker:
            cold_s = await seconds(worker, jobs)
            loads = worker.log().count("Loaded on demand")
            for _ in range(ROUNDS):
                sorted_s = await seconds(worker, by_model(jobs))
                ratios.append(sorted_s / await seconds(worker, jobs))
    cold = f"{sorted_s / cold_s:.2f} with none loaded, in {loads} restarts"
    return report("64 jobs spread over 8 adapters: speed, over sorted", ratios, cold) >= LEAST_ADAPTER_SPEED


async def one_model(before: Path) -> bool:
    async def start_and_run(checkout: Path) -> tuple[float, float]:
        began = time.perf_counter()
        command = [sys.executable, str(checkout / "handler.py")]
        env = {**COMMON, "PYTHONPATH": checkout}
        async with queue_worker(env, command=command, queue=FakeQueue(ROUND_TRIP_S)) as worker:
            return time.perf_counter() - began, await seconds(worker, jobs_for(["first"] * 12))

    starts = []
    runs = []
    for _ in range(START_ROUNDS):
        old_start_s, old_run_s = await start_and_run(before)
        start_s, run_s = await start_and_run(ROOT)
        starts.append(start_s / old_start_s)
        runs.append(run_s / old_run_s)
    start = report("One model: time to start, over the other checkout's", starts)
    return max(start, report("One model: time for 12 jobs, likewise", runs)) <= NOISE


async def main(before: Path | None) -> bool:
    print("| Case | Median | Range | |\n|---|---|---|---|")
    met = [await two_models(), await eight_adapters()]
    if before:
        met.append(await one_model(before.absolute()))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", type=Path, metavar="CHECKOUT")
    sys.exit(not asyncio.run(main(parser.parse_args().before)))

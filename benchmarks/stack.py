"""What each of three models keeps of its throughput when the other two are loaded. Exits 1 under the goal.

    python -m benchmarks.stack

Real llama.cpp with one thread, behind a queue worker. Two workers run throughout, one with the model alone
and one with all three, and they take turns at the same backlog, so that a drift in speed falls on both.
"""

import asyncio
import statistics
import sys
import time
from typing import Any

from tests.support import models
from tests.support.fake_queue import FakeQueue
from tests.support.worker import queue_worker
from utils.settings import DEMO_MODEL

ROUNDS = 20
ROUND_TRIP_S = 0.03
GOAL = 0.95
STACK = {
    "MODEL_NAME": DEMO_MODEL,
    "EMBEDDING_MODEL": models.EMBEDDING_MODEL,
    "RERANK_MODEL": models.RERANK_MODEL,
}
COMMON = {"LLAMA_ARG_THREADS": 1, "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true", "RUNPOD_SKIP_GPU_CHECK": "true"}
PASSAGE = "The river runs past the old mill and under the stone bridge on its way to the sea. " * 3
# A setting -> the job, and how many make a backlog of a few seconds.
WORK: dict[str, tuple[dict[str, Any], int]] = {
    "MODEL_NAME": ({"prompt": "1, 2,", "max_tokens": 16, "ignore_eos": True}, 8),
    "EMBEDDING_MODEL": ({"route": "/v1/embeddings", "body": {"input": [PASSAGE] * 2}}, 24),
    "RERANK_MODEL": (
        {"route": "/v2/rerank", "body": {"query": "Which mill?", "documents": [PASSAGE] * 2}},
        24,
    ),
}


async def jobs_per_s(worker: Any, job_input: dict[str, Any], count: int) -> float:
    began = time.perf_counter()
    jobs = [worker.queue.put(job_input) for _ in range(count)]
    await asyncio.wait_for(asyncio.gather(*(job.done.wait() for job in jobs)), 300)
    assert all(job.output for job in jobs)
    return count / (time.perf_counter() - began)


async def main() -> bool:
    print("| Model | Alone, jobs/s | Share kept beside the others | Range |\n|---|---|---|---|")
    shares = []
    async with queue_worker({**COMMON, **STACK}, queue=FakeQueue(ROUND_TRIP_S)) as shared:
        for setting, work in WORK.items():
            env = {**COMMON, "MODEL_NAME": STACK[setting]}
            async with queue_worker(env, queue=FakeQueue(ROUND_TRIP_S)) as alone:
                pairs = []
                for turn in range(ROUNDS + 1):
                    order = (alone, shared) if turn % 2 else (shared, alone)
                    rates = {id(worker): await jobs_per_s(worker, *work) for worker in order}
                    pairs.append((rates[id(alone)], rates[id(shared)]))
            ratios = [beside / own for own, beside in pairs[1:]]  # the first round warms up
            shares.append(statistics.median(ratios))
            rate = statistics.median(own for own, _ in pairs[1:])
            print(
                f"| `{setting}` | {rate:.1f} | {shares[-1]:.3f} | {min(ratios):.2f} to {max(ratios):.2f} |",
                flush=True,
            )
    return min(shares) >= GOAL


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))

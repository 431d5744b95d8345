"""The second part of `make soak`: a queue worker on real llama.cpp, among jobs that kill and hang it."""

import argparse
import asyncio
import collections
import random
import sys
import time

from tests.support.fake_queue import text
from tests.support.models import pinned_command
from tests.support.net import until
from tests.support.schemas import HANGS, KILLS
from tests.support.worker import queue_worker
from tests.system.soak.chaos_queue import ChaosQueue
from utils.settings import DEMO_MODEL

WORKER_ENV = {"MODEL_NAME": DEMO_MODEL, "MAX_MODEL_LEN": 512, "MAX_CONCURRENCY": 4, "STALL_TIMEOUT": 5}
COUNTED = " 5, 6, 7, 8, 9,"  # each character is a token
_HARMS = {"killer": KILLS, "hang": HANGS, "cancel": {"max_tokens": 400, "ignore_eos": True}}


class CancellingQueue(ChaosQueue):
    def handed_over(self, job):
        if job.input.get("body", {}).get("ignore_eos"):
            asyncio.get_running_loop().call_later(self.rng.uniform(0, 0.5), self.cancel, job)


def make(rng, count):
    """Jobs with their kinds. Each harmful one has a seed of its own, so none is refused from memory."""
    kinds = [list(_HARMS)[place % len(_HARMS)] for place in range(count // 20)]
    kinds += ["innocent"] * (count - len(kinds))
    rng.shuffle(kinds)
    for number, kind in enumerate(kinds):
        body = {"prompt": "1, 2, 3, 4,", "temperature": 0, "seed": number, "max_tokens": rng.randint(2, 12)}
        body |= {"stream": rng.random() < 0.5, **_HARMS.get(kind, {})}
        yield kind, {"route": "/v1/completions", "body": body}


def outcome(kind, job, cancelled):
    """What became of the job, and whether that is allowed."""
    if len(job.results) != 1:
        return ("ended twice", False) if job.results else ("gave no result", job.id in cancelled)
    if "error" in job.results[0]:
        error = job.error["type"]
        if kind in ("killer", "hang"):
            return f"failed with {error}", error == "breaks_engine"
        return f"failed with {error}", False
    body = job.input["body"]
    said = text(job.sse) if body["stream"] else job.output[0]["choices"][0]["text"]
    is_right = said == COUNTED[: body["max_tokens"]] if kind == "innocent" else said.startswith(COUNTED)
    return ("completed", True) if is_right else (f"completed with {said[:40]!r}", False)


async def campaign(count, seed):
    """Returns the broken guarantees, and a count of what happened."""
    rng, tally, problems = random.Random(seed), collections.Counter(), []
    queue = CancellingQueue(rng)
    async with queue_worker({**WORKER_ENV, "ENGINE_COMMAND": pinned_command()}, queue=queue) as worker:
        jobs = [(kind, queue.put(job_input)) for kind, job_input in make(rng, count)]

        def open_jobs():
            return sum(not job.results and job.id not in queue.cancelled for _, job in jobs)

        while (left := open_jobs()) and worker.process.poll() is None:
            await until(lambda: open_jobs() < left or worker.process.poll() is not None, 180, worker.log)
        assert (await worker.run({"prompt": "Hi", "max_tokens": 1})).output, "it no longer serves"
        tally["starts of the engine"] = worker.log().count("llama.cpp ready")
    for kind, job in jobs:
        what, is_allowed = outcome(kind, job, queue.cancelled)
        tally[f"{kind} {what}"] += 1
        problems += [] if is_allowed else [f"{job.id} ({kind}) {what}"]
    return problems, tally


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.soak.real", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    flags, began = parser.parse_args(), time.monotonic()
    problems, tally = asyncio.run(campaign(flags.jobs, flags.seed))
    print(f"{flags.jobs} jobs on llama.cpp, seed {flags.seed}, {time.monotonic() - began:.0f} s")
    for name, value in sorted(tally.items()):
        print(f"  {name}: {value}")
    print(*problems[:30] or ["Every guarantee held."], sep="\n")
    return len(problems)


if __name__ == "__main__":
    sys.exit(1 if main() else 0)

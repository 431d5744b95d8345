"""`make soak`: seeded mixed jobs through real worker processes, while everything around them fails.

The seed fixes the jobs and the order of the faults. Where a fault lands still depends on timing.
"""

import argparse
import asyncio
import collections
import contextlib
import random
import re
import sys
import time

import psutil

from tests.support.fake_queue import text
from tests.support.worker import FAKE_ENGINE, ROOT, alive, queue_worker
from tests.system.soak import jobs as soak_jobs
from tests.system.soak.chaos_queue import ChaosQueue

SLOTS = 16
SECRET = "secret-key-7f3a"
WORKER_ENV = {
    "PYTHONPATH": ROOT,
    "ENGINE_COMMAND": FAKE_ENGINE,
    "ENGINE_ARGS": f"-m paced --api-key {SECRET}",
    **{f"{side}_MODEL": side.lower() for side in ("EMBEDDING", "RERANK")},
    **{f"{side}_ARGS": "-m paced" for side in ("EMBEDDING", "RERANK")},
    "HF_TOKEN": SECRET,
    "MAX_CONCURRENCY": SLOTS,
    "MAX_RESTARTS": 10_000,
    "STARTUP_TIMEOUT": 15,  # an engine may be frozen while it starts
    "STALL_TIMEOUT": 2,
    "POST_TIMEOUT": 2,
    "SHUTDOWN_TIMEOUT": 3,
}
FAULTS = ("kill the engine", "freeze the engine", "SIGTERM", "slow the queue")
SABOTAGES = {
    "end-twice": "ended twice",
    "never-end": "never ended",
    "lose-text": "wrong text",
    "post-twice": "posted twice",
    "slot": "slots leaked",
    "socket": "sockets leaked",
    "task": "tasks leaked",
    "child": "children outlived",
    "memory": "memory grew",
    "log": "in a log",
}
MEMORY_SLACK_BYTES = 8_000_000


class Campaign:
    """The first worker lives throughout, so its leaks add up. The second is the one that gets SIGTERM."""

    def __init__(self, count, seed, sabotage=None, patience_s=90):
        self.rng, self.patience_s = random.Random(seed), patience_s
        self.inputs = [soak_jobs.make(self.rng, number) for number in range(count)]
        self.env = {**WORKER_ENV, "SABOTAGE": sabotage}
        self.shared = ChaosQueue(random.Random(seed))
        self.workers, self.children, self.problems = [], set(), []
        self._stopping = []
        self.tally, self.figures = collections.Counter(), {}

    async def run(self):
        """Returns the broken guarantees, in words."""
        async with contextlib.AsyncExitStack() as self._stack:
            self.veteran, self.other = await self._start(), await self._start()
            before = await self._vitals()
            third = len(self.inputs) // 3
            warm = await self._storm(self.inputs[:third]) and await self._vitals()
            if warm and await self._storm(self.inputs[third:]):
                await self._check_leaks(before, warm)
            await self._stop_all()
        self.problems += soak_jobs.audit(self.shared.jobs.values(), self.shared.cancelled, self.tally)
        self.tally.update(self.shared.tally)
        return self.problems

    async def _start(self):
        queue = self.shared.for_another_worker()
        command = [sys.executable, "-m", "tests.system.soak.worker"]
        worker = await self._stack.enter_async_context(queue_worker(self.env, command=command, queue=queue))
        self.workers.append(worker)
        return worker

    async def _eventually(self, condition, progress=lambda: 0):
        """False if the condition stays false, and `progress()` the same, for too long."""
        seen, deadline = progress(), time.monotonic() + self.patience_s
        while not condition():
            if progress() != seen:
                seen, deadline = progress(), time.monotonic() + self.patience_s
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.05)
        return True

    async def _storm(self, inputs):
        jobs = [self.shared.put(job_input) for job_input in inputs]
        self.shared.stormy = True
        waiting, spacing = self.shared.waiting, max(60, len(self.inputs) // 28)
        for left in range(len(jobs) - spacing, 3 * SLOTS, -spacing):
            if not await self._eventually(lambda: waiting.qsize() <= left, waiting.qsize):  # noqa: B023
                break
            await self._strike()

        def open_jobs():
            return [job for job in jobs if not job.results and job.id not in self.shared.cancelled]

        ended = await self._eventually(lambda: not open_jobs(), lambda: len(open_jobs()))
        self.shared.stormy = False
        if not ended:
            names = [f"job {job.id}{end}" for job in open_jobs() for end in " :"]
            lines = [line for worker in self.workers for line in worker.log().splitlines()]
            said = [line for line in lines if any(name in line for name in names[:10])]
            self.problems.append(f"{len(open_jobs())} jobs never ended while their workers ran: {said}")
        return ended

    async def _strike(self):
        fault = min(self.rng.sample(FAULTS, len(FAULTS)), key=self.tally.__getitem__)
        target = self.rng.choice([self.veteran, self.other])
        self.tally[fault] += 1
        self._note_children()
        if fault == "SIGTERM":
            self._stopping.append(asyncio.create_task(self._stop(self.other)))
            self.other = await self._start()
        elif fault == "slow the queue":
            target.queue.slow_down()
        else:
            with contextlib.suppress(psutil.Error):  # it may be between two starts
                engines = [child for child in target.descendants() if "paced" in child.cmdline()]
                for child in self.rng.sample(engines, min(len(engines), self.rng.choice([1, 2, 3]))):
                    child.kill() if fault == "kill the engine" else child.suspend()

    async def _stop(self, worker):
        worker.process.terminate()
        await worker.exited()
        for job_id in re.findall(r"job (\S+) is left for another worker", worker.log()):
            self.shared.queue_again(self.shared.jobs[job_id])

    def _note_children(self):
        for worker in self.workers:
            if worker.process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.children.update(worker.descendants())

    async def _vitals(self):
        job = self.veteran.queue.put_here({"vitals": True})
        assert await self._eventually(lambda: job.results), self.veteran.log()[-3000:]
        return job.output[0]

    async def _check_slots(self):
        queue = self.veteran.queue
        slow = {"prompt": "Hi", "stream": True, "max_tokens": 10_000, "fake": {"gap": 0.2}}
        for _ in range(3):  # the last fault may have left the engine frozen
            holders = [queue.put_here(slow) for _ in range(SLOTS)]
            await self._eventually(lambda: all(job.posts for job in holders))  # noqa: B023
            working = sum(bool(text(job.sse)) for job in holders)
            for job in holders:
                queue.cancel(job)
            if working == SLOTS:
                return
        self.problems.append(f"slots leaked: {working} of {SLOTS} work")

    async def _check_leaks(self, before, warm):
        await self._check_slots()
        # The queue now closes each connection after use. Polls come and go, hence the slack.
        deadline = time.monotonic() + self.patience_s
        while True:
            after = await self._vitals()
            grown = {name: after[name] - before[name] for name in ("tasks", "fds")}
            if max(grown.values()) <= 6 or time.monotonic() > deadline:
                break
            await asyncio.sleep(1)
        self.problems += [f"{grown['tasks']} tasks leaked"] * (grown["tasks"] > 6)
        self.problems += [f"{grown['fds']} sockets leaked"] * (grown["fds"] > 6)
        if after["rss"] > warm["rss"] + MEMORY_SLACK_BYTES:
            self.problems.append(f"memory grew from {warm['rss']:,} to {after['rss']:,} bytes")
        self.figures = {"at the start": before, "after a third": warm, "at the end": after}

    async def _stop_all(self):
        await asyncio.gather(*self._stopping)
        self._note_children()
        for worker in (self.veteran, self.other):
            worker.process.terminate()
        for worker in self.workers:
            if (code := await worker.exited()) != 0:
                self.problems.append(f"a worker exited with code {code}: {worker.log()[-1500:]}")
            marks = (SECRET, soak_jobs.PROMPT_MARK, soak_jobs.ANSWER_MARK, "test-worker-key", "Traceback")
            self.problems += [f"{mark!r} is in a log" for mark in marks if mark in worker.log()]
        if not await self._eventually(lambda: not alive(self.children)):
            self.problems.append(f"children outlived their worker: {alive(self.children)}")
            for child in alive(self.children):
                child.kill()


async def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.soak.campaign", description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--sabotage", action="store_true", help="break each guarantee once; all must be caught"
    )
    flags = parser.parse_args()
    if flags.sabotage:
        missed = 0
        for name, expected in SABOTAGES.items():
            problems = await Campaign(500, flags.seed, name, patience_s=12).run()
            caught = next((problem for problem in problems if expected in problem), None)
            print(f"{name}: {f'caught: {caught[:100]}' if caught else f'MISSED {problems}'}", flush=True)
            missed += not caught
        return missed
    campaign, began = Campaign(flags.jobs, flags.seed), time.monotonic()
    problems = await campaign.run()
    print(f"{flags.jobs} jobs, seed {flags.seed}, {time.monotonic() - began:.0f} s")
    for name, value in (*sorted(campaign.tally.items()), *campaign.figures.items()):
        print(f"  {name}: {value}")
    print(*problems[:30] or ["Every guarantee held."], sep="\n")
    return len(problems)


if __name__ == "__main__":
    sys.exit(1 if asyncio.run(main()) else 0)

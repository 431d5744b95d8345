"""What a job costs `stoker dev`'s queue when it is long, and how much memory it can be made to use.

    python -m benchmarks.devqueue

Each trial has a queue in a new process, reached over loopback HTTP. Cost is that process's CPU time, so
neither this client nor other load on the machine is counted.
"""

import asyncio
import contextlib
import io
import multiprocessing
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import aiohttp
import orjson
import psutil

from stoker.devqueue.server import serving
from stoker.devqueue.store import BUDGET_BYTES
from utils.settings import ServerSettings

SHORT = 1000
LONG = 10_000
ROUNDS = 3
CALLERS = 16
JOB = orjson.dumps({"input": {"prompt": "word " * 20, "max_tokens": 64}})
RESULT = orjson.dumps({"output": [{"text": "word " * 60}]})
LARGE = b'"' + b"x" * 9_000_000 + b'"'
FLOOD_JOBS = 200


def _serve(pipe: Connection) -> None:
    async def serve() -> None:
        async with serving("127.0.0.1", 0, ServerSettings()) as site:
            pipe.send((site.url, site.worker_variables(site.queue.add_worker())))
            await asyncio.Future()

    asyncio.run(serve())


@dataclass
class Target:
    session: aiohttp.ClientSession
    process: Any
    url: str
    variables: dict[str, str]

    async def call(self, url: str, body: bytes | None = None) -> Any:
        data = None if body is None else io.BytesIO(body) if len(body) > 1 << 20 else body
        async with self.session.request("GET" if body is None else "POST", url, data=data) as response:
            return orjson.loads(await response.read())

    async def submit(self, body: bytes = JOB) -> Any:
        return await self.call(f"{self.url}/run", body)

    async def finish_one(self, result: bytes = RESULT) -> None:
        """Take a job, stream a chunk, post the result and read the status."""
        worker = self.variables["RUNPOD_POD_ID"]
        job_id = (await self.call(self.variables["RUNPOD_WEBHOOK_GET_JOB"].replace("$ID", worker)))["id"]
        for name, body in (("STREAM", RESULT), ("OUTPUT", result)):
            url = self.variables[f"RUNPOD_WEBHOOK_POST_{name}"]
            await self.call(url.replace("$RUNPOD_POD_ID", worker).replace("$ID", job_id), body)
        if (status := (await self.call(f"{self.url}/status/{job_id}"))["status"]) != "COMPLETED":
            raise RuntimeError(f"a job ended {status}")

    def cpu_s(self) -> float:
        return float(sum(self.process.cpu_times()[:2]))

    def memory_bytes(self) -> int:
        return int(self.process.memory_info().rss)


@contextlib.asynccontextmanager
async def new_queue() -> AsyncIterator[Target]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    try:
        async with aiohttp.ClientSession() as session:
            yield Target(session, psutil.Process(child.pid), *ours.recv())
    finally:
        child.kill()
        child.join()


async def repeat(times: int, step: Callable[[], Awaitable[object]]) -> None:
    turns = iter(range(times))

    async def caller() -> None:
        for _ in turns:
            await step()

    await asyncio.gather(*(caller() for _ in range(CALLERS)))


async def cost(depth: int) -> tuple[float, float]:
    """CPU seconds for a job's whole life, and resident bytes for a waiting job, with `depth` queued."""
    async with new_queue() as target:
        await repeat(100, target.submit)
        await repeat(100, target.finish_one)
        cpu_s = target.cpu_s()
        memory = target.memory_bytes()
        await repeat(depth, target.submit)
        grown = target.memory_bytes() - memory
        await repeat(depth, target.finish_one)
        return (target.cpu_s() - cpu_s) / depth, grown / depth


async def flood() -> None:
    """Offer several times the budget in large jobs and large results, and watch the process's size."""
    async with new_queue() as target:
        idle = peak = target.memory_bytes()
        accepted = 0

        async def offer() -> None:
            nonlocal accepted
            receipt = await target.submit(b'{"input": {"prompt": ' + LARGE + b"}}")
            accepted += "id" in receipt

        async def watch() -> None:
            nonlocal peak
            while True:
                peak = max(peak, target.memory_bytes())
                await asyncio.sleep(0.005)

        watcher = asyncio.create_task(watch())
        for _ in range(2):
            before = accepted
            await repeat(FLOOD_JOBS // 2, offer)
            for _ in range(accepted - before):
                await target.finish_one(b'{"output": ' + LARGE + b"}")
        watcher.cancel()
    print(
        f"flood of {FLOOD_JOBS} 9 MB jobs: {accepted} accepted, each with a 9 MB result; "
        f"idle {idle / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB, budget {BUDGET_BYTES / 1e6:.0f} MB"
    )


async def main() -> None:
    rounds = [(await cost(SHORT), await cost(LONG)) for _ in range(ROUNDS)]
    for depth, trials in zip((SHORT, LONG), zip(*rounds, strict=True), strict=True):
        print(f"{depth:>6,} queued: {statistics.median(cpu for cpu, _ in trials) * 1e3:.3f} ms of CPU a job")
    ratios = sorted(long[0] / short[0] for short, long in rounds)
    print(f"ratio: {statistics.median(ratios):.2f} (from {ratios[0]:.2f} to {ratios[-1]:.2f})")
    print(f"memory: {statistics.median(long[1] for _, long in rounds):,.0f} bytes a waiting job")
    await flood()


if __name__ == "__main__":
    asyncio.run(main())

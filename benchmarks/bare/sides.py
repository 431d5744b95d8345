"""The two things that are compared. Each starts llama-server on a model, and answers chats."""

import asyncio
import contextlib
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.worker import rig
from tests.support import models
from tests.support.fake_queue import FakeQueue
from tests.support.worker import engine_process, queue_worker

SLOTS = 8
CONTEXT = 1024
ROUND_TRIP_S = 0.03

Ask = Callable[[rig.Body], Awaitable[Any]]
Rows = AsyncIterator[Sequence[str | float]]


@contextlib.asynccontextmanager
async def bare(model: Path) -> AsyncIterator[Ask]:
    """llama-server with the same slots, called directly."""
    flags = ("-m", model, "-np", SLOTS, "-c", SLOTS * CONTEXT, "--fit", "off")
    with engine_process(models.llama_server(), *flags) as url:
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:

            async def ask(body: rig.Body) -> Any:
                async with session.post("/v1/chat/completions", json=body) as response:
                    return await response.json()

            yield ask


@contextlib.asynccontextmanager
async def stoker(model: Path, **env: str) -> AsyncIterator[Ask]:
    """A queue worker behind a simulated queue."""
    given = {"MODEL_NAME": model, "MAX_CONCURRENCY": SLOTS, "MAX_MODEL_LEN": CONTEXT, **env}
    async with queue_worker(given, queue=FakeQueue(ROUND_TRIP_S)) as worker:

        async def ask(body: rig.Body) -> Any:
            job = worker.queue.put(rig.job_input(body))
            await asyncio.wait_for(job.done.wait(), 600)
            return job.output[0]

        yield ask


def chat(system: str, user: str, tokens: int) -> rig.Body:
    turns = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"messages": turns, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def with_range(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

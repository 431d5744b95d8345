"""The sides that are compared: a worker behind a loopback queue, and llama-server called directly."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from benchmarks.card.base import Card, Failed, Post, Shape
from benchmarks.worker.rig import Body
from tests.support.fake_queue import FakeQueue
from tests.support.worker import engine_process, queue_worker

WORKER = "worker"
DEFAULT = "default"
BARE_FLAGS = {
    DEFAULT: "",
    "pool-64": "-np 64 -kvu",
    "pool-12": "-np 12 -kvu --no-cache-idle-slots",
    "split-12": "-np 12",
}
_ROUND_TRIP_S = 0.004


@dataclass(frozen=True)
class Server:
    post: Post
    worker: Any = None  # its process, with `.queue`; None for a bare server


@contextlib.asynccontextmanager
async def bare(card: Card, shape: Shape, name: str) -> AsyncIterator[Server]:
    variables = [f"{variable}={value}" for variable, value in card.engine_env(shape).items()]
    flags = ["-m", card.model, "-c", card.pool(shape), "--fit", "off", *BARE_FLAGS[name].split()]
    connector = aiohttp.TCPConnector(limit=0, force_close=True)  # llama.cpp drops a connection after a stream
    async with contextlib.AsyncExitStack() as stack:
        session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        await stack.enter_async_context(session)
        try:
            url = stack.enter_context(engine_process("env", *variables, card.program, *flags))
        except AssertionError as error:  # as when its slots, each rounded up, no longer fit the card
            raise Failed(f"The server did not start: {str(error).strip()[-200:]}") from None

        async def post(route: str, body: Body) -> str:
            try:
                async with session.post(url + route, json=body) as response:
                    return await response.text()
            except aiohttp.ClientError as error:
                raise Failed(f"The server was lost: {error}") from error

        yield Server(post)


@contextlib.asynccontextmanager
async def worker(card: Card, shape: Shape, command: Sequence[str]) -> AsyncIterator[Server]:
    """It is told the model, the program and the card's memory, and chooses the rest."""
    env = {"MODEL_NAME": str(card.model), "ENGINE_COMMAND": shlex.quote(str(card.program))}
    env |= card.engine_env(shape) | card.worker_env(shape)
    queue = FakeQueue(_ROUND_TRIP_S)
    queue.record = False
    async with queue_worker(env, command=command, queue=queue) as child:

        async def post(route: str, body: Body) -> str:
            job = queue.put({"openai_route": route, "openai_input": body})
            while not job.done.is_set():
                if child.process.poll() is not None:
                    raise Failed(f"The worker has exited: {child.log()[-500:]}")
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(job.done.wait(), 1)
            return str(job.sse or job.results)

        yield Server(post, child)

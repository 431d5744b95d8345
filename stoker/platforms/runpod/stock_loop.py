"""WORKER_LOOP=sdk: the stock `runpod.serverless.start` schedules, and Stoker only merges and frames.

The SDK takes the main thread and makes its own event loop. The engines and the handler share another.
"""

import asyncio
import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any

from engine.pool import Pool
from stoker.jobs import Handler, Job, error_text
from stoker.platforms.runpod import sdk
from stoker.platforms.runpod.outbox import Outbox
from utils import reaper
from utils.errors import StokerError
from utils.settings import Settings


def run(handler: Handler, settings: Settings) -> None:
    import aiohttp  # noqa: F401 - here, so that two threads do not import it at once

    pool, loop = Pool(settings, on_platform=True), asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    submit = functools.partial(asyncio.run_coroutine_threadsafe, loop=loop)
    watched: set[int] = set()

    async def merged(raw: dict[str, Any]) -> AsyncGenerator[Any, None]:
        posts: asyncio.Queue[tuple[Any, asyncio.Event] | None] = asyncio.Queue()
        sdk_loop = asyncio.get_running_loop()

        def hand_over(post: Any) -> None:
            sdk_loop.call_soon_threadsafe(posts.put_nowait, post)

        work = submit(_answer(handler, Job(raw, pool), hand_over))
        work.add_done_callback(lambda _: hand_over(None))
        if task := asyncio.current_task():  # the SDK cancels a job's task, and never closes this generator
            task.add_done_callback(lambda _: work.cancel())
        while post := await posts.get():
            yield post[0]
            loop.call_soon_threadsafe(post[1].set)
        if error := work.result():
            yield {"error": error_text(error)}

    def concurrency(_: int) -> int:
        """The SDK has no start hook, but first calls this once its heartbeat process runs."""
        for pid in {child.pid or 0 for child in multiprocessing.active_children()} - watched:
            watched.add(pid)
            reaper.watch(pid)
        return pool.link().slots

    async def stop_when_lost() -> None:
        await pool.failed()
        os.kill(os.getpid(), signal.SIGTERM)

    with contextlib.ExitStack() as stack:
        submit(pool.__aenter__()).result()
        stack.callback(lambda: submit(pool.__aexit__()).result())
        submit(pool.main.launched.wait()).result()
        runpod = sdk.load()
        submit(pool.ready()).result()
        stack.callback(submit(stop_when_lost()).cancel)
        del sys.argv[1:]
        runpod.serverless.start(
            {"handler": merged, "concurrency_modifier": concurrency, "return_aggregate_stream": True}
        )
        if pool.failure:
            raise pool.failure


async def _answer(handler: Handler, job: Job, hand_over: Callable[[Any], object]) -> StokerError | None:
    """Hand each batch over with an event, which is set once it is posted. Returns the job's error."""
    with job:
        outbox = Outbox(handler, job)
        try:
            async for batch in outbox.batches():
                hand_over((batch, posted := asyncio.Event()))
                await posted.wait()
        finally:
            await outbox.close()
        job.end(outbox.error)
    return outbox.error

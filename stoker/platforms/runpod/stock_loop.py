"""WORKER_LOOP=sdk: the stock `runpod.serverless.start` schedules, and Stoker only merges and frames."""

import asyncio
import contextlib
import multiprocessing
import signal
import sys
from collections.abc import AsyncGenerator
from typing import Any

from stoker import runpod_sdk
from stoker.jobs import Handler, Job, error_text
from stoker.lifecycle import Lifecycle
from stoker.platforms.runpod.outbox import Outbox
from utils import aio, reaper
from utils.settings import Settings


def run(handler: Handler, settings: Settings) -> None:
    engines = Lifecycle(settings, on_queue=True).engines
    loop = asyncio.new_event_loop()
    watched: set[int] = set()

    async def merged(raw: dict[str, Any]) -> AsyncGenerator[Any, None]:
        job = Job(raw, engines)
        outbox = Outbox(handler, job)
        task = asyncio.current_task()
        if task:  # the SDK cancels a job's task, and never closes this generator
            task.add_done_callback(lambda _: job.abandon())
        async for batch in outbox.batches():
            yield batch
        job.end(outbox.error)
        if outbox.error:
            yield {"error": error_text(outbox.error)}

    def concurrency(_: int) -> int:
        """The SDK has no start hook, but first calls this once its heartbeat process runs."""
        for pid in {child.pid or 0 for child in multiprocessing.active_children()} - watched:
            watched.add(pid)
            reaper.watch(pid)
        has_side_engines = any(link.task for link in engines.links[1:])
        ahead = 1 if has_side_engines and settings.prefetch != 0 else 0  # as in `Intake.room`
        return engines.link().scheduler.slots + ahead

    async def stop_when_lost() -> None:
        await engines.failed()
        signal.raise_signal(signal.SIGTERM)

    with contextlib.ExitStack() as stack:
        loop.run_until_complete(engines.__aenter__())
        stack.callback(lambda: loop.run_until_complete(engines.__aexit__()))
        stack.callback(lambda: loop.run_until_complete(aio.cancel(*asyncio.all_tasks(loop))))
        loop.run_until_complete(engines.main.launched.wait())
        runpod = runpod_sdk.load()
        loop.run_until_complete(engines.ready())
        runpod_sdk.schedule_on(loop)  # so that jobs and the supervisor share one link to the engine
        stack.callback(loop.create_task(stop_when_lost()).cancel)
        del sys.argv[1:]
        config = {"handler": merged, "concurrency_modifier": concurrency, "return_aggregate_stream": True}
        runpod.serverless.start(config)
        if engines.failure:
            raise engines.failure

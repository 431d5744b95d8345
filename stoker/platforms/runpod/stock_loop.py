"""WORKER_LOOP=sdk: the stock `runpod.serverless.start` schedules, and Stoker only merges and frames."""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from engine.calls import link
from engine.runtime.supervisor import Supervisor
from stoker import jobs as edge
from stoker.jobs import Handler, Job
from stoker.platforms.runpod import sdk
from stoker.platforms.runpod.outbox import Outbox
from utils import reaper
from utils.errors import StokerError
from utils.settings import Settings


def run(handler: Handler, settings: Settings) -> None:
    with _supervised(settings) as (supervisor, loop):
        asyncio.run_coroutine_threadsafe(supervisor.launched.wait(), loop).result()
        runpod = sdk.load()
        profile = asyncio.run_coroutine_threadsafe(supervisor.ready(), loop).result()

        # A link belongs to one loop, and the SDK makes its own.
        jobs_link = link.Link(settings, supervisor.link.client.url)
        jobs_link.backend, jobs_link.profile = supervisor.link.backend, profile
        jobs_link.client.api_key = supervisor.link.client.api_key
        report = supervisor.link.client.on_trouble
        jobs_link.client.on_trouble = lambda error: loop.call_soon_threadsafe(report, error)
        link.use(jobs_link)

        async def merged(job: Job) -> AsyncGenerator[Any, None]:
            with contextlib.suppress(
                StokerError
            ):  # wait out a restart; after a failure the handler reports it
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(supervisor.ready(), loop))
            outbox = Outbox(handler, job, settings.log_content)
            try:
                async for batch in outbox.batches():
                    yield batch
            finally:
                await outbox.close()
            if outbox.error:
                yield {"error": edge.error_text(outbox.error)}

        watched: set[int] = set()

        def concurrency(_: int) -> int:
            """The SDK has no start hook, but first calls this once its heartbeat process runs."""
            for pid in {child.pid or 0 for child in multiprocessing.active_children()} - watched:
                watched.add(pid)
                reaper.watch(pid)
            return profile.slots

        def stop_worker(failed: "concurrent.futures.Future[StokerError]") -> None:
            if not leaving.is_set():
                os.kill(os.getpid(), signal.SIGTERM)

        leaving = threading.Event()
        asyncio.run_coroutine_threadsafe(supervisor.failed(), loop).add_done_callback(stop_worker)
        del sys.argv[1:]
        try:
            runpod.serverless.start(
                {"handler": merged, "concurrency_modifier": concurrency, "return_aggregate_stream": True}
            )
        finally:
            leaving.set()
        if supervisor.link.failure:
            raise supervisor.link.failure


@contextlib.contextmanager
def _supervised(settings: Settings) -> Iterator[tuple[Supervisor, asyncio.AbstractEventLoop]]:
    """A supervisor on a loop and thread of its own, since the SDK takes the main ones."""
    import aiohttp  # noqa: F401 - here, so that two threads do not import it at once

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    supervisor = Supervisor(settings, on_platform=True)
    asyncio.run_coroutine_threadsafe(supervisor.__aenter__(), loop).result()
    try:
        yield supervisor, loop
    finally:
        asyncio.run_coroutine_threadsafe(supervisor.__aexit__(), loop).result()

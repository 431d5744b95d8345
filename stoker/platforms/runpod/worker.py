"""A queue worker's life: start the engine, check the machine while it loads, work, drain, stop."""

import contextlib
import gc
import logging
import time

from engine.engines import Engines
from stoker import lifecycle, runpod_sdk
from stoker.jobs import Handler
from stoker.lifecycle import Lifecycle
from utils import aio
from utils.errors import StartupError
from utils.settings import Settings

log = logging.getLogger("stoker")


def run(handler: Handler) -> None:
    """Return after SIGTERM or SIGINT. Raises the cause if the worker cannot start or go on."""
    settings = lifecycle.prepare()
    if settings.worker_loop == "sdk":
        from stoker.platforms.runpod import stock_loop

        stock_loop.run(handler, settings)
    else:
        lifecycle.run(_work(handler, settings))


async def _work(handler: Handler, settings: Settings) -> None:
    gc.disable()  # until the imports are over: they make many objects and no garbage
    began = time.monotonic()
    async with Lifecycle(settings, on_queue=True) as life:
        await aio.first_of(_get_ready(life.engines), life.stop.wait())
        if life.stop.is_set():
            return
        from stoker.platforms.runpod.loop import Loop
        from stoker.platforms.runpod.queue import QueueClient

        with runpod_sdk.heartbeat() as pinged:
            async with contextlib.aclosing(QueueClient(settings.post_timeout)) as queue:
                log.info("Start-up: taking jobs after %.2f s", time.monotonic() - began)
                await Loop(handler, queue, life, pinged).run()
        if life.engines.failure:
            raise life.engines.failure


async def _get_ready(engines: Engines) -> None:
    await engines.main.launched.wait()
    import aiohttp  # noqa: F401 - here, so that two threads do not import it at once

    def meanwhile() -> None:
        began = time.monotonic()
        from stoker.platforms.runpod import loop  # noqa: F401

        runpod_sdk.load()
        imported = time.monotonic()
        runpod_sdk.check_fitness()
        checks_s = time.monotonic() - imported
        log.info("Start-up: SDK imported in %.2f s, fitness checks in %.2f s", imported - began, checks_s)
        lifecycle.warm_up()

    checks = aio.in_thread(meanwhile)
    try:
        await engines.ready()
    except StartupError:
        await checks  # reporting the error needs the SDK
        raise
    await checks

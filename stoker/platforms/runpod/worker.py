"""A queue worker's life: start the engine, check the machine while it loads, work, drain, stop."""

import asyncio
import gc
import logging
import time

from engine.runtime.supervisor import Supervisor
from stoker import lifecycle
from stoker.jobs import Handler
from stoker.platforms.runpod import sdk
from utils import JobInput, aio
from utils.errors import ConfigError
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
    stop, hurry = asyncio.Event(), asyncio.Event()
    lifecycle.on_signals(lambda: (hurry if stop.is_set() else stop).set())
    began = time.monotonic()
    async with Supervisor(settings, on_platform=True) as supervisor:
        await aio.first_of(_get_ready(supervisor), stop.wait())
        if stop.is_set():
            return
        from stoker.platforms.runpod.loop import Loop
        from stoker.platforms.runpod.queue import Queue

        slots = (await supervisor.ready()).slots
        # The heartbeat is a fork, so it starts while no connection is open for it to keep alive.
        with sdk.heartbeat() as pinged:
            async with Queue(settings.post_timeout) as queue:
                log.info("Start-up: taking jobs after %.2f s", time.monotonic() - began)
                failure = asyncio.create_task(supervisor.failed())
                failure.add_done_callback(lambda _: stop.set())
                await Loop(handler, queue, supervisor.link, slots, pinged).run(stop, hurry)
                await aio.cancel(failure)
        if supervisor.link.failure:
            raise supervisor.link.failure


async def _get_ready(supervisor: Supervisor) -> None:
    await supervisor.launched.wait()
    import aiohttp  # noqa: F401 - here, so that two threads do not import it at once

    def meanwhile() -> None:
        began = time.monotonic()
        from stoker.platforms.runpod import loop  # noqa: F401

        sdk.load()
        imported = time.monotonic()
        sdk.check_fitness()
        checks_s = time.monotonic() - imported
        log.info("Start-up: SDK imported in %.2f s, fitness checks in %.2f s", imported - began, checks_s)
        JobInput({})  # builds the validator, which the first job would otherwise wait for
        gc.freeze()  # or each full collection would walk every imported module, stalling all streams
        gc.enable()

    checks = aio.in_thread(meanwhile)
    try:
        await supervisor.ready()
    except ConfigError:
        await checks  # reporting the error needs the SDK
        raise
    await checks

"""Tells one waiting caller why the worker cannot start.

Without this, the caller sees only a job that waits, while workers start and die on the meter.
"""

import contextlib
import logging

from stoker import lifecycle
from stoker.platforms.runpod import delivery
from stoker.platforms.runpod.queue import PollFailed, QueueClient
from utils import aio
from utils.errors import ConfigError, StartupError
from utils.settings import Settings, environ

log = logging.getLogger("stoker")

_WAIT_S = 3


def report(error: StartupError) -> None:
    name = "REPORT_STARTUP_ERROR"
    wanted = True
    with contextlib.suppress(ConfigError):  # read alone, since another setting may be the error
        wanted = Settings.load({name: environ.lenient_environment().get(name, "")}).report_startup_error
    if wanted:
        log.error("The worker cannot start, and fails one waiting job to say so.")
        error = StartupError(
            f"The worker cannot start: {error.message}", status=error.status, type=error.type
        )
        lifecycle.run(_fail_one_job(error))


async def _fail_one_job(error: StartupError) -> None:
    with contextlib.suppress(TimeoutError, PollFailed, ConfigError):
        async with contextlib.aclosing(QueueClient()) as queue:
            for job in await aio.within(_WAIT_S, queue.take(1, busy=False)):
                await delivery.fail(queue, job["id"], error)

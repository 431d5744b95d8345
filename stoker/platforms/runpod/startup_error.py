"""Tells one waiting caller why no worker can start.

Without this, the caller sees only a job that waits, while workers start and die on the meter.
"""

import contextlib
import logging

from stoker import lifecycle
from stoker.platforms.runpod import delivery
from stoker.platforms.runpod.queue import PollFailed, QueueClient
from utils import aio
from utils.errors import ConfigError
from utils.settings import Settings, environ

log = logging.getLogger("stoker")

_WAIT_S = 3


def report(error: ConfigError) -> None:
    if _wanted():
        log.error("The worker cannot start, and fails one waiting job to say so.")
        lifecycle.run(_fail_one_job(error))


def _wanted() -> bool:
    """Read apart from the other settings, since one of them may be the error."""
    name, env = "REPORT_STARTUP_ERROR", environ.lenient_environment()
    with contextlib.suppress(ConfigError):
        return Settings.load({name: env.get(name, "")}).report_startup_error
    return True


async def _fail_one_job(error: ConfigError) -> None:
    with contextlib.suppress(TimeoutError, PollFailed, ConfigError):
        async with QueueClient() as queue:
            for job in await aio.within(_WAIT_S, queue.take(1, busy=False)):
                await delivery.fail(
                    queue, job["id"], ConfigError(f"The worker cannot start: {error.message}")
                )

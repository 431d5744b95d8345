"""The HTTP server's life: listen while the engine loads, serve, drain, stop."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from engine.engines import Engines
from stoker import lifecycle
from stoker.jobs import Handler
from stoker.lifecycle import Lifecycle
from stoker.platforms.http.api import Api
from stoker.platforms.http.settings import HttpSettings
from stoker.web.access import Browsers
from stoker.web.listening import LOOPBACK, listening
from utils import aio
from utils.errors import StokerError
from utils.settings import ServerSettings, Settings

log = logging.getLogger("stoker.http")

_EVERY_INTERFACE = "0.0.0.0"
_RUNPOD_PORT = 80  # where its load balancer calls when PORT is not set


def run(handler: Handler, *, host: str | None = None, port: int | None = None) -> None:
    """Return after SIGTERM or SIGINT. Raises the cause if the server cannot start or go on."""
    http = HttpSettings.load()
    settings = lifecycle.prepare(is_local=not http.load_balanced)
    server = where(ServerSettings.load(), http, host, port)
    lifecycle.run(_serve(handler, settings, http, server))


def where(given: ServerSettings, http: HttpSettings, host: str | None, port: int | None) -> ServerSettings:
    """The listening settings with the flags and the load balancer's defaults applied."""
    if port is None:
        port = _RUNPOD_PORT if http.load_balanced and "port" not in given.model_fields_set else given.port
    host = host or given.host or (_EVERY_INTERFACE if http.load_balanced else LOOPBACK)
    allow_no_key = given.allow_no_key or _runpod_authenticates(http)
    return given.model_copy(update={"host": host, "port": port, "allow_no_key": allow_no_key})


def _runpod_authenticates(http: HttpSettings) -> bool:
    """Only a serverless worker has both variables. A Pod has the first, and its ports are public."""
    return http.load_balanced and all(map(os.environ.get, ("RUNPOD_POD_ID", "RUNPOD_ENDPOINT_ID")))


@contextlib.asynccontextmanager
async def serving(
    handler: Handler, life: Lifecycle, http: HttpSettings, server: ServerSettings
) -> AsyncIterator[str]:
    """Listen where `server` says, and yield the base URL."""
    host = server.host or LOOPBACK
    keys = server.keys
    names = None if keys or server.allow_no_key else ("localhost", host.lower())
    guarded = bool(keys) or _runpod_authenticates(http)
    browsers = Browsers(http.cors_origins, guarded=guarded, local_names=names)
    api = Api(handler, life, http, keys, browsers)
    async with contextlib.AsyncExitStack() as stack:
        url = await stack.enter_async_context(listening(api.app(), host, server.port, server))
        if http.port_health is not None and http.port_health != urlsplit(url).port:
            site = listening(api.health_app(), host, http.port_health, server)
            health_url = await stack.enter_async_context(site)
            log.info("Health checks are also answered at %s.", health_url)
        log.info("Listening at %s. Requests wait there until the engine is ready.", url)
        yield url


async def _serve(handler: Handler, settings: Settings, http: HttpSettings, server: ServerSettings) -> None:
    life = Lifecycle(settings, on_platform=http.load_balanced)
    async with life, serving(handler, life, http, server) as url:
        lifecycle.warm_up()
        await aio.first_of(_follow(life.engines, url), life.stop.wait())
        failure = life.engines.failure
        if failure:
            linger_s = http.error_linger_s
            if linger_s > 1:
                log.error("%s The server exits in %g s (ERROR_LINGER).", failure.message, linger_s)
            await aio.first_of(asyncio.sleep(linger_s), life.stop.wait())
            await life.drain()  # the worker's other engines may still have jobs
            raise failure
        await life.drain()


async def _follow(engines: Engines, url: str) -> None:
    """Return once an engine is lost for good."""
    with contextlib.suppress(StokerError):
        await engines.ready()
        log.info("Ready at %s. OpenAI clients take %s/v1 as their base URL.", url, url)
    await engines.failed()

"""`stoker dev`: the queue and its workers, from start to Ctrl-C."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker import lifecycle
from stoker.devqueue import own_worker
from stoker.devqueue.client_api import ClientApi
from stoker.devqueue.processes import Workers
from stoker.devqueue.queue import LocalQueue
from stoker.devqueue.records import Worker
from stoker.devqueue.store import BUDGET_BYTES, Store
from stoker.devqueue.waiting import Clock
from stoker.devqueue.webhooks import Webhooks
from stoker.devqueue.worker_api import ENDPOINT_ID, PING_LINE_BYTES, WorkerApi
from stoker.project import reloading
from stoker.web.listening import LOOPBACK, listening
from utils.aio import first_of
from utils.errors import ConfigError
from utils.settings import ServerSettings

log = logging.getLogger("stoker.dev")

MAX_WORKERS = 64


@dataclass(frozen=True)
class Site:
    """A queue that is being served."""

    queue: LocalQueue
    url: str
    worker_variables: Callable[[Worker], dict[str, str]]


def run(
    *,
    host: str | None = None,
    port: int | None = None,
    workers: int = 1,
    latency_ms: float = 0,
    command: Sequence[str] | None = None,
    handler_file: Path | None = None,
    reload: bool = False,
) -> None:
    """Serve until interrupted, or raise StokerError. `command` replaces Stoker's worker."""
    if not 1 <= workers <= MAX_WORKERS:
        raise ConfigError(f"There must be from 1 to {MAX_WORKERS} workers, not {workers}.")
    inherited = dict(os.environ)
    settings = lifecycle.prepare(is_local=True)
    server = ServerSettings.load()
    if command:
        inherited = dict(os.environ)  # Stoker's own worker reads .env and stoker.toml itself, at each start
        # At the SDK's default level, it would log every answer.
        extra = {"RUNPOD_LOG_LEVEL": os.environ.get("RUNPOD_LOG_LEVEL", "INFO")}
    else:
        extra = own_worker.variables(settings, workers)
    program = command or own_worker.command(handler_file)
    fatal_code = None if command else own_worker.GAVE_UP

    async def serve() -> None:
        address = (host or server.host or LOOPBACK, server.port if port is None else port)
        async with serving(*address, server, latency_ms=latency_ms) as site:
            log.info("The queue is open at %s. Jobs wait there until a worker is ready.", site.url)
            records = [site.queue.add_worker() for _ in range(workers)]
            environment = functools.partial(_environment, inherited, extra, site)
            edits = reloading.edits(handler_file) if reload else None
            processes = Workers(site.queue, program, environment, fatal_code, edits)
            await processes.run(records, lambda: print(_banner(site.url, server), flush=True))

    async def until_signalled() -> None:
        """A second signal changes nothing: every step of the stop has a deadline, and none is skipped."""
        stop = asyncio.Event()
        for number in lifecycle.stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await first_of(serve(), stop.wait())
        log.info("Stopped.")

    lifecycle.run(until_signalled())


@contextlib.asynccontextmanager
async def serving(
    host: str,
    port: int,
    settings: ServerSettings,
    *,
    latency_ms: float = 0,
    clock: Clock | None = None,
    budget_bytes: int = BUDGET_BYTES,
) -> AsyncIterator[Site]:
    """Serve an empty queue. Workers get a port of their own, on loopback wherever callers may come from."""
    clock = clock or asyncio.get_running_loop()
    async with contextlib.aclosing(Webhooks(clock)) as webhooks:
        queue = LocalQueue(clock, Store(budget_bytes), webhooks.send)
        worker_api = WorkerApi(queue, latency_ms)
        async with (
            listening(ClientApi(queue, settings.keys).app(), host, port, settings) as url,
            listening(worker_api.app(), LOOPBACK, 0, settings, max_line_size=PING_LINE_BYTES) as worker_url,
        ):
            try:
                yield Site(queue, url, lambda worker: worker_api.variables(worker_url, worker))
            finally:
                queue.purge()  # callers who still wait get an answer


def _environment(
    inherited: Mapping[str, str], extra: Mapping[str, str], site: Site, worker: Worker
) -> dict[str, str]:
    env = {"PYTHONUNBUFFERED": "1", **inherited}
    # Keep the heartbeat away from the user's proxy, or long jobs would count as lost.
    bypass = env.get("no_proxy") or env.get("NO_PROXY")
    if bypass != "*":  # which means every host, but only when it stands alone
        env["no_proxy"] = env["NO_PROXY"] = f"{bypass},{LOOPBACK}" if bypass else LOOPBACK
    # The SDK's checks dial a public address and ask for 4 GB of free memory.
    skips = {"RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true", "RUNPOD_SKIP_GPU_CHECK": "true"}
    return {**env, **extra, **site.worker_variables(worker), **skips}


def _banner(url: str, settings: ServerSettings) -> str:
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.keys else ""
    advice = "In a shell that has your key in API_KEY, try" if settings.keys else "Try"
    body = """'{"input": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}}'"""
    return (
        f"\nReady at {url}. Ctrl-C stops it. {advice}:\n\n"
        f"  curl {url}/runsync{key} -H 'Content-Type: application/json' -d {body}\n\n"
        f"  runpod client:  RUNPOD_ENDPOINT_BASE_URL={url}/v2\n"
        f"  openai client:  OPENAI_BASE_URL={url}/v2/{ENDPOINT_ID}/openai/v1\n"
    )

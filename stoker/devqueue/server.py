"""`stoker dev`: the queue, its workers and their engine, from start to Ctrl-C."""

import asyncio
import collections
import contextlib
import functools
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from engine.pool import Pool
from stoker import lifecycle
from stoker.devqueue.client_api import ClientApi
from stoker.devqueue.processes import Workers
from stoker.devqueue.queue import LocalQueue
from stoker.devqueue.records import Worker
from stoker.devqueue.store import BUDGET_BYTES, Store
from stoker.devqueue.waiting import Clock
from stoker.devqueue.webhooks import Webhooks
from stoker.devqueue.worker_api import ENDPOINT_ID, PING_LINE_BYTES, WorkerApi
from stoker.lifecycle import Lifecycle
from stoker.web.listening import LOOPBACK, listening
from utils.aio import first_of
from utils.errors import ConfigError, EngineTimeout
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
) -> None:
    """Serve until interrupted, or raise StokerError. `command` replaces Stoker's worker and its engine."""
    if not 1 <= workers <= MAX_WORKERS:
        raise ConfigError(f"There must be from 1 to {MAX_WORKERS} workers, not {workers}.")
    life = Lifecycle(lifecycle.prepare(), runs_handler=False)
    server = ServerSettings.load()

    async def serve() -> None:
        address = (host or server.host or LOOPBACK, server.port if port is None else port)
        async with serving(*address, server, latency_ms=latency_ms) as site:
            log.info("The queue is open at %s. Jobs wait there until a worker is ready.", site.url)
            records = [site.queue.add_worker() for _ in range(workers)]

            async def run_workers(program: Sequence[str], extra: Mapping[str, str]) -> None:
                processes = Workers(site.queue, program, functools.partial(_environment, extra, site))
                await processes.run(records, lambda: print(_banner(site.url, server), flush=True))

            if command:  # at the SDK's default level, it would log every answer
                await run_workers(command, {"RUNPOD_LOG_LEVEL": os.environ.get("RUNPOD_LOG_LEVEL", "INFO")})
                return
            async with life.pool as pool:
                await pool.ready()
                site.queue.on_failure = functools.partial(_check_for_hang, pool)
                attached = collections.ChainMap(*(one.worker_env(workers) for one in pool.supervisors))
                await first_of(run_workers(_own_worker(handler_file), attached), pool.failed())
                raise await pool.failed()

    async def until_signalled() -> None:
        """A second signal changes nothing: every step of the stop has a deadline, and none is skipped."""
        life.take_signals()
        await first_of(serve(), life.stop.wait())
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
            listening(ClientApi(queue, settings.api_key).app(), host, port, settings) as url,
            listening(worker_api.app(), LOOPBACK, 0, settings, max_line_size=PING_LINE_BYTES) as worker_url,
        ):
            try:
                yield Site(queue, url, lambda worker: worker_api.variables(worker_url, worker))
            finally:
                queue.purge()  # callers who still wait get an answer


def _check_for_hang(pool: Pool, error: str) -> None:
    """The supervisor does not see the workers' requests, so it learns of a stalled one from the queue."""
    if EngineTimeout.type in error:
        pool.link().client.on_trouble(EngineTimeout(error))


def _own_worker(handler_file: Path | None) -> list[str]:
    handler = ["--handler", str(handler_file)] if handler_file else []
    # `-m stoker` would look in the working directory first, where a project's own `utils` hides Stoker's.
    root = str(Path(lifecycle.__file__).parents[1])
    path = f"import sys; sys.path[:] = [{root!r}, *filter(None, sys.path)]"
    return [sys.executable, "-c", f"{path}; from stoker.cli import main; main()", "worker", *handler]


def _environment(extra: Mapping[str, str], site: Site, worker: Worker) -> dict[str, str]:
    env = {"PYTHONUNBUFFERED": "1", **os.environ}
    # Keep the heartbeat away from the user's proxy, or long jobs would count as lost.
    bypass = env.get("no_proxy") or env.get("NO_PROXY")
    if bypass != "*":  # which means every host, but only when it stands alone
        env["no_proxy"] = env["NO_PROXY"] = f"{bypass},{LOOPBACK}" if bypass else LOOPBACK
    # The SDK's checks dial a public address and ask for 4 GB of free memory.
    skips = {"RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true", "RUNPOD_SKIP_GPU_CHECK": "true"}
    return {**env, **extra, **site.worker_variables(worker), **skips}


def _banner(url: str, settings: ServerSettings) -> str:
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    body = """'{"input": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}}'"""
    return (
        f"\nReady at {url}. Ctrl-C stops it. Try:\n\n"
        f"  curl {url}/runsync{key} -H 'Content-Type: application/json' -d {body}\n\n"
        f"  runpod client:  RUNPOD_ENDPOINT_BASE_URL={url}/v2\n"
        f"  openai client:  OPENAI_BASE_URL={url}/v2/{ENDPOINT_ID}/openai/v1\n"
    )

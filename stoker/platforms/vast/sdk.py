"""Everything that touches the `vastai` SDK, parts of which are not its public interface."""

import asyncio
import contextlib
import functools
import importlib.metadata
import logging
import os
import secrets
import types
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.platforms.vast import payload
from stoker.platforms.vast.benchmark import Plan
from stoker.platforms.vast.settings import VastSettings
from utils import aio
from utils.errors import ConfigError, HostError
from utils.routes import TGI_ROUTES

if TYPE_CHECKING:
    from aiohttp import ClientSession

    from stoker.platforms.vast.gate import Gate

log = logging.getLogger("stoker")

TESTED = "1.9.1"
_REPORT_WAIT_S = 10
_MAX_REPORT_CHARS = 4000


def check() -> None:
    """Raise ConfigError unless the SDK is installed and has Vast's variables. Imports nothing."""
    try:
        importlib.metadata.version("vastai")
    except importlib.metadata.PackageNotFoundError:
        raise ConfigError(f"Vast's SDK is not installed: run `pip install vastai=={TESTED}`.") from None
    published = f"VAST_TCP_PORT_{os.environ.get('WORKER_PORT')}"
    # Without REPORT_ADDR the SDK would fall back on Vast's public address.
    for name in ("CONTAINER_ID", "REPORT_ADDR", "PUBLIC_IPADDR", "WORKER_PORT", published):
        value = os.environ.get(name, "")
        if not value and name == published:
            raise ConfigError(f"{name} is not set: publish WORKER_PORT in the template's Docker options.")
        if not value:
            raise ConfigError(f"{name} is not set, as it is on Vast.ai. Elsewhere, run `stoker serve`.")
        if name in ("CONTAINER_ID", "WORKER_PORT") and not value.isdecimal():
            raise ConfigError(f"{name}={value!r} is not accepted: it must be a whole number.")


def load() -> None:
    """Import the SDK, which takes a second, and keep its chatter and callers' keys out of the log."""
    version = importlib.metadata.version("vastai")
    try:
        from vastai.serverless.server.lib import backend, metrics, server
    except ImportError as error:
        raise ConfigError(f"vastai {version} does not load ({error}): install version {TESTED}.") from None
    if version != TESTED:
        log.warning("vastai is %s; Stoker is tested with %s. Set SDK_VERSION=%s.", version, TESTED, TESTED)
    for module in (backend, metrics, server):
        module.log.setLevel(logging.WARNING)
        module.log.handlers[:] = log.handlers
        module.log.propagate = False
        module.log.addFilter(_without_signature)
    logging.getLogger("aiohttp.access").disabled = True  # Vast's client puts its API key in the URL


def _without_signature(record: logging.LogRecord) -> bool:
    if str(record.msg).startswith("Signature error"):  # the SDK quotes the caller at any length
        record.msg = "Refused a request with a bad signature."
    return True


async def report_failure(message: str) -> bool:
    """Put the worker in error on Vast's console, with the cause. True if Vast took the report."""
    load()
    from vastai.serverless.server.lib.backend import VERSION
    from vastai.serverless.server.lib.metrics import Metrics

    metrics = Metrics(version=VERSION, mtoken=os.environ.get("MASTER_TOKEN", ""))
    metrics._model_errored(message[:_MAX_REPORT_CHARS])
    metrics.update_pending = True  # the SDK clears this once a report has arrived
    async with contextlib.aclosing(metrics):
        await _report(metrics)
    return not metrics.update_pending


async def _report(metrics: Any) -> None:
    """Report now. The SDK would wait up to 10 s to report readiness or a failure."""
    with contextlib.suppress(TimeoutError):
        await aio.within(_REPORT_WAIT_S, metrics._Metrics__send_metrics_and_reset())


class Worker:
    """The SDK's Worker, forwarding by `session`.

    It is given no health check: one failure would be final, though the supervisor restarts the engine.
    """

    def __init__(self, routes: Sequence[str], settings: VastSettings, gate: "Gate", session: "ClientSession"):
        import vastai
        from aiohttp import web

        from stoker.platforms.vast.gate import refuse_session

        self._settings = settings
        self._listening = False
        self._may_benchmark = asyncio.Event()
        handlers = [self._route(route, response_generator=gate.relay) for route in routes]
        handlers[0].benchmark_config = vastai.BenchmarkConfig()  # required now, and replaced in `score`
        root = logging.getLogger()
        root_level = root.level
        root_handlers = list(root.handlers)
        try:
            self._sdk = vastai.Worker(vastai.WorkerConfig(handlers=handlers, lifecycle=self._lifecycle()))
        except ValueError as error:
            raise ConfigError(f"Vast's SDK does not accept a variable, likely UNSECURED: {error}.") from None
        finally:  # the SDK turns on debug logging for the whole process
            root.setLevel(root_level)
            root.handlers[:] = root_handlers
        self._sdk.routes = [web.post(route.path, gate.guard(route.handler)) for route in self._sdk.routes]
        self._backend = self._sdk.backend
        self._metrics = self._backend.metrics
        self._backend.session = session
        # With no token, its update route would be open to anyone.
        self._backend.mtoken = self._backend.mtoken or secrets.token_hex()
        for action in ("create", "end", "get", "health"):
            setattr(self._backend, f"session_{action}_handler", refuse_session)
        if self._backend.unsecured:
            log.warning("UNSECURED is set: signatures are not checked, so anyone can use this worker.")

    @contextlib.asynccontextmanager
    async def running(self, host: str | None, began: float) -> AsyncIterator[None]:
        """Listen and report. `began` is when loading started, by `time.time()`."""
        from aiohttp import web
        from vastai.serverless.server.lib import server

        from stoker.web.connections import Runner
        from stoker.web.tracing import traced

        def runner(app: web.Application, **options: Any) -> Runner:
            return Runner(traced(app), **options)

        server.web = types.SimpleNamespace(**{**vars(web), "AppRunner": runner})
        self._metrics.system_metrics.model_loading_start = began
        # An SDK that cannot listen does not raise: it logs why, and idles while the GPU is billed.
        complaints: list[logging.LogRecord] = []
        server.log.addFilter(complaints.append)
        task = asyncio.create_task(self._sdk.run_async(host=host, backlog=2048))
        try:
            await aio.until(lambda: self._listening or complaints)
            server.log.removeFilter(complaints.append)
            if not self._listening:
                raise HostError(
                    f"{complaints[0].getMessage()}. Check HOST, WORKER_PORT, WORKER_HTTP_PORT (by default "
                    "the next port) and, with USE_SSL, the certificate."
                )
            yield
        finally:
            await aio.cancel(task)
            await self._metrics.aclose()

    async def score(self, plan: Plan, saved_in: Path, share_written: Callable[[], float]) -> float:
        """Have the SDK run the benchmark, unless `saved_in` exists. The score is 0 if it failed.

        The SDK counts the tokens that were asked for. `share_written` gives the share that the engine wrote.
        """
        from vastai.serverless.server import worker

        runs = worker.BenchmarkConfig(generator=plan.payload, runs=plan.runs, concurrency=plan.concurrency)
        config = worker.WorkerConfig(handlers=[self._route(plan.route, benchmark_config=runs)])
        self._backend.benchmark_handler = worker.EndpointHandlerFactory(config).get_benchmark_handler()
        worker.backend.BENCHMARK_INDICATOR_FILE = str(saved_in)
        run_benchmark = self._backend._Backend__run_benchmark

        async def corrected_benchmark() -> float:
            score = float(await run_benchmark()) * share_written()
            if score:
                saved_in.write_text(str(score))
            return score

        self._backend._Backend__run_benchmark = corrected_benchmark
        self._may_benchmark.set()
        await aio.until(lambda: self._metrics.system_metrics.model_is_loaded)
        return float(self._metrics.model_metrics.max_throughput)

    async def report(self) -> None:
        await _report(self._metrics)

    @property
    def error(self) -> str | None:
        message: str | None = self._metrics.model_metrics.error_msg
        return message

    async def has_key(self) -> None:
        """Wait for Vast's public key. Without it the SDK answers 401, which clients do not retry."""
        await aio.until(lambda: self.error or self._backend._pubkey is not None or self._backend.unsecured)
        if self.error:
            raise HostError(f"{self.error}. Check REPORT_ADDR and this machine's network.")

    def _route(self, route: str, **options: Any) -> Any:
        from vastai import HandlerConfig

        settings = self._settings
        max_wait_s = settings.vast_tgi_max_queue_time if route in TGI_ROUTES else settings.vast_max_queue_time
        return HandlerConfig(
            route,
            allow_parallel_requests=True,
            max_queue_time=max_wait_s,
            request_parser=functools.partial(payload.unwrap, route),
            workload_calculator=lambda body: payload.workload(route, body, settings),
            **options,
        )

    @contextlib.asynccontextmanager
    async def _lifecycle(self) -> AsyncIterator[None]:
        """The SDK enters this once it listens, and benchmarks when that is done."""
        self._listening = True
        await self._may_benchmark.wait()
        yield

"""A Vast worker's life: start the engine, report while it loads, benchmark, serve, drain, stop."""

import asyncio
import contextlib
import gc
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from engine.calls.request import ROUTES
from engine.runtime.machine import Machine
from engine.runtime.supervisor import Supervisor
from stoker import lifecycle
from stoker.dialects import spoken
from stoker.jobs import Handler
from stoker.platforms.http.settings import HttpSettings
from stoker.platforms.vast import benchmark, sdk
from stoker.platforms.vast.logfile import LogFile
from stoker.platforms.vast.settings import VastSettings
from utils import JobInput, aio
from utils.errors import ConfigError, EngineUnavailable, HostError, StokerError
from utils.settings import ServerSettings, Settings, environ

if TYPE_CHECKING:
    from stoker.platforms.vast.gate import Gate
    from stoker.platforms.vast.model_server import Bridge

log = logging.getLogger("stoker")

_LAUNCH_WAIT_S = 2
_LAST_WORDS_S = 2
_HEALTH_WAIT_S = 10


def run(handler_file: Path | None) -> None:
    """Return after SIGTERM or SIGINT. A worker that cannot start or go on tells Vast why, and raises it."""
    try:
        environ.export_dotenv()
        sdk.check()
        settings = lifecycle.prepare()
        lifecycle.run(_Life(lifecycle.load_handler(handler_file), settings).run())
    except StokerError as error:
        with contextlib.suppress(ConfigError):  # with no SDK, or away from Vast, there is no one to tell
            sdk.check()
            lifecycle.run(sdk.report_failure(error.message))
        raise


class _Life:
    def __init__(self, handler: Handler, settings: Settings) -> None:
        self.handler, self.settings = handler, settings
        self.vast, self.server = VastSettings.load(), ServerSettings.load()
        self.max_body_bytes = int(HttpSettings.load().max_body_mb * 1e6)
        path = self.vast.vast_log_file
        self.log_file = LogFile(path, settings, self.vast) if path else None
        self.began = time.time()
        self.stop, self.hurry = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        lifecycle.on_signals(lambda: (self.hurry if self.stop.is_set() else self.stop).set())
        async with Supervisor(self.settings, on_platform=True) as self.supervisor:
            # The engine goes first, unless it has a download to wait for, during which Vast wants reports.
            await aio.first_of(self.supervisor.launched.wait(), asyncio.sleep(_LAUNCH_WAIT_S))
            from stoker.platforms.vast.gate import Gate
            from stoker.platforms.vast.model_server import serving

            await aio.in_thread(sdk.load)
            gate = Gate(self.max_body_bytes)
            routes = list(dict.fromkeys((*ROUTES, *spoken.ROUTES, *self.settings.extra_routes)))
            async with serving(self.handler, self.settings) as bridge:
                worker = sdk.Worker(routes, self.vast, gate, bridge.session)
                async with worker.running(self.server.host, self.began):
                    try:
                        await aio.first_of(self._engine_fails(), self._serve(worker, gate, bridge))
                    finally:
                        await self._send_away(gate)

    async def _serve(self, worker: sdk.Worker, gate: "Gate", bridge: "Bridge") -> None:
        await aio.first_of(self._get_ready(worker, gate, bridge), self.stop.wait())
        await self.stop.wait()
        gate.open = False
        log.info("Stopping, with %d requests to finish.", gate.inside)
        await aio.first_of(
            gate.empty.wait(), self.hurry.wait(), asyncio.sleep(self.settings.shutdown_timeout)
        )

    async def _get_ready(self, worker: sdk.Worker, gate: "Gate", bridge: "Bridge") -> None:
        await worker.has_key()
        machine = await aio.in_thread(Machine.detect)
        profile = await self.supervisor.ready()
        if self.log_file:
            await self.log_file.loaded()
        engine = self.supervisor.link.backend.name
        plan = benchmark.plan(self.vast, engine, profile.context)
        saved_in = benchmark.score_file(plan, self.settings, engine, profile, machine)
        if saved_in.exists():
            log.info("Start-up: using the score saved in %s", saved_in)
        else:
            shape = f"{plan.words} words, {plan.tokens} tokens, {plan.concurrency} at once, {plan.runs} runs"
            log.info("Start-up: benchmark on %s: %s", plan.route, shape)
        if not (score := await worker.score(plan, saved_in)):
            raise HostError(
                f"The start-up benchmark failed on {plan.route}: {bridge.last_refusal or worker.error} "
                "(see VAST_BENCHMARK_ROUTE and its neighbours)."
            )
        JobInput({})  # builds the validator, which the first request would otherwise wait for
        gc.freeze()  # or each full collection would walk every imported module, stalling all streams
        gate.open = True
        log.info("Start-up: taking requests after %.2f s, at %.1f tokens/s", time.time() - self.began, score)
        await worker.report()

    async def _engine_fails(self) -> NoReturn:
        if self.log_file:
            await aio.first_of(self.supervisor.failed(), self.log_file.follow(self._healthy))
        raise await self.supervisor.failed()

    async def _healthy(self) -> bool:
        link = self.supervisor.link
        status, _ = await link.client.probe(link.backend.health_path, timeout_s=_HEALTH_WAIT_S)
        return 0 < status < 500

    async def _send_away(self, gate: "Gate") -> None:
        """Requests that remain get a 503 or an error event, not a cut connection."""
        gate.open = False
        leaving = EngineUnavailable("The worker is shutting down.")
        self.supervisor.link.fail(leaving)
        self.supervisor.link.client.abort(leaving)
        await aio.first_of(gate.empty.wait(), asyncio.sleep(_LAST_WORDS_S))

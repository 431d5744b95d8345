"""A Vast worker's life: start the engine, report while it loads, benchmark, serve, drain, stop."""

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from engine.runtime.machine import Machine
from stoker import lifecycle
from stoker.jobs import Handler
from stoker.lifecycle import Lifecycle
from stoker.platforms.http.settings import HttpSettings
from stoker.platforms.vast import benchmark, sdk
from stoker.platforms.vast.logfile import LogFile
from stoker.platforms.vast.settings import VastSettings
from utils import aio
from utils.errors import ConfigError, HostError, StokerError
from utils.routes import ROUTES
from utils.settings import ServerSettings, Settings, environ

if TYPE_CHECKING:
    from stoker.platforms.vast.gate import Gate
    from stoker.platforms.vast.model_server import ModelServer

log = logging.getLogger("stoker")

_LAUNCH_WAIT_S = 2
_HEALTH_WAIT_S = 10
# Vast's engine templates copy MODEL_NAME into one of these, and start a server of their own with it.
_TEMPLATE_PORTS = {"LLAMA_MODEL": 18000, "VLLM_MODEL": 18000, "OLLAMA_MODEL": 11434}


def run(load_handler: Callable[[], Handler], *, under_start_script: bool = False) -> None:
    """Return after SIGTERM or SIGINT. A worker that cannot start or go on tells Vast why, and raises it.

    Vast's start script answers a failing exit with a report of its own, which would replace the cause. So
    `under_start_script`, a cause that has reached Vast is printed and not raised.
    """
    try:
        environ.export_files()
        sdk.check()
        settings = lifecycle.prepare()
        _warn_of_a_second_engine(settings)
        lifecycle.run(_Worker(load_handler(), settings).run())
    except StokerError as error:
        with contextlib.suppress(ConfigError):  # with no SDK, or away from Vast, there is no one to tell
            sdk.check()
            if lifecycle.run(sdk.report_failure(error.message)) and under_start_script:
                print(f"Error: {error.message}", file=sys.stderr)
                return
        raise


def _warn_of_a_second_engine(settings: Settings) -> None:
    for variable, port in _TEMPLATE_PORTS.items():
        if os.environ.get(variable) and not settings.engine_url:
            log.warning(
                "%s is set, so this template starts a server of its own, and Stoker's engine will share the "
                "GPU with it. To use the template's, set ENGINE_URL=http://127.0.0.1:%d.",
                variable,
                port,
            )


class _Worker:
    def __init__(self, handler: Handler, settings: Settings) -> None:
        self.handler = handler
        self.settings = settings
        self.vast = VastSettings.load()
        self.server = ServerSettings.load()
        self.http = HttpSettings.load()
        path = self.vast.vast_log_file
        self.log_file = LogFile(path, settings, self.vast) if path else None
        self.began = time.time()
        self.life = Lifecycle(settings, on_platform=True)
        self.engines = self.life.engines

    async def run(self) -> None:
        async with self.life as life:
            # Launch the engine before the slow imports below. But Vast wants reports during a download.
            await aio.first_of(self.engines.main.launched.wait(), asyncio.sleep(_LAUNCH_WAIT_S))
            from stoker.platforms.vast.gate import Gate
            from stoker.platforms.vast.model_server import serving

            await aio.in_thread(sdk.load)
            gate = Gate(life, self.http.max_body_bytes)
            routes = list(dict.fromkeys((*ROUTES, *self.settings.extra_routes)))
            async with serving(self.handler, life, self.http.keep_alive) as server:
                worker = sdk.Worker(routes, self.vast, gate, server.session)
                async with worker.running(self.server.host, self.began):
                    ends = (self._engine_fails(), self._serve(worker, gate, server), life.stop.wait())
                    try:
                        await aio.first_of(*ends)
                    finally:
                        # If one of several engines has failed, the others can still finish their jobs.
                        can_finish = life.stop.is_set() or len(self.engines.links) > 1
                        await life.drain(finish=gate.open and can_finish)

    async def _serve(self, worker: sdk.Worker, gate: "Gate", server: "ModelServer") -> None:
        await worker.has_key()
        machine = await aio.in_thread(Machine.detect)
        await self.engines.ready()
        route = benchmark.route(self.vast, self.engines)
        profile = await self.engines.link(route).ready()
        if self.log_file:
            await self.log_file.loaded()
        backend = self.engines.link(route).backend
        vast = self.vast.model_copy(update={"vast_benchmark_route": route})
        plan = benchmark.plan(vast, backend, profile.context, profile.slots)
        saved_in = benchmark.score_file(plan, self.settings, backend.name, profile, machine)
        if saved_in.exists():
            log.info("Start-up: using the score saved in %s", saved_in)
        else:
            shape = f"{plan.words} words, {plan.tokens} tokens, {plan.concurrency} at once, {plan.runs} runs"
            log.info("Start-up: benchmark on %s: %s", plan.route, shape)

        def share_written() -> float:
            asked_for = server.answers * plan.tokens
            return min(server.tokens_written / asked_for, 1) if asked_for else 1

        score = await worker.score(plan, saved_in, share_written)
        if not score:
            raise HostError(
                f"The start-up benchmark failed on {plan.route}: {server.last_refusal or worker.error} "
                "(see VAST_BENCHMARK_ROUTE and its neighbours)."
            )
        lifecycle.warm_up()
        gate.open = True
        log.info("Start-up: taking requests after %.2f s, at %.1f tokens/s", time.time() - self.began, score)
        await worker.report()
        await asyncio.Future()

    async def _engine_fails(self) -> NoReturn:
        if self.log_file:
            follow = self.log_file.follow(lambda: self.engines.main.answers(_HEALTH_WAIT_S))
            await aio.first_of(self.engines.failed(), follow)
        raise await self.engines.failed()

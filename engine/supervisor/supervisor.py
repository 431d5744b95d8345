"""Owns the engine's life: start, ready, restart, stop. One task changes the state; callers wait on it."""

import asyncio
import contextlib
import functools
import itertools
import logging
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from engine.launch import LOOPBACK, Launch, Planner
from engine.link import Link
from engine.roles import Role
from engine.runtime import diagnosis, ports
from engine.runtime.machine import Machine
from engine.runtime.process import Process
from engine.scheduler.losses import Exited, Hang
from engine.scheduler.search import CulpritSearch
from engine.supervisor.announce import announce
from engine.supervisor.health import HealthMonitor
from engine.supervisor.planning import Planning, SuspectedOutOfMemory
from engine.supervisor.probe import DYING_S, prove_working
from engine.supervisor.restarts import RestartBudget
from utils import aio
from utils.errors import (
    EngineDied,
    EngineUnavailable,
    HostError,
    OutOfMemory,
    Overloaded,
    StartupError,
    StokerError,
)

log = logging.getLogger("stoker.engine")

_CRASH_CODES = (-signal.SIGSEGV, 128 + signal.SIGSEGV)  # the second from behind a shell
# Of a start that failed with no cause given. On a busy machine, llama-server often loses its last lines.
_MOST_REPEATS = 3
_READY_POLL_S = 0.02
_READY_TIMEOUT_S = 5
_LAST_LINES = 100  # of a dead engine's output, in which the cause stands before a backtrace


class Supervisor:
    """Runs one engine in the background, from `start` to `stop`, as often as asked.

    With ENGINE_URL it starts nothing, and only follows that server's health. `on_platform` makes it an
    error to name no model.
    """

    def __init__(self, role: Role, *, on_platform: bool = False) -> None:
        self.role = role
        self.settings = role.settings
        self._on_platform = on_platform
        self._label = f"{role.label} engine" if role.task or role.name else "engine"
        self.link = Link(role.settings, supervised=True, task=role.task, name=role.name)
        self._scheduler = self.link.scheduler
        self._health = HealthMonitor(self.link)
        self.machine = Machine()
        self.restarts = 0
        self._budget = RestartBudget(self.settings.max_restarts)
        self.planned = asyncio.Event()  # its weights are on disk, or never will be
        self.launched = asyncio.Event()  # the program runs, or never will
        self.gave_up = asyncio.Event()  # the scheduler's `failure` says why
        self._task: asyncio.Task[None] | None = None
        self._planning: Planning | None = None
        self._process: Process | None = None
        self._reserved_port: socket.socket | None = None

    @property
    def _launch(self) -> Launch | None:
        return self._planning.launch if self._planning else None

    def start(self, after: "asyncio.Future[None] | None" = None) -> None:
        """Plan and start the engine, unless it runs. An earlier failure is forgotten.

        One of EXTRA_MODELS is only planned, and waits for `load`. Planning begins once `after` is done.
        """
        if self._task is None or self._task.done():
            self._scheduler.reset()
            self.launched.clear()
            self.gave_up.clear()
            self._budget = RestartBudget(self.settings.max_restarts)
            self._task = asyncio.create_task(self._giving_up_on_failure(self._run, after))

    async def stop(self) -> None:
        """End the engine. Requests in flight fail, and others wait for the next `start`."""
        await aio.cancel(*filter(None, [self._task]))
        self._scheduler.hold()
        self._scheduler.recovers = False
        self._scheduler.settle()
        await self._end_process()
        if self._reserved_port:
            self._reserved_port.close()
            self._reserved_port = None

    def give_up(self, error: StokerError) -> None:
        self.link.fail(self.role.reworded(error))
        for event in (self.planned, self.launched, self.gave_up):
            event.set()

    async def _end_process(self) -> None:
        self.link.client.abort(EngineUnavailable("The engine was stopped."))
        await self.link.client.close()  # first: llama.cpp and vLLM do not exit while requests are open
        if self._process:
            await self._process.stop()
            self._process = None

    async def _giving_up_on_failure(self, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            await work(*arguments)
        except StokerError as error:
            self.give_up(error)
        except Exception as error:
            log.exception("The supervisor failed.")
            self.give_up(HostError(f"The engine could not be started: {type(error).__name__}: {error}"))

    async def _run(self, after: "asyncio.Future[None] | None") -> None:
        if self.role.name:
            self._scheduler.open()
            await self._scheduler.pause()
        if after:
            await asyncio.shield(after)
        await self._plan()
        self.planned.set()
        if not self.role.name:
            await self._first_start()
            await self._keep_alive()

    # Loading on demand

    @property
    def on_demand(self) -> Mapping[str, Path]:
        """The adapters from LORA_SOURCES that the engine has, or would be started with."""
        return self.link.live_adapters or (self._planning.on_demand if self._planning else {})

    async def unload(self) -> None:
        """A planned pause: the engine is stopped once its answers have paused or ended. None is lost."""
        await self._scheduler.pause()
        self._health.is_unloaded = True
        await aio.cancel(*filter(None, [self._task]))
        await self._end_process()
        self._scheduler.engine_stopped()

    async def load(self, on_demand: Mapping[str, Path] | None = None) -> None:
        """Start an unloaded engine, with these adapters or else those that it had. If not, raise."""
        planning = self._planning
        assert planning
        self._health.is_unloaded = True
        names = list(self.on_demand if on_demand is None else on_demand)
        await aio.in_thread(lambda: planning.renew(on_demand))
        if self.link.profile is None:
            await self._first_start()
        elif on_demand:  # if this fails, one of them may be broken, which is for the caller to find out
            await self._start()
        else:
            await self._start_as_before()
        self._task = asyncio.create_task(self._giving_up_on_failure(self._keep_alive))
        await self._scheduler.keep_only(names)

    async def _start_as_before(self) -> None:
        """The plan has worked, so a failure is met as a crash is, and not with a smaller plan."""
        try:
            await self._start()
        except StartupError as failure:
            self._budget.begin()
            spend = functools.partial(self._budget.spend, failure, has_suspects=False)
            await self._restart(failure.message, spend, is_free=False)

    async def fetch_adapter(self, source: str) -> Path:
        planning = self._planning
        assert planning
        return await aio.in_thread(lambda: planning.fetch_adapter(source))

    # Starting

    def planner(self, port: int = 0) -> Planner:
        """It blocks."""
        self.machine = Machine.detect()
        return self.role.planner(self.machine, port, on_platform=self._on_platform)

    async def _plan(self) -> None:
        if self.settings.engine_url:
            return

        def plan(port: int) -> Planning:
            with self.role.planning(self.link.backend):
                return Planning(self.link.backend, self.planner(port))

        began = time.monotonic()
        self._reserved_port = self._reserved_port or ports.reserve(LOOPBACK)
        port = self._reserved_port.getsockname()[1]
        self._planning = await aio.in_thread(lambda: plan(port))
        launch = self._launch
        assert launch
        self.link.client.url = launch.url or f"http://{LOOPBACK}:{port}"
        self.link.client.api_key = launch.api_key or self.link.client.api_key
        source = f" (weights: {launch.weights.source})" if launch.weights else ""
        log.info("Start-up: program and model found in %.2f s%s", time.monotonic() - began, source)

    async def _first_start(self) -> None:
        repeats = 0
        while True:
            try:
                return await self._start()
            except StartupError as error:
                code = await self._unexplained_exit(error)
                # A crash while loading is how a failed allocation ends, whether or not its line was printed.
                if code in _CRASH_CODES and await self._replanned(SuspectedOutOfMemory(error.message)):
                    continue
                if code is not None and repeats < _MOST_REPEATS:
                    log.warning("The engine exited without saying why, and is started once more.")
                    repeats += 1
                elif not await self._replanned(error):
                    raise self._planning.verdict(error) if self._planning else error from None

    async def _unexplained_exit(self, error: StartupError) -> int | None:
        """The exit code of an engine that has dropped the lines that say why it failed; else None."""
        if self._process is None or type(error) is not HostError:
            return None
        code = await self._process.exited()
        is_silent = code in (1, *_CRASH_CODES) and self.link.backend.exited_silently(
            list(self._process.output)
        )
        return code if is_silent else None

    async def _replanned(self, error: StartupError) -> bool:
        planning = self._planning
        return planning is not None and await aio.in_thread(lambda: planning.replan(error))

    async def _start(self) -> None:
        began = time.monotonic()
        limit_s = self.settings.startup_timeout
        name = self.link.backend.name
        process = self._process = self._launch.start(self._label) if self._launch else None
        self.launched.set()

        def too_slow() -> StartupError:
            late = f"was not ready in {limit_s:g} s (STARTUP_TIMEOUT)"
            if process is None:
                return HostError(f"The engine at {self.link.client.url} {late}.")
            return HostError(f"{name} {late} and was stopped. {diagnosis.last_output(process.output)}")

        try:
            waits = [process.fails(name, self.link.backend.patterns)] if process else []
            await aio.within(limit_s, aio.first_of(*waits, self._come_up()), too_slow)
            output = list(process.output) if process else []
            needs_gpu = self._on_platform and not self.settings.allow_cpu
            announce(self.link, self._launch, output, self.machine, time.monotonic() - began, needs_gpu)
        except StokerError:
            if process:
                await process.stop(force=True)
            raise
        if process and self._planning:
            self._planning.remember()
            process.log_line = self.link.backend.log_line

    async def _come_up(self) -> None:
        for attempts in itertools.count(1):
            if await self.answers(_READY_TIMEOUT_S):
                with contextlib.suppress(EngineUnavailable, Overloaded):
                    await self.link.look_up(launch=self._launch)
                    return
            if self._launch is None and attempts == 50:
                log.warning("Waiting for the engine at %s (ENGINE_URL) to answer.", self.link.client.url)
            await asyncio.sleep(_READY_POLL_S if attempts < 1000 else 5 * _READY_POLL_S)

    async def answers(self, timeout_s: float) -> bool:
        return await self._health.answers(timeout_s)

    # Staying up

    async def _keep_alive(self) -> None:
        self._scheduler.recovers = self._process is not None  # a server at ENGINE_URL is only waited for
        suspected: set[bytes] = set()
        while True:
            self._scheduler.open()
            loss = await self._until_lost(self._health.follow())
            assert loss
            search = CulpritSearch(self._scheduler, loss, suspected)
            await self._recover(loss, search)
            suspected = search.fingerprints

    async def _recover(self, first: EngineUnavailable, search: CulpritSearch) -> None:
        """Return once the engine runs and its suspects have been tried. Jobs wait all the while."""
        loss: EngineUnavailable | None = first
        budget = self._budget
        budget.begin()
        while loss:
            cause, was_shrunk = await self._end_lost_engine(loss)
            if was_shrunk:  # the engine lacked memory, which is no request's fault
                search.suspects.clear()
            culprit = search.culprit(loss) if search.suspects else None
            if culprit:
                log.error("A request to %s brings the %s down, and is refused.", culprit.path, self._label)
            spend = functools.partial(budget.spend, first, has_suspects=bool(search.suspects))
            is_free = culprit is not None and budget.refund(self._scheduler.answered)
            await self._restart(cause, spend, is_free=is_free)
            loss = await self._until_lost(search.hold_trials(self._probe, self._health.patience_s))
        budget.settle(first)

    async def _restart(self, cause: str, spend: Callable[[], Awaitable[None]], *, is_free: bool) -> None:
        """Start the engine until it comes up, or `spend` raises. Each failed start counts as a restart."""
        while True:
            log.error("%s", self.role.reworded(StokerError(cause)).message)
            if not is_free:
                await spend()
            self.restarts += 1
            try:
                if self._planning:
                    await aio.in_thread(self._planning.renew)
                return await self._start()
            except StartupError as failure:  # the GPU's memory may not have been given back yet
                cause = failure.message
                is_free = False

    async def _probe(self, after_long_prompt: bool) -> None:
        # The engine cannot be stopped within a batch of a long prompt, and is silent for as long.
        patience_s = self.settings.stall_timeout if after_long_prompt else self._health.patience_s
        try:
            await prove_working(self.link, patience_s)
        except (Hang, EngineDied):
            raise
        except EngineUnavailable:
            await asyncio.sleep(DYING_S)  # if the engine is exiting, that is the better description
            raise

    async def _end_lost_engine(self, loss: StokerError) -> tuple[str, bool]:
        """End what is left of the engine. Returns the cause, and whether the next start is smaller."""
        self.link.client.abort(loss)
        if not self._process:
            return loss.message, False
        await self._process.stop(force=True)
        cause = f"{loss.message} {diagnosis.last_output(self._process.output)}"
        found = diagnosis.find_cause(list(self._process.output)[-_LAST_LINES:], self.link.backend.patterns)
        lacked_memory = found is not None and found[0] is diagnosis.Cause.MEMORY
        return cause, lacked_memory and await self._replanned(OutOfMemory(cause))

    async def _until_lost(self, work: Awaitable[None]) -> EngineUnavailable | None:
        """None if `work` ends first."""

        oom_kills_before = _oom_kills()

        async def ends(process: Process) -> None:
            code = await process.exited()
            raise Exited(code, lacked_memory=_oom_kills() > oom_kills_before)

        try:
            await aio.first_of(*([ends(self._process)] if self._process else []), work)
        except EngineUnavailable as error:
            return error
        return None


def _oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory; 0 where it does not say."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as counters:
        return sum(int(line.split()[1]) for line in counters if line.startswith("oom_kill "))
    return 0

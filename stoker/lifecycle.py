"""A worker's life at every entry point: settings, handler, engines, signals, warm-up and draining."""

import asyncio
import contextlib
import functools
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

from engine.engines import Engines
from engine.link import Link
from stoker import deadline, hooks
from utils import JobInput, aio, logs, outlet
from utils.errors import EngineUnavailable
from utils.scope import Scope
from utils.settings import Settings, environ, other_workers

T = TypeVar("T")

log = logging.getLogger("stoker.lifecycle")

LOCAL_QUEUE_VARIABLE = "STOKER_DEV"  # `stoker dev` sets it in its workers
LOCAL_CALLER_FIELD = "stokerCaller"  # in a job from `stoker dev`, the name of its key

_IMAGE_PREFIX = "/opt/stoker/venv"  # where the Dockerfile installs Stoker
_ERROR_GRACE_S = 10  # past SHUTDOWN_TIMEOUT, for jobs to send their errors
_CLOSING_S = 40  # for the handler's lifespans and recorders, and for the engines


class Lifecycle:
    """`async with life` takes over the signals and runs the engines. The entry point works inside."""

    def __init__(self, settings: Settings, *, on_platform: bool = False, on_queue: bool = False) -> None:
        self.settings = settings
        # On the user's own machine, a worker may run the demo model, and on the CPU.
        on_runpod = on_queue and LOCAL_QUEUE_VARIABLE not in os.environ
        alongside = functools.partial(_hooks, settings, on_queue)
        self.engines = Engines(settings, on_platform=on_platform or on_runpod, alongside=alongside)
        self.stop = asyncio.Event()  # set by the first signal
        self._hurry = asyncio.Event()  # set by a second
        self.running: dict[Scope, Link] = {}  # the jobs that were taken on, and their engines
        self._idle = asyncio.Event()
        self._signals = 0
        self._is_closing = False

    async def __aenter__(self) -> "Lifecycle":
        self.take_signals()
        await self.engines.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_closing = True
        deadline.move(_CLOSING_S)
        await self.engines.__aexit__()

    def take_signals(self) -> None:
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, self._signalled)
            signal.signal(number, functools.partial(self._set_deadline, signal.getsignal(number)))

    def _set_deadline(self, loops_own: Any, number: int, frame: object) -> None:
        """Python calls this even while a handler blocks the loop."""
        self._signals += 1
        if not self._is_closing:
            limit_s = self.settings.shutdown_timeout if self._signals == 1 else 0
            deadline.move(limit_s + _ERROR_GRACE_S, only_closer=True)
        loops_own(number, frame)

    def _signalled(self) -> None:
        (self._hurry if self.stop.is_set() else self.stop).set()

    def hold(self, scope: Scope, route: str) -> None:
        """Have `drain` wait for this job, until `release`."""
        self.running[scope] = self.engines.link(route)
        self._idle.clear()

    def release(self, scope: Scope) -> None:
        del self.running[scope]
        if not self.running:
            self._idle.set()

    async def drain(self, error_grace_s: float = 2, *, finish: bool = True) -> None:
        """Let jobs finish until the deadline or a second signal. The rest get time to send their error."""
        limit_s = self.settings.shutdown_timeout
        self.stop.set()
        deadline.move(limit_s + _ERROR_GRACE_S)
        has_loaded = any(link.profile for link in self.running.values())
        if finish and has_loaded:
            log.info("Stopping: running jobs get up to %g s to finish (SHUTDOWN_TIMEOUT).", limit_s)
            await aio.first_of(self._idle.wait(), self._hurry.wait(), asyncio.sleep(limit_s))
        stopped = f"The worker was stopped before the job finished (SHUTDOWN_TIMEOUT is {limit_s:g} s)."
        for scope in self.running:
            scope.tripwire.trip(EngineUnavailable(f"{stopped} It is shutting down."))
        if self.running:
            await aio.first_of(self._idle.wait(), asyncio.sleep(error_grace_s))
        deadline.move(deadline.LEFTOVERS_S if self.running else _CLOSING_S)


@contextlib.asynccontextmanager
async def _hooks(settings: Settings, on_queue: bool) -> AsyncIterator[None]:
    if "runpod" in sys.modules and not on_queue:  # the handler may use what the SDK offers on the queue
        from stoker import runpod_sdk

        await runpod_sdk.stand_in_for_the_queue()
    async with hooks.running(settings.startup_timeout):
        yield


def stop_signals() -> list[signal.Signals]:
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # respect nohup
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def prepare(*, prints_answers: bool = False, is_local: bool = False) -> Settings:
    """Export .env and stoker.toml, check the settings and start logging.

    The log of a command that `is_local`, or of a worker of `stoker dev`, is quiet unless more is wanted.
    """
    if not prints_answers:
        outlet.install("stderr", "stdout")
    elif not sys.stderr.isatty():  # on a terminal, the log and the answer must keep their order
        outlet.install("stderr")
    logs.configure("info")
    environ.export_files()
    settings = Settings.load()
    is_local = is_local or LOCAL_QUEUE_VARIABLE in os.environ
    logs.configure(settings.log_level, quiet=is_local and not _wants_full_log(settings))
    if settings.log_format == "json":
        logs.write_json()
    for notice in other_workers.notices(environ.environment(), settings.engine):
        logging.getLogger("stoker.settings").warning("%s", notice)
    return settings


def _wants_full_log(settings: Settings) -> bool:
    is_asked_for = bool(os.environ.get(logs.VERBOSE_VARIABLE)) or settings.log_level == "debug"
    return (
        is_asked_for or settings.log_content or settings.log_format == "json" or sys.prefix == _IMAGE_PREFIX
    )


def run(main: Coroutine[Any, Any, T]) -> T:
    import uvloop

    async def then_leave() -> T:
        try:
            return await main
        finally:
            deadline.move(deadline.LEFTOVERS_S)

    with deadline.watched():
        return uvloop.run(then_leave())


def warm_up() -> None:
    """Call this once the imports are over, before the first job."""
    JobInput({})  # builds the validator, which the first job would otherwise wait for
    gc.freeze()  # or each full collection would walk every imported module, stalling all streams
    gc.set_threshold(20_000)  # a job makes hundreds of objects, which nearly all go without the collector
    gc.enable()

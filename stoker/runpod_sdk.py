"""The parts of the RunPod SDK that Stoker keeps: its fitness checks, heartbeat and credentials."""

import asyncio
import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import signal
import stat
import sys
import types
from collections.abc import Iterator
from typing import Any

from utils import aio, reaper
from utils.errors import FaultyHost


class _Deferred(types.ModuleType):
    """Stands in for a module until something really uses it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@functools.cache
def load() -> Any:
    """Import `runpod` without its two slowest steps, neither of which a worker uses.

    It asks `cpuinfo` for the processor's name, which sleeps a second in a subprocess, and it
    imports paramiko for its command line.
    """
    stand_ins = {name: _Deferred(name) for name in ("cpuinfo", "paramiko") if name not in sys.modules}
    if "cpuinfo" in stand_ins:
        vars(stand_ins["cpuinfo"])["get_cpu_info"] = dict
    sys.modules.update(stand_ins)
    try:
        runpod = importlib.import_module("runpod")
    finally:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]
    # At its default level the SDK logs every generated chunk. The handler may have imported it already.
    if not (os.environ.get("RUNPOD_LOG_LEVEL") or os.environ.get("RUNPOD_DEBUG_LEVEL")):
        runpod.RunPodLogger().level = "INFO"
    return runpod


def check_fitness() -> None:
    """Run the user's and the SDK's checks, outside any running loop. A failure ends the process at once."""
    asyncio.run(load().serverless.modules.rp_fitness.run_fitness_checks())


async def stand_in_for_the_queue() -> None:
    """At other entry points: run the handler's fitness checks, not the SDK's, and discard progress."""
    modules = load().serverless.modules
    modules.rp_progress._thread_target = lambda job, progress: None
    for check in list(modules.rp_fitness._fitness_checks):
        try:
            result = await aio.in_thread(check)
            if inspect.isawaitable(result):
                await result
        except Exception as error:
            name = getattr(check, "__name__", "")
            raise FaultyHost(f"The fitness check {name} raised {type(error).__name__}: {error}") from error


def schedule_on(loop: asyncio.AbstractEventLoop) -> None:
    """Have the stock scheduler run on this loop, where it would make a new one."""
    patched = types.SimpleNamespace(**{**vars(asyncio), "run": loop.run_until_complete})
    load().serverless.modules.rp_scale.asyncio = patched


def credentials() -> tuple[str, dict[str, str]]:
    """The worker's id, and the headers of its calls."""
    runpod = load()
    return runpod.serverless.modules.worker_state.WORKER_ID, runpod.http_client.get_auth_header()


class Pinged:
    """The job ids that the heartbeat reports. The SDK's own set is slow with hundreds of them."""

    def __init__(self, mirror: Any) -> None:
        self._mirror = mirror
        self._ids: set[str] = set()

    def add(self, job_id: str) -> None:
        self._ids.add(job_id)
        self._mirror.set(",".join(self._ids))

    def remove(self, job_id: str) -> None:
        self._ids.discard(job_id)
        self._mirror.set(",".join(self._ids))


@contextlib.contextmanager
def heartbeat() -> Iterator[Pinged]:
    """Run the SDK's ping process."""
    serverless = load().serverless
    mirror = serverless.modules.worker_state.PingJobMirror()
    before = set(multiprocessing.active_children())
    with _clean_forks():
        serverless.worker.heartbeat.start_ping(mirror)
    with contextlib.ExitStack() as stack:
        for child in set(multiprocessing.active_children()) - before:
            # Left alive, it would go on claiming a dead worker's jobs, and RunPod would not re-queue them.
            stack.callback(reaper.watch(child.pid or 0))
            stack.callback(child.kill)
        yield Pinged(mirror)


@contextlib.contextmanager
def _clean_forks() -> Iterator[None]:
    """Reset signal handlers and close sockets in a process that is forked within this block.

    With the loop's handlers, it would relay its own signals to the worker. And while it held a connection
    to the engine, closing that in the worker would not free the slot.
    """
    active = True

    def reset() -> None:
        if active:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGINT, signal.SIGHUP):  # the heartbeat must outlast the jobs that drain
                signal.signal(number, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _close_sockets()

    os.register_at_fork(after_in_child=reset)
    try:
        yield
    finally:
        active = False


def _close_sockets() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if fd > 2 and stat.S_ISSOCK(os.fstat(fd).st_mode):
                os.dup2(nothing, fd)  # the number stays taken, since an object may yet close it

"""The worker processes: each in a process group of its own, and started again when it ends."""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from stoker.devqueue.queue import LocalQueue
from stoker.devqueue.records import Worker
from utils import reaper
from utils.aio import first_of
from utils.errors import ConfigError, EngineUnavailable, StokerError

log = logging.getLogger("stoker.dev.processes")

STOP_GRACE_S = 5
STEADY_AFTER_S = 10
FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 30
STDERR = 2


class Workers:
    """`fatal_code` is the exit code by which a worker says that no other should be started.

    At each of `edits` the workers are replaced, once their jobs have ended. A failed start waits for one.
    """

    def __init__(
        self,
        queue: LocalQueue,
        command: Sequence[str],
        environment: Callable[[Worker], Mapping[str, str]],
        fatal_code: int | None,
        edits: AsyncIterator[None] | None = None,
    ) -> None:
        self._queue = queue
        self._command = command
        self._environment = environment
        self._fatal_code = fatal_code
        self._edits = edits
        self._version = 0  # of the project: it rises with each edit
        self._ever_ready = False

    async def run(self, workers: Sequence[Worker], on_ready: Callable[[], None]) -> None:
        """Keep a process running for each worker until cancelled.

        Raises if one gives up, or ends before any has asked for a job: starting it again would not help.
        """

        async def announce() -> None:
            await self._queue.changes.until(lambda: any(w.has_polled for w in self._queue.workers.values()))
            self._ever_ready = True
            on_ready()
            await asyncio.Future()  # never return, or `first_of` would stop the workers

        watching = [self._retire_at(self._edits)] if self._edits else []
        await first_of(announce(), *watching, *map(self._keep_running, workers))

    async def _retire_at(self, edits: AsyncIterator[None]) -> None:
        async for _ in edits:
            self._version += 1
            for worker in self._queue.workers.values():
                self._queue.retire(worker)
            self._queue.changes.notify()

    async def _keep_running(self, worker: Worker) -> None:
        pause_s = 0.0
        while True:
            started_at = time.monotonic()
            version = self._version
            try:
                ending = await self._run_process(worker)
                if not (self._ever_ready or worker.has_polled or self._version != version):
                    raise ConfigError(
                        f"The worker {ending} before it asked for a job. Anything that it printed is above."
                    )
            except StokerError as error:
                if not self._edits:
                    raise
                log.warning("%s Waiting for an edit.", error.message)
                await self._edited_since(version)
            if self._version == version:
                steady = worker.has_finished_a_job or time.monotonic() - started_at > STEADY_AFTER_S
                pause_s = 0 if steady else min(max(2 * pause_s, FIRST_PAUSE_S), LONGEST_PAUSE_S)
                log.warning("Worker %s %s. Starting another%s.", worker.id, ending, _after(pause_s))
            worker = self._queue.add_worker()
            worker.unhealthy = True
            await self._edited_since(version, pause_s)
            worker.unhealthy = worker.retiring = False

    async def _edited_since(self, version: int, timeout_s: float | None = None) -> None:
        await self._queue.changes.until(lambda: self._version != version, timeout_s)

    async def _run_process(self, worker: Worker) -> str:
        """Run one process to its end, and say how it ended."""
        process = await self._start(worker)
        unwatch = reaper.watch(process.pid)
        log.info("Worker %s started as process %d.", worker.id, process.pid)
        try:
            await first_of(process.wait(), worker.changes.until(lambda: worker.retiring and not worker.jobs))
            if process.returncode is not None and process.returncode == self._fatal_code:
                raise EngineUnavailable(f"Worker {worker.id} has given up, for the reason above.")
            return "asked to be replaced" if worker.retiring else reaper.ending(process.returncode or 0)
        finally:
            try:
                if process.returncode is None:
                    await self._ask_to_stop(worker, process)
            finally:
                reaper.signal_group(process.pid, signal.SIGKILL)  # the SDK's heartbeat outlives a crash
                unwatch()
                self._queue.remove_worker(worker)
                await process.wait()

    async def _start(self, worker: Worker) -> asyncio.subprocess.Process:
        try:
            return await asyncio.create_subprocess_exec(
                *self._command,
                env=self._environment(worker),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=STDERR,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(f"Cannot start the worker {self._command[0]!r}: {error.strerror}.") from None

    async def _ask_to_stop(self, worker: Worker, process: asyncio.subprocess.Process) -> None:
        # The SDK exits only once its jobs and its open polls have ended.
        for job in list(worker.jobs.values()):
            self._queue.cancel(job)
        self._queue.retire(worker)
        reaper.signal_group(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + STOP_GRACE_S
        # Signal 0 only asks whether the group still has a process.
        while reaper.signal_group(process.pid, 0) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


def _after(pause_s: float) -> str:
    return f" in {pause_s:g} s" if pause_s >= 1 else ""

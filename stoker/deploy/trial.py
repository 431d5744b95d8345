"""Tests a release: its own worker must answer the test job, and no container of it may crash first."""

import asyncio
import collections
import contextlib
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stoker.clients.errors import ClientError, RequestFailed
from stoker.deploy import watching
from stoker.deploy.api import Api, Json
from stoker.deploy.calling import Caller
from utils import aio

PROGRESS_EVERY_S = 10.0

_MOST_LOGS = 2
_LAST_WORDS_S = 1.5  # for a crashed worker's last lines, and for a job that it has failed with the cause
_LONGEST_PAUSE_S = 30
_ENTRY_POINT_FAILED = "Stoker cannot start:"
_CONTAINER_FAILED = re.compile(r"exited with (exit )?code [1-9]")  # in the host's log


class Trial:
    def __init__(
        self,
        api: Api,
        endpoint: Json,
        caller: Caller,
        say: Callable[[str], None],
        earlier: Iterable[Json],
        *,
        is_update: bool,
    ) -> None:
        """`earlier` are the workers from before the update."""
        self._is_update = is_update
        self._caller = caller
        self._say = say
        self._watcher = watching.Watcher(api, endpoint, self._changed, self._logged, earlier)
        self._logs: dict[str, collections.deque[str]] = {}
        self._latest_line = ""
        self._stale: set[str] = set()  # the workers that were on an older release since the job was sent
        self._fresh: set[str] = set()  # those that RunPod has listed with this release
        self._stale_answers = 0
        self._crash = ""
        self._crashed: str | None = None  # its worker

    async def run(self, inputs: Sequence[Any], timeout_s: int) -> Any:
        """The input that was answered. One that is refused as a bad request gives way to the next."""
        answering = asyncio.create_task(self._first_answered(inputs, timeout_s))
        async with contextlib.aclosing(self._watcher):
            try:
                steps = aio.first_of(answering, self._watcher.run(), self._until_a_crash(), self._progress())
                await asyncio.wait_for(steps, timeout_s)
            except asyncio.TimeoutError:
                stale = " Only workers of the older release took it." if self._stale_answers else ""
                raise ClientError(f"It had no answer after {timeout_s} s (--timeout).{stale}") from None
            except RequestFailed:
                if self._caller.worker:  # which may have come and gone between two looks
                    self._watcher.read_log(self._caller.worker)
                    await asyncio.sleep(watching.POLL_S)
                raise
        return answering.result()

    def logs(self) -> list[str]:
        """Of the workers that are to blame, or else of the newest."""
        blamed = [worker for worker in (self._crashed, self._caller.worker) if worker in self._logs]
        lines = []
        for worker in dict.fromkeys(blamed or list(self._logs)[-_MOST_LOGS:]):
            lines += [f"The log of worker {worker}:", *(f"  | {line}" for line in self._logs[str(worker)])]
        return lines or ["No worker of this release has logged anything."]

    async def _first_answered(self, inputs: Sequence[Any], timeout_s: int) -> Any:
        refusals = []
        for job_input in inputs:
            try:
                await self._ask_the_new_release(job_input, timeout_s)
                return job_input
            except RequestFailed as failure:
                refusals.append(failure)
                if failure.status != 400:
                    raise
        raise refusals[0]

    async def _ask_the_new_release(self, job_input: Any, timeout_s: int) -> None:
        """While RunPod replaces workers an old one may take the job, and its answer proves nothing."""
        while True:
            self._stale.clear()
            await self._look()
            failure = None
            try:
                await self._caller.ask(job_input, timeout_s)
            except RequestFailed as error:
                failure = error
            await self._look()
            if self._counts(self._caller.worker, has_failed=failure is not None):
                break
            self._stale_answers += 1
            self._say("  A worker of the older release took the job, so it is sent again.")
            await asyncio.sleep(min(watching.POLL_S * self._stale_answers, _LONGEST_PAUSE_S))
        if failure:
            raise failure

    async def _look(self) -> None:
        await self._watcher.look()
        for worker in self._watcher.workers.values():
            self._note_release(worker)

    def _note_release(self, worker: Json) -> None:
        (self._stale if worker.get("isStale") else self._fresh).add(worker["id"])

    def _counts(self, worker: str | None, *, has_failed: bool) -> bool:
        """In doubt a failure counts, as a new worker that cannot start is soon gone. An answer does not."""
        if worker in self._stale or (worker is None and self._stale):
            return False
        is_new = worker in self._fresh if worker else bool(self._fresh)
        return is_new or has_failed or not self._is_update

    async def _until_a_crash(self) -> None:
        await aio.until(lambda: self._crash)
        await asyncio.sleep(_LAST_WORDS_S)
        raise ClientError(self._crash)

    async def _progress(self) -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(PROGRESS_EVERY_S)
            waiting = "waiting for RunPod to start a worker" if not self._logs else "no new line in the log"
            self._say(f"  {time.monotonic() - began:.0f} s: {self._latest_line[:200] or waiting}")
            self._latest_line = ""

    def _changed(self, worker: Json) -> None:
        self._say(f"  Worker {watching.described(worker)}.")
        self._note_release(worker)
        if worker["status"] == "UNHEALTHY" and not worker.get("isStale"):
            self._note_crash(worker["id"], "RunPod calls it unhealthy.")

    def _logged(self, worker: str, event: Json) -> None:
        if self._watcher.workers.get(worker, {}).get("isStale"):
            return
        line = self._latest_line = str(event.get("line", ""))
        self._logs.setdefault(worker, collections.deque(maxlen=watching.TAIL_LINES)).append(line)
        if line.startswith(_ENTRY_POINT_FAILED):
            self._crash = ""  # this says more than any other sign
            self._note_crash(worker, line)
        elif event.get("source") == "system" and _CONTAINER_FAILED.search(line):
            self._note_crash(worker, line)

    def _note_crash(self, worker: str, sign: str) -> None:
        if not self._crash:
            self._crash = f"The container of worker {worker} crashed. {sign}"
            self._crashed = worker

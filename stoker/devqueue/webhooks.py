"""Posting a finished job to its webhook. A failure here never changes the job."""

import asyncio
import logging

import aiohttp

from stoker.devqueue import waiting
from stoker.devqueue.records import Job
from utils import aio, jsonio

log = logging.getLogger("stoker.dev")

GAPS_S = (5, 15)
TIMEOUT_S = 10
BUDGET_BYTES = 100_000_000
TASK_OVERHEAD_BYTES = 5000
POSTS_AT_ONCE = 32


class Webhooks:
    def __init__(self, clock: waiting.Clock, budget_bytes: int = BUDGET_BYTES) -> None:
        self._clock = clock
        self._free_bytes = budget_bytes
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns = asyncio.Semaphore(POSTS_AT_ONCE)
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S), cookie_jar=aiohttp.DummyCookieJar()
        )

    def send(self, job: Job) -> None:
        if not job.submission.webhook or self._session.closed:
            return
        body = jsonio.dumps(job.for_webhook())
        cost = len(body) + TASK_OVERHEAD_BYTES
        if cost > self._free_bytes:
            log.warning("The webhook of job %s is dropped: too many are waiting to be delivered.", job.id)
            return

        def release(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._free_bytes += cost

        self._free_bytes -= cost
        task = asyncio.create_task(self._deliver(job.id, job.submission.webhook, body))
        self._tasks.add(task)
        task.add_done_callback(release)

    async def aclose(self) -> None:
        await aio.cancel(*self._tasks)
        await self._session.close()

    async def _deliver(self, job_id: str, url: str, body: bytes) -> None:
        for gap_s in GAPS_S:
            if await self._post(url, body) is None:
                return
            await waiting.sleep(self._clock, gap_s)
        failure = await self._post(url, body)
        if failure:
            log.warning("The webhook of job %s failed %d times; last: %s.", job_id, len(GAPS_S) + 1, failure)

    async def _post(self, url: str, body: bytes) -> str | None:
        """What went wrong, if anything did, without the URL: it may hold a secret."""
        headers = {"Content-Type": "application/json"}
        try:
            async with (
                self._turns,
                self._session.post(url, data=body, headers=headers, allow_redirects=False) as response,
            ):
                return None if 200 <= response.status < 300 else f"HTTP {response.status}"
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
            return type(error).__name__

"""The worker's side of RunPod's queue protocol, with the stock SDK's URLs, headers and bodies."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import Any

import aiohttp

from stoker import runpod_sdk
from stoker.platforms.runpod.posting import NotSent, Poster, Reply, Unanswered
from utils import aio, jsonio
from utils.errors import ConfigError, DeliveryError, TooLarge

log = logging.getLogger("stoker.queue")

POLL_TIMEOUT_S = 90
# About ten minutes in all. The first repeat is at once: a stale connection is the usual cause.
RETRY_DELAYS_S = (0, 0.1, 0.2, 0.5, 1, 2, 4, 8, *[15] * 39)

_SMALL_BYTES = 100_000
_SURELY_FITS_BYTES = 9_000_000  # the lower of RunPod's limits on a result is 10 MB


class PollFailed(Exception):
    def __init__(self, reason: str, pause_s: float) -> None:
        super().__init__(reason)
        self.pause_s = pause_s


class PostInDoubt(DeliveryError):
    """The queue may or may not have taken the post."""


class PostRefused(DeliveryError):
    """The queue will never take this post."""


class QueueClient:
    def __init__(self, post_timeout_s: float = 15) -> None:
        worker_id, self._headers = runpod_sdk.credentials()
        self._post_timeout_s = post_timeout_s
        self._take_url = _url("RUNPOD_WEBHOOK_GET_JOB").replace("$ID", worker_id)
        self._stream_url = _url("RUNPOD_WEBHOOK_POST_STREAM").replace("$RUNPOD_POD_ID", worker_id)
        self._done_url = _url("RUNPOD_WEBHOOK_POST_OUTPUT").replace("$RUNPOD_POD_ID", worker_id)
        self._sessions: list[aiohttp.ClientSession] = []
        self.round_trip_s = 0.0  # measured on posts, since a poll's time includes waiting for a job
        self.reconnect()

    async def aclose(self) -> None:
        for session in self._sessions:
            await session.close()

    def reconnect(self) -> None:
        """Make later calls on new connections. Calls in flight keep theirs until the next reconnect."""
        if len(self._sessions) > 1:
            self._closing = asyncio.ensure_future(self._sessions.pop(0).close())
        self._sessions.append(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(sock_connect=10),
            )
        )
        self._outputs = Poster(self._sessions[-1], f"{self._stream_url}&isStream=false")
        self._results = Poster(self._sessions[-1], f"{self._done_url}&isStream=true")

    async def take(self, count: int, *, busy: bool, on_reply: Callable[[], None] = lambda: None) -> list[Any]:
        """One long poll for up to `count` jobs. After `on_reply` is called, cancelling it loses them."""
        url = self._take_url
        if count > 1:
            url = url.replace("/job-take/", "/job-take-batch/") + f"&batch_size={count}"
        reply = await self._poll(f"{url}&job_in_progress={int(busy)}", on_reply)
        if not reply:
            return []
        jobs = reply if isinstance(reply, list) else [reply]
        valid = [job for job in jobs if isinstance(job, dict) and isinstance(job.get("id"), str)]
        if len(valid) < len(jobs):
            log.error(
                "The queue sent %d jobs without an id, which cannot be answered.", len(jobs) - len(valid)
            )
        return valid

    async def stops(self) -> list[str]:
        """One long poll for the ids of jobs that were cancelled or timed out."""
        if "/job-take/" not in self._take_url:
            return []
        reply = await self._poll(self._take_url.replace("/job-take/", "/job-stop/"))
        ids = reply.get("jobsToStop") if isinstance(reply, dict) else None
        return [job_id for job_id in ids if isinstance(job_id, str)] if isinstance(ids, list) else []

    async def post_output(self, job_id: str, output: bytes, *, retry: bool = True) -> None:
        """Add JSON to the job's stream, at most once: the queue would show a repeated chunk twice."""
        await self._post(job_id, b'{"output":%b}' % output, RETRY_DELAYS_S if retry else (), is_result=False)

    async def post_result(self, job_id: str, result: bytes) -> None:
        """End the job. A repeat does no harm, so a post in doubt is sent again."""
        await self._post(job_id, result, RETRY_DELAYS_S, is_result=True)

    def _measured(self, seconds: float) -> None:
        """One slow post, such as one that had to connect, moves the estimate little."""
        known_s = self.round_trip_s or seconds
        self.round_trip_s = known_s + (min(seconds, 2 * known_s) - known_s) / 8

    async def _poll(self, url: str, on_reply: Callable[[], None] = lambda: None) -> Any:
        async def call() -> Any:
            async with self._sessions[-1].get(url) as response:
                if response.status in (204, 400):  # RunPod answers 400 for "no job" under FlashBoot
                    return None
                if response.status >= 300:
                    raise PollFailed(f"status {response.status}", 5 if response.status == 429 else 1)
                on_reply()
                raw = await response.read()
                return _parsed(raw) if raw else None

        try:
            return await aio.within(POLL_TIMEOUT_S, call())
        except (aiohttp.ClientError, ValueError) as error:  # not their text: it holds the URL
            raise PollFailed(type(error).__name__, 0.25) from None
        except TimeoutError:
            return None

    async def _post(self, job_id: str, body: bytes, delays_s: tuple[float, ...], *, is_result: bool) -> None:
        timeout_s = self._post_timeout_s + len(body) / 250_000
        may_be_taken = False
        for delay_s in (*delays_s, None):
            pause_s = 0.0
            began = time.monotonic()
            poster = self._results if is_result else self._outputs
            try:
                reply = await poster.post(job_id, body, timeout_s)
            except (NotSent, Unanswered) as error:
                reason = str(error)
                may_be_taken |= isinstance(error, Unanswered)
            else:
                reason = f"status {reply.status}"
                if reply.status < 300:
                    if len(body) < _SMALL_BYTES:
                        self._measured(time.monotonic() - began)
                    return
                if reply.status < 500 and reply.status != 429:
                    if may_be_taken and not _may_be_too_large(body, reply):
                        log.info("job %s: a repeat was refused (%s), so the result is in.", job_id, reason)
                        return
                    raise PostRefused(f"The queue refused a post of {len(body):,} bytes with {reason}.")
                may_be_taken |= not _is_turned_away(reply)
                pause_s = _retry_after_s(reply)
            if may_be_taken and not is_result:
                raise PostInDoubt(
                    f"The queue may or may not have taken a part of the stream ({reason}), "
                    "and sending it again could double it."
                )
            if delay_s is not None:
                log.warning("job %s: a post failed (%s) and is sent again.", job_id, reason)
                await asyncio.sleep(max(delay_s, pause_s))
        raise DeliveryError(
            f"The queue did not take a post in {len(delays_s) + 1} tries; the last gave {reason}."
        )


def _is_turned_away(reply: Reply) -> bool:
    """Whether the queue asks for the post again. A proxy can give any other 5xx after passing it on."""
    return reply.status == 429 or (reply.status == 503 and "Retry-After" in reply.headers)


def _may_be_too_large(body: bytes, refusal: Reply) -> bool:
    return refusal.status == 413 or len(body) > _SURELY_FITS_BYTES


def _retry_after_s(reply: Reply) -> float:
    seconds = reply.headers.get("Retry-After", "")
    return min(int(seconds), 30) if seconds.isdecimal() else 0.05


def _parsed(raw: bytes) -> Any:
    """An input of too many JSON values becomes a TooLarge error: walking it would hold up other jobs."""
    reply = jsonio.loads(raw)
    if len(raw) > jsonio.MAX_VALUES and jsonio.too_wide(raw.decode(errors="replace")):
        for job in reply if isinstance(reply, list) else [reply]:
            if isinstance(job, dict) and (job is reply or jsonio.too_wide(jsonio.dumps(job).decode())):
                job["input"] = TooLarge(
                    f"`input` holds more than the limit of {jsonio.MAX_VALUES:,} JSON values."
                )
    return reply


def _url(name: str) -> str:
    url = os.environ.get(name)
    if not url:
        raise ConfigError(f"{name} is not set, though other RunPod variables are.")
    return url

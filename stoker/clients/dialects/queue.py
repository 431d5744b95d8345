"""RunPod's queue API: submit a job, poll it, cancel it."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from stoker.clients import errors
from stoker.clients.dialects.openai_style import OpenAIReader, model_names, route_of
from stoker.clients.errors import RequestFailed
from stoker.clients.reply import Reply
from stoker.clients.retries import with_retries
from stoker.clients.transport import Body, Transport

# RunPod allows 200 polls a second, and 20 cancellations at once.
RUNPOD_POLLS_PER_S = 150
CANCELS_AT_ONCE = 16
MIN_PAUSE_S = 0.02
MAX_PAUSE_S = 1.0
SUBMIT_GRACE_S = 10
CANCEL_TIMEOUT_S = 20

_FINAL = ("COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT")

OnJob = Callable[[str], None]


class JobUnsettled(RequestFailed):
    """The job may still be running, so sending the request again could pay for it twice."""

    @property
    def is_transient(self) -> bool:
        return False


class QueueDialect:
    def __init__(self, transport: Transport, retries: int) -> None:
        self._transport = transport
        self._retries = retries
        self._submitting: set[asyncio.Task[str]] = set()
        self.outstanding: set[str] = set()  # the jobs that have not been seen to end

    async def models(self) -> list[str]:
        status = await self.wait(await self._submit({"openai_route": "/v1/models"}, None))
        output = status.get("output")
        return model_names(output[0] if isinstance(output, list) and output else output)

    async def send(self, body: Body, reply: Reply, on_job: OnJob | None = None) -> None:
        """`on_job` gets the job's id as soon as there is one."""
        job = await self._submit({"openai_route": f"/v1{route_of(body)}", "openai_input": body}, on_job)
        await self.collect(job, reply, bool(body.get("stream")))

    async def collect(self, job: str, reply: Reply, streamed: bool = False) -> None:
        reader = OpenAIReader(reply, streamed)
        if streamed:
            await self._follow(job, reader)
        # The status is read after a stream too: only it has the delay, and `/stream` can hide a failure.
        status = await self.wait(job)
        if status.get("retries") and reply.response is not None:
            message = f"Job {job} started over on another worker, so its stream may hold two answers."
            raise RequestFailed(message, errors.INCOMPLETE)
        if isinstance(status.get("delayTime"), int | float):
            reply.queue_delay_ms = status["delayTime"]
        if reply.response is None:
            _feed_outputs(status.get("output") or [], reader)
        reader.close()

    async def finish_submitting(self) -> None:
        """Wait for the ids of jobs that the queue may already have, so they can be cancelled or picked up."""
        if self._submitting:
            await asyncio.wait(self._submitting, timeout=SUBMIT_GRACE_S)
        for task in self._submitting:
            task.cancel()

    async def cancel_all(self) -> None:
        """What could not be cancelled stays in `outstanding`."""
        gate = asyncio.Semaphore(CANCELS_AT_ONCE)

        async def cancel(job: str) -> None:
            async with gate:
                with contextlib.suppress(RequestFailed, asyncio.TimeoutError):
                    await asyncio.wait_for(self._ask("cancel", job, {}), CANCEL_TIMEOUT_S)
                    self.outstanding.discard(job)

        await asyncio.gather(*map(cancel, list(self.outstanding)))

    async def _submit(self, job_input: Body, on_job: OnJob | None) -> str:
        async def post() -> str:
            answer = await self._transport.json("/run", {"input": job_input})
            job = answer.get("id")
            if not isinstance(job, str):
                raise errors.from_server(answer)
            self.outstanding.add(job)
            if on_job:
                on_job(job)
            return job

        # A cancelled caller must not cancel the post, or the id of a job that runs could be lost.
        task = asyncio.create_task(post())
        self._submitting.add(task)
        task.add_done_callback(self._submitted)
        return await asyncio.shield(task)

    def _submitted(self, task: asyncio.Task[str]) -> None:
        self._submitting.discard(task)
        if not task.cancelled():
            task.exception()  # if its caller is gone, asyncio would print a traceback

    async def _ask(self, action: str, job: str, body: Body | None = None) -> Body:
        route = f"/{action}/{quote(job, safe='')}"
        try:
            return await with_retries(lambda: self._transport.json(route, body), self._retries)
        except RequestFailed as failure:
            if failure.status != 404:
                raise JobUnsettled(failure.message, failure.type, failure.status) from failure
            self.outstanding.discard(job)
            raise RequestFailed(f"The queue no longer has job {job}.", errors.JOB_LOST) from None

    async def wait(self, job: str) -> Body:
        """The status of the job once it has completed. Raises for any other end."""
        last_state = None
        changed_at = time.monotonic()
        while True:
            status = await self._ask("status", job)
            state = status.get("status")
            if state in _FINAL:
                break
            if state != last_state:
                last_state = state
                changed_at = time.monotonic()
            # The longer the job has been in this state, the less often it is polled.
            pause_s = min((time.monotonic() - changed_at) / 10, MAX_PAUSE_S)
            await self._pause(job, changed_at, pause_s)
        self.outstanding.discard(job)
        if status.get("error"):
            raise errors.from_server(status["error"])
        if state != "COMPLETED":
            raise RequestFailed(f"Job {job} ended as {state}.", f"job_{state.lower()}")
        return status

    async def _follow(self, job: str, reader: OpenAIReader) -> None:
        changed_at = time.monotonic()
        while True:
            answer = await self._ask("stream", job)
            items = answer.get("stream") or []
            _feed_outputs([item.get("output") if isinstance(item, dict) else item for item in items], reader)
            if answer.get("status") in _FINAL and (reader.decoder.done or not items):
                return
            if items:
                changed_at = time.monotonic()
            await self._pause(job, changed_at, 0)

    async def _pause(self, job: str, changed_at: float, wanted_s: float) -> None:
        """Wait before the next poll, or give up on a job that has not changed for too long."""
        timeout_s = self._transport.timeout_s
        if time.monotonic() - changed_at > timeout_s:
            raise JobUnsettled(f"Job {job} made no progress for {timeout_s:g} s (--timeout).", errors.TIMEOUT)
        await asyncio.sleep(max(wanted_s, self.least_pause_s(len(self.outstanding))))

    def least_pause_s(self, jobs: int) -> float:
        """The time between two polls of one job, with this many being polled."""
        if self._transport.target.at("runpod.ai"):
            return max(MIN_PAUSE_S, jobs / RUNPOD_POLLS_PER_S)
        return MIN_PAUSE_S


def _feed_outputs(output: Any, reader: OpenAIReader) -> None:
    for item in output if isinstance(output, list) else [output]:
        if isinstance(item, str):
            reader.feed(item.encode(errors="replace"))
        else:
            reader.take(item, time.perf_counter())

"""How the /openai routes turn a job back into an HTTP reply. A caller who hangs up cancels nothing."""

import contextlib
from typing import Any

from aiohttp import web

from stoker.devqueue.queue import LocalQueue
from stoker.devqueue.records import Job, Status
from utils import jsonio
from utils.errors import StokerError


async def answer(job: Job) -> web.Response:
    """The job's output, and of a list of one, that item. Any failure is a 500, even a caller's mistake."""
    await job.changes.until(lambda: job.finished)
    if job.status is not Status.COMPLETED:
        cause = f": {jsonio.loads(job.error)}" if job.error else "."
        raise StokerError(f"Job {job.id} ended {job.status.value}{cause}", type="job_failed")
    output = jsonio.loads(job.output or b"null")
    if isinstance(output, list) and len(output) == 1:
        output = output[0]
    return web.Response(body=_as_bytes(output), content_type="application/json")


async def stream(request: web.Request, queue: LocalQueue, job: Job) -> web.StreamResponse:
    """The job's yields, joined as they come. Nothing is added: no framing, end marker or error."""
    await job.changes.until(lambda: job.chunks or job.finished)
    if not job.chunks:
        return await answer(job)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    attempt = job.attempt
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        while job.attempt is attempt:
            if job.finished and not job.chunks:
                return response
            await response.write(b"".join(_as_bytes(jsonio.loads(chunk)) for chunk in queue.drain(job)))
            await job.changes.until(lambda: job.chunks or job.finished or job.attempt is not attempt)
    # The job starts over on another worker, and two answers must not be spliced into one.
    if request.transport:
        request.transport.close()
    return response


def _as_bytes(value: Any) -> bytes:
    return value.encode(errors="replace") if isinstance(value, str) else jsonio.dumps(value)

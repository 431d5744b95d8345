"""The routes that workers use, and the variables that point a worker at them."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.devqueue import waiting
from stoker.devqueue.queue import LocalQueue
from stoker.devqueue.records import Job, Worker
from stoker.devqueue.replies import refusals
from stoker.devqueue.submission import pack
from stoker.web.bodies import json_reply, read_json
from utils.errors import InvalidRequest, Unauthorized

log = logging.getLogger("stoker.dev")

ENDPOINT_ID = "dev"
RESULT_LIMIT_BYTES = 20_000_000
CHUNK_LIMIT_BYTES = 1_000_000
POLL_HOLD_S = 60  # the SDK gives up at 90 s
PING_LINE_BYTES = 200_000  # a ping's URL lists up to 64 kB of job ids
RETIRED_PAUSE_S = 0.05


class WorkerApi:
    """Workers are authenticated by a token in their URLs.

    RunPod reads the Authorization header, but there the SDK sends the key in ~/.runpod/config.toml if the
    user has one. Hiding that file behind another HOME would also hide their caches and credentials.
    """

    def __init__(self, queue: LocalQueue, latency_ms: float = 0) -> None:
        self._queue = queue
        self._one_way_s = latency_ms / 2000
        self._token = secrets.token_hex(16)

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._latency, refusals])
        base = f"/v2/{ENDPOINT_ID}"
        app.router.add_get(base + "/job-take/{worker}", self._take)
        app.router.add_get(base + "/job-take-batch/{worker}", self._take_batch)
        app.router.add_get(base + "/job-stop/{worker}", self._stop)
        app.router.add_post(base + "/job-stream/{worker}/{job}", self._stream)
        app.router.add_post(base + "/job-done/{worker}/{job}", self._done)
        app.router.add_get(base + "/ping/{worker}", self._ping)
        return app

    def variables(self, url: str, worker: Worker) -> dict[str, str]:
        """What RunPod sets in a worker's container. `url` is where `app()` is served."""
        base = f"{url}/v2/{ENDPOINT_ID}"
        query = f"?token={self._token}"
        return {
            "RUNPOD_ENDPOINT_ID": ENDPOINT_ID,
            "RUNPOD_POD_ID": worker.id,
            "RUNPOD_AI_API_KEY": self._token,
            "RUNPOD_WEBHOOK_GET_JOB": f"{base}/job-take/$ID{query}",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{base}/job-done/$RUNPOD_POD_ID/$ID{query}",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{base}/job-stream/$RUNPOD_POD_ID/$ID{query}",
            "RUNPOD_WEBHOOK_PING": f"{base}/ping/$RUNPOD_POD_ID{query}",
            "RUNPOD_PING_INTERVAL": "10000",
        }

    @web.middleware
    async def _latency(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._one_way_s:
            return await handler(request)
        await waiting.sleep(self._queue.clock, self._one_way_s)
        response = await handler(request)
        await waiting.sleep(self._queue.clock, self._one_way_s)
        return response

    def _worker(self, request: web.Request) -> Worker:
        token = request.query.get("token", "").encode(errors="replace")
        worker = self._queue.workers.get(request.match_info["worker"])
        if not hmac.compare_digest(token, self._token.encode()) or worker is None:
            raise Unauthorized(
                "This is not a running worker: use the RUNPOD_WEBHOOK_* URLs as they were set."
            )
        return worker

    async def _poll(self, request: web.Request, count: int) -> list[dict[str, Any]]:
        queue = self._queue
        worker = self._worker(request)
        if not worker.has_polled:
            worker.has_polled = True
            queue.changes.notify()
        await queue.changes.until(lambda: queue.waiting or worker.retiring, POLL_HOLD_S)
        if worker.retiring:
            await asyncio.sleep(RETIRED_PAUSE_S)  # the SDK asks again with no delay
        return [job.for_worker() for job in queue.take(worker, count)]

    async def _take(self, request: web.Request) -> web.Response:
        jobs = await self._poll(request, 1)
        return json_reply(jobs[0]) if jobs else web.Response(status=204)

    async def _take_batch(self, request: web.Request) -> web.Response:
        size = request.query.get("batch_size", "1")
        if not (size.isdecimal() and len(size) < 10 and int(size)):
            raise InvalidRequest("`batch_size` must be a whole number above 0.", param="batch_size")
        jobs = await self._poll(request, int(size))
        return json_reply(jobs) if jobs else web.Response(status=204)

    async def _stop(self, request: web.Request) -> web.Response:
        worker = self._worker(request)
        await worker.changes.until(
            lambda: worker.jobs_to_stop or (worker.retiring and not worker.jobs), POLL_HOLD_S
        )
        job_ids = list(worker.jobs_to_stop)
        worker.jobs_to_stop.clear()
        return json_reply({"jobsToStop": job_ids}) if job_ids else web.Response(status=204)

    async def _ping(self, request: web.Request) -> web.Response:
        worker = self._worker(request)
        for job_id in request.query.get("job_id", "").split(","):
            self._queue.heard_of(worker, job_id)
        if request.query.get("status") == "unhealthy":
            worker.unhealthy = True
            log.warning("Worker %s failed its fitness check %r.", worker.id, request.query.get("check", ""))
        return json_reply({})

    def _job(self, request: web.Request) -> Job | None:
        """None for a job that has since been cancelled, has ended or has gone to another worker."""
        return self._queue.heard_of(self._worker(request), request.match_info["job"])

    async def _body(self, request: web.Request) -> dict[str, Any]:
        worker = self._worker(request)
        try:
            return await read_json(request, RESULT_LIMIT_BYTES)
        except InvalidRequest as error:
            log.warning("Refused a post from worker %s: %s", worker.id, error.message)
            raise InvalidRequest(error.message, type=error.type) from None  # RunPod's status is always 400

    async def _stream(self, request: web.Request) -> web.Response:
        body = await self._body(request)
        for chunk in _chunks(body.get("output")):
            job = self._job(request)  # looked up for each chunk, since one that does not fit ends the job
            if job:
                self._queue.add_chunk(job, chunk)
        return json_reply({})

    async def _done(self, request: web.Request) -> web.Response:
        try:
            body = await self._body(request)
        except InvalidRequest:
            job = self._job(request)
            if job and job.attempt:
                job.attempt.result_refused = True
            raise
        job = self._job(request)
        if job:
            self._record(job, body)
        if body.get("status") != "IN_PROGRESS":
            worker = self._worker(request)
            worker.has_finished_a_job = True
            if body.get("stopPod"):
                self._queue.retire(worker)
        return json_reply({})

    def _record(self, job: Job, result: dict[str, Any]) -> None:
        output = b"" if result.get("output") is None else pack(result["output"])
        error = result.get("error")
        if result.get("status") == "IN_PROGRESS":
            self._queue.set_progress(job, output)
        elif isinstance(error, str | None):
            self._queue.finish(job, output, error)
        else:
            log.warning("Job %s ends COMPLETED and empty, as on RunPod: its `error` is not a string.", job.id)
            self._queue.finish(job)


def _chunks(output: Any) -> Iterator[bytes]:
    """One yield as chunks of JSON. Only text can be split; it is cut between characters."""
    raw = output.encode(errors="replace") if isinstance(output, str) else b""
    if len(raw) <= CHUNK_LIMIT_BYTES:
        yield pack(output)
        return
    while raw:
        piece = raw[:CHUNK_LIMIT_BYTES].decode(errors="ignore")
        yield pack(piece)
        raw = raw[len(piece.encode()) :]

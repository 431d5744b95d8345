"""The routes that callers use, under /v2/<any endpoint id> and with no prefix."""

import asyncio
import logging
from collections import Counter
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler
from orjson import Fragment

from stoker.devqueue import gateway, submission
from stoker.devqueue.queue import LocalQueue
from stoker.devqueue.records import Job, Status, Worker
from stoker.devqueue.replies import refusals
from stoker.web.access import check_key
from stoker.web.bodies import json_reply, read_json
from stoker.web.tracing import trace_of, traced
from utils.errors import InvalidRequest
from utils.settings.server import Keys

log = logging.getLogger("stoker.dev")

RUN_LIMIT_BYTES = 10_000_000
SYNC_LIMIT_BYTES = 20_000_000
DEFAULT_WAIT_S = 90
STREAM_HOLD_S = 9  # RunPod's "about 10 s", kept under the 10 s at which its Python client gives up
SMALL_BODY_BYTES = 100_000
LARGE_BODIES_AT_ONCE = 8


class ClientApi:
    def __init__(self, queue: LocalQueue, keys: Keys) -> None:
        self._queue = queue
        self._keys = keys
        self._large_bodies = asyncio.Semaphore(LARGE_BODIES_AT_ONCE)

    def app(self) -> web.Application:
        app = web.Application(middlewares=[refusals, self._guard])
        routes: list[tuple[str, str, Handler]] = [
            ("POST", "/run", self._run),
            ("POST", "/runsync", self._runsync),
            ("GET POST", "/status/{job}", self._status),
            ("GET POST", "/status-sync/{job}", self._status_sync),
            ("GET POST", "/stream/{job}", self._stream),
            ("POST", "/cancel/{job}", self._cancel),
            ("POST", "/retry/{job}", self._retry),
            ("POST", "/purge-queue", self._purge),
            ("GET", "/health", self._health),
            ("GET POST", "/openai/{route:.+}", self._openai),
        ]
        for prefix in ("/v2/{endpoint}", ""):
            for methods, path, handler in routes:
                app.add_routes(web.route(method, prefix + path, handler) for method in methods.split())
        return traced(app)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        trace_of(request).caller = check_key(request, self._keys)
        # Any page open in the user's browser can post to loopback, and a job's webhook goes anywhere.
        if not self._keys and not _is_local_origin(request.headers.get("Origin")):
            raise InvalidRequest(
                "Web pages of other hosts may call this queue only with API_KEY.", status=403
            )
        return await handler(request)

    async def _body(self, request: web.Request, limit_bytes: int) -> dict[str, Any]:
        """Large uploads take turns, so that many at once cannot exhaust memory."""
        length = request.content_length
        is_refused_unread = length is not None and length > limit_bytes
        is_compressed = "Content-Encoding" in request.headers
        is_small = length is not None and length <= SMALL_BODY_BYTES and not is_compressed
        if is_refused_unread or is_small:
            return await read_json(request, limit_bytes)
        async with self._large_bodies:
            return await read_json(request, limit_bytes)

    async def _submit(self, request: web.Request, *, sync: bool) -> Job:
        body = await self._body(request, SYNC_LIMIT_BYTES if sync else RUN_LIMIT_BYTES)
        job = self._enqueue(request, body, sync=sync)
        if not body["input"]:
            log.warning("Job %s has an empty `input`. As on RunPod, its worker gets none at all.", job.id)
        return job

    def _enqueue(self, request: web.Request, body: dict[str, Any], *, sync: bool) -> Job:
        trace = trace_of(request)
        job = self._queue.submit(submission.parse(body, trace.caller), sync=sync)
        trace.job_id = job.id
        return job

    def _job(self, request: web.Request) -> Job:
        job = self._queue.store.get(request.match_info["job"])
        trace_of(request).job_id = job.id
        return job

    async def _run(self, request: web.Request) -> web.Response:
        job = await self._submit(request, sync=False)
        return json_reply(job.receipt())

    async def _runsync(self, request: web.Request) -> web.Response:
        wait_s = _wait_s(request)
        job = await self._submit(request, sync=True)
        return await _outcome(job, wait_s)

    async def _status(self, request: web.Request) -> web.Response:
        job = self._job(request)
        ttl_s = _duration_s(request, "ttl", 1, submission.WEEK_MS)
        if ttl_s:
            self._queue.set_ttl(job, ttl_s)
        return json_reply(job.status_object())

    async def _status_sync(self, request: web.Request) -> web.Response:
        return await _outcome(self._job(request), _wait_s(request))

    async def _stream(self, request: web.Request) -> web.Response:
        job = self._job(request)
        await job.changes.until(lambda: job.status is not Status.IN_QUEUE, STREAM_HOLD_S)
        chunks = [{"output": Fragment(chunk)} for chunk in self._queue.drain(job)]
        return json_reply({"status": job.status.value, "stream": chunks})

    async def _cancel(self, request: web.Request) -> web.Response:
        job = self._job(request)
        self._queue.cancel(job)
        return json_reply(job.receipt())

    async def _retry(self, request: web.Request) -> web.Response:
        job = self._job(request)
        self._queue.retry(job)
        return json_reply(job.receipt())

    async def _purge(self, request: web.Request) -> web.Response:
        return json_reply({"removed": self._queue.purge(), "status": "completed"})

    async def _health(self, request: web.Request) -> web.Response:
        queue = self._queue
        jobs = {
            "completed": queue.counts["completed"],
            "failed": queue.counts["failed"],
            "inProgress": sum(len(worker.jobs) for worker in queue.workers.values()),
            "inQueue": len(queue.waiting),
            "retried": queue.counts["retried"],
        }
        states = Counter(map(_state, queue.workers.values()))
        states["ready"] = states["idle"]
        names = ("idle", "initializing", "ready", "running", "throttled", "unhealthy")
        return json_reply({"jobs": jobs, "workers": {name: states[name] for name in names}})

    async def _openai(self, request: web.Request) -> web.StreamResponse:
        job, streamed = await self._submit_openai(request)
        if streamed:
            return await gateway.stream(request, self._queue, job)
        return await gateway.answer(job)

    async def _submit_openai(self, request: web.Request) -> tuple[Job, bool]:
        """The job, and whether it asks for a stream. The parsed body is freed before the job is awaited."""
        job_input: dict[str, Any] = {"openai_route": f"/{request.match_info['route']}"}
        if request.method == "POST":
            job_input["openai_input"] = await self._body(request, SYNC_LIMIT_BYTES)
        job = self._enqueue(request, {"input": job_input}, sync=True)
        return job, job_input.get("openai_input", {}).get("stream") is True


async def _outcome(job: Job, wait_s: float) -> web.Response:
    await job.changes.until(lambda: job.finished, wait_s)
    return json_reply(job.status_object())


def _wait_s(request: web.Request) -> float:
    return _duration_s(request, "wait", 1000, 300_000) or DEFAULT_WAIT_S


def _duration_s(request: web.Request, name: str, least_ms: int, most_ms: int) -> float | None:
    given = request.query.get(name)
    if given is None:
        return None
    number = int(given) if given.isdecimal() and len(given) < 20 else None
    return submission.seconds(number, name, least_ms, most_ms)


def _state(worker: Worker) -> str:
    if worker.unhealthy:
        return "unhealthy"
    if not worker.has_polled:
        return "initializing"
    return "running" if worker.jobs else "idle"


def _is_local_origin(origin: str | None) -> bool:
    try:
        return origin is None or urlsplit(origin).hostname in ("localhost", "127.0.0.1", "::1")
    except ValueError:
        return False

"""RunPod's worker-side routes on loopback: it records everything, and misbehaves on request."""

import asyncio
import collections
import json
import time
from dataclasses import dataclass, field

from aiohttp import web

KEY = "test-worker-key"


@dataclass
class Job:
    id: str
    input: object
    taken: float | None = None
    ended: float | None = None
    posts: list = field(default_factory=list)  # the output of each stream post
    post_sizes: list = field(default_factory=list)
    results: list = field(default_factory=list)  # there must never be two
    unacknowledged: bytes | None = None  # the result, if the worker was not told that it was taken
    faults: list = field(default_factory=list)  # (kind, fault) of the posts that a ChaosQueue failed
    done: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def output(self):
        assert "output" in self.results[0], self.results
        return self.results[0]["output"]

    @property
    def error(self):
        return json.loads(self.results[0]["error"])

    @property
    def sse(self):
        return "".join(self.posts)


def events(sse):
    """The JSON events in SSE text."""
    return [json.loads(line[6:]) for line in sse.split("\n") if line.startswith("data: {")]


def text(sse):
    choices = (choice for event in events(sse) for choice in event.get("choices", []))
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


class FakeQueue:
    """Half of `rtt` passes before a request is seen, and half before its reply leaves.

    `faults["stream"]` and `faults["done"]` hold what the coming posts meet, one each. An asyncio.Event is
    waited for. These leave the post untaken: a status, "busy" (503 with Retry-After), "drop" (the connection
    is cut) and "lose" (no answer). These follow its taking: "cut", "hang" and "bad gateway" (502).
    """

    def __init__(self, rtt=0.0, hold=5.0):
        self.half, self.hold = rtt / 2, hold
        self.jobs, self.waiting, self.stops = {}, asyncio.Queue(), asyncio.Queue()
        self.faults = collections.defaultdict(collections.deque)
        self.requests = []  # (method, path, query, headers, body) of all but pings
        self.record = True
        self.polls, self.open_polls, self.first_poll = 0, 0, None
        self.pinged, self.pings = set(), []
        self.breaches = []
        self.hand_over = None  # an asyncio.Event that holds back the reply of a poll that has its jobs

    def put(self, job_input):
        job = Job(f"job-{len(self.jobs)}", job_input)
        self.jobs[job.id] = job
        self.waiting.put_nowait(job)
        return job

    def stop(self, job):
        self.stops.put_nowait(job.id)

    def handed_over(self, job):
        """For subclasses."""

    @staticmethod
    def worker_env(url):
        return {
            "RUNPOD_POD_ID": "w1",
            "RUNPOD_AI_API_KEY": KEY,
            "RUNPOD_WEBHOOK_GET_JOB": f"{url}/v2/e/job-take/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{url}/v2/e/job-stream/$RUNPOD_POD_ID/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{url}/v2/e/job-done/$RUNPOD_POD_ID/$ID?gpu=none",
            "RUNPOD_WEBHOOK_PING": f"{url}/v2/e/ping/$RUNPOD_POD_ID?gpu=none",
            "RUNPOD_PING_INTERVAL": "1000",
            # The SDK's own checks dial a public address.
            "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
            "RUNPOD_SKIP_GPU_CHECK": "true",
        }

    def routes(self):
        return [
            web.get("/v2/e/job-{kind:take|take-batch}/{worker}", self._take),
            web.get("/v2/e/job-stop/{worker}", self._stop),
            web.get("/v2/e/ping/{worker}", self._ping),
            web.post("/v2/e/job-{kind:stream|done}/{worker}/{id}", self._post),
        ]

    def _note(self, request, body=None):
        if self.record:
            self.requests.append((request.method, request.path, dict(request.query), request.headers, body))

    async def _ping(self, request):
        self.pings.append(dict(request.query))
        self.pinged.update(request.query.get("job_id", "").split(","))
        return web.json_response({})

    async def _next(self, source):
        """Unlike `wait_for`, this cannot lose an item that arrives as the time runs out."""
        getter = asyncio.ensure_future(source.get())
        try:
            await asyncio.wait([getter], timeout=self.hold)
        except asyncio.CancelledError:
            if getter.done():
                source.put_nowait(getter.result())
            raise
        finally:
            getter.cancel()
        return getter.result() if getter.done() else None

    async def _take(self, request):
        self._note(request)
        self.polls += 1
        self.first_poll = self.first_poll or time.perf_counter()
        self.open_polls += 1
        try:
            await asyncio.sleep(self.half)
            if not (first := await self._next(self.waiting)):
                return web.Response(status=204)
            jobs = [first]
            while len(jobs) < int(request.query.get("batch_size", 1)) and not self.waiting.empty():
                jobs.append(self.waiting.get_nowait())
            for job in jobs:
                job.taken = time.perf_counter()
                self.handed_over(job)
            await (self.hand_over.wait() if self.hand_over else asyncio.sleep(self.half))
        finally:
            self.open_polls -= 1
        # RunPod leaves out an empty input.
        body = [{"id": job.id, "input": job.input} if job.input != {} else {"id": job.id} for job in jobs]
        return web.json_response(body if request.match_info["kind"] == "take-batch" else body[0])

    async def _stop(self, request):
        self._note(request)
        if not (job_id := await self._next(self.stops)):
            return web.Response(status=204)
        await asyncio.sleep(self.half)
        return web.json_response({"jobsToStop": [job_id]})

    def _fault(self, kind, job_id):
        return self.faults[kind].popleft() if self.faults[kind] else None

    async def _post(self, request):
        raw, kind = await request.read(), request.match_info["kind"]
        await asyncio.sleep(self.half)
        fault = self._fault(kind, request.match_info["id"])
        if isinstance(fault, int):
            return web.Response(status=fault)
        if fault == "busy":
            return web.Response(status=503, headers={"Retry-After": "0"})
        if fault == "drop":
            request.transport.abort()
            return web.Response()
        if fault == "lose" or isinstance(fault, asyncio.Event):
            await (asyncio.Event() if fault == "lose" else fault).wait()

        job, body = self.jobs[request.match_info["id"]], json.loads(raw)
        self._note(request, body)
        is_repeat = raw == job.unacknowledged
        if job.results and not is_repeat:
            self.breaches.append(f"{job.id}: a {kind} post after the result")
        if kind == "stream":
            job.posts.append(body["output"])
            job.post_sizes.append(len(raw))
        elif body.get("status") != "IN_PROGRESS" and not is_repeat:
            job.results.append(body)
            job.unacknowledged = raw if fault in ("cut", "hang", "bad gateway") else None
            job.ended = time.perf_counter()
            job.done.set()
        if fault == "bad gateway":
            return web.Response(status=502)
        if fault == "cut":
            request.transport.abort()
        await (asyncio.Event().wait() if fault == "hang" else asyncio.sleep(self.half))
        return web.json_response({})

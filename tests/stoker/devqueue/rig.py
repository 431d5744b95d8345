"""A served queue whose clock the test turns, and a worker that the test plays by hand."""

import contextlib
import heapq
import itertools
import json

import aiohttp

from stoker.devqueue.server import serving
from tests.support.net import until
from utils.settings import ServerSettings


class Timer:
    def __init__(self, delay, callback, args):
        self.delay, self.callback, self.args = delay, callback, args

    def cancel(self):
        self.callback = None


class ManualClock:
    def __init__(self):
        self.now = 0
        self._timers = []
        self._order = itertools.count()

    def time(self):
        return self.now

    def call_later(self, delay, callback, *args):
        timer = Timer(delay, callback, args)
        heapq.heappush(self._timers, (self.now + delay, next(self._order), timer))
        return timer

    def advance(self, seconds):
        end = self.now + seconds
        while self._timers and self._timers[0][0] <= end:
            self.now, _, timer = heapq.heappop(self._timers)
            if timer.callback:
                timer.callback(*timer.args)
        self.now = end

    def waits(self, seconds):
        return any(timer.callback and timer.delay == seconds for *_, timer in self._timers)

    async def awaited(self, seconds):
        """Return once something has begun to wait this long."""
        await until(lambda: self.waits(seconds), timeout=20)


class Rig:
    def __init__(self, site, clock, session):
        self.site, self.clock, self.session = site, clock, session
        self.queue, self.url = site.queue, site.url

    async def call(self, method, path, expect=200, **options):
        url = path if "://" in path else self.url + path
        async with self.session.request(method, url, **options) as response:
            text = await response.text()
        assert response.status == expect, text
        return json.loads(text) if text else None

    async def get(self, path, expect=200, **options):
        return await self.call("GET", path, expect, **options)

    async def post(self, path, body=None, expect=200, **options):
        return await self.call("POST", path, expect, json=body, **options)

    async def submit(self, job_input=None, **siblings):
        return (await self.post("/run", {"input": job_input or {"n": 1}, **siblings}))["id"]

    async def status(self, job_id):
        return await self.get(f"/status/{job_id}")

    async def started(self, **siblings):
        """A job, and the new worker that has taken it."""
        job_id, worker = await self.submit(**siblings), self.worker()
        assert (await worker.take())["id"] == job_id
        return job_id, worker

    def worker(self):
        return PlayedWorker(self)


class PlayedWorker:
    """Builds its URLs from the variables, in the way that the SDK does."""

    def __init__(self, rig):
        self.rig = rig
        self.record = rig.queue.add_worker()
        self.id = self.record.id
        self.variables = rig.site.worker_variables(self.record)

    def url(self, name, job_id=None):
        url = self.variables[f"RUNPOD_WEBHOOK_{name}"]
        return url.replace("$RUNPOD_POD_ID", self.id).replace("$ID", job_id or self.id)

    async def take(self, expect=200):
        return await self.rig.get(self.url("GET_JOB"), expect)

    async def take_batch(self, size, expect=200):
        url = self.url("GET_JOB").replace("/job-take/", "/job-take-batch/")
        return await self.rig.get(f"{url}&batch_size={size}", expect)

    async def stops(self):
        return (await self.rig.get(self.url("GET_JOB").replace("/job-take/", "/job-stop/")))["jobsToStop"]

    async def ping(self, *job_ids):
        await self.rig.get(f"{self.url('PING')}&job_id={','.join(job_ids)}")

    async def work_for(self, seconds, job_id):
        for step in [10] * (seconds // 10) + [seconds % 10]:
            self.rig.clock.advance(step)
            await self.ping(job_id)

    async def stream(self, job_id, *outputs):
        for output in outputs:
            await self._post(self.url("POST_STREAM", job_id), {"output": output}, 200)

    async def done(self, job_id, expect=200, **result):
        await self._post(self.url("POST_OUTPUT", job_id), result, expect)

    async def _post(self, url, body, expect):
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        await self.rig.call("POST", url, expect, data=pieces(json.dumps(body).encode()), headers=headers)

    def die(self):
        self.rig.queue.remove_worker(self.record)


async def pieces(raw):
    """A body of undeclared length."""
    for start in range(0, len(raw), 1 << 20):
        yield raw[start : start + (1 << 20)]


@contextlib.asynccontextmanager
async def rigged(api_key=None, api_keys=None, **options):
    clock = ManualClock()
    async with (
        serving(
            "127.0.0.1", 0, ServerSettings(api_key=api_key, api_keys=api_keys), clock=clock, **options
        ) as site,
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=30)) as session,
    ):
        yield Rig(site, clock, session)

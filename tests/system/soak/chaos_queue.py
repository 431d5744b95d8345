"""Fake queues that share one backlog, cancel jobs, and fail posts and polls at random."""

import asyncio
import collections
import copy

from aiohttp import web

from tests.support.fake_queue import FakeQueue, Job

POST_FAULTS = {
    None: 965,
    "busy": 10,
    429: 8,
    503: 3,
    "drop": 3,
    "cut": 5,
    "bad gateway": 4,
    "hang": 1,
    400: 1,
}


class ChaosQueue(FakeQueue):
    def __init__(self, rng):
        super().__init__(rtt=0.004, hold=0.2)
        self.record, self.rng, self.stormy = False, rng, False
        self.cancelled, self.tally = set(), collections.Counter()
        self._root, self._own = self, collections.deque()

    def for_another_worker(self):
        """A view of the same jobs, with a stop channel and a speed of its own."""
        view = copy.copy(self)
        view.stops, view._own, view.polls = asyncio.Queue(), collections.deque(), 0
        view.breaches = collections.deque(maxlen=0)
        return view

    def put_here(self, job_input):
        """A job for this view's worker alone."""
        job = self.jobs[f"own-{len(self.jobs)}"] = Job(f"own-{len(self.jobs)}", job_input)
        self._own.append(job)
        return job

    def cancel(self, job):
        if not job.results:
            self.cancelled.add(job.id)
            self.stop(job)

    def queue_again(self, job):
        """As RunPod does with a job whose worker has fallen silent."""
        if job.id not in self.cancelled:
            self.tally["jobs left for another worker"] += 1
            self.waiting.put_nowait(job)

    def slow_down(self):
        self.half = 0.1
        asyncio.get_running_loop().call_later(2, setattr, self, "half", self._root.half)

    async def _next(self, source):
        if source is self.waiting and self._own:
            return self._own.popleft()
        return await super()._next(source)

    def handed_over(self, job):
        if self._root.stormy and self.rng.random() < 0.04:
            asyncio.get_running_loop().call_later(self.rng.uniform(0, 0.1), self.cancel, job)

    async def _take(self, request):
        if self._root.stormy and self.rng.random() < 0.005:
            self.tally["polls dropped"] += 1
            request.transport.abort()
            return web.Response()
        response = await super()._take(request)
        if not self._root.stormy:  # empties the worker's pool, so that any socket left is a leak
            response.force_close()
        return response

    def _fault(self, kind, job_id):
        job = self.jobs[job_id]
        fault = self.rng.choices(*zip(*POST_FAULTS.items(), strict=True))[0] if self._root.stormy else None
        if job.unacknowledged:  # RunPod does not say whether it takes a result twice
            fault = self.rng.choice([None, 400])
        elif fault == 400 and kind == "done" and any(earlier == "done" for earlier, _ in job.faults):
            fault = None  # the worker would take this for the refusal of a repeat
        if fault:
            self.tally[f"posts that met {fault}"] += 1
            job.faults.append((kind, fault))
        return fault

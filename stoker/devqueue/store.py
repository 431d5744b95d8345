"""The jobs in memory, under one budget of bytes."""

from collections import OrderedDict

from stoker.devqueue.records import Job
from utils.errors import InvalidRequest, Overloaded

BUDGET_BYTES = 500_000_000


class Store:
    """Unfinished jobs are never dropped; finished ones make room, oldest first.

    New work may fill only half of the budget, so that a full queue still has room for its answers.
    """

    def __init__(self, budget_bytes: int = BUDGET_BYTES) -> None:
        self.budget_bytes = budget_bytes
        self._jobs: dict[str, Job] = {}
        self._unfinished = _Sizes()
        self._finished = _Sizes()

    @property
    def used_bytes(self) -> int:
        return self._unfinished.total + self._finished.total

    def get(self, job_id: str) -> Job:
        job = self._jobs.get(job_id)
        if job is None:
            message = "There is no such job: the id is wrong, or the job has expired."
            raise InvalidRequest(message, status=404, type="job_not_found")
        return job

    def admit(self, job: Job) -> None:
        """Raise Overloaded unless the job may join the queue."""
        limit = self.budget_bytes // 2
        if self._unfinished.total + job.size > limit:
            raise Overloaded(
                f"The queue is full: unfinished jobs may hold {limit:,} bytes. "
                "Wait for some to finish, or call /purge-queue."
            )

    def has_room(self, more_bytes: int) -> bool:
        return self._unfinished.total + more_bytes <= self.budget_bytes

    def save(self, job: Job) -> None:
        """Add a job, or note its new size and status."""
        self._jobs[job.id] = job
        if job.finished:
            self._unfinished.drop(job.id)
            self._finished.put(job.id, job.size)
        else:
            self._finished.drop(job.id)
            self._unfinished.put(job.id, job.size)
        while self.used_bytes > self.budget_bytes and self._finished.by_id:
            oldest = next(iter(self._finished.by_id))
            self.forget(self._jobs[oldest])

    def holds(self, job: Job) -> bool:
        return job.id in self._jobs

    def forget(self, job: Job) -> None:
        self._jobs.pop(job.id, None)
        self._unfinished.drop(job.id)
        self._finished.drop(job.id)
        if job.timer:
            job.timer.cancel()


class _Sizes:
    def __init__(self) -> None:
        # A plain dict finds its first key more slowly with each one deleted from the front.
        self.by_id: OrderedDict[str, int] = OrderedDict()
        self.total = 0

    def put(self, job_id: str, size: int) -> None:
        self.total += size - self.by_id.get(job_id, 0)
        self.by_id[job_id] = size

    def drop(self, job_id: str) -> None:
        self.total -= self.by_id.pop(job_id, 0)

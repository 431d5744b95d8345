"""The only code that changes a job's status. No call here waits, so none can interleave."""

import logging
import secrets
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable

from stoker.devqueue.records import Attempt, Job, Status, Worker
from stoker.devqueue.store import Store
from stoker.devqueue.submission import Submission, pack
from stoker.devqueue.waiting import Changes, Clock
from utils.errors import InvalidRequest

log = logging.getLogger("stoker.dev")

RETENTION_S = 30 * 60
SYNC_RETENTION_S = 60
LOST_AFTER_S = 45
MAX_BATCH_BYTES = 20_000_000


class LocalQueue:
    def __init__(self, clock: Clock, store: Store, on_finish: Callable[[Job], None]) -> None:
        self.clock = clock
        self.store = store
        self.waiting: OrderedDict[str, Job] = OrderedDict()
        self.workers: dict[str, Worker] = {}
        self.counts: Counter[str] = Counter()
        self.changes = Changes(clock)  # a job is waiting, or a worker has come or is going
        self._on_finish = on_finish

    # For callers

    def submit(self, submission: Submission, *, sync: bool) -> Job:
        job_id = f"{'sync-' if sync else ''}{uuid.uuid4()}-u1"
        job = Job(job_id, submission, SYNC_RETENTION_S if sync else RETENTION_S, Changes(self.clock))
        self._admit(job)
        return job

    def cancel(self, job: Job) -> None:
        if not job.finished:
            self._abort(job, Status.CANCELLED)

    def retry(self, job: Job) -> None:
        if job.status not in (Status.FAILED, Status.TIMED_OUT):
            raise InvalidRequest(
                f"Only a FAILED or TIMED_OUT job can be retried; this one is {job.status.value}."
            )
        self._admit(job)

    def purge(self) -> int:
        jobs = list(self.waiting.values())
        for job in jobs:
            self.cancel(job)
        return len(jobs)

    def set_ttl(self, job: Job, ttl_s: float) -> None:
        job.expires_at = self.clock.time() + ttl_s
        self._changed(job)

    def drain(self, job: Job) -> list[bytes]:
        """The chunks that nobody has read yet."""
        chunks = job.take_chunks()
        if self.store.holds(job):
            self.store.save(job)
        return chunks

    # For workers

    def add_worker(self) -> Worker:
        worker = Worker(f"dev-{secrets.token_hex(5)}", Changes(self.clock))
        self.workers[worker.id] = worker
        return worker

    def retire(self, worker: Worker) -> None:
        worker.retiring = True
        worker.changes.notify()
        self.changes.notify()

    def remove_worker(self, worker: Worker) -> None:
        self.retire(worker)
        del self.workers[worker.id]
        for job in reversed(list(worker.jobs.values())):  # each goes to the front, so this keeps their order
            self._lose(job)

    def take(self, worker: Worker, count: int) -> list[Job]:
        jobs: list[Job] = []
        size = 0
        now = self.clock.time()
        while self.waiting and not worker.retiring and len(jobs) < count and size < MAX_BATCH_BYTES:
            _, job = self.waiting.popitem(last=False)
            job.status = Status.IN_PROGRESS
            job.attempt = Attempt(worker, started_at=now, heard_at=now)
            worker.jobs[job.id] = job
            worker.jobs_to_stop.discard(job.id)  # a stop that is still pending was for an earlier attempt
            self._changed(job)
            jobs.append(job)
            size += job.size
        return jobs

    def heard_of(self, worker: Worker, job_id: str) -> Job | None:
        """The job, if this worker still has it. A job that its worker names does not count as lost."""
        job = worker.jobs.get(job_id)
        if job and job.attempt:
            job.attempt.heard_at = self.clock.time()
        return job

    def add_chunk(self, job: Job, chunk: bytes) -> None:
        if self._check_room(job, len(chunk)):
            job.chunks.append(chunk)
            job.chunk_bytes += len(chunk)
            self.store.save(job)
            job.changes.notify()

    def set_progress(self, job: Job, output: bytes) -> None:
        if self._check_room(job, len(output)):
            job.output = output
            self.store.save(job)

    def finish(self, job: Job, output: bytes = b"", error: str | None = None) -> None:
        self._end(job, Status.FAILED if error else Status.COMPLETED, output, error)

    # Transitions

    def _admit(self, job: Job) -> None:
        self.store.admit(job)
        job.submitted_at = self.clock.time()
        job.was_lost = False
        job.expires_at = job.submitted_at + job.submission.ttl_s
        self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        if job.status is not Status.IN_QUEUE:
            job.retries += 1
            self.counts["retried"] += 1
        job.status = Status.IN_QUEUE
        job.attempt = None
        job.output = b""
        job.error = b""
        job.take_chunks()
        self.waiting[job.id] = job
        self._changed(job)
        self.changes.notify()

    def _lose(self, job: Job) -> None:
        if job.attempt and job.attempt.result_refused:
            log.warning("Job %s ends COMPLETED with no output, because its result was refused.", job.id)
            self.finish(job)
        elif job.was_lost:
            log.warning("Job %s was lost a second time, and fails.", job.id)
            self.finish(job, error="job timed out after 1 retries")
        else:
            log.warning("Job %s was lost by its worker, and goes back to the queue.", job.id)
            job.was_lost = True
            self._release(job)
            self._enqueue(job)
            self.waiting.move_to_end(job.id, last=False)

    def _check_room(self, job: Job, more_bytes: int) -> bool:
        """Whether the bytes fit. If not, the job fails, since an answer with a gap would look whole."""
        if self.store.has_room(more_bytes):
            return True
        job.take_chunks()
        budget = self.store.budget_bytes
        self._abort(job, Status.FAILED, f"stoker dev holds at most {budget:,} bytes of unread output")
        return False

    def _abort(self, job: Job, status: Status, error: str | None = None) -> None:
        if job.attempt:
            job.attempt.worker.jobs_to_stop.add(job.id)
        self._end(job, status, b"", error)

    def _end(self, job: Job, status: Status, output: bytes, error: str | None) -> None:
        self.waiting.pop(job.id, None)
        self._release(job)
        job.status = status
        job.output = output
        job.error = pack(error) if error else b""
        job.expires_at = self.clock.time() + job.retention_s
        if status is not Status.CANCELLED:
            self.counts["completed" if status is Status.COMPLETED else "failed"] += 1
        self._changed(job)
        self._on_finish(job)

    def _release(self, job: Job) -> None:
        attempt = job.attempt
        if attempt:
            attempt.ended_at = self.clock.time()
            del attempt.worker.jobs[job.id]
            attempt.worker.changes.notify()

    # Deadlines: one timer a job, set for the earliest

    def _changed(self, job: Job) -> None:
        if job.timer:
            job.timer.cancel()
        due = job.expires_at
        if job.attempt and not job.finished:
            overrun_at = job.attempt.started_at + job.submission.execution_timeout_s
            due = min(due, overrun_at, job.attempt.heard_at + LOST_AFTER_S)
        job.timer = self.clock.call_later(due - self.clock.time(), self._check_deadlines, job)
        self.store.save(job)
        job.changes.notify()

    def _check_deadlines(self, job: Job) -> None:
        now = self.clock.time()
        running = None if job.finished else job.attempt
        if now >= job.expires_at and job.status is Status.IN_QUEUE:
            self._abort(job, Status.TIMED_OUT)
        elif now >= job.expires_at:
            if running:
                self._abort(job, Status.TIMED_OUT)
            self.store.forget(job)
        elif running and now >= running.started_at + job.submission.execution_timeout_s:
            self._abort(job, Status.FAILED, "executionTimeout exceeded")
        elif running and now >= running.heard_at + LOST_AFTER_S:
            self._lose(job)
        else:
            self._changed(job)

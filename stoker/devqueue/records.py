"""What the queue knows of a job and of a worker, and the forms in which RunPod shows a job."""

import enum
from dataclasses import dataclass, field
from typing import Any

from orjson import Fragment

from stoker.devqueue.submission import Submission
from stoker.devqueue.waiting import Changes, Timer
from stoker.lifecycle import LOCAL_CALLER_FIELD

# What Python adds to the bytes themselves, rounded up; benchmarks/devqueue.py measures the first.
JOB_OVERHEAD_BYTES = 1500
CHUNK_OVERHEAD_BYTES = 64


class Status(str, enum.Enum):
    IN_QUEUE = "IN_QUEUE"
    IN_PROGRESS = "IN_PROGRESS"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    TIMED_OUT = "TIMED_OUT"


@dataclass(eq=False)
class Worker:
    """One run of a worker process. A process that is started again gets a new record and id."""

    id: str
    changes: Changes
    jobs: dict[str, "Job"] = field(default_factory=dict)
    jobs_to_stop: set[str] = field(default_factory=set)
    has_polled: bool = False
    has_finished_a_job: bool = False
    unhealthy: bool = False
    retiring: bool = False  # the worker is given no more jobs


@dataclass(slots=True)
class Attempt:
    """A job's time on one worker."""

    worker: Worker
    started_at: float
    heard_at: float
    ended_at: float | None = None
    result_refused: bool = False


@dataclass(eq=False, slots=True)
class Job:
    id: str
    submission: Submission
    retention_s: float
    changes: Changes
    status: Status = Status.IN_QUEUE
    submitted_at: float = 0
    expires_at: float = 0
    attempt: Attempt | None = None
    retries: int = 0
    was_lost: bool = False
    output: bytes = b""  # this, `error` and each chunk are JSON
    error: bytes = b""
    chunks: list[bytes] = field(default_factory=list)
    chunk_bytes: int = 0
    timer: Timer | None = None

    @property
    def finished(self) -> bool:
        return self.status not in (Status.IN_QUEUE, Status.IN_PROGRESS)

    @property
    def size(self) -> int:
        chunks = self.chunk_bytes + CHUNK_OVERHEAD_BYTES * len(self.chunks)
        return JOB_OVERHEAD_BYTES + self.submission.size + len(self.output) + len(self.error) + chunks

    def take_chunks(self) -> list[bytes]:
        """Remove the unread chunks, and return them."""
        chunks = self.chunks
        self.chunks = []
        self.chunk_bytes = 0
        return chunks

    def receipt(self) -> dict[str, Any]:
        return {"id": self.id, "status": self.status.value}

    def status_object(self) -> dict[str, Any]:
        """The reply to /status. A field appears only once it applies."""
        shown = self.receipt()
        attempt = self.attempt
        if attempt:
            shown["delayTime"] = round((attempt.started_at - self.submitted_at) * 1000)
            shown["workerId"] = attempt.worker.id
            if attempt.ended_at is not None:
                shown["executionTime"] = round((attempt.ended_at - attempt.started_at) * 1000)
        if self.retries:
            shown["retries"] = self.retries
        return shown | _fragments(output=self.output, error=self.error)

    def for_webhook(self) -> dict[str, Any]:
        return self.status_object() | _fragments(input=self.submission.input) | self._webhook()

    def for_worker(self) -> dict[str, Any]:
        # RunPod drops an empty `input`, which makes the SDK discard the job.
        given = b"" if self.submission.input == b"{}" else self.submission.input
        job = {"id": self.id} | _fragments(input=given, s3Config=self.submission.s3_config) | self._webhook()
        if self.submission.caller:
            job[LOCAL_CALLER_FIELD] = self.submission.caller
        return job

    def _webhook(self) -> dict[str, Any]:
        return {"webhook": self.submission.webhook} if self.submission.webhook else {}


def _fragments(**values: bytes) -> dict[str, Any]:
    return {name: Fragment(value) for name, value in values.items() if value}

"""Posts one job's outputs in order, then ends the job exactly once, or leaves it for another worker."""

import contextlib
import functools
import logging
from collections.abc import Callable

from stoker.jobs import encoded, error_text
from stoker.platforms.runpod.outbox import Outbox
from stoker.platforms.runpod.queue import PostRefused, QueueClient
from stoker.platforms.runpod.result import Result
from utils import aio, jsonio
from utils.errors import DeliveryError, EngineUnavailable, StokerError

log = logging.getLogger("stoker.queue")


class Delivery:
    def __init__(
        self,
        queue: QueueClient,
        outbox: Outbox,
        spacing_s: Callable[[], float],
        worker_is_ending: Callable[[], bool],
    ) -> None:
        self._queue = queue
        self._outbox = outbox
        self._spacing_s = spacing_s
        self._worker_is_ending = worker_is_ending
        self._job = outbox.job
        self._id = outbox.job.id
        self._has_posted = False
        self.ending = False  # the queue may already count the job as over

    async def run(self) -> None:
        """Cancelling it stops the handler and posts nothing more, as RunPod expects after a stop signal."""
        result = Result()
        try:
            await self._post_outputs(result)
            error = self._outbox.error
        except Exception as failure:
            unprepared = f"The job's outputs could not be prepared for the queue ({type(failure).__name__})."
            error = failure if isinstance(failure, StokerError) else DeliveryError(unprepared)
            await self._outbox.close()
            if self._outbox.streamed:
                with contextlib.suppress(DeliveryError):
                    event = jsonio.dumps(self._job.error_event(error))
                    await self._queue.post_output(self._id, event, retry=False)
        finally:
            await self._outbox.close()
        self.ending = True
        if self._is_for_another_worker():
            log.warning("job %s is left for another worker: this one is stopping.", self._id)
            return
        error = error or await self._post_result(result)
        self._job.end(error)
        if error:
            await fail(self._queue, self._id, error)

    def _is_for_another_worker(self) -> bool:
        """RunPod queues a job again when its worker falls silent. That is safe before any output."""
        error = self._outbox.error
        is_cut_off = error is not None and error.type == EngineUnavailable.type
        return is_cut_off and not (self._outbox.has_output or self._has_posted) and self._worker_is_ending()

    async def _post_outputs(self, result: Result) -> None:
        """A completed job's stream is exact, unless its only output is a reply that was not streamed."""
        missed: DeliveryError | None = None
        async with contextlib.aclosing(self._outbox.batches(self._spacing_s)) as batches:
            async for batch in batches:
                if self._is_for_another_worker():  # the batch is the error event
                    return
                if missed:
                    raise missed
                is_first = not self._has_posted
                self._has_posted = True
                output = encoded(batch)
                if result.has_room_for(output):
                    result.add(output)
                else:
                    await aio.in_thread(functools.partial(result.add, output))
                try:
                    await self._queue.post_output(self._id, output)
                except DeliveryError as error:
                    if self._outbox.streamed or not is_first:
                        raise
                    missed = error
        if missed:
            log.warning("job %s: %s Its result still carries the reply.", self._id, missed.message)

    async def _post_result(self, result: Result) -> StokerError | None:
        while True:
            try:
                await self._queue.post_result(self._id, result.body())
            except DeliveryError as error:
                with contextlib.suppress(Exception):  # a handler's own events may be of any shape
                    if isinstance(error, PostRefused) and await aio.in_thread(result.shrink):
                        continue
                return error
            return None


async def fail(queue: QueueClient, job_id: str, error: StokerError) -> None:
    shortened = DeliveryError(f"The queue refused the job's error, which began: {error.message[:200]}")
    try:
        with contextlib.suppress(PostRefused):
            return await queue.post_result(job_id, jsonio.dumps({"error": error_text(error)}))
        await queue.post_result(job_id, jsonio.dumps({"error": error_text(shortened)}))
    except DeliveryError as failure:
        log.error("job %s: its failure could not be reported. %s", job_id, failure.message)

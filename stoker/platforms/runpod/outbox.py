"""Reads a job's outputs as fast as the engine makes them, and merges those that wait for the same post."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple

from stoker.dialects import merging
from stoker.jobs import Handler, Job, encoded
from utils import aio, deltas, jsonio
from utils.errors import HandlerError, StokerError, TooLarge
from utils.sse import Frame, decoded, is_framed

MAX_POST_BYTES = 900_000  # RunPod splits a chunk of 1 MB, wherever that falls
MAX_WAITING_BYTES = 4_000_000  # past this, the handler waits for the queue
MAX_RESULT_BYTES = 20_000_000

_SHORTEST_PAUSE_S = 0.002


class _Waiting(NamedTuple):
    output: Any
    size: int  # as JSON, in bytes
    kind: type  # only outputs of one kind are merged


def too_large(size: int) -> TooLarge:
    return TooLarge(
        f"The result is {size / 1e6:.1f} MB ({size:,} bytes), over RunPod's limit of "
        f"{MAX_RESULT_BYTES // 10**6} MB. Ask for less in one job."
    )


def _has_text(output: Any) -> bool:
    return is_framed(output) and any(deltas.text_of(event.data) for event in decoded(output))


class Outbox:
    """The handler starts at once. `on_finished` is called when it ends, however much is still unsent."""

    def __init__(self, handler: Handler, job: Job, on_finished: Callable[[], None] = lambda: None) -> None:
        self.job = job
        self.streamed = job.shape.stream
        self.error: StokerError | None = None
        self.has_output = False  # the handler has yielded something
        self._max_events = job.shape.max_batch_size
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._waiting_bytes = 0
        self._arrived = asyncio.Event()
        self._drained = asyncio.Event()
        self._pump = asyncio.create_task(self._read(handler))
        self._pump.add_done_callback(lambda _: self._arrived.set())
        self._pump.add_done_callback(lambda _: on_finished())

    async def batches(self, spacing_s: Callable[[], float] = float) -> AsyncGenerator[Any, None]:
        """Each output to post, in order; if a stream broke, its error event comes last. Then read `error`.

        Batches in the middle of a stream begin at least `spacing_s()` apart. Its start and end never wait.
        """
        is_first = True
        while self._waiting or not self._pump.done():
            if not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
                continue
            began = time.monotonic()
            # The first batch may hold only the role, and then the second does not wait either.
            has_begun = not is_first or any(_has_text(waiting.output) for waiting in self._waiting)
            is_first = False
            yield self._next_batch()
            if has_begun and not self._max_events and self._waiting_bytes < MAX_POST_BYTES:
                pause_s = began + spacing_s() - time.monotonic()
                if pause_s > _SHORTEST_PAUSE_S:
                    await asyncio.wait([self._pump], timeout=pause_s)
        if not self.error and (self._pump.cancelled() or self._pump.exception()):
            self.error = HandlerError("The handler was cancelled or interrupted before it finished.")
        if self.error and self.streamed:
            yield self.job.error_event(self.error)

    async def close(self) -> None:
        await aio.cancel(self._pump)

    async def _read(self, handler: Handler) -> None:
        try:
            async with contextlib.aclosing(self.job.outputs(handler)) as outputs:
                with self.job.scope.tripwire:
                    async for output in outputs:
                        size = self._add(output)
                        while self._waiting_bytes - size > MAX_WAITING_BYTES and self._waiting:
                            self._drained.clear()
                            await self._drained.wait()
        except StokerError as error:
            self.error = error

    def _add(self, output: Any) -> int:
        raw = encoded(output)
        size = len(raw)
        if size > MAX_RESULT_BYTES:
            raise too_large(size)
        kind = type(output)
        if kind is Frame or is_framed(output):
            self.streamed = True
            kind = Frame
            output = str(output)  # without the event that it carries
        elif kind in (dict, list):  # a copy, since the handler may change its object before it is posted
            output = jsonio.loads(raw)
        self.has_output = True
        self._waiting.append(_Waiting(output, size, kind))
        self._waiting_bytes += size
        if len(self._waiting) == 1:
            self._arrived.set()
        return size

    def _next_batch(self) -> Any:
        first, size, kind = self._waiting.popleft()
        parts = [first]
        replaces = kind is merging.Snapshot  # each holds the whole text so far, so merging adds no size
        merges = kind in (Frame, merging.Snapshot, merging.Tokens)
        while merges and self._waiting and len(parts) != self._max_events:
            _, more, next_kind = self._waiting[0]
            if next_kind is not kind or (size + more > MAX_POST_BYTES and not replaces):
                break
            parts.append(self._waiting.popleft().output)
            size += more
        self._waiting_bytes -= size
        self._drained.set()
        return first if len(parts) == 1 else merging.merged(parts)

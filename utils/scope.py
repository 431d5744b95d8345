"""What belongs to one job: its open calls to the engine, its timings and counts, and how it ended."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from utils.aio import Tripwire
from utils.errors import StokerError

HUNG_UP = 499  # the status of a job whose caller left or cancelled it. It is counted, and never sent


class Scope:
    """An entry point opens one for each job. Times are `time.perf_counter()` readings, or None until then."""

    def __init__(self) -> None:
        self.request_id: str | None = None  # over HTTP, the reply's x-request-id
        self.caller: str | None = None  # the name of its key in API_KEYS
        self.received = time.perf_counter()
        self.sent: float | None = None  # the job got its first slot
        self.first_token: float | None = None
        self.released: float | None = None  # the job last gave a slot back
        self.prompt_tokens = self.completion_tokens = 0
        self.by_model: dict[str, tuple[int, int]] = {}  # the same two counts; the last model used comes last
        self.estimated = False  # a stream was cut before the engine gave its counts
        self.open_calls: dict[object, Callable[[], Awaitable[None]]] = {}  # each with what stops it
        self.ended = False  # the handler is done, so a later call belongs to no job
        self.tripwire = Tripwire()  # the handler runs inside it, so tripping it fails the job
        self.status: int | None = None  # the outcome: 200, HUNG_UP, or the status of `error`
        self.error: StokerError | None = None

    def count(self, model: str, prompt_tokens: int, completion_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens
        read, written = self.by_model.pop(model, (0, 0))
        self.by_model[model] = read + prompt_tokens, written + completion_tokens

    async def stop_calls(self) -> None:
        """End every call that the handler has left open, which frees its slot and counts its tokens."""
        self.ended = True
        if self.open_calls:  # in tasks, which a cancellation of the job cannot interrupt
            await asyncio.shield(asyncio.gather(*(stop() for stop in self.open_calls.values())))

    def summary(self) -> str:
        parts = [f"total {time.perf_counter() - self.received:.2f} s"]
        if self.sent is not None:
            parts.append(f"wait {(self.sent - self.received) * 1e3:.0f} ms")
            if self.first_token is not None:
                parts.append(f"first token {(self.first_token - self.sent) * 1e3:.0f} ms")
            if self.completion_tokens and self.released:
                rate = self.completion_tokens / (self.released - self.sent)
                parts.append(f"{self.completion_tokens} tokens, {rate:.1f} tokens/s")
        if self.caller:
            parts.append(f"caller {self.caller}")
        if self.request_id:
            parts.append(f"request {self.request_id}")
        return ", ".join(parts)


# The job sets it and the engine classes read it, so the handler between them need not pass it on.
current: ContextVar[Scope | None] = ContextVar("scope", default=None)

"""A sequence's calls to the engine: their counts, and the one place where an answer pauses and goes on."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from engine.calls.continuing import PREFILL, Continuation, PoolFull
from utils import deltas
from utils.aio import Tripwire
from utils.errors import EngineTimeout, EngineUnavailable, StokerError
from utils.sse import Event, Events

# A call that ends with one of these has lost its place in the engine, and its answer may yet go on.
LOSSES = (EngineUnavailable, EngineTimeout, PoolFull)


class Preempted(Exception):
    """Raised inside a call that must give way."""


class CutShort(Preempted):
    """Raised inside a call that must give way, and can neither continue nor begin again."""


async def _never(cause: Exception) -> None:
    raise cause


class Run:
    """One attempt at a sequence's work, through any number of pauses."""

    def __init__(
        self,
        on_progress: Callable[[bool], None] = lambda in_prefill: None,
        pause: Callable[[Exception], Awaitable[None]] = _never,
    ) -> None:
        """`pause` is given the reason why a call has stopped, and returns when the answer may go on."""
        self.began = time.perf_counter()
        self.is_streamed = False  # a reply in one piece shows no progress until it ends
        self.events = 0  # where the engine gives no counts, each stands for a token
        self.first_token: float | None = None
        self.last_token: float | None = None
        self.usage: Any = None  # of the whole answer, as the steps above `follow` give it
        self.call_usage: dict[str, int] | None = None  # of the latest call, over all of its pauses
        self.to_prefill: int | None = None
        self.has_hung_up = False  # on the latest call, so the engine may still be working on it
        self._on_progress = on_progress
        self._pause = pause
        self._tripwire = Tripwire()
        self._continuation: Continuation | None = None
        self._has_written = False  # in the call that is open
        self._last_chunk: dict[str, Any] = {}  # of any call

    @property
    def can_continue(self) -> bool:
        if not self._has_written:  # the call can simply be sent again
            return self.is_streamed
        return self._continuation is not None and self._continuation.is_possible

    def interrupt(self, cause: Exception) -> None:
        """Raise `cause` in the call that is open, or else in the next one."""
        self._tripwire.trip(cause)

    async def wait_for(self, reply: Awaitable[Any]) -> Any:
        """A reply that the engine gives in one piece."""
        self.has_hung_up = True
        try:
            reply = await reply
        except StokerError:
            self.has_hung_up = False
            raise
        self.has_hung_up = False
        return reply

    async def follow(
        self,
        call: Callable[[], Events],
        continuation: Continuation | None = None,
        as_loss: Callable[[StokerError], StokerError] = lambda error: error,
    ) -> Events:
        """One unbroken answer to `call`. The steps above see no pause, and no crash that it outlives."""
        self.is_streamed = True
        self._continuation = continuation
        events = call()
        try:
            while True:
                self.has_hung_up = True
                try:
                    async with contextlib.aclosing(events):
                        while True:
                            with self._tripwire:
                                event = await anext(events, None)
                            if event is None:
                                break
                            if event.name == PREFILL:
                                self._note_prefill(event)
                            else:
                                self._count(event)
                                yield event
                    self.has_hung_up = False
                    return
                except Preempted as preempted:
                    if isinstance(preempted, CutShort):  # the tripwire stays, and stops any later call too
                        yield self._ending()
                        return
                    cause: Exception = preempted
                except StokerError as error:
                    self.has_hung_up = False
                    cause = as_loss(error)
                if not (isinstance(cause, (Preempted, *LOSSES)) and self.can_continue):
                    raise cause
                self._tripwire = Tripwire()
                await self._pause(cause)
                events = continuation.rest() if continuation and self._has_written else call()
        finally:
            self._has_written = False

    def _note_prefill(self, event: Event) -> None:
        self.call_usage = event.data["usage"]
        self.to_prefill = event.data["to_prefill"]
        self._on_progress(True)

    def _count(self, event: Event) -> None:
        self.events += 1
        self.last_token = time.perf_counter()
        if self.first_token is None:
            self.first_token = self.last_token
        self._has_written = True
        self._last_chunk = event.data if isinstance(event.data, dict) else {}
        usage = self._last_chunk.get("usage")
        if usage and type(usage.get("prompt_tokens")) is type(usage.get("completion_tokens")) is int:
            self.call_usage = dict(usage)  # the steps above add to the chunk's own
        if self._continuation:
            self._continuation.see(event)
        was_in_prefill = self.to_prefill != 0
        self.to_prefill = 0
        self._on_progress(was_in_prefill)

    def _ending(self) -> Event:
        """The last chunk of an answer for which the pool has no more room."""
        head = deltas.head_of(self._last_chunk)
        nothing: dict[str, Any] = {"delta": {}} if "chat" in head.get("object", "") else {"text": ""}
        choice = {"index": 0, **nothing, "finish_reason": "length"}
        usage = self.call_usage and dict(self.call_usage)
        if usage and not self._has_written:  # a later call, which has written nothing
            usage.update(completion_tokens=0, total_tokens=usage["prompt_tokens"])
        return Event(None, {**head, "choices": [choice], "usage": usage})

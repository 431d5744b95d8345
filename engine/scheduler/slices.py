"""Feeds a long list to the engine a slice at a time.

An engine reports no progress within one call, cannot be stopped in it, and lets nothing pass it. So each
slice is a sequence of its own, sized to take about half a second.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from engine.calls.request import Request
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Part, Work
from utils import aio

_TARGET_S = 0.5
_FIRST_CHARS = 8192
_MOST_GROWTH = 4
_IN_FLIGHT = 2  # the engine works on one slice while the other's reply is read


class Slicer:
    """One for each engine, whose speed it learns."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.slice_chars: float = _FIRST_CHARS

    async def feed(
        self, request: Request, sizes: Sequence[int], work_for: Callable[[slice], Work]
    ) -> list[tuple[slice, Any]]:
        """Each slice with its reply, in order. `sizes` are those of the request's items, in characters."""
        slices = self._cut(sizes)
        replies = []

        async def send_next_ones() -> None:
            for part in slices:
                async with self._scheduler.scheduled([Part(request, work_for(part))]) as (sequence,):
                    (event,) = [event async for event in sequence.buffer]
                self._learn(sum(sizes[part]), time.perf_counter() - sequence.run.began)
                replies.append((part, event.data))

        if sum(sizes) <= self.slice_chars:
            await send_next_ones()
        else:
            await aio.all_of(send_next_ones() for _ in range(_IN_FLIGHT))
        return sorted(replies, key=lambda reply: reply[0].start)

    def _cut(self, sizes: Sequence[int]) -> Iterator[slice]:
        """Lazily, so that each slice has the size that the earlier ones have shown to be right."""
        start = 0
        chars = 0
        for index, size in enumerate(sizes):
            if chars + size > self.slice_chars and index > start:
                yield slice(start, index)
                start = index
                chars = 0
            chars += size
        yield slice(start, len(sizes))

    def _learn(self, chars: int, seconds: float) -> None:
        fitting = chars * _TARGET_S / seconds
        if seconds <= _TARGET_S:
            self.slice_chars = max(self.slice_chars, min(fitting, _MOST_GROWTH * chars))
        elif chars > self.slice_chars / 2:  # a short call that was slow has waited for others in the engine
            self.slice_chars = fitting

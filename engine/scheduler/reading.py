"""Reads a sequence's answer into its buffer, as fast as the engine writes it."""

import asyncio
import contextlib
from collections.abc import Callable

from engine.scheduler.buffer import MAX_BYTES, Buffer
from utils import aio
from utils.errors import TooLarge
from utils.sse import Events

_READER_WAIT_S = 5  # for the reader of a full buffer, while other sequences need the slot


async def read_into(buffer: Buffer, events: Events, others_wait: Callable[[], bool]) -> None:
    async with contextlib.aclosing(events):
        async for event in events:
            buffer.put(event)
            if buffer.is_behind:
                await asyncio.sleep(0)  # a reader that keeps up takes the events now
                buffer.compress()
                await _wait_for_room(buffer, others_wait)


async def _wait_for_room(buffer: Buffer, others_wait: Callable[[], bool]) -> None:
    while buffer.is_full:
        try:
            await aio.within(_READER_WAIT_S, buffer.page_taken())
        except TimeoutError:
            if others_wait():
                raise TooLarge(
                    f"The answer was not read, and has passed the {MAX_BYTES // 10**6} MB that are kept for "
                    "it. Its slot was needed for another request."
                ) from None

"""Holds a sequence's events until they are read, so that a slow reader does not keep its slot busy."""

import asyncio
import collections
import pickle
import zlib
from collections.abc import AsyncGenerator, Sequence

from utils.sse import Event

MAX_BYTES = 16_000_000  # of compressed events, which is about a million tokens of plain text

_PAGE_EVENTS = 64


class Buffer:
    """One task writes, and one reads with `async for`. The writer's error is raised after its last event."""

    def __init__(self) -> None:
        self.was_read = False  # the reader has part of the answer
        self.is_behind = False  # enough events wait that the writer should call `compress`
        # In the order in which they are read:
        self._next: collections.deque[Event] = collections.deque()
        self._pages: collections.deque[bytes] = collections.deque()
        self._latest: list[Event] = []
        self._page_bytes = 0
        self._is_closed = False
        self._error: Exception | None = None
        self._arrival: asyncio.Future[None] | None = None  # the reader waits for this
        self._page_taken = asyncio.Event()

    # Writing

    def put(self, event: Event) -> None:
        self._latest.append(event)
        self.is_behind = len(self._latest) >= _PAGE_EVENTS
        self._wake_reader()

    def compress(self) -> None:
        """A token's event takes a kilobyte as Python objects, and about ten bytes in a page."""
        if self.is_behind:
            page = zlib.compress(pickle.dumps(self._latest), level=1)
            self._pages.append(page)
            self._page_bytes += len(page)
            self._latest = []
            self.is_behind = False

    @property
    def is_full(self) -> bool:
        return self._page_bytes > MAX_BYTES

    async def page_taken(self) -> None:
        self._page_taken.clear()
        await self._page_taken.wait()

    def clear(self) -> None:
        """Drop an answer that nobody has begun to read."""
        self._pages.clear()
        self._page_bytes = 0
        self._latest = []
        self.is_behind = False

    def close(self, error: Exception | None) -> None:
        self._is_closed = True
        self._error = error
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    # Reading

    def __aiter__(self) -> "Buffer":
        return self

    async def __anext__(self) -> Event:
        while not self._next:
            if self._pages:
                self._take_page()
            elif self._latest:
                self._next.extend(self._latest)
                self._latest = []
                self.is_behind = False
            elif self._is_closed:
                raise self._error or StopAsyncIteration
            else:
                self._arrival = asyncio.get_running_loop().create_future()
                await self._arrival
        self.was_read = True
        return self._next.popleft()

    def _take_page(self) -> None:
        page = self._pages.popleft()
        self._page_bytes -= len(page)
        self._next.extend(pickle.loads(zlib.decompress(page)))
        self._page_taken.set()

    @property
    def _is_readable(self) -> bool:
        return bool(self._next or self._pages or self._latest or self._is_closed)

    @staticmethod
    async def merged(buffers: Sequence["Buffer"]) -> AsyncGenerator[tuple[int, Event], None]:
        """The events of several buffers as they arrive, each with its buffer's index."""
        unfinished = dict(enumerate(buffers))
        while unfinished:
            readable = [index for index, buffer in unfinished.items() if buffer._is_readable]
            if not readable:
                arrival = asyncio.get_running_loop().create_future()
                for buffer in unfinished.values():
                    buffer._arrival = arrival
                await arrival
            for index in readable:
                event = await anext(unfinished[index], None)
                if event is None:
                    del unfinished[index]
                else:
                    yield index, event

"""One `generate()`, held so that its slot does not depend on what the handler does with it."""

import asyncio
from collections.abc import AsyncGenerator
from types import AsyncGeneratorType
from typing import Any, cast

from utils.aio import Tripwire
from utils.errors import EngineUnavailable
from utils.scope import Scope


class Call:
    """Iterates over `outputs`. The job's scope stops it, and its link has it read ahead."""

    def __init__(self, outputs: AsyncGenerator[Any, None], scope: Scope, of_link: set["Call"]) -> None:
        self._outputs = cast("AsyncGeneratorType[Any, None]", outputs)
        self._scope, self._of_link = scope, of_link
        self._tripwire = Tripwire()
        self._unread = False  # no output was asked for since the link last looked
        self._ahead: asyncio.Queue[Any] | None = None  # outputs, and last an exception
        scope.calls.add(self)
        of_link.add(self)

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Any:
        self._unread = False
        if self._ahead is None:
            with self._tripwire:
                return await anext(self._outputs)
        if isinstance(output := await self._ahead.get(), Exception):
            raise output
        return output

    def read_ahead_if_idle(self) -> None:
        """Other requests wait for slots, and the handler may be waiting for one of them.

        So a stream that it has left unread since the last look is finished into memory. One that waits
        for a slow caller is not: that wait ends by itself.
        """
        idle = self._unread and not (self._outputs.ag_running or self._scope.delivering)
        self._unread = True
        if idle and self._ahead is None:
            self._ahead = asyncio.Queue()
            self._reader = asyncio.create_task(self._read_into(self._ahead))

    async def _read_into(self, ahead: "asyncio.Queue[Any]") -> None:
        try:
            with self._tripwire:
                while True:
                    ahead.put_nowait(await anext(self._outputs))
        except Exception as ending:  # StopAsyncIteration among them
            ahead.put_nowait(ending)

    async def stop(self) -> None:
        """Return once the slot is free. Whoever still reads gets an error."""
        self._scope.calls.discard(self)
        self._of_link.discard(self)
        self._tripwire.trip(EngineUnavailable("The job ended while this call to the engine was open."))
        while self._outputs.ag_running:  # another task is inside it, and now unwinds
            await asyncio.sleep(0.001)
        await self._outputs.aclose()

"""Running the async clients from ordinary code, and their tasks as a group."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a loop in a thread of its own, so that callers may have a loop already (a notebook does).

    Ctrl-C cancels it and waits while it cleans up; a second Ctrl-C stops waiting.
    """
    loop = _new_loop()
    task = loop.create_task(work)
    ended: Future[None] = Future()

    def run() -> None:
        try:
            loop.run_until_complete(asyncio.wait([task]))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()
            ended.set_result(None)

    threading.Thread(target=run, name="stoker-client", daemon=True).start()
    try:
        ended.result()
    except KeyboardInterrupt:
        with contextlib.suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(task.cancel)
        ended.result()
        raise
    return task.result()


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[list[asyncio.Task[None]]]:
    """Yield a list for tasks. Whichever are unfinished when the block ends are cancelled and awaited."""
    tasks: list[asyncio.Task[None]] = []
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def in_lanes(items: Iterable[T], lanes: int, work: Callable[[T], Coroutine[Any, Any, None]]) -> None:
    """Do `work` on each item, `lanes` at once, taking an item only when a lane is free for it."""
    remaining, turn = iter(items), asyncio.Lock()

    async def lane() -> None:
        for item in remaining:
            # Sending a request takes a few passes of the loop. If lanes that come free together all built
            # theirs in one pass, each would be timed as waiting for the server while the others were built.
            async with turn:
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            await work(item)

    async with task_group() as tasks:
        tasks += (asyncio.create_task(lane()) for _ in range(lanes))
        await asyncio.gather(*tasks)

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


async def for_each(
    items: Iterable[T], concurrency: int, work: Callable[[T], Coroutine[Any, Any, None]]
) -> None:
    """Do `work` on each item, `concurrency` at once. An item is taken only when its work can start."""
    remaining = iter(items)
    starting = asyncio.Lock()

    async def work_through() -> None:
        for item in remaining:
            # Stagger the starts. Sending a request takes a few passes of the loop, so if several were built
            # in one pass, the time to build the others would be measured as the server's.
            async with starting:
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            await work(item)

    async with task_group() as tasks:
        tasks.extend(asyncio.create_task(work_through()) for _ in range(concurrency))
        await asyncio.gather(*tasks)

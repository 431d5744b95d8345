"""Waiting: deadlines that survive a frozen process, and threads that never delay an exit."""

import asyncio
import concurrent.futures
import contextlib
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class Tripwire:
    """`with tripwire: await ...` raises the error that another task passes to `trip`. Reusable."""

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._tripped: Exception | None = None

    def __enter__(self) -> None:
        if self._tripped:
            raise self._tripped
        self._task = asyncio.current_task()

    def __exit__(self, *_: object) -> None:
        task = self._task
        self._task = None
        if self._tripped and task:
            if sys.version_info >= (3, 11) and task.uncancel():
                return  # the task was cancelled from outside as well, and that wins
            raise self._tripped from None

    def trip(self, error: Exception) -> None:
        """Make the block that is waiting now, or else the next one, raise `error`."""
        if not self._tripped:
            self._tripped = error
            self._interrupt()

    def _interrupt(self) -> None:
        if self._task:
            self._task.cancel()
            # Before 3.11 cancellations are not counted, so an inner block may take this one.
            if sys.version_info < (3, 11):
                asyncio.get_running_loop().call_later(0.5, self._interrupt)


class Watchdog(Tripwire):
    """Trips with `error()` when a block takes more than `seconds`. Close it after use.

    It counts ticks of a running loop, not the clock, so a worker that is frozen and resumed does not
    find every deadline overdue. Entering sets no timer, which makes it cheap enough for every token.
    """

    def __init__(self, seconds: float, error: Callable[[], Exception]) -> None:
        super().__init__()
        self._error = error
        self._tick_s = min(1.0, seconds / 10)
        self._allowed_ticks = round(seconds / self._tick_s)
        self._ticks = 0
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._tick)

    def __enter__(self) -> None:
        if self._tripped:
            raise self._tripped
        self._task = asyncio.current_task()
        self._ticks = 0

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._ticks += 1
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._tick)
        if self._task and self._ticks > self._allowed_ticks:
            self.trip(self._error())


async def within(seconds: float, work: Awaitable[T], error: Callable[[], Exception] = TimeoutError) -> T:
    with contextlib.closing(Watchdog(seconds, error)) as watchdog, watchdog:
        return await work


async def first_of(*waits: Awaitable[Any]) -> None:
    """Return or raise as the first of them does, and cancel the rest."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task in done).result()
    finally:
        await cancel(*tasks)


async def all_of(waits: Iterable[Awaitable[T]]) -> list[T]:
    """The results, in order. The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def until(condition: Callable[[], T | None], every_s: float = 0.02) -> T:
    """The first true value of a condition that sends no signal."""
    while not (value := condition()):
        await asyncio.sleep(every_s)
    return value


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    """Cancel the tasks and wait until they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Like `asyncio.to_thread`, but Ctrl-C does not have to wait for a download to end."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)

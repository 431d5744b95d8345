"""Time, and waiting for a change, behind a clock that tests can replace."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """The part of an event loop that tells the time, in seconds."""

    def time(self) -> float: ...

    def call_later(self, delay: float, callback: Callable[..., object], /, *args: Any) -> Timer: ...


class Changes:
    """Lets tasks wait for a condition that is checked again at each `notify()`, in order of arrival."""

    __slots__ = ("_clock", "_waiters")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._waiters: dict[asyncio.Event, None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            waiter.set()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        """Return once the time is up or the condition holds; no other task runs after the last check."""
        if condition():
            return
        woken = asyncio.Event()
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = True
            woken.set()

        timer = None if timeout_s is None else self._clock.call_later(timeout_s, expire)
        self._waiters[woken] = None
        try:
            while not (expired or condition()):
                woken.clear()
                await woken.wait()
        finally:
            del self._waiters[woken]
            if timer:
                timer.cancel()


async def sleep(clock: Clock, seconds: float) -> None:
    await Changes(clock).until(lambda: False, seconds)

"""A model or an adapter, and the requests that need it."""

import asyncio
import copy
import math
import time
from collections.abc import Callable, Iterable
from fractions import Fraction

from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Sequence
from utils.errors import StokerError


class Need:
    """One request's need of its model and its adapter."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []  # once it has reached the scheduler

    @property
    def is_open(self) -> bool:
        """An answer that only waits for its reader needs nothing."""
        return not self.sequences or not all(sequence.done.is_set() for sequence in self.sequences)


class Loadable:
    """The policy sees it as an `Entry`."""

    def __init__(self, size: Fraction, scheduler: Scheduler) -> None:
        self.size = size
        self.is_on_disk = False
        self.is_loaded = False
        self.changed_at = -math.inf
        self.last_used = -math.inf
        self.load_s = 0.0
        self.needs: set[Need] = set()
        self._asked_since = 0.0
        self._scheduler = scheduler
        self._error: StokerError | None = None
        self._retry_at = 0.0
        self._changed = asyncio.Event()

    @property
    def wanted_since(self) -> float | None:
        return self._asked_since if any(need.is_open for need in self.needs) else None

    def add(self, need: Need, turn_s: float) -> None:
        """A caller who gives up and asks again within a turn has been waiting all along."""
        now = time.monotonic()
        if not self.needs and now - self.last_used > turn_s:
            self._asked_since = now
        self.needs.add(need)

    def remove(self, need: Need) -> None:
        self.needs.remove(need)
        self.last_used = time.monotonic()

    @property
    def failure(self) -> StokerError | None:
        """Why it cannot be loaded, until it is worth trying again."""
        return self._scheduler.failure or (self._error if time.monotonic() < self._retry_at else None)

    async def until_on_disk(self) -> None:
        await self._until(lambda: self.is_on_disk)

    async def until_loaded(self) -> None:
        await self._until(lambda: self.is_loaded)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Raises if it cannot be loaded."""
        while not condition():
            if self.failure:
                raise copy.copy(self.failure).with_traceback(None)
            await self._changed.wait()

    def mark_on_disk(self) -> None:
        self.is_on_disk = True
        self._wake()

    def mark_loaded(self, load_s: float) -> None:
        self.is_loaded = True
        self.load_s = load_s
        self.changed_at = self.last_used = time.monotonic()
        self._wake()

    def mark_unloaded(self) -> None:
        self.is_loaded = False
        self.changed_at = time.monotonic()

    def mark_failed(self, error: StokerError, retry_s: float) -> None:
        self._error = error
        self._retry_at = time.monotonic() + retry_s
        self.refuse_needs()

    def refuse_needs(self) -> None:
        """Give its failure to the requests that wait for it, here and in the scheduler."""
        if self.failure:
            self._scheduler.refuse(self._sequences(), self.failure)
            self._wake()

    def _sequences(self) -> Iterable[Sequence]:
        return [sequence for need in self.needs for sequence in need.sequences]

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

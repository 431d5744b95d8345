"""Which requests the server takes on, and waiting for them to end."""

import asyncio
import contextlib
from collections.abc import Iterator

from engine.calls.link import Link
from utils.errors import EngineUnavailable, Overloaded
from utils.scope import Trace

_WAITING_PER_SLOT = 4
_LEAST_WAITING = 128


class Admission:
    def __init__(self, link: Link, max_waiting: int | None) -> None:
        self.closed = False  # the server is stopping
        self.idle = asyncio.Event()
        self.idle.set()
        self._link, self._max_waiting = link, max_waiting
        self._admitted: dict[int, Trace] = {}

    def active(self) -> int:
        return len(self._admitted)

    def waiting(self) -> int:
        return sum(job.sent is None for job in self._admitted.values())

    @contextlib.contextmanager
    def place(self, job: Trace, *, needs_slot: bool) -> Iterator[None]:
        """Hold a place, or raise at once. It is taken before the body is read, which bounds memory too."""
        link = self._link
        if link.failure:
            raise EngineUnavailable(link.failure.message)
        if self.closed:
            raise EngineUnavailable("The server is shutting down.")
        slots = link.profile.slots if link.profile else link.settings.max_concurrency or 1
        most = self._max_waiting
        most = max(_LEAST_WAITING, _WAITING_PER_SLOT * slots) if most is None else most
        if len(self._admitted) >= slots + most and (needs_slot or not link.is_open):
            raise Overloaded(f"Every slot is taken and {most} requests wait (MAX_WAITING). Try again.")
        self._admitted[id(job)] = job
        self.idle.clear()
        try:
            yield
        finally:
            del self._admitted[id(job)]
            if not self._admitted:
                self.idle.set()

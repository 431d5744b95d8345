"""The worker's engines, and which of them answers a route."""

import asyncio
from collections.abc import Iterable

from engine.calls.link import Link
from engine.runtime.supervisor import Supervisor
from utils import aio
from utils.errors import EngineUnavailable, StokerError
from utils.settings import Settings


class Pool:
    """`async with pool` starts its engines side by side, and has the engine classes call them."""

    def __init__(self, settings: Settings, *, on_platform: bool = False) -> None:
        self.settings = settings
        self.main = Supervisor(settings, on_platform=on_platform)  # answers what no other engine does
        self.supervisors = [self.main]
        self._by_route: dict[str | None, Supervisor] = {}

    def add(self, supervisor: Supervisor, routes: Iterable[str]) -> None:
        """Give these routes an engine of their own, before the pool is entered."""
        self.supervisors.append(supervisor)
        self._by_route |= dict.fromkeys(routes, supervisor)

    def link(self, route: str | None = None) -> Link:
        return self._by_route.get(route, self.main).link

    async def __aenter__(self) -> "Pool":
        global _started
        _started = self
        for supervisor in self.supervisors:
            supervisor.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        global _started
        _started = None
        self.cut_off(EngineUnavailable("The worker is shutting down."))
        await asyncio.gather(*(supervisor.stop() for supervisor in self.supervisors))

    @property
    def is_open(self) -> bool:
        return all(supervisor.link.is_open for supervisor in self.supervisors)

    @property
    def slots(self) -> int:
        return sum(supervisor.link.slots for supervisor in self.supervisors)

    @property
    def failure(self) -> StokerError | None:
        return next(filter(None, (supervisor.link.failure for supervisor in self.supervisors)), None)

    async def ready(self) -> None:
        """Wait until every engine takes requests. Raises the cause once one never will."""
        await aio.all_of(supervisor.link.ready() for supervisor in self.supervisors)

    async def failed(self) -> StokerError:
        """Wait until an engine is lost for good, and return why."""
        await aio.first_of(*(supervisor.gave_up.wait() for supervisor in self.supervisors))
        assert self.failure
        return self.failure

    def cut_off(self, error: StokerError) -> None:
        """Fail every request: those in flight, those that wait, and later ones."""
        for supervisor in self.supervisors:
            supervisor.link.fail(error)


_started: Pool | None = None
_attached: dict[tuple[asyncio.AbstractEventLoop, Settings], Link] = {}


def started() -> Pool | None:
    """For the engine classes, which a handler builds with no arguments. Doors are handed their pool."""
    return _started


def attached(settings: Settings) -> Link:
    """In a program that started no pool: the running loop's link to the server that `settings` name."""
    key = asyncio.get_running_loop(), settings
    if key not in _attached:
        for stale in [old for old in list(_attached) if old[0].is_closed()]:
            _attached.pop(stale, None)
        _attached[key] = Link(settings)
    return _attached[key]

"""The one way to an engine: its client, its backend, its profile and its scheduler."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Any

from engine import backends
from engine.backends.base import Backend
from engine.calls.client import NOT_IMPLEMENTED, Client
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.launch import Launch
from engine.runtime.diagnosis import first_match
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.slices import Slicer
from utils.errors import (
    EngineDied,
    EngineError,
    EngineTimeout,
    EngineUnavailable,
    StokerError,
)
from utils.routes import ENGINE_ROUTES, OTHER, Task
from utils.settings import Settings

DEFAULT_URL = "http://localhost:3098"
_FRESH_S = 5  # with no supervisor, a request refreshes a profile that is older


class Link:
    """Belongs to one event loop. A supervisor, if there is one, opens its scheduler."""

    def __init__(
        self,
        settings: Settings,
        *,
        supervised: bool = False,
        task: Task | None = None,
        name: str | None = None,
    ) -> None:
        self.settings = settings
        self.task = task  # a side engine has one task, and refuses the others
        self.name = name  # of one of EXTRA_MODELS
        self.client = Client(settings.engine_url or DEFAULT_URL, settings.engine_api_key, settings)
        self.backend = backends.configured(settings)
        self.profile: Profile | None = None
        self.scheduler = Scheduler(
            settings.max_concurrency or 1, lambda: self.backend.busy_slots(self.client)
        )
        self.slicer = Slicer(self.scheduler)
        self.live_adapters: dict[str, Path] = {}  # that the engine was given while it ran
        self._looking_up = asyncio.Lock()
        self._is_supervised = supervised
        self._refreshed = time.monotonic()
        if not supervised:
            self.scheduler.open()

    def has_model_for(self, route: str) -> bool:
        """False if the model is known to be of another kind than the route needs."""
        task = ENGINE_ROUTES.get(route, OTHER).task
        if task is None:
            return True
        return self.task in (None, task) and not (self.profile and task in self.profile.lacks)

    def fail(self, error: StokerError) -> None:
        """Fail the requests in flight, those that wait, and every later one."""
        self.client.abort(error)
        self.scheduler.fail(error)

    def as_loss(self, error: StokerError) -> StokerError:
        """If the engine's words say that its model is gone, tell the supervisor, and return that loss."""
        if type(error) is EngineError and first_match(self.backend.patterns.deaths, [error.message]):
            error = EngineDied("The process that runs the engine's model has died.")
            self.client.on_trouble(error)
        return error

    async def explain(self, error: StokerError, request: Request) -> StokerError:
        """What a failed call means."""
        error = self.as_loss(error)
        if isinstance(error, EngineUnavailable | EngineTimeout):
            return error
        return await self.backend.explain(error, self.client, request)

    async def ready(self) -> Profile:
        """Wait until the engine takes requests. Its profile is looked up on first use."""
        await self.scheduler.opened()
        if self.profile is None:
            async with self._looking_up:
                return self.profile or await self.look_up()
        is_stale = time.monotonic() > self._refreshed + _FRESH_S
        if is_stale and self.backend.reports_slots and not self._is_supervised:
            await self.refresh()
        return self.profile

    def use(self, backend: Backend, profile: Profile) -> None:
        self.backend = backend
        self.profile = profile
        self.scheduler.resize(profile.slots, profile.pool, profile.cheap_pool)

    async def look_up(self, launch: Launch | None = None) -> Profile:
        """Have the engine load its model and say what it serves. With no `launch`, first learn its kind."""
        listing = await self._listing()
        backend = self.backend if launch else backends.identify(listing, self.settings)
        if await backend.load(self.client, launch):
            listing = await self._listing()
        profile = await backend.inspect(self.client, listing, launch)
        for name, path in list(self.live_adapters.items()):  # a restarted engine has forgotten them
            try:
                await backend.load_adapter(self.client, name, path)
            except EngineUnavailable:
                raise
            except StokerError:  # only its own jobs fail, and the next of them tries again
                self.live_adapters.pop(name, None)
        self.use(backend, profile)
        return profile

    async def load_adapter(self, name: str, path: Path) -> None:
        await self.backend.load_adapter(self.client, name, path)
        self.live_adapters[name] = path

    async def unload_adapter(self, name: str) -> None:
        self.live_adapters.pop(name, None)
        with contextlib.suppress(StokerError):  # an engine that has died has unloaded it too
            await self.backend.unload_adapter(self.client, name)

    async def refresh(self) -> None:
        """Ask again for the slots of a server that may have restarted. A failure changes nothing."""
        self._refreshed = time.monotonic()
        with contextlib.suppress(StokerError):
            listing = await self._listing()
            if listing:
                self.use(self.backend, await self.backend.inspect(self.client, listing, None))

    async def _listing(self) -> list[dict[str, Any]]:
        status, reply = await self.client.probe("/v1/models")
        self.client.check_key(status)
        if status == 0:
            raise EngineUnavailable(f"Cannot connect to the engine at {self.client.url}. Is it running?")
        if status >= 500 and status != NOT_IMPLEMENTED:
            raise EngineUnavailable(f"The engine at {self.client.url} is not ready (status {status}).")
        entries = (reply.get("data") if isinstance(reply, dict) else None) or ()
        return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]

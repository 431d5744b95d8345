"""The one way to an engine: its client, its backend, its profile and its slots."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from engine import backends
from engine.calls.client import NOT_IMPLEMENTED, Client
from engine.calls.profile import Profile
from engine.launch import Launch
from utils import scope
from utils.errors import ConfigError, EngineUnavailable, StokerError
from utils.settings import Settings

DEFAULT_URL = "http://localhost:3098"


class Link:
    """Belongs to one event loop. A supervisor, if there is one, opens and pauses it."""

    def __init__(self, settings: Settings, url: str | None = None, *, open: bool = True) -> None:
        self.settings = settings
        self.client = Client(url or settings.engine_url or DEFAULT_URL, settings.engine_api_key, settings)
        self.backend = backends.configured(settings)
        self.profile: Profile | None = None
        self.failure: StokerError | None = None
        self.waiting = self.running = 0  # requests that wait for a slot, and that hold one
        self._open = asyncio.Event()
        self._looking = asyncio.Lock()
        self._slots: asyncio.Semaphore | None = None
        if open:
            self._open.set()

    @property
    def is_open(self) -> bool:
        return self._open.is_set() and not self.failure

    def open(self) -> None:
        self._open.set()

    def pause(self) -> None:
        """Hold new requests back until `open` or `fail`."""
        if not self.failure:
            self._open.clear()

    def fail(self, error: StokerError) -> None:
        """Fail the requests that wait, and every later one."""
        self.failure = self.failure or error
        self._open.set()

    async def opened(self) -> None:
        while not self._open.is_set():
            await self._open.wait()
        if self.failure:
            # A fresh copy: raising one instance again and again would grow its traceback without end.
            raise type(self.failure)(self.failure.message)

    async def ready(self) -> Profile:
        """The engine's profile, looked up on first use."""
        await self.opened()
        if self.profile is None:
            async with self._looking:
                return self.profile or await self.look_up()
        return self.profile

    async def look_up(self, launch: Launch | None = None) -> Profile:
        """Have the engine load its model and say what it serves. With no `launch`, first learn its kind."""
        listing = await self._listing()
        if launch is None:
            self.backend = backends.identify(listing, self.settings)
        if await self.backend.load(self.client, launch):
            listing = await self._listing()
        self.profile = await self.backend.inspect(self.client, listing, launch)
        return self.profile

    async def _listing(self) -> list[dict[str, Any]]:
        status, reply = await self.client.probe("/v1/models")
        if status in (401, 403):
            raise ConfigError(f"The engine at {self.client.url} refused the key: check ENGINE_API_KEY.")
        if status == 0:
            raise EngineUnavailable(f"Cannot connect to the engine at {self.client.url}. Is it running?")
        if status >= 500 and status != NOT_IMPLEMENTED:
            raise EngineUnavailable(f"The engine at {self.client.url} is not ready (status {status}).")
        entries = reply.get("data") if isinstance(reply, dict) else None
        return [
            entry for entry in entries or () if isinstance(entry, dict) and isinstance(entry.get("id"), str)
        ]

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Hold one of the engine's slots. Requests get them in the order in which they asked."""
        slots = (self.profile or await self.ready()).slots
        self._slots = self._slots or asyncio.Semaphore(slots)
        self.waiting += 1
        try:
            await self._slots.acquire()
        finally:
            self.waiting -= 1
        self.running += 1
        try:
            await self.opened()
            if (job := scope.current.get()) and job.sent is None:
                job.sent = time.perf_counter()
            yield
        finally:
            self.running -= 1
            self._slots.release()


_started: Link | None = None
_attached: dict[tuple[asyncio.AbstractEventLoop, Settings], Link] = {}


def use(link: Link | None) -> None:
    """Send every engine object's requests to this link, which a supervisor has started."""
    global _started
    _started = link


def started() -> Link | None:
    return _started


def attached(settings: Settings) -> Link:
    """The running loop's link to the server that `settings` name, shared by all engine objects."""
    key = asyncio.get_running_loop(), settings
    if key not in _attached:
        for stale in [old for old in list(_attached) if old[0].is_closed()]:
            _attached.pop(stale, None)
        _attached[key] = Link(settings)
    return _attached[key]

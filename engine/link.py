"""The one way to an engine: its client, its backend, its profile and its slots."""

import asyncio
import contextlib
import dataclasses
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import Any

from engine import backends
from engine.calls.call import Call
from engine.calls.client import NOT_IMPLEMENTED, Client
from engine.calls.profile import Profile
from engine.calls.recovery import Recovery
from engine.calls.request import Request
from engine.launch import Launch
from engine.runtime.diagnosis import first_match
from utils.errors import ConfigError, EngineDied, EngineError, EngineUnavailable, StokerError
from utils.routes import ENGINE_ROUTES, OTHER, Task
from utils.scope import Scope
from utils.settings import Settings
from utils.sse import Events

DEFAULT_URL = "http://localhost:3098"
_IDLE_CALL_S = 0.05
_FRESH_S = 5  # with no supervisor, a request refreshes slots that are older


class Link:
    """Belongs to one event loop. A supervisor, if there is one, opens and pauses it."""

    def __init__(self, settings: Settings, *, supervised: bool = False, task: Task | None = None) -> None:
        self.settings, self.task = settings, task  # a side engine has one task, and refuses the others
        self.client = Client(settings.engine_url or DEFAULT_URL, settings.engine_api_key, settings)
        self.backend = backends.configured(settings)
        self.profile: Profile | None = None
        self.failure: StokerError | None = None
        self.calls: set[Call] = set()
        self.recovery = Recovery()
        self.running = 0  # requests that hold a slot
        self._turns: OrderedDict[asyncio.Future[None], None] = OrderedDict()  # of those that wait for one
        self._looks_for_idle_calls = False
        self._open = asyncio.Event()
        self._looking = asyncio.Lock()
        self._supervised, self._refreshed = supervised, time.monotonic()
        if not supervised:
            self._open.set()

    @property
    def is_open(self) -> bool:
        return self._open.is_set() and not self.failure

    @property
    def slots(self) -> int:
        return self.profile.slots if self.profile else 0

    @property
    def waiting(self) -> int:
        return len(self._turns)

    def has_model_for(self, route: str) -> bool:
        """False if the model is known to be of another kind than the route needs."""
        task = ENGINE_ROUTES.get(route, OTHER).task
        return task is None or (
            self.task in (None, task) and not (self.profile and task in self.profile.lacks)
        )

    def open(self) -> None:
        self._open.set()
        self.recovery.settle()
        self._give_turns()

    def pause(self) -> None:
        """Hold new requests back until `open` or `fail`."""
        if not self.failure:
            self._open.clear()

    def fail(self, error: StokerError) -> None:
        """Fail the requests in flight, those that wait, and every later one."""
        self.failure = self.failure or error
        self.client.abort(error)
        self.open()

    def as_loss(self, error: StokerError) -> EngineDied | None:
        """If the engine's error says that its model is gone, tell the supervisor, and return the loss."""
        if type(error) is not EngineError or not first_match(self.backend.patterns.deaths, [error.message]):
            return None
        self.client.on_trouble(loss := EngineDied("The process that runs the engine's model has died."))
        return loss

    async def answer(self, request: Request, profile: Profile) -> Events:
        def ask(body: dict[str, Any]) -> Events:
            return self.backend.stream(self.client, dataclasses.replace(request, body=body), profile)

        await self.backend.prepare(self.client, request, profile)
        async with contextlib.aclosing(self.backend.finish(ask, request, profile)) as events:
            async for event in events:
                yield event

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
        if (
            not self._supervised
            and self.backend.reports_slots
            and time.monotonic() > self._refreshed + _FRESH_S
        ):
            await self.refresh()
        return self.profile

    async def look_up(self, launch: Launch | None = None) -> Profile:
        """Have the engine load its model and say what it serves. With no `launch`, first learn its kind."""
        listing = await self._listing()
        backend = self.backend if launch else backends.identify(listing, self.settings)
        if await backend.load(self.client, launch):
            listing = await self._listing()
        profile = await backend.inspect(self.client, listing, launch)
        self.backend, self.profile = backend, profile
        return profile

    async def refresh(self) -> None:
        """Ask again for the slots of a server that may have restarted. A failure changes nothing."""
        self._refreshed = time.monotonic()
        with contextlib.suppress(StokerError):
            if listing := await self._listing():
                self.profile = await self.backend.inspect(self.client, listing, None)
                self._give_turns()

    async def _listing(self) -> list[dict[str, Any]]:
        status, reply = await self.client.probe("/v1/models")
        if status in (401, 403):
            raise ConfigError(f"The engine at {self.client.url} refused the key: check ENGINE_API_KEY.")
        if status == 0:
            raise EngineUnavailable(f"Cannot connect to the engine at {self.client.url}. Is it running?")
        if status >= 500 and status != NOT_IMPLEMENTED:
            raise EngineUnavailable(f"The engine at {self.client.url} is not ready (status {status}).")
        entries = (reply.get("data") if isinstance(reply, dict) else None) or ()
        return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]

    @contextlib.asynccontextmanager
    async def slot(self, scope: Scope, *, first: bool = False) -> AsyncIterator[None]:
        """Hold one of the engine's slots. Requests get them in the order in which they asked, or `first`."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._turns[turn] = None
        self._turns.move_to_end(turn, last=not first)
        self._give_turns()
        try:
            if not turn.done() and not self._looks_for_idle_calls:
                self._free_idle_calls()
            await turn
            await self.opened()
            scope.sent = scope.sent or time.perf_counter()
            yield
        finally:
            self._turns.pop(turn, None)
            if turn.done() and not turn.cancelled():
                scope.released = time.perf_counter()
                self.running -= 1
                self._give_turns()

    def _give_turns(self) -> None:
        while self._turns and (self.failure or (self.is_open and self.running < self.slots)):
            turn, _ = self._turns.popitem(last=False)
            if not turn.cancelled():
                self.running += 1
                turn.set_result(None)

    def _free_idle_calls(self) -> None:
        self._looks_for_idle_calls = bool(self._turns)
        if self._turns:
            asyncio.get_running_loop().call_later(_IDLE_CALL_S, self._free_idle_calls)
            for call in self.calls:
                call.read_ahead_if_idle()

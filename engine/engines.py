"""The worker's engines, and which of them answers a route."""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from engine.calls.request import Request
from engine.intake import Intake
from engine.link import Link
from engine.loading.loadable import Need
from engine.loading.loader import Loader
from engine.roles import roles
from engine.supervisor.supervisor import Supervisor
from utils import aio
from utils.errors import EngineUnavailable, StokerError
from utils.routes import ENGINE_ROUTES, OTHER, Task
from utils.settings import Settings


class Links:
    """A link to each of a worker's engines. The first is the main one, and answers what no other does."""

    def __init__(self, links: list[Link]) -> None:
        self.links = links
        self._by_task = {link.task: link for link in links if link.task}
        self._by_name = {link.name.lower(): link for link in links if link.name}

    def link(self, route: str | None = None, model: object = None) -> Link:
        """By the route's task. Where several models could answer, by the model's name."""
        if len(self.links) == 1:
            return self.links[0]
        task = ENGINE_ROUTES.get(route or "", OTHER).task
        if task in (None, Task.GENERATION) and isinstance(model, str) and model.lower() in self._by_name:
            return self._by_name[model.lower()]
        if task:
            return self._by_task.get(task, self.links[0])
        named = (link for link in self.links if link.profile and link.profile.served == model)
        return next(named, self.links[0])

    def loaded(self, link: Link, request: Request) -> AbstractAsyncContextManager[Need]:
        """The block begins once the request's model and adapter are loaded."""
        return contextlib.nullcontext(Need())

    @property
    def loaded_adapters(self) -> list[str]:
        """The names of the adapters from LORA_SOURCES that are loaded now."""
        return []


class Engines(Links):
    """`async with engines` starts them side by side, and has the engine classes call them.

    `alongside` gives a context that is entered while they load, and left before they stop. They are not
    ready without it, and its error is their failure.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        on_platform: bool = False,
        alongside: Callable[[], AbstractAsyncContextManager[object]] | None = None,
    ) -> None:
        self.settings = settings
        self._alongside = alongside
        main_first = sorted(roles(settings), key=lambda role: role.task is not None)
        self.supervisors = [Supervisor(role, on_platform=on_platform) for role in main_first]
        self.main = self.supervisors[0]
        super().__init__([supervisor.link for supervisor in self.supervisors])
        self.loader: Loader | None = None
        if settings.extra_models or settings.lora_sources:
            self.loader = Loader(self.supervisors)
        self.intake = Intake(self.links, self.loader)
        self._loading: asyncio.Task[None] | None = None
        self.is_prepared = alongside is None
        self._settled = asyncio.Event()  # `alongside` has been entered, or has failed
        self._leaving = asyncio.Event()
        self._holder: asyncio.Task[None] | None = None

    def use_only(self, link: Link) -> None:
        """Start no engine, and send every request down this link. For tests of a handler."""
        self.supervisors = []
        self.loader = None
        super().__init__([link])

    async def __aenter__(self) -> "Engines":
        global _started
        _started = self
        if self.loader:
            self._loading = self.loader.start()
        else:
            for supervisor in self.supervisors:
                supervisor.start()
        if self._alongside:
            self._holder = asyncio.create_task(self._hold(self._alongside()))
        return self

    async def __aexit__(self, *_: object) -> None:
        global _started
        self._leaving.set()
        try:
            if self._holder:
                await (asyncio.wait([self._holder]) if self.is_prepared else aio.cancel(self._holder))
        finally:
            _started = None
            self.cut_off(EngineUnavailable("The worker is shutting down."))
            await aio.cancel(*filter(None, [self._loading]))
            await asyncio.gather(*(supervisor.stop() for supervisor in self.supervisors))

    async def _hold(self, context: AbstractAsyncContextManager[object]) -> None:
        try:
            async with context:
                self.is_prepared = True
                self._settled.set()
                with contextlib.suppress(asyncio.CancelledError):  # the context must not see a cancellation
                    await self._leaving.wait()
        except StokerError as error:
            self.cut_off(error)
            self.main.gave_up.set()
        finally:
            self._settled.set()

    async def prepared(self) -> None:
        """Wait until `alongside` is entered, or raise why it never will be."""
        if not self.is_prepared:
            await self._settled.wait()
        if not self.is_prepared:
            await self.link().scheduler.opened()
            raise EngineUnavailable("The worker is shutting down.")

    def loaded(self, link: Link, request: Request) -> AbstractAsyncContextManager[Need]:
        return self.loader.loaded(link, request) if self.loader else super().loaded(link, request)

    @property
    def loaded_adapters(self) -> list[str]:
        return self.loader.adapters.names if self.loader else []

    @property
    def is_open(self) -> bool:
        return self.is_prepared and all(link.scheduler.is_open for link in self.links)

    @property
    def slots(self) -> int:
        return sum(link.scheduler.slots for link in self.links)

    @property
    def failure(self) -> StokerError | None:
        return next(filter(None, (link.scheduler.failure for link in self.links)), None)

    async def ready(self) -> None:
        """Wait until the engines take requests, or raise why one never will. EXTRA_MODELS load later."""
        await aio.all_of([self.prepared(), *(link.ready() for link in self.links if not link.name)])

    async def failed(self) -> StokerError:
        """Wait until an engine is lost for good, and return why."""
        await aio.first_of(*(supervisor.gave_up.wait() for supervisor in self.supervisors))
        assert self.failure
        return self.failure

    def cut_off(self, error: StokerError) -> None:
        """Fail every request: those in flight, those that wait, and later ones."""
        for link in self.links:
            link.fail(error)
        if self.loader:
            self.loader.refuse_needs()


_started: Engines | None = None
_attached: dict[tuple[asyncio.AbstractEventLoop, Settings], Links] = {}


def started() -> Engines | None:
    """For the engine classes, which a handler builds with no arguments."""
    return _started


def attached(settings: Settings) -> Links:
    """In a program that started no engines: the running loop's links to the servers that `settings` name."""
    key = asyncio.get_running_loop(), settings
    if key not in _attached:
        for stale in [old for old in list(_attached) if old[0].is_closed()]:
            _attached.pop(stale, None)
        sides = [role for role in roles(settings) if role.task and role.settings.engine_url]
        _attached[key] = Links([Link(settings), *(Link(role.settings, task=role.task) for role in sides)])
    return _attached[key]

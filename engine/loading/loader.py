"""Holds a request until its model and its adapter are loaded. One task carries out every swap."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import TypeVar

from engine.calls.profile import not_served
from engine.calls.request import Request
from engine.link import Link
from engine.loading import policy
from engine.loading.adapters import Adapter, OnDemandAdapters
from engine.loading.loadable import Loadable, Need
from engine.loading.models import Model, Models
from engine.loading.policy import Swap
from engine.loading.sources import Sources
from engine.supervisor.supervisor import Supervisor
from utils import aio
from utils.errors import HostError, StokerError

log = logging.getLogger("stoker.engine")

_DECIDE_EVERY_S = 0.02  # while a request waits

L = TypeVar("L", bound=Loadable)


class Loader:
    def __init__(self, supervisors: list[Supervisor]) -> None:
        """The first is the main model's."""
        settings = supervisors[0].settings
        self.models = Models([one for one in supervisors if not one.role.task])
        self.adapters = OnDemandAdapters(supervisors[0])
        self._sides = [one for one in supervisors if one.role.task]
        self._main = self.models.entries[0]
        self._by_link = {model.supervisor.link: model for model in self.models.entries}
        self._sources = Sources(settings.lora_sources)
        self._turn_s = settings.swap_wait
        self._changed = asyncio.Event()

    def start(self) -> "asyncio.Task[None]":
        """Start the engines. Cancel the task before they are stopped."""
        for supervisor in self._sides:
            supervisor.start()
        self.models.start()
        return asyncio.create_task(self._run())

    @contextlib.asynccontextmanager
    async def loaded(self, link: Link, request: Request) -> AsyncIterator[Need]:
        """If the model or the adapter gives way within the block, it is loaded again."""
        model = self._by_link.get(link)
        if model and (model is self._main or not self._main.is_on_disk):
            await self._main.supervisor.link.ready()  # no other model is loaded before it
        if model is None or not link.has_model_for(request.path):  # it is always loaded, or is refused
            yield Need()
            return
        adapter = await self._adapter_for(request) if model is self._main else None
        need = Need()
        with contextlib.ExitStack() as stack:
            if adapter:
                stack.enter_context(self._needing(need, adapter))
                self.adapters.fetch_needed()
                await adapter.until_on_disk()  # no model is swapped in for an adapter that is refused
            stack.enter_context(self._needing(need, model))
            await model.until_loaded()
            if adapter:
                self._changed.set()
                await adapter.until_loaded()
            yield need

    async def _adapter_for(self, request: Request) -> Adapter | None:
        """Note in the request which adapter of LORA_SOURCES it names. An unknown name is refused."""
        name = request.fields.get("model")
        profile = await self._main.supervisor.link.ready()
        if not (name and isinstance(name, str)) or profile.find(name):
            return None
        # The folders may lie on a network volume.
        found = await aio.in_thread(lambda: self._sources.find(name))
        if found is None:
            extras = [model.supervisor.role.served_name for model in self.models.entries[1:]]
            on_demand = ["or an adapter in LORA_SOURCES"] if self._sources.entries else []
            raise not_served(name, [*profile.models, *extras, *on_demand])
        request.adapter = found.key
        return self.adapters.get(name, found)

    @contextlib.contextmanager
    def _needing(self, need: Need, entry: Loadable) -> Iterator[None]:
        entry.add(need, self._turn_s)
        if not entry.is_loaded:
            self._changed.set()
        try:
            yield
        finally:
            entry.remove(need)

    async def _run(self) -> None:
        followers = [asyncio.create_task(self._follow(model)) for model in self.models.entries]
        try:
            while True:
                await self._changed.wait()
                self._changed.clear()
                while await self._swap():
                    await asyncio.sleep(_DECIDE_EVERY_S)
        except Exception as error:
            log.exception("Loading a model or an adapter failed.")
            self._main.supervisor.give_up(HostError(f"Loading failed: {type(error).__name__}: {error}"))
        finally:
            await aio.cancel(*followers)
            await self.adapters.close()

    @property
    def is_awaited(self) -> bool:
        """Whether a request waits for something to be loaded."""
        return _is_awaited([*self.models.entries, *self.adapters.entries])

    def refuse_needs(self) -> None:
        """Fail the requests that wait for what cannot be loaded."""
        for entry in (*self.models.entries, *self.adapters.entries):
            entry.refuse_needs()

    async def _follow(self, model: Model) -> None:
        with contextlib.suppress(StokerError):
            await model.follow_start()
        self._changed.set()

    async def _swap(self) -> bool:
        """Carry out what is due. True if there may be more to do."""
        self.refuse_needs()
        self.adapters.fetch_needed()
        if not self._main.is_on_disk:  # it is still starting, and its room is not free
            return False
        models = self._decide(self.models.entries)
        if not (models.load or _is_awaited(self.models.entries)):
            models.load = self.models.worth_loading_unasked()
        await self.models.unload(models)
        for model in models.load:  # one at a time: vLLM sizes its cache by how the free memory changes
            await self.models.load(model, self._start_main if model is self._main else model.supervisor.load)
        if self._main.is_loaded and self.adapters.may_swap:
            adapters = self._decide(self.adapters.entries)
            if adapters.load:
                await self.adapters.carry_out(adapters)
        return bool(models.load) or self.is_awaited

    async def _start_main(self) -> None:
        """An engine that takes its adapters only as it starts gets those that are awaited right away."""
        adapters = self._decide(self.adapters.entries)
        if adapters.load and not self._main.supervisor.link.backend.loads_adapters_live:
            await self.adapters.carry_out(adapters)
        else:
            await self._main.supervisor.load()

    def _decide(self, entries: Sequence[L]) -> Swap[L]:
        usable = [one for one in entries if one.is_loaded or (one.is_on_disk and not one.failure)]
        return policy.decide(usable, time.monotonic(), self._turn_s)


def _is_awaited(entries: Sequence[Loadable]) -> bool:
    return any(not entry.is_loaded and entry.wanted_since is not None for entry in entries)

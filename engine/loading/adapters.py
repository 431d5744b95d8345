"""The main model's adapters from LORA_SOURCES: fetching them, and putting them into its engine."""

import asyncio
import logging
import time
from fractions import Fraction
from pathlib import Path

from engine.loading.loadable import Loadable
from engine.loading.policy import Swap
from engine.loading.sources import Found
from engine.supervisor.supervisor import Supervisor
from utils import aio
from utils.errors import (
    ConfigError,
    EngineTimeout,
    EngineUnavailable,
    HostError,
    InvalidRequest,
    ModelNotFound,
    NoSuchAdapter,
    Overloaded,
    StartupError,
    StokerError,
)

log = logging.getLogger("stoker.engine")

_FETCHES_AT_ONCE = 2  # each is a process of its own
_RETRY_FETCH_S = 10
_RETRY_RESTART_S = 600  # trying again costs every job two restarts
_WORK_PER_RESTART = 4  # a busy engine works so many times as long as a restart takes, before the next one


class Adapter(Loadable):
    def __init__(self, name: str, found: Found, supervisor: Supervisor) -> None:
        super().__init__(Fraction(1, supervisor.settings.max_loaded_adapters), supervisor.link.scheduler)
        self.name = name
        self.key = found.key
        self.source = found.source
        self.path = Path()  # in the engine's format, once it is on disk
        self.fetching: asyncio.Task[None] | None = None
        self.is_suspect = False  # the engine has once not started with it, so it is loaded alone

    def forget_file(self) -> None:
        """It is fetched again when it is next needed."""
        self.mark_unloaded()
        self.is_on_disk = False

    def refusal(self, error: StokerError) -> StokerError:
        if isinstance(error, NoSuchAdapter):
            message = f"The model {self.name!r} is not served here: LORA_SOURCES has no such adapter."
            log.info("%s", error.message)
            return ModelNotFound(message, param="model")
        cause = error.message.removeprefix(f"Cannot use {self.source!r} (LORA_SOURCES): ")
        message = f"The adapter {self.name!r} cannot be loaded: {cause.replace(self.source, self.name)}"
        if isinstance(error, HostError | EngineUnavailable | EngineTimeout | Overloaded):
            return EngineUnavailable(message)
        return InvalidRequest(message, param="model")


class OnDemandAdapters:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._link = supervisor.link
        self._by_key: dict[str, Adapter] = {}
        self._fetches = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self._next_restart_at = 0.0

    @property
    def entries(self) -> list[Adapter]:
        return list(self._by_key.values())

    @property
    def names(self) -> list[str]:
        return [adapter.name for adapter in self._loaded]

    @property
    def waiting(self) -> int:
        """The requests that wait for an adapter, and have not reached the scheduler."""
        unloaded = (adapter for adapter in self._by_key.values() if not adapter.is_loaded)
        return sum(not need.sequences for adapter in unloaded for need in adapter.needs)

    def get(self, name: str, found: Found) -> Adapter:
        if found.key not in self._by_key:
            self._forget_unused()
            self._by_key[found.key] = Adapter(name, found, self._supervisor)
        adapter = self._by_key[found.key]
        if adapter.is_loaded and adapter.key not in self._supervisor.on_demand:  # a restart has lost it
            adapter.forget_file()
        return adapter

    def fetch_needed(self) -> None:
        """In the background."""
        for adapter in self._by_key.values():
            if adapter.needs and not (adapter.is_on_disk or adapter.failure or adapter.fetching):
                adapter.fetching = asyncio.create_task(self._fetch(adapter))

    async def close(self) -> None:
        await aio.cancel(*(adapter.fetching for adapter in self.entries if adapter.fetching))

    def _forget_unused(self) -> None:
        long_ago = time.monotonic() - self._link.settings.swap_wait
        for adapter in self.entries:
            is_in_use = adapter.is_loaded or adapter.needs or adapter.fetching or adapter.last_used > long_ago
            if not (is_in_use or adapter.failure):
                del self._by_key[adapter.key]

    async def _fetch(self, adapter: Adapter) -> None:
        try:
            async with self._fetches:
                if adapter.needs:  # its callers may have left while it waited
                    adapter.path = await self._supervisor.fetch_adapter(adapter.source)
                    adapter.mark_on_disk()
        except StokerError as error:
            adapter.mark_failed(adapter.refusal(error), _RETRY_FETCH_S)
        except Exception as error:
            log.exception("Fetching an adapter failed.")
            adapter.mark_failed(adapter.refusal(HostError(type(error).__name__)), _RETRY_FETCH_S)
        finally:
            adapter.fetching = None

    @property
    def may_swap(self) -> bool:
        """A restart holds up every job, so a busy engine gathers several adapters for one."""
        scheduler = self._link.scheduler
        is_due = time.monotonic() >= self._next_restart_at or not scheduler.running
        return is_due and scheduler.is_open

    async def carry_out(self, swap: Swap[Adapter]) -> None:
        if any(adapter.is_suspect for adapter in swap.load):  # one at a time, which needs at most one place
            swap.load = swap.load[:1]
            swap.unload = swap.unload[:1] if self._is_full else []
        for adapter in swap.unload:
            adapter.mark_unloaded()
        if self._link.backend.loads_adapters_live:
            await self._change_live(swap)
        else:
            await self._restart(swap.load)
        loaded = [adapter for adapter in swap.load if adapter.is_loaded]
        if loaded:
            log.info("Loaded on demand: %s.", _names(loaded))

    @property
    def _is_full(self) -> bool:
        return len(self._loaded) >= self._link.settings.max_loaded_adapters

    @property
    def _loaded(self) -> list[Adapter]:
        return [adapter for adapter in self.entries if adapter.is_loaded]

    async def _change_live(self, swap: Swap[Adapter]) -> None:
        link = self._link
        await link.scheduler.keep_only(adapter.key for adapter in self._loaded)
        for adapter in swap.unload:
            await link.unload_adapter(adapter.key)
        for adapter in swap.load:
            began = time.monotonic()
            try:
                await link.load_adapter(adapter.key, adapter.path)
            except StokerError as error:
                adapter.mark_failed(adapter.refusal(error), _RETRY_FETCH_S)
            else:
                adapter.mark_loaded(time.monotonic() - began)
        await link.scheduler.keep_only(adapter.key for adapter in self._loaded)

    async def _restart(self, new: list[Adapter]) -> None:
        """If the engine does not start with the new adapters, it starts without them, or else with none."""
        await self._supervisor.unload()
        began = time.monotonic()
        kept = self._loaded
        if await self._starts_with([*kept, *new]):
            restart_s = time.monotonic() - began
            for adapter in new:
                adapter.is_suspect = False
                adapter.mark_loaded(restart_s)
            self._next_restart_at = time.monotonic() + _WORK_PER_RESTART * restart_s
            return
        if kept and await self._starts_with(kept):
            _blame(new)
            return
        try:
            await self._supervisor.load({})
        except StokerError as error:
            self._supervisor.give_up(error)
        for adapter in kept:  # the file of one of them has gone from the cache
            adapter.forget_file()
        if not kept:
            _blame(new)

    async def _starts_with(self, adapters: list[Adapter]) -> bool:
        try:
            await self._supervisor.load({adapter.key: adapter.path for adapter in adapters})
        except StartupError as error:
            log.error("The engine did not start with %s. %s", _names(adapters), error.message)
            return False
        return True


def _blame(adapters: list[Adapter]) -> None:
    """A start may fail for a passing reason, so an adapter is refused only once it has failed twice."""
    for adapter in adapters:
        adapter.forget_file()
        if adapter.is_suspect:
            cause = ConfigError("the engine does not start with it. The worker's log says why.")
            adapter.mark_failed(adapter.refusal(cause), _RETRY_RESTART_S)
        adapter.is_suspect = True


def _names(adapters: list[Adapter]) -> str:
    return ", ".join(repr(adapter.name) for adapter in adapters)

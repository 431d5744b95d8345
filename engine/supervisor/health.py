"""Watches a running engine's health and progress, and pauses its link while either is in doubt."""

import asyncio

from engine.calls.client import NOT_IMPLEMENTED
from engine.link import Link
from engine.supervisor.trials import DYING_S, Hang, prove_working
from utils import aio
from utils.errors import EngineDied, EngineTimeout, EngineUnavailable, Overloaded, StokerError

_HEALTH_INTERVAL_S = 5
_PATIENCE_S = 30


class HealthMonitor:
    def __init__(self, link: Link) -> None:
        self._link, self._settings = link, link.settings
        self.patience_s = min(link.settings.stall_timeout, _PATIENCE_S)
        self._troubles: set[type[StokerError]] = set()
        self._death: EngineDied | None = None
        self._check_now = asyncio.Event()
        link.client.on_trouble = self._suspect

    async def follow(self) -> None:
        """Raises EngineUnavailable once the engine is lost. It never returns."""
        self._troubles, self._death = set(), None
        self._check_now.clear()
        owns_engine = self._link.recovery.is_on
        await aio.first_of(self._follow_health(), *([self._follow_progress()] if owns_engine else []))

    async def answers(self, timeout_s: float) -> bool:
        """A server with no health route counts as healthy if it says so promptly."""
        try:
            status, _ = await self._link.client.probe(self._link.backend.health_path, timeout_s=timeout_s)
        except Overloaded:  # the worker's own shortage says nothing against the engine
            return True
        return 0 < status < 500 or status == NOT_IMPLEMENTED

    def _suspect(self, error: StokerError) -> None:
        """A request lost the engine. Hold the others back until a check says whether it is alive."""
        self._troubles.add(type(error))
        self._death = error if isinstance(error, EngineDied) else self._death
        self._link.pause()
        self._check_now.set()

    async def _follow_health(self) -> None:
        link, patience_s = self._link, self.patience_s
        unhealthy = Hang(f"The engine failed its health check for {patience_s:g} s.")
        while True:
            await aio.first_of(self._check_now.wait(), asyncio.sleep(_HEALTH_INTERVAL_S))
            self._check_now.clear()
            troubles, self._troubles = self._troubles, set()
            if troubles and link.recovery.is_on and not (self._death or await self.answers(DYING_S)):
                await asyncio.sleep(DYING_S)  # other streams' last bytes would pass for signs of life
            if self._death and link.recovery.is_on:
                raise self._death
            was_down = await aio.within(patience_s, self._shows_life(2 * patience_s), lambda: unhealthy)
            if EngineTimeout in troubles and link.recovery.is_on:
                await self._prove_working(patience_s)
            if self._settings.engine_url and (was_down or link.backend.reports_slots):
                await aio.first_of(link.refresh(), self._check_now.wait())
            if not self._check_now.is_set():
                link.open()

    async def _shows_life(self, timeout_s: float) -> bool:
        """Wait until the health check passes or a request makes progress. True if it had to pause jobs."""
        client, was_down = self._link.client, False
        reads = client.reads

        async def passes() -> None:
            nonlocal was_down
            while not await self.answers(timeout_s) and client.reads == reads:
                was_down = True
                self._link.pause()
                await asyncio.sleep(0.1)

        await aio.first_of(passes(), aio.until(lambda: client.reads != reads, 0.1))
        return was_down

    async def _follow_progress(self) -> None:
        """Silence is counted across requests: callers may each give up before their own time-out."""
        link, recovery, settings = self._link, self._link.recovery, self._settings
        tick_s, silent_s = min(1, settings.stall_timeout / 10), 0.0
        while True:
            reads, before = link.client.reads, set(recovery.abandoned)
            await asyncio.sleep(tick_s)  # ticks, so that a frozen worker's time does not count
            if link.client.reads != reads:
                recovery.forget(before)
            is_silent = link.client.reads == reads and bool(recovery.runs or recovery.abandoned)
            silent_s = silent_s + tick_s if is_silent else 0
            # A reply in one piece shows no progress, and with every slot taken a trial would wait behind it.
            is_blind = len(recovery.runs) >= link.slots and not all(run.streamed for run in recovery.runs)
            left_s = (settings.reply_timeout if is_blind else settings.stall_timeout) - silent_s
            if is_silent and (left_s <= 0 or not recovery.runs):
                before = set(recovery.abandoned)
                await self._prove_working(max(left_s, 0) + self.patience_s)
                recovery.forget(before)
                silent_s = 0

    async def _prove_working(self, timeout_s: float) -> None:
        try:
            await prove_working(self._link, timeout_s)
        except Hang:
            raise
        except EngineUnavailable:  # the client has reported it, and a health check follows
            pass

"""Watches a running engine's health and progress, and holds its scheduler while either is in doubt."""

import asyncio

from engine.calls.client import NOT_IMPLEMENTED
from engine.link import Link
from engine.scheduler.losses import Hang
from engine.supervisor.probe import DYING_S, prove_working
from utils import aio
from utils.errors import EngineDied, EngineTimeout, EngineUnavailable, Overloaded, StokerError

_HEALTH_INTERVAL_S = 5
_PATIENCE_S = 30


class HealthMonitor:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._scheduler = link.scheduler
        self._settings = link.settings
        self.patience_s = min(link.settings.stall_timeout, _PATIENCE_S)
        self.is_unloaded = False  # the engine was stopped on purpose
        self._troubles: set[type[StokerError]] = set()  # what requests have met since the last check
        self._death: EngineDied | None = None
        self._check_now = asyncio.Event()
        link.client.on_trouble = self._report

    async def follow(self) -> None:
        """Raises EngineUnavailable once the engine is lost. It never returns."""
        self.is_unloaded = False
        self._troubles = set()
        self._death = None
        self._check_now.clear()
        if self._scheduler.recovers:
            await aio.first_of(self._follow_health(), self._follow_progress())
        else:  # others may call this server too, so silence on our requests proves nothing
            await self._follow_health()

    async def answers(self, timeout_s: float) -> bool:
        """A server with no health route counts as healthy if it says so promptly."""
        try:
            status, _ = await self._link.client.probe(self._link.backend.health_path, timeout_s=timeout_s)
        except Overloaded:  # the worker's own shortage says nothing against the engine
            return True
        return 0 < status < 500 or status == NOT_IMPLEMENTED

    def _report(self, error: StokerError) -> None:
        """A request has lost the engine. Hold the others back until a check says whether it is alive."""
        if self.is_unloaded:
            return
        self._troubles.add(type(error))
        if isinstance(error, EngineDied):
            self._death = error
        self._scheduler.hold()
        self._check_now.set()

    async def _follow_health(self) -> None:
        while True:
            await aio.first_of(self._check_now.wait(), asyncio.sleep(_HEALTH_INTERVAL_S))
            self._check_now.clear()
            await self._check_health()
            if not self._check_now.is_set():
                self._scheduler.open()

    async def _check_health(self) -> None:
        owns_engine = self._scheduler.recovers
        troubles = self._troubles
        self._troubles = set()
        if owns_engine and troubles and not self._death and not await self.answers(DYING_S):
            await asyncio.sleep(DYING_S)  # other streams' last bytes would pass for signs of life
        if owns_engine and self._death:
            raise self._death
        unhealthy = Hang(f"The engine failed its health check for {self.patience_s:g} s.")
        was_down = await aio.within(self.patience_s, self._shows_life(), lambda: unhealthy)
        if owns_engine and EngineTimeout in troubles:
            await self._prove_working(self.patience_s)
        if self._settings.engine_url and (was_down or self._link.backend.reports_slots):
            await aio.first_of(self._link.refresh(), self._check_now.wait())

    async def _shows_life(self) -> bool:
        """Wait until the health check passes or a request makes progress. True if a check failed first."""
        client = self._link.client
        reads_before = client.reads
        was_down = False

        async def passes() -> None:
            nonlocal was_down
            while not await self.answers(2 * self.patience_s) and client.reads == reads_before:
                was_down = True
                self._scheduler.hold()
                await asyncio.sleep(0.1)

        await aio.first_of(passes(), aio.until(lambda: client.reads != reads_before, 0.1))
        return was_down

    async def _follow_progress(self) -> None:
        """Silence is counted across requests, because each caller may give up before its own time-out."""
        client = self._link.client
        scheduler = self._scheduler
        suspects = scheduler.suspects
        tick_s = min(1, self._settings.stall_timeout / 10)
        silent_s = 0.0
        while True:
            reads_before = client.reads
            abandoned_before = list(suspects.abandoned)
            await asyncio.sleep(tick_s)  # ticks are counted, so that a frozen worker's time is not
            if client.reads != reads_before:
                suspects.forget(abandoned_before)
            if client.reads != reads_before or not (scheduler.in_engine or suspects.abandoned):
                silent_s = 0
                continue
            silent_s += tick_s
            left_s = self._allowed_silence_s() - silent_s
            if left_s <= 0 or not scheduler.in_engine:
                abandoned_before = list(suspects.abandoned)
                await self._prove_working(max(left_s, 0) + self.patience_s)
                suspects.forget(abandoned_before)
                silent_s = 0

    def _allowed_silence_s(self) -> float:
        """A reply in one piece shows no progress, and with every slot taken a probe would wait behind it."""
        in_engine = self._scheduler.in_engine
        is_full = len(in_engine) >= self._scheduler.slots
        if is_full and not all(sequence.run.is_streamed for sequence in in_engine):
            return self._settings.reply_timeout
        return self._settings.stall_timeout

    async def _prove_working(self, timeout_s: float) -> None:
        try:
            await prove_working(self._link, timeout_s)
        except Hang:
            raise
        except EngineUnavailable:  # the client has reported it, and a health check follows
            pass

import asyncio
import types

from stoker.lifecycle import Lifecycle
from stoker.platforms.runpod import loop
from utils.settings import Settings


async def test_short_pauses_of_the_engine_never_cancel_a_poll(monkeypatch):
    """The scheduler is on hold whenever it is looked at, yet open often enough for polls to begin."""
    monkeypatch.setattr(loop, "_WATCH_EVERY_S", 0.01)
    life = Lifecycle(Settings.load({}))
    stop, outcomes = life.stop, []

    async def take(count, busy, on_reply):
        if "cancelled" in outcomes:
            stop.set()
            return []
        outcomes.append("cancelled")
        await asyncio.sleep(0.1)
        outcomes[-1] = "answered"
        if len(outcomes) >= 12:
            stop.set()
        return []

    queue = types.SimpleNamespace(
        take=take, stops=asyncio.Event().wait, reconnect=lambda: None, round_trip_s=0
    )
    scheduler = life.engines.link().scheduler
    scheduler.resize(1)
    scheduler.opened = lambda: asyncio.sleep(0)
    await loop.Loop(None, queue, life, set()).run()
    assert set(outcomes) == {"answered"}


async def test_stop_signals_are_still_followed_after_a_fault(monkeypatch):
    life, logged = Lifecycle(Settings.load({})), []
    monkeypatch.setattr(loop.log, "exception", logged.append)

    async def stops():
        if not logged:
            raise RuntimeError
        life.stop.set()
        return []

    await loop.Loop(None, types.SimpleNamespace(stops=stops), life, set()).run()
    assert "stop signals" in logged[0]

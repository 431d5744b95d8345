"""Which requests a server takes on."""

import contextlib
import time
from collections.abc import Iterator

from stoker.lifecycle import Lifecycle
from utils.errors import EngineUnavailable, Overloaded
from utils.scope import Scope

_WAITING_PER_SLOT = 4
_LEAST_WAITING = 128


@contextlib.contextmanager
def admit(
    life: Lifecycle, scope: Scope, route: str, max_waiting: float | None, *, needs_slot: bool = True
) -> Iterator[None]:
    """Hold a place, or raise at once. Taking it before the body is read bounds memory too."""
    engines = life.engines
    if engines.failure:
        raise EngineUnavailable(engines.failure.message)
    if life.stop.is_set():
        raise EngineUnavailable("The server is shutting down.")
    scheduler = engines.link(route).scheduler
    if max_waiting is None:
        max_waiting = max(_LEAST_WAITING, _WAITING_PER_SLOT * scheduler.slots)
    if scheduler.queued_jobs >= max_waiting and (needs_slot or not engines.is_open):
        raise Overloaded(f"Every slot is taken and {max_waiting} requests wait (MAX_WAITING). Try again.")
    life.hold(scope, route)
    scheduler.add_job()
    try:
        yield
    finally:
        scheduler.remove_job(time.perf_counter() - scope.received)
        life.release(scope)

"""Which requests a server takes on."""

import contextlib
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
    pool = life.pool
    if pool.failure:
        raise EngineUnavailable(pool.failure.message)
    if life.stop.is_set():
        raise EngineUnavailable("The server is shutting down.")
    link = pool.link(route)
    slots = link.slots or link.settings.max_concurrency or 1
    most = max(_LEAST_WAITING, _WAITING_PER_SLOT * slots) if max_waiting is None else max_waiting
    if life.held[link] >= slots + most and (needs_slot or not pool.is_open):
        raise Overloaded(f"Every slot is taken and {most} requests wait (MAX_WAITING). Try again.")
    life.hold(scope, route)
    try:
        yield
    finally:
        life.release(scope)

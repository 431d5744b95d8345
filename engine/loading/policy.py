"""Decides what to load, and what gives way to it. It has no clock and no I/O, and changes nothing."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Generic, Protocol, TypeVar

_LEAST_TURN_S = 1  # for the requests that it was loaded for to reach the engine
_LEAST_IDLE_S = 0.3  # a queue needs about so long to bring the next job
_IDLE_SHARE = 0.1  # of a load's time, which is worth waiting in case another job comes


class Entry(Protocol):
    """A model or an adapter. Its times are those of one monotonic clock."""

    @property
    def size(self) -> Fraction:
        """Its share of the room."""

    @property
    def is_loaded(self) -> bool: ...
    @property
    def wanted_since(self) -> float | None:
        """Since when requests have been asking for it. None if none needs it now."""

    @property
    def changed_at(self) -> float:
        """When it was last loaded or unloaded."""

    @property
    def last_used(self) -> float: ...
    @property
    def load_s(self) -> float:
        """How long its last load took."""


E = TypeVar("E", bound=Entry)


class Swap(Generic[E]):
    def __init__(self) -> None:
        self.load: list[E] = []
        self.unload: list[E] = []


def decide(entries: Sequence[E], now: float, turn_s: float) -> Swap[E]:
    """What has waited longest is loaded first, and nothing passes it. The least recently used gives way."""
    loaded = [entry for entry in entries if entry.is_loaded]
    loaded.sort(key=lambda entry: (entry.wanted_since is not None, entry.last_used))
    wanted = [entry for entry in entries if not entry.is_loaded and entry.wanted_since is not None]
    free = 1 - sum(entry.size for entry in loaded)

    swap: Swap[E] = Swap()
    for entry in sorted(wanted, key=_waits_since):
        willing = [one for one in loaded if one not in swap.unload and _gives_way(one, entry, now, turn_s)]
        victims = _enough_of(willing, entry.size - free)
        free += sum(victim.size for victim in victims) - entry.size
        if free < 0:
            break
        swap.unload += victims
        swap.load.append(entry)
    return swap


def _waits_since(entry: Entry) -> float:
    """One that has just given way goes to the back."""
    assert entry.wanted_since is not None
    return max(entry.wanted_since, entry.changed_at)


def _gives_way(loaded: Entry, waiting: Entry, now: float, turn_s: float) -> bool:
    """Once it is idle, or has had its turn. A turn lasts at least as long as its load did."""
    is_idle = now - loaded.last_used >= max(_LEAST_IDLE_S, _IDLE_SHARE * loaded.load_s)
    if loaded.wanted_since is None and is_idle:
        return True
    has_had_its_turn = now - loaded.changed_at >= max(turn_s, loaded.load_s, _LEAST_TURN_S)
    return has_had_its_turn and now - _waits_since(waiting) >= turn_s


def _enough_of(willing: Sequence[E], lacking: Fraction) -> list[E]:
    """The first of them that free so much room, without those that the later ones make needless."""
    victims = []
    for entry in willing:
        if lacking > 0:
            victims.append(entry)
            lacking -= entry.size
    for entry in victims[::-1]:
        if lacking + entry.size <= 0:
            victims.remove(entry)
            lacking += entry.size
    return victims

"""Decides which sequences start, and which give way. It has no clock and no I/O, and changes nothing."""

import itertools
from collections.abc import Sequence
from typing import Generic, TypeVar

from engine.scheduler import budget
from engine.scheduler.budget import Budget
from engine.scheduler.entries import Capacity, Entry, Pool, Preemption, Priority

TURN_TOKENS = 128  # a sequence writes at least so many before it gives way to another adapter's
TURN_WAVES = 4  # an adapter's turn takes in so many sequences for each slot

_MOST_CONSIDERED = 512  # of the waiting sequences, which bounds the cost of a decision
_SHORT_SHARE = 0.25  # a sequence may pass one that lacks room if it needs at most this share as much

E = TypeVar("E", bound=Entry)


class Decision(Generic[E]):
    def __init__(self, start: Sequence[E] = (), preempt: Sequence[E] = (), rotate: Sequence[E] = ()) -> None:
        self.start = start
        self.preempt = preempt  # the pool or a load needs their room, and they keep their place in the order
        self.rotate = rotate  # their adapter's turn is over, and they go to the back


def order(entry: Entry) -> tuple[Priority, int]:
    """Within one priority, the first to arrive starts first."""
    return entry.priority, entry.number


def decide(waiting: Sequence[E], running: Sequence[E], capacity: Capacity) -> Decision[E]:
    """`waiting` must be sorted by `order`."""
    considered = itertools.islice(
        (entry for entry in waiting if is_loaded(entry, capacity)), _MOST_CONSIDERED
    )
    admitted = list(itertools.takewhile(lambda entry: entry.priority <= capacity.admits, considered))
    slotless = [entry for entry in admitted if not entry.needs_slot]
    queue = [entry for entry in admitted if entry.needs_slot]
    running = [entry for entry in running if entry.needs_slot]

    overflowing = _overflowing(running, capacity.pool) if capacity.pool else []
    unloading = [entry for entry in running if not is_loaded(entry, capacity) and _has_had_its_turn(entry)]
    if overflowing or unloading or not queue:
        return Decision(slotless, preempt=overflowing or unloading)
    is_anothers_turn = running and queue[0].adapter != running[0].adapter
    rotating = [entry for entry in running if _has_had_its_turn(entry)] if is_anothers_turn else []
    queue = _of_this_turn(queue, running, capacity)
    if rotating or not queue:
        return Decision(slotless, rotate=rotating)
    in_the_way = _in_the_way_of(queue[0], running, capacity.pool) if capacity.pool else []
    if in_the_way:
        return Decision(slotless, preempt=in_the_way)
    return Decision(slotless + _starting(queue, running, capacity))


def is_loaded(entry: Entry, capacity: Capacity) -> bool:
    return entry.on_demand in capacity.loaded or entry.priority is Priority.TRIAL


def _overflowing(running: Sequence[E], pool: Pool) -> list[E]:
    """Those that must go so that the others can write on. The last one never goes."""
    excess = sum(map(budget.held, running)) - pool.tokens
    if excess <= 0:
        return []
    victims = []
    for entry in _cheapest_first(running)[:-1]:
        victims.append(entry)
        excess -= budget.held(entry)
        if excess <= 0:
            break
    return victims


def _cheapest_first(entries: Sequence[E]) -> list[E]:
    """By what giving way costs them, and then the youngest first. One that needs no more room is last."""
    return sorted(entries, key=lambda entry: (entry.room_left == 0, entry.preemption, -entry.number))


def _has_had_its_turn(entry: Entry) -> bool:
    return entry.preemption is Preemption.CONTINUES and entry.generated_this_turn >= TURN_TOKENS


def _of_this_turn(queue: Sequence[E], running: Sequence[E], capacity: Capacity) -> list[E]:
    """A turn begins with all that wait for the first one's adapter. Only so many may join it later."""
    adapter = (running or queue)[0].adapter
    own = [entry for entry in queue if entry.adapter == adapter]
    if not running:
        return own
    first_in_line = list(itertools.takewhile(lambda entry: entry.adapter == adapter, queue))
    return first_in_line + own[len(first_in_line) :][: capacity.may_join]


def _in_the_way_of(first: E, running: Sequence[E], pool: Pool) -> list[E]:
    """Short sequences may pass a long prompt, but give way once they are all that it waits for."""
    if first.generated or Budget(pool, running).has_room_for(first):
        return []
    passers = [entry for entry in running if entry.number > first.number]
    victims = _cheapest_first([entry for entry in passers if entry.preemption is not Preemption.ENDS])
    staying = Budget(pool, (entry for entry in running if entry not in victims))
    if not staying.has_room_for(first):
        return []
    staying.add(first)
    while victims and staying.has_room_for(victims[-1]):
        staying.add(victims.pop())
    return victims


def _starting(queue: Sequence[E], running: Sequence[E], capacity: Capacity) -> list[E]:
    tokens = Budget(capacity.pool, running)
    free_slots = capacity.slots - len(running)
    starting: list[E] = []
    passed: E | None = None  # the first that lacks room
    for entry in queue:
        if len(starting) >= free_slots:
            break
        if passed and not _may_pass(entry, passed):
            continue
        if not tokens.has_room_for(entry):
            passed = passed or entry
            continue
        if not tokens.is_safe_now(entry):
            break
        tokens.add(entry)
        starting.append(entry)
    return starting


def _may_pass(entry: Entry, passed: Entry) -> bool:
    """Nothing passes an answer that has paused."""
    is_short = entry.tokens <= _SHORT_SHARE * passed.tokens
    return is_short and not passed.generated and not entry.may_be_cut_short

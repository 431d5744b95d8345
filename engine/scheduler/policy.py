"""Decides which waiting sequences start. It has no clock and no I/O, and changes nothing."""

import enum
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar


class Priority(enum.IntEnum):
    """The lowest value starts first."""

    TRIAL = 0  # a suspect that is run again, to see whether it brings the engine down
    NO_SLOT = 1  # the engine answers it without its model, as it does /tokenize
    RESUMED = 2  # the engine was lost while it ran
    NEW = 3


class Capacity(NamedTuple):
    slots: int
    admits: Priority = Priority.NEW  # sequences that come after this priority must wait


# While the engine is starting, or its health is in doubt.
ONE_TRIAL = Capacity(slots=1, admits=Priority.TRIAL)


class Entry(Protocol):
    """What the policy knows of a sequence."""

    priority: Priority
    number: int  # rises with each arrival
    needs_slot: bool


E = TypeVar("E", bound=Entry)


def order(entry: Entry) -> tuple[Priority, int]:
    """Within one priority, the first to arrive starts first."""
    return entry.priority, entry.number


def to_start(waiting: Iterable[E], running: Iterable[Entry], capacity: Capacity) -> list[E]:
    """`waiting` must be sorted by `order`. No sequence passes an earlier one, so none starves."""
    free_slots = capacity.slots - sum(entry.needs_slot for entry in running)
    starting = []
    for entry in waiting:
        if entry.priority > capacity.admits:
            break
        if entry.needs_slot:
            if free_slots <= 0:
                break
            free_slots -= 1
        starting.append(entry)
    return starting

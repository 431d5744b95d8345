"""What the policy knows: of each sequence, and of the engine's capacity."""

import enum
from collections.abc import Container, Hashable
from typing import NamedTuple, Protocol


class Priority(enum.IntEnum):
    """The lowest value starts first."""

    TRIAL = 0  # a suspect that is run again, to see whether it brings the engine down
    NO_SLOT = 1  # the engine answers it without its model, as it does /tokenize
    ORDINARY = 2


class Preemption(enum.IntEnum):
    """What becomes of a running sequence if it must give way. The lowest value costs least."""

    CONTINUES = 0  # it goes on later from where it was
    RESTARTS = 1  # it cannot go on, but none of it was read, so it begins again
    ENDS = 2  # it is cut short, with the finish reason `length`


class Entry(Protocol):
    @property
    def priority(self) -> Priority: ...
    @property
    def number(self) -> int:
        """Rises with each arrival."""

    @property
    def needs_slot(self) -> bool: ...
    @property
    def adapter(self) -> Hashable:
        """The engine runs sequences together only if this is the same."""

    @property
    def on_demand(self) -> str | None:
        """Its adapter, if that is not always loaded."""

    @property
    def preemption(self) -> Preemption: ...
    @property
    def may_be_cut_short(self) -> bool:
        """Whether its `preemption` may become ENDS."""

    @property
    def tokens(self) -> int:
        """Its prompt and its answer so far."""

    @property
    def room_left(self) -> int | None:
        """The most tokens that it may still generate."""

    @property
    def generated(self) -> int: ...
    @property
    def generated_this_turn(self) -> int: ...
    @property
    def dropped(self) -> int:
        """The longest answer that it had written when it had to begin again."""

    @property
    def to_prefill(self) -> int | None:
        """The tokens of its prompt that the engine has still to read; None until it has begun on them."""


class Pool(NamedTuple):
    """A cache that all sequences share. When it overflows, the engine fails every one of them."""

    tokens: int
    cheap_tokens: int  # past this, each further sequence slows the others by more than it adds
    usual_answer: int = 256  # in tokens, by recent answers
    leaving: int = 0  # held by calls that have hung up, until the engine notices
    largest_leftover: int = 0  # the most that an idle slot may still hold


class Capacity(NamedTuple):
    slots: int
    pool: Pool | None = None  # None if each slot has a cache of its own, or the engine pre-empts by itself
    admits: Priority = Priority.ORDINARY  # sequences that come after this priority must wait
    loaded: Container[str | None] = (
        None,
    )  # which `on_demand` may run: None is no adapter, and a pause has none
    may_join: int = 0  # how many more may pass other adapters' sequences, to run in this adapter's turn

    def on_hold(self) -> "Capacity":
        """While the engine is starting, or its health is in doubt: room for one trial."""
        return self._replace(slots=1, admits=Priority.TRIAL)

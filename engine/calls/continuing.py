"""What a backend gives the scheduler, so that an answer can pause and go on in a later call."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from utils import deltas
from utils.errors import EngineError
from utils.sse import Event, Events

PREFILL = "stoker.prefill"  # the name of an event that reports on the prompt, and is no part of the answer


def prefill_event(prompt_tokens: int, to_prefill: int) -> Event:
    return Event(PREFILL, {"usage": deltas.usage(prompt_tokens, 0), "to_prefill": to_prefill})


class Continuation(Protocol):
    """Follows the answer to one call."""

    @property
    def is_possible(self) -> bool:
        """Whether `rest` would go on exactly from the last event seen."""

    def see(self, event: Event) -> None:
        """Called with each event that is passed on, from the first call and from `rest` alike."""

    def rest(self) -> Events:
        """The events after those seen, as the first call would have given them.

        They have its id, repeat nothing, and count `usage` from its start. It may be called again and again.
        """


class Demand(NamedTuple):
    """What a request asks of a pool, as far as that is known before it runs."""

    prompt_tokens: int = 0  # or a number above that
    limit: int | None = None  # on the tokens of its answer
    is_continuable: bool = False  # at every point of its answer
    adapter: Hashable = None  # the engine runs requests together only if this is the same
    finds_histories: bool = False  # the pool is keeping idle conversations, even where they slow it down


class PoolFull(EngineError):
    """The engine's shared cache has overflowed, and it has failed every request in it."""

    def __init__(self, message: str, tokens: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens  # the pool's size

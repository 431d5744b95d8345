"""Chooses the size of a cache that all slots share, and how many slots share it."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from engine.models.needs import CACHE_STEP, Size, padded

AGENT_CONTEXT = 32768  # what a coding agent needs
_TOKENS_PER_SLOT = 256  # a slot pays only if the pool has room for a short job in it


class PoolLimits(NamedTuple):
    """A figure that the user has set is both the least and the most."""

    context: int  # the most tokens for one request
    least_tokens: int
    most_tokens: int
    least_slots: int
    most_slots: int
    may_quantise: bool

    def size(self, slots: int, tokens: int, small_cache: bool = False) -> Size:
        """`tokens` is brought within the limits, and down to what the slots can fill."""
        useful = min(tokens, self.most_tokens, slots * padded(self.context))
        pool = padded(max(useful, self.least_tokens))
        return Size(slots, min(self.context, pool), small_cache, pool)

    @property
    def smallest(self) -> Size:
        return self.size(self.least_slots, self.least_tokens, self.may_quantise)


def largest(limits: PoolLimits, fits: Callable[[Size], bool]) -> Size | None:
    """The pool takes the memory that the slots leave. None if not even the smallest fits."""
    # A q8_0 pool is converted to f16 on each pass, so it is the last resort.
    small_cache = not fits(limits.size(limits.least_slots, limits.least_tokens))
    if small_cache and not fits(limits.smallest):
        return None

    def most_tokens(slots: int, limits: PoolLimits) -> int:
        choices = range(padded(limits.least_tokens), padded(limits.most_tokens) + 1, CACHE_STEP)
        return _last(choices, lambda tokens: fits(limits.size(slots, tokens, small_cache)))

    # Sliding and recurrent layers take memory for each slot. That may cost half of the pool, but not the
    # context that an agent needs.
    one_long_request = limits._replace(context=limits.most_slots * padded(limits.context))
    undivided = most_tokens(limits.least_slots, one_long_request)
    kept = undivided // 2
    agent_context = min(limits.context, AGENT_CONTEXT)
    if undivided >= agent_context:
        kept = max(kept, agent_context)

    def pays(slots: int) -> bool:
        short_jobs = slots * min(_TOKENS_PER_SLOT, limits.context)
        size = limits.size(slots, max(kept, short_jobs), small_cache)
        return short_jobs <= padded(limits.most_tokens) and fits(size)

    slots = _last(range(limits.least_slots, limits.most_slots + 1), pays)
    return limits.size(slots, most_tokens(slots, limits), small_cache)


def shrunk(size: Size, divisor: int, limits: PoolLimits) -> Size:
    """Fewer slots and a smaller pool. Where the pool cannot be that small, its cache is quantised."""
    assert size.pool
    slots = max(size.slots // divisor, limits.least_slots)
    tokens = size.pool // divisor
    must_quantise = size.small_cache or tokens < limits.least_tokens
    return limits.size(slots, tokens, must_quantise and limits.may_quantise)


def _last(choices: range, holds: Callable[[int], bool]) -> int:
    """The last choice that holds, or else the first. None may hold after one that does not."""
    count = bisect.bisect_left(choices, True, key=lambda choice: not holds(choice))
    return choices[max(count - 1, 0)]

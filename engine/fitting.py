"""Chooses slots and their cache so that a model fills the GPUs' memory, or says why it cannot fit."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine import pool_size
from engine.models.model_info import ModelInfo
from engine.models.needs import Layout, Model, Need, Size, padded, total
from engine.pool_size import PoolLimits
from engine.runtime.machine import Gpu
from utils.errors import FaultyHost, OutOfMemory, StartupError

log = logging.getLogger("stoker.engine")

GB = 1 << 30  # as cards are sold: one of 24 GB has 24 x 1024 MiB
# As memory allows, split slots grow from one of FIRST_CONTEXT to FIRST_SLOTS, LONG_CONTEXT and MOST_SLOTS.
FIRST_CONTEXT = 8192
FIRST_SLOTS = 8
LONG_CONTEXT = 32768
MOST_SLOTS = 32
LEAST_CONTEXT = 4096  # where not even one slot of FIRST_CONTEXT fits
POOL_SLOTS = 64
MOST_POOL_TOKENS = POOL_SLOTS * pool_size.AGENT_CONTEXT  # its mask takes gigabytes of main memory too
_CHECKPOINTS_PER_SLOT = 2  # with fewer, a conversation's history is read again at each turn
_CONTEXT_STEP = 1024
_SIDE_SLOTS = 4
_SIDE_CONTEXTS = (512, 2048, 4096, 8192)
_SIDE_SHARE = 0.25  # of the free memory, beyond which a side model's context does not grow
_SHRINK_BY = (2, 4)  # after running out of memory once, and again
_CARDS = (8, 12, 16, 20, 24, 32, 48, 80, 96, 141, 180)
_SEVERAL_CARDS = ((2, 141), (4, 80), (4, 141), (8, 80), (8, 141), (8, 180))  # count, and GB of each
_MOST_LISTED = 20

Fits = Callable[[ModelInfo, Sequence[Gpu]], bool]


class Constraints(NamedTuple):
    """What fitting may not change. None leaves a figure free."""

    slots: int | None = None
    context: int | None = None
    total_context: int | None = None  # of all the slots together
    longest: int | None = None  # the context that the model can use
    own_cache_type: bool = False  # the cache may not be changed to q8_0
    may_spill: bool = False  # the user lets the engine put on the CPU what does not fit
    named: tuple[str, ...] = ()  # the settings behind these, for a refusal
    is_side_model: bool = False  # it takes little, and leaves the memory to the main model
    is_pooled: bool = False  # the slots share one cache, whose size `total_context` then is
    most_slots: int | None = None  # of a pool
    checkpoint_room: int | None = None  # bytes of main memory for the checkpoints of a pool's slots


class Fit(NamedTuple):
    slots: int
    context: int | None  # the most for one request; None if the engine chooses
    small_cache: bool = False
    pool: int | None = None  # tokens that the slots share; 0 if the engine chooses, None for split slots
    need: Need | None = None  # over all GPUs; None if the model's header is not known
    gpus: tuple[Gpu, ...] = ()
    checkpoint_bytes: int = 0
    share: float | None = None  # of each GPU's memory, for an engine that fills the share that it is given
    short_context: bool = False  # the engine chooses the context, and has little memory left for it

    def __str__(self) -> str:
        context = f"{self.context:,} tokens" if self.context else "the longest context that fits"
        slots = "1 slot" if self.slots == 1 else f"{self.slots} slots"
        text = f"{slots} of {context}"
        if self.pool == 0:
            text = f"a pool of the engine's choice for {slots}"
        elif self.pool:
            text = f"a pool of {self.pool:,} tokens for {slots}, up to {self.context:,} a request"
        if self.small_cache:
            text += ", with a q8_0 cache"
        if self.share:
            text += f", using {self.share:g} of the GPU's memory"
        return text


class DoesNotFit(OutOfMemory):
    fit: Fit  # the smallest that was tried


class _Problem(NamedTuple):
    info: ModelInfo
    layout: Layout
    model: Model | None  # None if its dimensions are not known
    constraints: Constraints
    gpus: Sequence[Gpu]
    usual_slots: int
    divisors: Sequence[int]  # the size that fits is divided by each of these

    def check_spill(self, smallest: Sequence[Size]) -> None:
        """For a model that fits in none of these sizes: refuse it, unless the rest may go to the CPU."""

        def fits(other: ModelInfo, other_gpus: Sequence[Gpu]) -> bool:
            return bool(_that_fit(smallest, Model(other, self.layout), other_gpus))

        if not self.constraints.may_spill:
            tried = _described(smallest[0], self.model, self.gpus)
            raise refusal(self.info, tried, fits, self.constraints.named)


def fit(
    info: ModelInfo,
    layout: Layout,
    constraints: Constraints,
    gpus: Sequence[Gpu],
    usual_slots: int,
    shrinks: int,
) -> Fit:
    """The largest size that fits, made smaller for each of `shrinks`.

    Without a GPU, or without the model's dimensions, it is `usual_slots` times the first context.
    """
    model = _model(info, layout, warn=bool(gpus))
    if model and not model.takes_small_cache:
        constraints = constraints._replace(own_cache_type=True)
    problem = _Problem(info, layout, model, constraints, gpus, usual_slots, _SHRINK_BY[:shrinks])
    chosen, modest = _pool(problem) if constraints.is_pooled else _split_slots(problem)
    result = _described(chosen, model, gpus)
    if _cache_tokens(chosen) < _cache_tokens(modest):
        log.warning("Memory is so short that the engine gets only %s. A larger GPU would give more.", result)
    return result


def _pool(problem: _Problem) -> tuple[Size, Size]:
    """The size, and the one below which memory counts as short."""
    constraints = problem.constraints
    model = problem.model
    limits = _pool_limits(constraints)
    first_context = padded(constraints.context or min(limits.context, FIRST_CONTEXT))
    slots = constraints.slots or constraints.most_slots or problem.usual_slots
    chosen = limits.size(slots, slots * first_context)
    if model and problem.gpus:
        within_ram = _within_main_memory(limits, chosen, model, constraints)
        found = pool_size.largest(within_ram, lambda size: bool(_that_fit([size], model, problem.gpus)))
        if not found:
            problem.check_spill([limits.smallest, limits.smallest._replace(small_cache=False)])
        slots = constraints.slots or constraints.most_slots or 1
        chosen = found or limits.size(slots, slots * first_context)
    for divisor in problem.divisors:
        chosen = pool_size.shrunk(chosen, divisor, limits)
    return chosen, limits.size(1, first_context)


def _pool_limits(constraints: Constraints) -> PoolLimits:
    context = constraints.context or constraints.longest or MOST_POOL_TOKENS
    least_tokens = constraints.context or min(context, LEAST_CONTEXT)
    return PoolLimits(
        context=context,
        least_tokens=constraints.total_context or least_tokens,
        most_tokens=constraints.total_context or max(least_tokens, MOST_POOL_TOKENS),
        least_slots=constraints.slots or 1,
        most_slots=constraints.slots or constraints.most_slots or POOL_SLOTS,
        may_quantise=not constraints.own_cache_type,
    )


def _within_main_memory(
    limits: PoolLimits, usual: Size, model: Model, constraints: Constraints
) -> PoolLimits:
    """Keep a pool from growing past the `usual` size where that would fill main memory."""
    assert usual.pool
    if model.caches_on_cpu:
        tokens = constraints.total_context or max(usual.pool, pool_size.AGENT_CONTEXT)
        return limits._replace(most_tokens=tokens, most_slots=usual.slots)
    slot_bytes = _CHECKPOINTS_PER_SLOT * model.checkpoint_bytes(usual)
    if slot_bytes and constraints.checkpoint_room is not None:
        slots = max(constraints.checkpoint_room // slot_bytes, usual.slots)
        return limits._replace(most_slots=min(slots, limits.most_slots))
    return limits


def _split_slots(problem: _Problem) -> tuple[Size, Size]:
    """As `_pool`, for slots that each have a cache of their own."""
    constraints = problem.constraints
    model = problem.model
    gpus = problem.gpus
    if constraints.is_side_model:
        sizes = _side_sizes(constraints, problem.usual_slots)
        modest = sizes[0]
    else:
        sizes = _sizes(constraints, most_slots=None if model and gpus else problem.usual_slots)
        modest = _sizes(constraints, most_slots=1)[-1]

    candidates = sizes
    if model and gpus:
        candidates = _that_fit(sizes, model, gpus)
        if not candidates:
            problem.check_spill(sizes[:2])
        if constraints.is_side_model:
            share = [gpu._replace(free=int(gpu.free * _SIDE_SHARE)) for gpu in gpus]
            candidates = _that_fit(candidates, model, share)
    chosen = candidates[-1] if candidates else modest
    for divisor in problem.divisors:
        chosen = _shrunk(chosen, divisor, sizes)
    return chosen, modest


def _that_fit(sizes: Sequence[Size], model: Model, gpus: Sequence[Gpu]) -> list[Size]:
    free = [gpu.free for gpu in gpus]
    found = []
    for size in sizes:
        needs = model.needs(size, free)
        if all(sum(need) <= room for need, room in zip(needs, free, strict=True)):
            found.append(size)
    return found


def _shrunk(size: Size, divisor: int, sizes: Sequence[Size]) -> Size:
    """The largest of `sizes` whose cache is `divisor` times smaller, or else the smallest."""
    smaller = [other for other in sizes if _cache_tokens(other) * divisor <= _cache_tokens(size)]
    return smaller[-1] if smaller else sizes[0]


def _described(size: Size, model: Model | None, gpus: Sequence[Gpu]) -> Fit:
    if model is None:
        return Fit(*size, gpus=tuple(gpus))
    if gpus:
        need = total(model.needs(size, [gpu.free for gpu in gpus]))
    else:  # main memory counts as one device, with no driver to leave a margin for
        need = total(model.needs(size, [1]))._replace(margin=0)
    return Fit(*size, need=need, gpus=tuple(gpus), checkpoint_bytes=model.checkpoint_bytes(size))


def summed(need: Need) -> str:
    parts = " + ".join(f"{name} {count / GB:.1f}" for name, count in need._asdict().items())
    return f"{parts} = {sum(need) / GB:.1f} GB."


def present(gpus: Sequence[Gpu]) -> str:
    return " + ".join(f"{gpu.free / GB:.1f}" for gpu in gpus) + " GB"


def cards(gigabytes: Sequence[float]) -> list[Gpu]:
    return [Gpu(round(size * GB), round(size * GB), str(index)) for index, size in enumerate(gigabytes)]


def refusal(info: ModelInfo, smallest: Fit, fits: Fits, named: Sequence[str]) -> StartupError:
    """Say what is missing, and what would do. `fits` judges other weights on other GPUs."""
    assert smallest.need
    gpus = smallest.gpus
    needed = sum(smallest.need)
    claimed = sum(gpu.claimed for gpu in gpus)
    after = f" after {claimed / GB:.1f} GB for the worker's other models" if claimed else ""
    message = f"The model needs {needed / GB:.1f} GB of GPU memory, and {present(gpus)} is free{after}."
    unshared = [gpu._replace(free=gpu.total - gpu.claimed) for gpu in gpus]
    if any(gpu.is_shared for gpu in gpus) and fits(info, unshared):
        held = sum(gpu.total - gpu.free - gpu.claimed for gpu in gpus)
        return FaultyHost(f"{message} It would fit, but another program holds {held / GB:.1f} GB.")
    message += f" That is for {smallest}: {summed(smallest.need)}"
    if needed <= sum(gpu.free for gpu in gpus):
        message += " Its layers cannot be shared out so that each GPU holds its part."
    message += _advice_on_cards(info, fits, claimed)
    message += _advice_on_quantisations(info, fits, gpus)
    if named:
        message += f" Stoker keeps what you set, so less in {' or '.join(named)} may help."
    error = DoesNotFit(message)
    error.fit = smallest
    return error


def _advice_on_cards(info: ModelInfo, fits: Fits, claimed: int) -> str:
    single_cards = [(1, size) for size in _CARDS]
    for count, size in (*single_cards, *_SEVERAL_CARDS):
        gpus = cards([size] * count)
        gpus[0] = gpus[0]._replace(free=max(gpus[0].free - claimed, 0), claimed=claimed)
        if fits(info, gpus):
            card = f"{count} x {size}" if count > 1 else size
            return f" The smallest card that would do is {card} GB."
    return ""


def _advice_on_quantisations(info: ModelInfo, fits: Fits, gpus: Sequence[Gpu]) -> str:
    smaller = {ending: count for ending, count in info.others.items() if count < info.weights_bytes}
    if not smaller:
        return ""
    largest_first = sorted(smaller, key=lambda ending: -smaller[ending])
    endings = [ending for ending in largest_first if fits(_resized(info, smaller[ending]), gpus)]
    if not endings:
        return " The repository has other quantisations. None fits."
    listed = ", ".join(endings[:_MOST_LISTED])
    return f" The repository has other quantisations. End MODEL_NAME with one that fits: {listed}."


def _model(info: ModelInfo, layout: Layout, warn: bool) -> Model | None:
    try:
        model = Model(info, layout)
    except ValueError as error:
        if warn:
            cause = info.unread or f"The model cannot be sized: {error}."
            log.warning("%s So it is not fitted to the GPU's memory.", cause)
        return None
    if warn and not model.is_known:
        log.warning(
            "Stoker does not know the architecture %s, so it counts a full cache for every layer. "
            "More may fit: to try, overstate the memory in GPU_MEMORY_GB.",
            model.architecture,
        )
    return model


def _sizes(constraints: Constraints, most_slots: int | None) -> list[Size]:
    """Every size that keeps the constraints, in the order of growth. With `most_slots`, only slots grow."""
    longest = constraints.longest or FIRST_CONTEXT
    context = constraints.context or min(longest, FIRST_CONTEXT)
    slots = constraints.slots or 1
    slots_may_grow = not (constraints.total_context or constraints.slots)
    context_is_free = not (constraints.total_context or constraints.context)
    if constraints.total_context:
        whole_contexts = min(max(constraints.total_context // context, 1), MOST_SLOTS)
        slots = constraints.slots or most_slots or whole_contexts
        context = max(constraints.total_context // slots, 1)

    least = min(context, LEAST_CONTEXT) if context_is_free else context
    last_resort = Size(slots, least, small_cache=not constraints.own_cache_type)
    sizes = [last_resort, Size(slots, least), Size(slots, context)]
    if slots_may_grow:
        sizes += [Size(count, context) for count in range(2, (most_slots or FIRST_SLOTS) + 1)]
    if not most_slots:
        if context_is_free:
            longest = min(longest, LONG_CONTEXT)
            lengths = [*range(context, longest, _CONTEXT_STEP), longest]
            sizes += [Size(sizes[-1].slots, length) for length in lengths]
        if slots_may_grow:
            sizes += [Size(count, sizes[-1].context) for count in range(FIRST_SLOTS, MOST_SLOTS + 1)]
    return list(dict.fromkeys(sizes))


def _side_sizes(constraints: Constraints, usual_slots: int) -> list[Size]:
    slots = constraints.slots or min(usual_slots, _SIDE_SLOTS)
    context = constraints.context or (constraints.total_context or 0) // slots
    if context:
        return [Size(slots, context)]
    sizes = [Size(slots, min(length, constraints.longest or length)) for length in _SIDE_CONTEXTS]
    return list(dict.fromkeys(sizes))


def _cache_tokens(size: Size) -> float:
    """A measure of the cache's memory, in which a token in q8_0 counts half."""
    return (size.pool or size.slots * size.context) / (2 if size.small_cache else 1)


def _resized(info: ModelInfo, weights_bytes: int) -> ModelInfo:
    """The same model in another quantisation."""
    share = weights_bytes / (info.weights_bytes or 1)
    return dataclasses.replace(info, tensors={name: int(n * share) for name, n in info.tensors.items()})

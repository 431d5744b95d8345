"""Chooses slots and context so that a model fills the GPUs' memory, or says why it cannot fit."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.models.model_info import ModelInfo
from engine.models.needs import Layout, Model, Need, Size
from engine.runtime.machine import Gpu
from utils.errors import FaultyHost, OutOfMemory, StartupError

log = logging.getLogger("stoker.engine")

GB = 1 << 30  # as cards are sold: one of 24 GB has 24 x 1024 MiB
FIRST_CONTEXT, LEAST_CONTEXT, LONG_CONTEXT = 8192, 4096, 32768
FIRST_SLOTS, MOST_SLOTS = 8, 32
_CONTEXT_STEP = 1024
_SIDE_SLOTS, _SIDE_CONTEXTS, _SIDE_SHARE = 4, (512, 2048, 4096, 8192), 0.25
_SHRINK_BY = (2, 4)  # after running out of memory once, and again
_CARDS = (8, 12, 16, 20, 24, 32, 48, 80, 96, 141, 180)
_SEVERAL = ((2, 141), (4, 80), (4, 141), (8, 80), (8, 141), (8, 180))

Fits = Callable[[ModelInfo, Sequence[Gpu]], bool]


class Constraints(NamedTuple):
    """What fitting may not change. None leaves a figure free."""

    slots: int | None = None
    context: int | None = None
    total_context: int | None = None  # of all the slots together
    longest: int | None = None  # the context that the model can use
    own_cache_type: bool = False
    may_spill: bool = False  # the user lets the engine put on the CPU what does not fit
    named: tuple[str, ...] = ()  # the settings behind these, for a refusal
    beside: bool = False  # it is a side model, which leaves the memory to the main one


class Fit(NamedTuple):
    slots: int
    context: int | None  # None if the engine chooses
    small_cache: bool = False
    need: Need | None = None  # over all GPUs; None if the model's header is not known
    gpus: tuple[Gpu, ...] = ()
    checkpoint_bytes: int = 0
    share: float | None = None  # of each GPU's memory, for an engine that fills the share that it is given
    short_context: bool = False  # the engine chooses the context, and has little memory left for it

    def __str__(self) -> str:
        context = f"{self.context:,} tokens" if self.context else "the longest context that fits"
        slots = "1 slot" if self.slots == 1 else f"{self.slots} slots"
        text = f"{slots} of {context}"
        if self.small_cache:
            text += ", with a q8_0 cache"
        if self.share:
            text += f", using {self.share:g} of the GPU's memory"
        return text


class DoesNotFit(OutOfMemory):
    fit: Fit  # the smallest that was tried


def fit(
    info: ModelInfo,
    layout: Layout,
    constraints: Constraints,
    gpus: Sequence[Gpu],
    usual_slots: int,
    shrinks: int,
) -> Fit:
    """The largest size that fits, less a step for each of `shrinks`. With no GPU, sizes end at the usual."""
    model = _model(info, layout, warn=bool(gpus))
    if model and not model.takes_small_cache:
        constraints = constraints._replace(own_cache_type=True)
    sizes = _sizes(constraints, None if model and gpus else usual_slots)
    if constraints.beside:
        sizes = _side_sizes(constraints, usual_slots)

    def holds(model: Model, size: Size, gpus: Sequence[Gpu]) -> bool:
        needs = model.needs(size, [gpu.free for gpu in gpus])
        return all(sum(need) <= gpu.free for need, gpu in zip(needs, gpus, strict=True))

    def described(size: Size) -> Fit:
        if model is None:
            return Fit(*size, gpus=tuple(gpus))
        need = Need(*map(sum, zip(*model.needs(size, [gpu.free for gpu in gpus] or [1]), strict=True)))
        return Fit(
            *size, need if gpus else need._replace(margin=0), tuple(gpus), model.checkpoint_bytes(size)
        )

    def fits(info: ModelInfo, gpus: Sequence[Gpu]) -> bool:
        other = Model(info, layout)
        return any(holds(other, size, gpus) for size in sizes[:2])

    roomy = [size for size in sizes if holds(model, size, gpus)] if model and gpus else sizes
    if not roomy and not constraints.may_spill:
        raise refusal(info, described(sizes[0]), fits, constraints.named)
    usual = sizes[0] if constraints.beside else _sizes(constraints, 1)[-1]
    if constraints.beside and model and gpus:
        share = [gpu._replace(free=int(gpu.free * _SIDE_SHARE)) for gpu in gpus]
        roomy = [size for size in roomy if holds(model, size, share)]
    chosen = roomy[-1] if roomy else usual
    for divisor in _SHRINK_BY[:shrinks]:
        chosen = [sizes[0], *(size for size in sizes if _volume(size) * divisor <= _volume(chosen))][-1]
    result = described(chosen)
    if _volume(chosen) < _volume(usual):
        log.warning("Memory is so short that the engine gets only %s. A larger GPU would give more.", result)
    return result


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
    message = f"The model needs {sum(smallest.need) / GB:.1f} GB of GPU memory, and {present(gpus)} is free."
    if claimed := sum(gpu.claimed for gpu in gpus):
        message = f"{message[:-1]} after {claimed / GB:.1f} GB for the worker's other models."
    unshared = [gpu._replace(free=gpu.total - gpu.claimed) for gpu in gpus]
    if any(gpu.is_shared for gpu in gpus) and fits(info, unshared):
        held = sum(gpu.total - gpu.free - gpu.claimed for gpu in gpus)
        return FaultyHost(f"{message} It would fit, but another program holds {held / GB:.1f} GB.")
    message += f" That is for {smallest}: {summed(smallest.need)}"
    if sum(smallest.need) <= sum(gpu.free for gpu in gpus):
        message += " Its layers cannot be shared out so that each GPU holds its part."
    for count, size in (*((1, size) for size in _CARDS), *_SEVERAL):
        first, *rest = cards([size] * count)
        if fits(info, [first._replace(free=max(first.free - claimed, 0), claimed=claimed), *rest]):
            card = f"{count} x {size}" if count > 1 else size
            message += f" The smallest card that would do is {card} GB."
            break
    smaller = {ending: count for ending, count in info.others.items() if count < info.weights_bytes}
    if smaller:
        largest_first = sorted(smaller, key=lambda ending: -smaller[ending])
        endings = [ending for ending in largest_first if fits(_resized(info, smaller[ending]), gpus)]
        listed = f"End MODEL_NAME with one that fits: {', '.join(endings[:20])}." if endings else "None fits."
        message += f" The repository has other quantisations. {listed}"
    if named:
        message += f" Stoker keeps what you set, so less in {' or '.join(named)} may help."
    error = DoesNotFit(message)
    error.fit = smallest
    return error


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
    first = constraints.context or min(constraints.longest or FIRST_CONTEXT, FIRST_CONTEXT)
    slots = constraints.slots or 1
    if total := constraints.total_context:
        slots = constraints.slots or most_slots or min(max(total // first, 1), MOST_SLOTS)
        first = max(total // slots, 1)
    fixed_context, fixed_slots = bool(total or constraints.context), bool(total or constraints.slots)
    least = first if fixed_context else min(first, LEAST_CONTEXT)
    sizes = [Size(slots, least, not constraints.own_cache_type), Size(slots, least), Size(slots, first)]
    if not fixed_slots:
        sizes += [Size(count, first) for count in range(2, (most_slots or FIRST_SLOTS) + 1)]
    if not (fixed_context or most_slots):
        longest = min(constraints.longest or FIRST_CONTEXT, LONG_CONTEXT)
        sizes += [Size(sizes[-1].slots, n) for n in (*range(first, longest, _CONTEXT_STEP), longest)]
    if not (fixed_slots or most_slots):
        sizes += [Size(count, sizes[-1].context) for count in range(FIRST_SLOTS, MOST_SLOTS + 1)]
    return list(dict.fromkeys(sizes))


def _side_sizes(constraints: Constraints, usual_slots: int) -> list[Size]:
    slots = constraints.slots or min(usual_slots, _SIDE_SLOTS)
    if context := constraints.context or (constraints.total_context or 0) // slots:
        return [Size(slots, context)]
    return list(dict.fromkeys(Size(slots, min(size, constraints.longest or size)) for size in _SIDE_CONTEXTS))


def _volume(size: Size) -> float:
    return size.slots * size.context / (2 if size.small_cache else 1)


def _resized(info: ModelInfo, weights_bytes: int) -> ModelInfo:
    """The same model in another quantisation."""
    share = weights_bytes / (info.weights_bytes or 1)
    return dataclasses.replace(info, tensors={name: int(n * share) for name, n in info.tensors.items()})

"""Which of a worker's chat models fit in memory together, and how much of it each one gets."""

import bisect
import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction

from engine import backends
from engine.fitting import FIRST_CONTEXT, Fit
from engine.launch import Planner, Sized
from engine.roles import Role
from engine.runtime.machine import ram_bytes
from utils.errors import ConfigError, FaultyHost, StokerError

_STEPS = 256  # in which a share is measured
_USABLE_RAM = 0.75

Group = list[Role]  # models that stay loaded together


def share_out(planners: Sequence[tuple[Role, Planner]]) -> list[Group]:
    """Set the share of each role's claim. The models of a group fill the memory between them.

    It blocks, and downloads no weights. A model that does not fit even alone is refused.
    """
    groups: list[Group] = []
    for role, planner in planners:
        try:
            with _without_this_threads_log():  # each model's own plan follows, and says the same
                role.claim.share = _least_share(role, dataclasses.replace(planner, is_sizing=True))
        except StokerError as error:
            raise role.reworded(error) from None
        group = next((group for group in groups if _taken(group) + role.claim.share <= 1), None)
        if group:
            group.append(role)
        else:
            groups.append([role])
    for group in groups:
        spare = (1 - _taken(group)) / len(group)
        for role in group:
            role.claim.share += spare
    return groups


def described(groups: Sequence[Group]) -> str:
    names = [" + ".join(role.served_name for role in group) for group in groups]
    if len(groups) == 1:
        return f"The models stay loaded together: {names[0]}."
    return f"The models do not all fit together, so these are swapped: {', '.join(names)}."


def _taken(group: Group) -> Fraction:
    return sum((role.claim.share for role in group), Fraction(0))


def _least_share(role: Role, planner: Planner) -> Fraction:
    """In which it still has a cache of FIRST_CONTEXT tokens. A model that cannot be sized takes all."""
    alone = _fit_in(Fraction(1), role, planner)
    if not alone.need:
        return Fraction(1)
    if not alone.gpus:
        return min(Fraction(sum(alone.need), int(_USABLE_RAM * ram_bytes())), Fraction(1))

    def is_enough(steps: int) -> bool:
        try:
            fit = _fit_in(Fraction(steps, _STEPS), role, planner)
        except (ConfigError, FaultyHost):
            return False
        stays_on_gpu = fit.need is not None and sum(fit.need) <= sum(gpu.free for gpu in fit.gpus)
        is_long_enough = (fit.context or FIRST_CONTEXT) >= min(alone.context or 0, FIRST_CONTEXT)
        return stays_on_gpu and is_long_enough and not (fit.small_cache or fit.short_context)

    return Fraction(bisect.bisect_left(range(_STEPS), True, lo=1, key=is_enough), _STEPS)


def _fit_in(share: Fraction, role: Role, planner: Planner) -> Fit:
    role.claim.share = share
    try:
        backends.configured(role.settings).plan(planner)
    except Sized as sized:
        return sized.fit
    raise AssertionError("A backend that loads on demand calls `planner.reserve`.")


@contextlib.contextmanager
def _without_this_threads_log() -> Iterator[None]:
    thread = threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log = logging.getLogger("stoker.engine")
    log.addFilter(is_anothers)
    try:
        yield
    finally:
        log.removeFilter(is_anothers)

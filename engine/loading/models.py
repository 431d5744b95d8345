"""The chat models of a worker, each with an engine of its own that runs while the model is loaded."""

import logging
import time
from fractions import Fraction

from engine import shares
from engine.loading.loadable import Loadable
from engine.loading.policy import Swap
from engine.supervisor.supervisor import Supervisor
from utils import aio
from utils.errors import EngineUnavailable, StartupError

log = logging.getLogger("stoker.engine")

_RETRY_S = 60  # trying again unloads the other models


class Model(Loadable):
    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(Fraction(1), supervisor.link.scheduler)
        self.supervisor = supervisor

    @property
    def has_run(self) -> bool:
        return self.supervisor.link.profile is not None

    async def follow_start(self) -> None:
        """The main model is loaded from the start. The others are only downloaded."""
        supervisor = self.supervisor
        await supervisor.planned.wait()
        began = time.monotonic()
        await supervisor.link.scheduler.opened()
        self.size = supervisor.role.claim.share
        self.mark_on_disk()
        if self.has_run:
            self.mark_loaded(time.monotonic() - began)


class Models:
    def __init__(self, supervisors: list[Supervisor]) -> None:
        self.entries = [Model(supervisor) for supervisor in supervisors]
        self.swaps = 0  # loads for which another model gave way

    def start(self) -> None:
        supervisors = [model.supervisor for model in self.entries]
        shared_out = aio.in_thread(lambda: _share_out(supervisors)) if len(supervisors) > 1 else None
        for supervisor in supervisors:
            supervisor.start(after=shared_out)

    def spare_swap(self) -> Swap[Model]:
        """While no request waits: load a model that has never run, if there is room for it."""
        swap: Swap[Model] = Swap()
        free = 1 - sum(model.size for model in self.entries if model.is_loaded)
        unused = [one for one in self.entries if one.is_on_disk and not (one.has_run or one.changed_at > 0)]
        swap.load = [model for model in unused if model.size <= free][:1]
        return swap

    async def carry_out(self, swap: Swap[Model]) -> None:
        if swap.unload:
            self.swaps += 1
            log.info("Swapping %s for %s.", _names(swap.unload), _names(swap.load))
        for model in swap.unload:
            model.mark_unloaded()
        await aio.all_of(model.supervisor.unload() for model in swap.unload)
        for model in swap.load:  # one at a time: vLLM sizes its cache by how the free memory changes
            await _load(model)


def _share_out(supervisors: list[Supervisor]) -> None:
    groups = shares.share_out([(one.role, one.planner()) for one in supervisors])
    log.info("%s", shares.described(groups))


async def _load(model: Model) -> None:
    supervisor = model.supervisor
    began = time.monotonic()
    try:
        await supervisor.load()
    except StartupError as error:
        if model.has_run:  # so this machine is at fault, and another worker will do better
            supervisor.give_up(error)
            return
        message = supervisor.role.reworded(error).message
        log.error("%s", message)
        model.mark_unloaded()
        model.mark_failed(EngineUnavailable(message), _RETRY_S)
    else:
        model.mark_loaded(time.monotonic() - began)


def _names(models: list[Model]) -> str:
    return " and ".join(model.supervisor.role.served_name for model in models)

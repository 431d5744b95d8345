"""The chat models of a worker, each with an engine of its own that runs while the model is loaded."""

import logging
import time
from collections.abc import Awaitable, Callable
from fractions import Fraction

from engine import shares
from engine.loading.loadable import Loadable
from engine.loading.policy import Swap
from engine.supervisor.supervisor import Supervisor
from utils import aio
from utils.errors import EngineUnavailable, StokerError

log = logging.getLogger("stoker.engine")

_RETRY_S = 60  # trying again unloads the other models


class Model(Loadable):
    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(Fraction(1), supervisor.link.scheduler)
        self.supervisor = supervisor
        self.was_tried = not supervisor.role.name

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

    def worth_loading_unasked(self) -> list[Model]:
        """A model that has not been tried yet and has room; or the main one, if nothing is loaded."""
        free = 1 - sum(model.size for model in self.entries if model.is_loaded)
        untried = [model for model in self.entries if model.is_on_disk and not model.was_tried]
        candidates = self.entries[:1] if free == 1 else untried
        return [model for model in candidates if model.size <= free and not model.failure][:1]

    async def unload(self, swap: Swap[Model]) -> None:
        if swap.unload:
            self.swaps += 1
            log.info("Swapping %s for %s.", _names(swap.unload), _names(swap.load))
        for model in swap.unload:
            model.mark_unloaded()
        await aio.all_of(model.supervisor.unload() for model in swap.unload)

    async def load(self, model: Model, start: Callable[[], Awaitable[None]]) -> None:
        role = model.supervisor.role
        model.was_tried = True
        began = time.monotonic()
        try:
            await start()
        except StokerError as error:
            if model.has_run:  # so this machine is at fault, and another worker will do better
                model.supervisor.give_up(error)
                return
            log.error("%s", role.reworded(error).message)
            message = f"The engine did not start for {role.setting}. The worker's log says why."
            model.mark_failed(EngineUnavailable(message), _RETRY_S)
        else:
            model.mark_loaded(time.monotonic() - began)


def _share_out(supervisors: list[Supervisor]) -> None:
    groups = shares.share_out([(one.role, one.planner()) for one in supervisors])
    log.info("%s", shares.described(groups))


def _names(models: list[Model]) -> str:
    return " and ".join(model.supervisor.role.served_name for model in models)

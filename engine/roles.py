"""The engines that a worker's settings ask for: the main model's, and those of the models beside it."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import NamedTuple

from engine import backends
from engine.backends.base import Backend
from engine.launch import Planner
from engine.runtime.budget import Claim
from engine.runtime.machine import Machine
from utils.errors import ConfigError, StokerError
from utils.routes import Task
from utils.settings import Settings

# These describe the main model alone.
_MAIN_ONLY = ("model_revision", "served_model_name", "lora_adapters", "max_model_len", "max_concurrency")


class Role(NamedTuple):
    # For a side model, MODEL_NAME, ENGINE_ARGS, ENGINE_URL and ENGINE_API_KEY hold its own values.
    settings: Settings
    task: Task | None = None  # None for the main model, which may be of any kind
    claim: Claim | None = None  # None if it has the GPUs to itself

    @property
    def label(self) -> str:
        return self.task.label if self.task else "main"

    def planner(self, machine: Machine, port: int = 0, *, on_platform: bool = False) -> Planner:
        return Planner(self.settings, machine, port, on_platform, task=self.task, claim=self.claim or Claim())

    def named(self, text: str) -> str:
        """Replace the names of the main model's settings in a text by those of this role's."""
        if self.task is None:
            return text
        prefix = self.task.name
        text = re.sub(r"\bENGINE_(ARGS|URL|API_KEY)\b", rf"{prefix}_\1", text)
        text = text.replace("MODEL_NAME", self.task.value)
        return re.sub("MAX_MODEL_LEN( or MAX_CONCURRENCY)?", f"the context in {prefix}_ARGS", text)

    def reworded(self, error: StokerError) -> StokerError:
        if self.task is None:
            return error
        message = self.named(error.message)
        error = copy.copy(error)
        error.message = message if self.task.value in message[:200] else f"{self.task.value}: {message}"
        error.args = (error.message,)
        return error

    @contextlib.contextmanager
    def planning(self, backend: Backend) -> Iterator[None]:
        """Around a plan: refuses a task that the engine lacks, and never leaves the next claim waiting."""
        try:
            if self.task and self.task not in backend.side_tasks:
                able = [name for name in backends.KINDS if self.task in backends.kind(name).side_tasks]
                raise ConfigError(
                    f"{self.task.value} is not supported by {backend.name}. "
                    f"Use ENGINE={' or '.join(able)}, or name a running server in {self.task.name}_URL."
                )
            yield
        finally:
            if self.claim:
                self.claim.make()


def roles(settings: Settings) -> list[Role]:
    """In the order in which they claim memory: the main model comes last, and gets the rest."""
    found: list[Role] = []
    claim = None
    for task in (Task.EMBEDDING, Task.RERANK):
        own = _side_settings(settings, task)
        if own.engine_url:
            found.append(Role(own, task))
        elif own.model_name:
            claim = Claim(after=claim)
            found.append(Role(own, task, claim))
    is_main_named = settings.model_name or settings.engine_url
    if not found or is_main_named or backends.configured(settings).names_a_model():
        found.append(Role(settings, None, Claim(after=claim) if claim else None))
    return found


def _side_settings(settings: Settings, task: Task) -> Settings:
    own = {name: Settings.model_fields[name].default for name in _MAIN_ONLY}
    own["model_name"] = getattr(settings, f"{task.label}_model")
    for part in ("args", "url", "api_key"):
        own[f"engine_{part}"] = getattr(settings, f"{task.label}_{part}")
    is_main_server = settings.engine_url and own["engine_url"] == settings.engine_url
    if is_main_server and not own["engine_api_key"]:
        own["engine_api_key"] = settings.engine_api_key
    return settings.model_copy(update=own)

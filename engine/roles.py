"""The engines that a worker's settings ask for: the main model's, and those of the models beside it."""

import contextlib
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from engine import backends
from engine.backends.base import Backend
from engine.calls.profile import DEFAULT_NAME
from engine.launch import Flags, Planner
from engine.models.names import adapter_sources, named_sources, public_name
from engine.runtime.budget import Claim
from engine.runtime.machine import Machine
from utils.errors import ConfigError, StokerError
from utils.routes import Task
from utils.settings import DEMO_MODEL, Settings

# These describe the main model alone.
_MAIN_ONLY = (
    "model_revision",
    "base_model",
    "served_model_name",
    "lora_adapters",
    "lora_sources",
    "extra_models",
)
_CHAT_ONLY = ("max_model_len", "max_concurrency")
_NAME_A_MODEL = ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-mu", "--model-url", "-dr", "--docker-repo")


@dataclass(eq=False)
class Role:
    # For any but the main model, MODEL_NAME, ENGINE_ARGS, ENGINE_URL and ENGINE_API_KEY hold its own values.
    settings: Settings
    task: Task | None = None  # of a side model; None for the main one, which may be of any kind
    claim: Claim = field(default_factory=Claim)
    name: str | None = None  # of one of EXTRA_MODELS
    cache: dict[Any, Any] = field(default_factory=dict)  # its planners'

    @property
    def label(self) -> str:
        return self.task.label if self.task else self.name or "main"

    @property
    def served_name(self) -> str:
        return self.settings.served_model_name or public_name(self.settings.model_name or DEMO_MODEL)

    @property
    def setting(self) -> str:
        """Where its model is named."""
        return f"EXTRA_MODELS ({self.name})" if self.name else (self.task or Task.GENERATION).value

    def planner(self, machine: Machine, port: int = 0, *, on_platform: bool = False) -> Planner:
        return self.adopted(Planner(self.settings, machine, port, on_platform, cache=self.cache))

    def adopted(self, planner: Planner) -> Planner:
        """The same planner, for this role's model."""
        return replace(
            planner, settings=self.settings, task=self.task, is_extra=bool(self.name), claim=self.claim
        )

    def named(self, text: str) -> str:
        """Replace the names of the main model's settings in a text by those of this role's."""
        if self.name:
            return text.replace("MODEL_NAME", "EXTRA_MODELS").replace("ENGINE_ARGS", "EXTRA_MODEL_ARGS")
        if self.task is None:
            return text
        prefix = self.task.name
        text = re.sub(r"\bENGINE_(ARGS|URL|API_KEY)\b", rf"{prefix}_\1", text)
        text = text.replace("MODEL_NAME", self.task.value)
        return re.sub("MAX_MODEL_LEN( or MAX_CONCURRENCY)?", f"the context in {prefix}_ARGS", text)

    def reworded(self, error: StokerError) -> StokerError:
        if not (self.task or self.name):
            return error
        message = self.named(error.message)
        error = copy.copy(error)
        error.message = message if self.setting in message[:200] else f"{self.setting}: {message}"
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
            self.claim.make()


def roles(settings: Settings) -> list[Role]:
    """In the order in which they claim memory: the chat models come last, and share the rest."""
    found: list[Role] = []
    claim = Claim()
    claim.make()
    for task in (Task.EMBEDDING, Task.RERANK):
        own = _side_settings(settings, task)
        if own.engine_url:
            found.append(Role(own, task))
        elif own.model_name:
            claim = Claim(after=claim)
            found.append(Role(own, task, claim))
    _check_on_demand(settings)
    is_main_named = (
        settings.model_name or settings.engine_url or settings.extra_models or settings.lora_sources
    )
    if not found or is_main_named or backends.configured(settings).names_a_model():
        main = Role(settings, None, Claim(after=claim))
        found.append(main)
        found += [Role(own, None, Claim(after=claim), name) for name, own in _extra_settings(main).items()]
    return found


def _check_on_demand(settings: Settings) -> None:
    for setting, value in (("EXTRA_MODELS", settings.extra_models), ("LORA_SOURCES", settings.lora_sources)):
        if value and settings.engine_url:
            raise ConfigError(f"{setting} needs an engine that Stoker starts. Unset it, or ENGINE_URL.")
        if value and not backends.configured(settings).loads_on_demand:
            able = [name for name in backends.KINDS if backends.kind(name).loads_on_demand]
            name = backends.configured(settings).name
            raise ConfigError(f"{setting} is not supported by {name}. Use ENGINE={' or '.join(able)}.")


def _extra_settings(main: Role) -> dict[str, Settings]:
    settings = main.settings
    if not settings.extra_models:
        return {}
    if Flags(settings.extra_model_args).has(*_NAME_A_MODEL):
        raise ConfigError("EXTRA_MODEL_ARGS is not accepted: it names a model, as only EXTRA_MODELS may.")
    taken = {name.lower() for name in (DEFAULT_NAME, main.served_name, *adapter_sources(settings))}
    taken |= {main.label, Task.EMBEDDING.label, Task.RERANK.label}  # of the engines, in health and metrics
    found = {}
    for name, model in named_sources("EXTRA_MODELS", settings.extra_models).items():
        if name.lower() in taken:
            raise ConfigError(f"EXTRA_MODELS is not accepted: the name {name!r} is taken. Choose another.")
        taken.add(name.lower())
        own = {"model_name": model, "served_model_name": name, "engine_args": settings.extra_model_args}
        found[name] = settings.model_copy(update=_defaults(*_MAIN_ONLY) | own)
    return found


def _defaults(*names: str) -> dict[str, Any]:
    return {name: Settings.model_fields[name].default for name in names}


def _side_settings(settings: Settings, task: Task) -> Settings:
    own = _defaults(*_MAIN_ONLY, *_CHAT_ONLY)
    own["model_name"] = getattr(settings, f"{task.label}_model")
    for part in ("args", "url", "api_key"):
        own[f"engine_{part}"] = getattr(settings, f"{task.label}_{part}")
    is_main_server = settings.engine_url and own["engine_url"] == settings.engine_url
    if is_main_server and not own["engine_api_key"]:
        own["engine_api_key"] = settings.engine_api_key
    return settings.model_copy(update=own)

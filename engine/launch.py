"""Building an engine's command: the user's flags, the program and the weights."""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from engine import models
from engine.fitting import GB, Fit, cards
from engine.models import Weights, find, install, names, public_name
from engine.models.adapters import preparing
from engine.models.adapters.matching import Base
from engine.models.model_info import ModelInfo
from engine.models.plan import ADAPTER_CONFIG
from engine.models.preload import Preload
from engine.runtime.budget import Claim
from engine.runtime.machine import Gpu, Machine
from engine.runtime.process import EarlyProcess, Process, inheritable
from utils.errors import ConfigError, HostError, StartupError
from utils.routes import Task
from utils.settings import DEMO_MODEL, Settings

log = logging.getLogger("stoker.engine")
LOOPBACK = "127.0.0.1"
_UNSIZED_CLAIM = 2 * GB  # for a side model whose header cannot be read

T = TypeVar("T")


@dataclass
class Launch:
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)  # on top of the worker's own
    api_key: str | None = None  # the key that the user's flags make the engine ask for
    weights: Weights | None = None
    slots: int | None = None  # for an engine that does not report them
    fit: Fit | None = None  # how the engine was sized to its memory
    withheld: tuple[str, ...] = ()  # variables of the worker's that are meant for another of its engines
    scratch: Path | None = None  # a private folder that the engine was given
    early: EarlyProcess | None = None  # the program, if it has been started ahead of its weights
    url: str | None = None  # where the engine listens, if not on the planner's port
    adapters: tuple[str, ...] = ()  # the names of those that the command loads, in its order
    default_adapter: str | None = None  # among them, the one that MODEL_NAME names

    @property
    def environment(self) -> dict[str, str]:
        """All the variables that the engine gets."""
        inherited = inheritable(os.environ)
        return {name: value for name, value in inherited.items() if name not in self.withheld} | self.env

    def start(self, label: str = "engine") -> Process:
        return Process(self.command, self.environment, label, self.early)


class Sized(Exception):
    """Ends a plan that was made only to learn how much memory the model takes."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit


def whole_number(text: str | None) -> int | None:
    return int(text) if text and text.strip().isdecimal() else None


class Flags:
    """ENGINE_ARGS. Each method takes all the spellings of one flag."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)

    def _positions(self, names: Sequence[str]) -> list[int]:
        return [i for i, word in enumerate(self.words) if word.partition("=")[0].replace("_", "-") in names]

    def has(self, *names: str) -> bool:
        return bool(self._positions(names))

    def last(self, *names: str) -> str | None:
        """Which of these flags comes last, and so wins."""
        positions = self._positions(names)
        return self.words[positions[-1]].replace("_", "-") if positions else None

    def values(self, *names: str) -> list[str]:
        """Of a flag that may be repeated."""
        found = []
        for i in self._positions(names):
            _, equals, value = self.words[i].partition("=")
            if equals:
                found.append(value)
            elif i + 1 < len(self.words):
                found.append(self.words[i + 1])
        return found

    def value(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)

    def number(self, *names: str) -> int | None:
        return whole_number(self.value(*names))

    def forbid(self, *names: str) -> None:
        """Drop a flag that Stoker has to set itself, and its value."""
        if self.take(*names) is not None:
            log.warning("%s in ENGINE_ARGS is ignored: Stoker chooses where the engine listens.", names[0])

    def take(self, *names: str) -> str | None:
        """Remove a flag and return its value. None if the flag is not there."""
        if not self.has(*names):
            return None
        value = self.value(*names) or ""
        for i in reversed(self._positions(names)):
            length = 1 if "=" in self.words[i] else 2
            del self.words[i : i + length]
        return value

    def unless_given(self, names: str, *values: object) -> list[str]:
        """Stoker's own flag, as the first of the space-separated `names`, unless the user gave one."""
        spellings = names.split()
        return [] if self.has(*spellings) else [spellings[0], *map(str, values)]


@dataclass
class Planner:
    """What a backend's `plan` works with. A dry run downloads and installs nothing."""

    settings: Settings
    machine: Machine
    port: int
    on_platform: bool = False
    dry_run: bool = False
    fetching: bool = False  # the weights are for another machine, so this one's memory does not count
    shrinks: int = 0  # how often the engine has run out of memory
    text_only: bool = False  # the engine has refused the model's projector
    cache: dict[Any, Any] = field(default_factory=dict)  # see `once`
    task: Task | None = None  # set for a side model: one that embeds or reranks beside the main one
    is_extra: bool = False  # it is one of EXTRA_MODELS
    claim: Claim = field(default_factory=Claim)
    variables: Mapping[str, str] | None = None  # of the machine that the plan is for, if it is another
    on_demand: Mapping[str, Path] = field(default_factory=dict)  # from `adapter`, to load beside the named
    is_sizing: bool = False  # `reserve` raises Sized
    # `lora.choose_base` sets these, in each plan.
    base: str | None = None  # the name of the weights that the engine loads
    fine_tune: str | None = None  # MODEL_NAME, if it is an adapter

    @property
    def is_main(self) -> bool:
        """The engine's own variables and configuration file describe the main model alone."""
        return not (self.task or self.is_extra)

    def once(self, key: object, find_out: Callable[[], T]) -> T:
        """Cache a result that is slow to get, and stays true when the same start is planned again."""
        if key not in self.cache:
            self.cache[key] = find_out()
        return cast(T, self.cache[key])

    def gpus(self, listed: Sequence[Gpu] | None = None) -> list[Gpu]:
        """The GPUs to fit the model to: as GPU_MEMORY_GB states, else `listed`, else the driver's."""
        if self.fetching:
            return []
        if self.settings.gpu_memory_gb:
            listed = cards(self.settings.gpu_memory_gb)
        elif listed is None or (listed and self.machine.gpu_shares_main_memory):
            listed = self._measured_gpus()
        return self.claim.left_of(listed)

    def driver_gpus(self) -> list[Gpu]:
        """`gpus`, for an engine that cannot list them itself. A GPU of unknown memory is refused."""
        gpus = self.gpus()
        if self.fetching:
            return gpus
        if self.machine.devices and not gpus:
            raise self.machine.unknown_memory()
        for position, real in enumerate(self._measured_gpus()[: len(gpus)]):
            gpus[position] = gpus[position]._replace(capacity=real.capacity or real.total)
        return gpus

    def _measured_gpus(self) -> list[Gpu]:
        return self.claim.measured("driver", self.machine.memory)

    def reserve(self, fit: Fit) -> None:
        """Set a side model's memory aside. The main model's plan waits for this, so call it early."""
        if self.is_sizing:
            raise Sized(fit)
        if self.task and fit.gpus:
            self.claim.make(fit.gpus[0], sum(fit.need) if fit.need else _UNSIZED_CLAIM)

    def model_info(self, name: str, *, gguf: bool, stub: Path | None = None) -> ModelInfo:
        settings = self._settings_for(name)
        return self.once(
            ("model_info", name, gguf), lambda: find.read_model_info(name, settings, gguf=gguf, stub=stub)
        )

    def locate(self, name: str, *, gguf: bool) -> Weights | None:
        """The weights, if they are ready on disk."""
        return models.locate(name, self._settings_for(name), gguf=gguf)

    def _settings_for(self, name: str) -> Settings:
        """MODEL_REVISION is that of MODEL_NAME, and not of an adapter, a base or a draft model beside it."""
        if name == (self.settings.model_name or DEMO_MODEL):
            return self.settings
        return self.settings.model_copy(update={"model_revision": None})

    def model_name(self) -> str:
        if self.settings.model_name:
            return self.settings.model_name
        if self.on_platform:
            raise ConfigError("No model is named: set MODEL_NAME, for example to a Hugging Face repository.")
        self.once(
            "demo", lambda: log.info("MODEL_NAME is not set, so the demo model %s is used.", DEMO_MODEL)
        )
        return DEMO_MODEL

    def served_name(self, model: str) -> str:
        return self.settings.served_model_name or public_name(model)

    def slots(self, on_gpu: int = 8, on_cpu: int = 2) -> int:
        has_gpu = self.machine.usable_gpus or self.settings.gpu_memory_gb
        return self.settings.max_concurrency or (on_gpu if has_gpu else on_cpu)

    def preload(self, name: str, *, gguf: bool, may_copy: bool = False) -> bool:
        """Begin to read weights that are on disk already. False if they are not."""
        with contextlib.suppress(StartupError):  # `weights` raises it later, or else the engine reports it
            found = self.locate(name, gguf=gguf)
            if found:
                self._preloading(found, may_copy)
                return True
        return False

    def _preloading(self, weights: Weights, may_copy: bool) -> Preload:
        mode = "off" if self.dry_run or self.fetching else self.settings.preload_weights
        return self.once(("preload", weights.path), lambda: Preload(weights, mode, may_copy))

    def weights(self, name: str, *, gguf: bool, adapter: bool = False, may_copy: bool = False) -> Weights:
        """With `may_copy`, they may be a copy that lasts only as long as the worker."""
        if adapter:
            return Weights(self.adapter(name, gguf=gguf), None, "an adapter")
        settings = self._settings_for(name)
        if self.dry_run:
            missing = Weights(Path(f"<{name}>"), None, "not on disk: it would be downloaded")
            weights = self.locate(name, gguf=gguf) or missing
        else:
            weights = models.find_gguf(name, settings) if gguf else models.find_folder(name, settings)
        is_peft = (weights.path / ADAPTER_CONFIG).exists() and not (weights.path / "config.json").exists()
        if is_peft and name == self.base and not self.fine_tune:  # the Hub did not answer `model_info`
            raise HostError(f"{name} proved to be an adapter only after its download. Start again.")
        if is_peft and gguf:
            reason = "it is a PEFT adapter, where a whole model is needed. Only llama.cpp and vLLM serve one."
            raise names.Reference(name).refuse(reason)
        if self.dry_run:
            return weights
        weights = self._preloading(weights, may_copy).weights()
        return replace(weights, projector=None) if self.text_only else weights

    def adapter(self, source: str, *, gguf: bool, setting: str = "LORA_ADAPTERS") -> Path:
        """An adapter for the planned model, checked against it, and downloaded and converted if need be.

        Raises NoSuchAdapter if `source` leads to no adapter, ConfigError if it is broken or refused, and
        HostError if the network or the disk fails. Threads may call it at once.
        """
        ref = preparing.reference(source, setting, self.settings)
        if not self.dry_run:
            return preparing.prepare(ref, self._base_for(setting, gguf), self.settings, gguf=gguf)
        self.adapter_info(source, gguf=gguf, setting=setting)
        found = find.on_disk(ref, self.settings, gguf=gguf)
        return found.path if found and not (gguf and found.path.is_dir()) else Path(f"<{source}>")

    def adapter_info(self, source: str, *, gguf: bool, setting: str) -> ModelInfo:
        """Its header, checked against the base. What cannot be read yet is checked after its download."""
        ref = preparing.reference(source, setting, self.settings)
        info = self.once(
            ("adapter_info", source, gguf), lambda: preparing.describe(ref, self.settings, gguf=gguf)
        )
        base = self._base_for(setting, gguf)
        if (info.is_adapter or not info.unread) and not base.info.unread:
            preparing.check(ref, info, base, gguf=gguf)
        return info

    def _base_for(self, setting: str, gguf: bool) -> Base:
        name = self.base or self.settings.model_name or DEMO_MODEL
        try:
            info = self.model_info(name, gguf=gguf)
            if info.unread and self.locate(name, gguf=gguf):  # it has been downloaded since
                info = find.read_model_info(name, self._settings_for(name), gguf=gguf)
        except ConfigError as error:  # an engine that fetches its model takes names that Stoker does not
            info = ModelInfo(unread=error.message)
        return Base(name, info, is_vouched_for=setting == "MODEL_NAME")

    def program(self, name: str, package: str | None = None) -> list[str]:
        """ENGINE_COMMAND, else `name` on PATH, else conda-forge's `package` in the cache."""
        if self.settings.engine_command:
            first, *rest = self.settings.engine_command
            path = os.path.expanduser(first)
            if not shutil.which(path):
                raise ConfigError(f"ENGINE_COMMAND names {first!r}, which is not a program that can run.")
            return [path, *rest]
        found = shutil.which(name)
        if found:
            return [found]
        if self.dry_run:  # a missing engine is a note, so that an endpoint can be checked on a laptop
            if package is None:
                log.warning("%s is not on PATH, so this machine could not start it.", name)
            return [name]
        if package is None:
            raise ConfigError(f"{name} is not on PATH: install it, use its image, or set ENGINE_COMMAND.")
        cuda = bool(self.machine.gpus)
        return [str(install.ensure_program(package, name, self.settings.cache_dir, cuda=cuda))]

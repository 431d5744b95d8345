"""Plans an engine's start, replans after a failure that another plan may avoid, and remembers what worked."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

from engine import fitting
from engine.backends.base import Backend
from engine.launch import Launch, Planner
from engine.models import store
from engine.runtime.machine import ram_bytes
from utils import scratch
from utils.errors import BadProjector, FaultyHost, OutOfMemory, StartupError

log = logging.getLogger("stoker.engine")

MAX_SHRINKS = 2
_4_GIB = str(4 << 30)  # the most that the driver allows for its cache
_ON_THE_GPU = re.compile(
    r"cudaMalloc|CUDA( error:)? out of memory|OutOfDeviceMemory|Free memory on|ALLOC_FAILED"
)
# The settings that change how much memory a start needs or has.
_DECISIVE = {"engine", "engine_command", "engine_args", "model_name", "model_revision", "lora_adapters"}
_DECISIVE |= {"max_model_len", "max_concurrency", "gpu_memory_gb", "embedding_model", "rerank_model"}


class SuspectedOutOfMemory(OutOfMemory):
    """The engine crashed, and its output does not say why."""


class Planning:
    """Its methods block. `launch` is the current plan."""

    def __init__(self, backend: Backend, planner: Planner) -> None:
        self._backend = backend
        self._api_key = planner.settings.engine_api_key or secrets.token_hex(16)
        self._record = planner.settings.cache_dir / "fitted" / f"{_key(backend, planner)}.json"
        shrinks = store.read_json(self._record).get("shrinks", 0)
        self._saved = int(shrinks) if shrinks in range(MAX_SHRINKS + 1) else 0
        if self._saved:
            log.info("The engine starts smaller, as it had to before. To undo that, delete %s.", self._record)
        planner = dataclasses.replace(planner, shrinks=self._saved)
        if planner.settings.ngram_speculation and not (backend.speculates or planner.task):
            log.warning("NGRAM_SPECULATION is ignored: %s does not offer it.", backend.name)
        self._adopt(planner, self._plan(planner))

    def _plan(self, planner: Planner) -> Launch:
        launch = self._backend.plan(planner)
        if planner.machine.gpus:  # the driver compiles kernels for a card that the engine was not built for
            kept = {"CUDA_CACHE_PATH": str(planner.settings.cache_dir / "cuda"), "CUDA_CACHE_MAXSIZE": _4_GIB}
            launch.env = {name: value for name, value in kept.items() if name not in os.environ} | launch.env
        # Every program here can reach a loopback port, and so can every web page that its user opens.
        variable = self._backend.key_variable
        if variable:
            launch.api_key = launch.api_key or self._api_key
            launch.env = launch.env | {variable: launch.api_key}
            launch.command = [*launch.command, *self._backend.key_flags]
        return launch

    def _adopt(self, planner: Planner, launch: Launch) -> None:
        self._planner = planner
        self.launch = launch
        self._temporary = _temporary_paths(launch)
        fit = launch.fit
        if fit and fit.need and fit.gpus:
            log.info("Fitted to %s: %s; %s", fitting.present(fit.gpus), fit, fitting.summed(fit.need))

    @property
    def on_demand(self) -> Mapping[str, Path]:
        """The adapters from LORA_SOURCES that the plan loads."""
        return self._planner.on_demand

    def fetch_adapter(self, source: str) -> Path:
        return self._planner.adapter(source, gguf=self._backend.reads_gguf, setting="LORA_SOURCES")

    def renew(self, on_demand: Mapping[str, Path] | None = None) -> None:
        """Plan again for other adapters, or if the plan rests on files that have been deleted since."""
        if on_demand is None:
            on_demand = {name: path for name, path in self.on_demand.items() if path.exists()}
        planner = dataclasses.replace(self._planner, on_demand=on_demand)
        try:
            for path in self._temporary:
                scratch.restore(path if path == self.launch.scratch else path.parent)
                path.stat()
        except OSError:
            log.warning("The engine's temporary files are gone, so its start is planned again.")
            planner.cache = {}
        if planner.cache is not self._planner.cache or on_demand != self.on_demand:
            self._adopt(planner, self._plan(planner))

    def replan(self, error: StartupError) -> bool:
        """Change the plan so that it may not fail this way again. False if nothing can be changed."""
        planner = self._planner
        if isinstance(error, BadProjector):
            planner = dataclasses.replace(planner, text_only=True)
            notice = "The engine cannot load the model's vision projector, so only text is served."
        elif isinstance(error, OutOfMemory) and planner.shrinks < MAX_SHRINKS:
            planner = dataclasses.replace(planner, shrinks=planner.shrinks + 1)
            notice = "The engine ran out of memory, and is started smaller."
            if isinstance(error, SuspectedOutOfMemory):
                notice = "The engine crashed as if it ran out of memory, and is started smaller."
        else:
            return False
        launch = self._plan(planner)
        if (launch.command, launch.env) == (self.launch.command, self.launch.env):
            return False
        log.warning("%s", notice)
        self._adopt(planner, launch)
        return True

    def verdict(self, error: StartupError) -> StartupError:
        """The error to report once `replan` has nothing more to try."""
        if isinstance(error, OutOfMemory) and self._shares_a_gpu and _ON_THE_GPU.search(error.message):
            return FaultyHost(f"Another program holds some of the GPU's memory. {error.message}")
        if isinstance(error, OutOfMemory) and self._planner.shrinks:
            return OutOfMemory(
                f"Starting smaller ({self.launch.fit or 'fewer slots'}) did not help. {error.message}"
            )
        return error

    def remember(self) -> None:
        """Save a plan that has worked, unless it only had to shrink because another program holds memory."""
        if self._planner.shrinks != self._saved and not self._shares_a_gpu:
            self._saved = self._planner.shrinks
            with contextlib.suppress(OSError), store.atomic(self._record, locked=False) as draft:
                draft.write_text(json.dumps({"shrinks": self._saved}))

    @property
    def _shares_a_gpu(self) -> bool:
        fit = self.launch.fit
        return fit is not None and any(gpu.is_shared for gpu in fit.gpus)


def _temporary_paths(launch: Launch) -> list[Path]:
    """The engine's scratch folder, and any copy of its weights that lies in a temporary folder."""
    named = [Path(word) for word in (*launch.command, *launch.env.values())]
    paths = [path for path in named if scratch.holds(path)]
    if launch.scratch:
        paths.append(launch.scratch)
    if launch.weights and scratch.holds(launch.weights.path):
        paths += [launch.weights.path, *launch.weights.path.parent.glob("*")]
    return paths


def _key(backend: Backend, planner: Planner) -> str:
    """Names a record in fitted/, a stored format. It differs for starts that need or have other memory."""
    prefixes = backend.variable_prefixes
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    settings = planner.settings.model_dump(include=_DECISIVE)
    if planner.claim.share != 1:
        settings["share"] = str(planner.claim.share)
    facts = [settings, variables, repr(planner.machine), ram_bytes() >> 30]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

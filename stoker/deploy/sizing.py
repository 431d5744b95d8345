"""What a new worker would download, and how it would fit a card: the planning of `stoker check`."""

import math
import os
from collections.abc import Mapping

from engine import backends
from engine.backends.llamacpp.options import Options as LlamaOptions
from engine.fitting import Fit
from engine.launch import Planner
from engine.models.model_info import ModelInfo
from engine.roles import roles
from engine.runtime.machine import Machine
from stoker.check.findings import Plan, plan_on_cards
from stoker.deploy.variables import is_on_volume, model_names
from utils.errors import ConfigError
from utils.routes import Task
from utils.settings import Settings, shell

# The catalogue has the memory that a card is sold with. Error correction and the driver take up to 7% of it.
_USABLE_SHARE = 0.93
_AMPLE_GB = 1000
USABLE_DISK_SHARE = 0.9  # the SDK ends a worker that has less than a tenth free
_SPARE_DISK_GB = 10  # for the installation, compiled kernels, saved prefixes and a repository's small files
_ADAPTER_GB = 1  # for one that is loaded on demand, and its conversion
_UNSIZED_BYTES = 60 * 10**9
_USUAL_JOB_TOKENS = 2048  # of a prompt and its answer


class Sizer:
    """Reads each header once. Building it changes this process's environment, which the planning reads."""

    def __init__(self, sent: Mapping[str, str], hub_token: str | None, gpu_count: int) -> None:
        # A new worker's disk is empty, so the Hub is asked even for weights that this machine has.
        self.settings = Settings.load(
            {**sent, "HF_TOKEN": "", "ENGINE_COMMAND": "", "STOKER_CACHE": os.devnull}
        )
        self.on_volume = [name for name in model_names(self.settings) if is_on_volume(name)]
        self.on_volume += [one for one in self.settings.lora_sources if is_on_volume(f"{one}/")]
        # An adapter is small, so the model can be sized without one that only a worker can read.
        readable = [
            one for one in self.settings.lora_adapters if not is_on_volume(one.rpartition("=")[2].strip())
        ]
        self.settings = self.settings.model_copy(update={"lora_adapters": tuple(readable)})
        if self.settings.base_model and is_on_volume(self.settings.model_name or ""):
            as_base = {"model_name": self.settings.base_model, "model_revision": None}
            self.settings = self.settings.model_copy(update=as_base)
        self._is_readable = not any(map(is_on_volume, model_names(self.settings)))
        prefixes = backends.configured(self.settings).variable_prefixes
        on_worker = {**sent, **shell.variables(sent.get("ENGINE_ARGS", ""))}
        for name in [name for name in os.environ if name.startswith(prefixes) and name not in on_worker]:
            del os.environ[name]
        os.environ.update(HF_HUB_CACHE=os.devnull, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
        self._planner = Planner(
            self.settings, Machine(), port=0, on_platform=True, dry_run=True, variables=on_worker
        )
        self._plans: dict[tuple[int, int], Plan] = {}

        # Asking first with no token shows which models a worker cannot fetch without one.
        self.infos = self._read_infos(gpu_count)
        self.locked = [name for name, info in self.infos.items() if "HF_TOKEN" in info.unread]
        if self.locked:
            del os.environ["HF_HUB_DISABLE_IMPLICIT_TOKEN"]
            self._planner.settings = self.settings.model_copy(update={"hf_token": hub_token})
            cache = self._planner.cache
            self._planner.cache = {key: one for key, one in cache.items() if not getattr(one, "unread", "")}
            self.infos = self._read_infos(gpu_count)

    def on(self, card_gb: int, count: int) -> Plan:
        if not self._is_readable:
            return Plan()
        if (card_gb, count) not in self._plans:
            self._plans[card_gb, count] = plan_on_cards(self._planner, [card_gb * _USABLE_SHARE] * count)
        return self._plans[card_gb, count]

    def is_large_enough(self, plan: Plan, count: int) -> bool:
        """Whether the model fits, with room for as many jobs at once as MAX_CONCURRENCY asks for."""
        fit = plan.fit
        if not (plan.fits and fit and fit.pool and self.settings.max_concurrency):
            return bool(plan.fits)
        ample = self.on(_AMPLE_GB, count).fit or fit
        return self.jobs_at_once(fit) >= self.jobs_at_once(ample)

    def jobs_at_once(self, fit: Fit) -> int:
        """Where the slots share a cache, a worker takes only the jobs that it has room for."""
        if not (fit.pool and fit.context):
            return fit.slots
        has_asked = self.settings.max_concurrency and self.settings.max_model_len
        job_tokens = fit.context if has_asked else min(fit.context, _USUAL_JOB_TOKENS)
        return min(fit.slots, fit.pool // job_tokens)

    @property
    def unread(self) -> str:
        """Why the size of some weights is not known, if so."""
        role_of = {role.settings.model_name: role for role in roles(self.settings)}
        reasons = []
        for name, info in self.infos.items():
            if info.unread:
                reasons.append(role_of[name].named(info.unread) if name in role_of else info.unread)
        return " ".join(reasons)

    @property
    def disk_bytes(self) -> int:
        return sum(one.weights_bytes + one.projector_bytes + one.source_bytes for one in self.infos.values())

    @property
    def weights_bytes(self) -> int:
        """With a generous guess for what could not be read."""
        return self.disk_bytes + (_UNSIZED_BYTES if self.unread else 0)

    @property
    def disk_gb(self) -> int:
        adapters = self.settings.max_loaded_adapters if self.settings.lora_sources else 0
        return math.ceil(
            (self.weights_bytes / 1e9 + adapters * _ADAPTER_GB + _SPARE_DISK_GB) / USABLE_DISK_SHARE
        )

    def tasks(self) -> list[Task]:
        """What the worker's first model may be for, likeliest first. Only a GGUF's header settles it."""
        settings = self.settings
        if not settings.model_name:
            return [Task.EMBEDDING if settings.embedding_model or settings.embedding_url else Task.RERANK]
        info = self.infos[settings.model_name]
        if info.is_gguf and info.keys:
            return [LlamaOptions(settings.engine_args).task(info) or Task.GENERATION]
        beside = {Task.EMBEDDING: settings.embedding_model, Task.RERANK: settings.rerank_model}
        ranks = "ForSequenceClassification" in str(info.keys.get("architectures"))
        return [Task.RERANK] if ranks else [task for task in Task if not beside.get(task)]

    def _read_infos(self, gpu_count: int) -> dict[str, ModelInfo]:
        """By model name. A plan for ample GPUs reads every header that the engine needs into the cache."""
        if self._is_readable:
            plan_on_cards(self._planner, [_AMPLE_GB] * gpu_count)
        found = {key[1]: one for key, one in self._planner.cache.items() if isinstance(one, ModelInfo)}
        # What a backend does not size still takes room on the disk.
        for name in [name for name in model_names(self.settings) if name not in found]:
            if is_on_volume(name):
                found[name] = ModelInfo(unread=f"{name} lies on the volume, where only a worker can read it.")
                continue
            try:
                found[name] = self._planner.model_info(name, gguf=False)
            except ConfigError as error:
                found[name] = ModelInfo(unread=error.message)
        return found

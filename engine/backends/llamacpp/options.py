"""What the user has told llama-server, by flags or by its LLAMA_ARG_ variables."""

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence

from engine.launch import Flags, whole_number
from engine.models.model_info import ModelInfo
from engine.models.needs import Layout
from utils.errors import ConfigError
from utils.routes import Task

# Each option by its variable's name, with the spellings of its flag.
_SPELLINGS = {
    "MODEL": "-m --model",
    "HF_REPO": "-hf -hfr --hf-repo",
    "MODEL_URL": "-mu --model-url",
    "DOCKER_REPO": "-dr --docker-repo",
    "MMPROJ": "--mmproj -mm",
    "ALIAS": "--alias -a",
    "N_PARALLEL": "-np --parallel",
    "CTX_SIZE": "-c --ctx-size",
    "KV_UNIFIED": "-kvu --kv-unified -no-kvu --no-kv-unified",
    "KV_UNIFIED_PER_SLOT": "--kv-unified-per-slot",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "ROPE_SCALE": "--rope-scale",
    "ROPE_FREQ_SCALE": "--rope-freq-scale",
    "YARN_ORIG_CTX": "--yarn-orig-ctx",
    "N_GPU_LAYERS": "-ngl --gpu-layers --n-gpu-layers",
    "JINJA": "--jinja --no-jinja",
    "EMBEDDINGS": "--embeddings --embedding",
    "RERANKING": "--reranking --rerank",
    "POOLING": "--pooling",
    "BATCH": "-b --batch-size",
    "UBATCH": "-ub --ubatch-size",
    "CACHE_TYPE_K": "-ctk --cache-type-k",
    "CACHE_TYPE_V": "-ctv --cache-type-v",
    "FLASH_ATTN": "-fa --flash-attn",
    "FIT": "-fit --fit",
    "DEVICE": "-dev --device",
    "SPLIT_MODE": "-sm --split-mode",
    "TENSOR_SPLIT": "-ts --tensor-split",
    "MAIN_GPU": "-mg --main-gpu",
    "OVERRIDE_TENSOR": "-ot --override-tensor",
    "N_CPU_MOE": "-ncmoe --n-cpu-moe",
    "CPU_MOE": "-cmoe --cpu-moe",
    "SWA_FULL": "--swa-full",
    "SPEC_DRAFT_MODEL": "-md --model-draft --spec-draft-model",
    "SPEC_DRAFT_HF_REPO": "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
    "SPEC_TYPE": "--spec-type",
    "SPEC_DRAFT_N_MAX": "--spec-draft-n-max",
    "RPC": "--rpc",
    "SLOT_SAVE_PATH": "--slot-save-path",
    "CHAT_TEMPLATE_FILE": "--chat-template-file",
}
_FILES = ("CHAT_TEMPLATE_FILE", "MMPROJ", "SPEC_DRAFT_MODEL")
OLD_LOAD_FLAGS = ("--mmap", "--no-mmap", "--mlock", "-dio", "--direct-io", "-ndio", "--no-direct-io")
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_RANK_POOLING = 4
# llama-server's own defaults
_AUTO_SLOTS = 4
_DRAFTED_TOKENS = 3
_NO = ("0", "off", "false", "disabled")


class Options:
    """Options are named as their variables are. A flag wins over a variable, as it does in the engine."""

    def __init__(self, words: Sequence[str], env: Mapping[str, str] = os.environ) -> None:
        self.flags = Flags(words)
        self.env = env

    def has(self, name: str) -> bool:
        return self.flags.has(*_SPELLINGS[name].split()) or bool(self.env.get(f"LLAMA_ARG_{name}"))

    def value(self, name: str) -> str | None:
        return self.flags.value(*_SPELLINGS[name].split()) or self.env.get(f"LLAMA_ARG_{name}") or None

    def number(self, name: str) -> int | None:
        return whole_number(self.value(name))

    def is_on(self, name: str) -> bool:
        """For an option whose flag takes no value."""
        variable = self.env.get(f"LLAMA_ARG_{name}") or "0"
        return self.flags.has(*_SPELLINGS[name].split()) or variable.lower() not in _NO

    def default(self, name: str, *values: object) -> list[str]:
        """Stoker's own flag, unless the user has chosen."""
        return [] if self.has(name) else [_SPELLINGS[name].split()[0], *map(str, values)]

    def named_model(self) -> str | None:
        return next(filter(None, map(self.value, ("MODEL", "HF_REPO", "MODEL_URL", "DOCKER_REPO"))), None)

    def wants_cpu(self) -> bool:
        return self.value("DEVICE") == "none" or self.number("N_GPU_LAYERS") == 0

    def check_files(self) -> None:
        for name in _FILES:
            path = self.value(name)
            if path and not os.path.isfile(path):
                flag = next(flag for flag in _SPELLINGS[name].split() if flag.startswith("--"))
                raise ConfigError(f"There is no file {path!r} ({flag} in ENGINE_ARGS, or LLAMA_ARG_{name}).")
        for path in self.adapters():
            if not os.path.isfile(path):
                raise ConfigError(f"There is no file {path!r} (--lora in ENGINE_ARGS).")

    def adapters(self) -> list[str]:
        listed = ",".join(self.flags.values("--lora", "--lora-scaled")).split(",")
        return [re.sub(r":-?[\d.]+$", "", path) for path in listed if path]

    def lets_engine_place_layers(self) -> bool:
        return self.value("N_GPU_LAYERS") == "auto" or self.value("FIT") not in (None, *_NO)

    def slots(self) -> int | None:
        return _AUTO_SLOTS if self.value("N_PARALLEL") == "-1" else self.number("N_PARALLEL")

    def wants_pool(self) -> bool | None:
        """None if the user has not said whether the slots share their cache."""
        if self.value("N_PARALLEL") == "-1":  # llama-server then pools them, whatever else it is told
            return True
        flag = self.flags.last(*_SPELLINGS["KV_UNIFIED"].split())
        if flag:
            return "-no-" not in flag
        if "LLAMA_ARG_NO_KV_UNIFIED" in self.env:
            return False
        return self.is_on("KV_UNIFIED") if self.has("KV_UNIFIED") else None

    def rope_factor(self) -> float | None:
        """By how much the user stretches the model's positions."""
        with contextlib.suppress(ValueError, ZeroDivisionError):  # the engine reports a bad value
            factor = float(self.value("ROPE_SCALE") or 1 / float(self.value("ROPE_FREQ_SCALE") or 0))
            if math.isfinite(factor) and factor >= 1:
                return factor
        return None

    def overridden(self, key: str) -> int | None:
        """The whole number that --override-kv gives a key of the model's header."""
        for override in ",".join(self.flags.values("--override-kv")).split(","):
            if override.startswith(f"{key}=int:"):
                return whole_number(override.rpartition(":")[2])
        return None

    def keeps_cache_type(self) -> bool:
        """Whether Stoker may not change the cache to q8_0, which needs flash attention."""
        return self.has("CACHE_TYPE_K") or self.has("CACHE_TYPE_V") or self.value("FLASH_ATTN") in _NO

    def may_spill(self) -> bool:
        """Whether the engine has somewhere to put what the GPUs cannot hold."""
        has_other_memory = self.has("RPC") or "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in self.env
        return self.lets_engine_place_layers() or has_other_memory

    def task(self, info: ModelInfo) -> Task | None:
        """What the model will serve; None for a model that generates and is made to embed as well."""
        pooling = info.number("pooling_type")
        if pooling == _RANK_POOLING or self.is_on("RERANKING") or self.value("POOLING") == "rank":
            return Task.RERANK
        if pooling:
            return Task.EMBEDDING
        return None if self.is_on("EMBEDDINGS") else Task.GENERATION

    def embeds(self, info: ModelInfo) -> bool:
        """Whether each input is read in one batch, as an embedding model or a reranker needs."""
        return self.task(info) in (Task.EMBEDDING, Task.RERANK) or self.has("POOLING")

    def layout(self, info: ModelInfo, adapter_bytes: int, draft: ModelInfo | None) -> Layout:
        files = (self.value("MMPROJ"), *self.adapters())
        file_bytes = sum(os.path.getsize(path) for path in files if path and os.path.isfile(path))
        usual_batch = None if self.embeds(info) else Layout.batch
        cache_on_cpu = (
            self.flags.has("-nkvo", "--no-kv-offload") or self.env.get("LLAMA_ARG_KV_OFFLOAD") in _NO
        )
        shares = re.findall(r"\d+\.?\d*", self.value("TENSOR_SPLIT") or "")
        rollbacks = 0
        if "mtp" in (self.value("SPEC_TYPE") or ""):  # the model drafts with layers of its own
            rollbacks = self.number("SPEC_DRAFT_N_MAX") or _DRAFTED_TOKENS
        return Layout(
            key_type=self.value("CACHE_TYPE_K") or "f16",
            value_type=self.value("CACHE_TYPE_V") or "f16",
            batch=self.number("UBATCH") or usual_batch,
            flash_attention=self.value("FLASH_ATTN") not in _NO,
            full_windows=self.is_on("SWA_FULL"),
            gpu_layers=self.number("N_GPU_LAYERS"),
            on_cpu=self.tensors_on_cpu(),
            cache_on_gpu=not cache_on_cpu,
            shares=tuple(map(float, shares)),
            extra_bytes=adapter_bytes + file_bytes,
            draft=draft,
            rollbacks=rollbacks,
        )

    def use_load_mode(self) -> None:
        """Replace OLD_LOAD_FLAGS, which current builds refuse, by the --load-mode that means the same."""
        is_locked = self.flags.has("--mlock")
        if self.flags.has("-dio", "--direct-io"):
            mode = "dio"
        elif self.flags.has("--no-mmap"):
            mode = "mlock" if is_locked else "none"
        else:
            mode = "mmap+mlock" if is_locked else "mmap"
        self.flags.words = [word for word in self.flags.words if word not in OLD_LOAD_FLAGS]
        self.flags.words += self.flags.unless_given("--load-mode -lm", mode)

    def tensors_on_cpu(self) -> tuple[str, ...]:
        patterns = [_EXPERTS] if self.is_on("CPU_MOE") else []
        layers = min(self.number("N_CPU_MOE") or 0, 1000)
        if layers:
            numbers = "|".join(map(str, range(layers)))
            patterns.append(rf"blk\.({numbers}){_EXPERTS}")
        by_flags = ",".join(self.flags.values(*_SPELLINGS["OVERRIDE_TENSOR"].split()))
        overrides = by_flags or self.value("OVERRIDE_TENSOR") or ""
        for override in overrides.split(","):
            pattern, _, place = override.partition("=")
            if place.startswith("CPU"):
                try:
                    patterns.append(re.compile(pattern).pattern)
                except re.error as error:
                    raise ConfigError(f"--override-tensor {pattern!r} is not accepted: {error}.") from None
        return tuple(patterns)

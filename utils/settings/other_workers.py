"""The variables of runpod-workers/worker-vllm and Jacob-ML/inference-worker, read as Stoker's settings.

Those that stand for a flag of vLLM are left to its backend.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from utils.errors import ConfigError
from utils.settings.environ import Borrowed, clean

# Advice -> the variables that it is for. They are not read, whichever vLLM is installed.
_RETIRED = {
    "Stoker sends whatever has arrived with each post": (
        "DEFAULT_BATCH_SIZE MIN_BATCH_SIZE DEFAULT_MIN_BATCH_SIZE BATCH_SIZE_GROWTH_FACTOR "
        "DEFAULT_BATCH_SIZE_GROWTH_FACTOR"
    ),
    "Stoker chooses the engine's port; ENGINE_URL names a running server": "VLLM_PORT VLLM_BASE_URL",
    "use STOKER_CACHE": "BASE_PATH",
    "streams are always server-sent events": "RAW_OPENAI_OUTPUT",
    "requests are logged only with LOG_CONTENT": "DISABLE_LOG_REQUESTS DISABLE_LOGGING_REQUEST",
    "use HF_OVERRIDES": "ROPE_SCALING ROPE_THETA",
    "use RUNNER or CONVERT": "TASK",
    "use POOLER_CONFIG": "OVERRIDE_POOLER_CONFIG",
    "use LOGITS_PROCESSORS": "LOGITS_PROCESSOR_PATTERN",
    "use COMPILATION_CONFIG": "CUDA_GRAPH_SIZES MAX_SEQ_LEN_TO_CAPTURE MAX_CONTEXT_LEN_TO_CAPTURE",
    "use EPLB_CONFIG": "EPLB_LOG_BALANCEDNESS EPLB_STEP_INTERVAL EPLB_WINDOW_SIZE NUM_REDUNDANT_EXPERTS",
    "use STRUCTURED_OUTPUTS_CONFIG": (
        "GUIDED_DECODING_BACKEND GUIDED_DECODING_DISABLE_FALLBACK GUIDED_DECODING_DISABLE_ANY_WHITESPACE "
        "GUIDED_DECODING_DISABLE_ADDITIONAL_PROPERTIES"
    ),
    "use SPECULATIVE_CONFIG": (
        "NUM_LOOKAHEAD_SLOTS SPEC_DECODING_ACCEPTANCE_METHOD SPECULATIVE_DISABLE_BY_BATCH_SIZE "
        "TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_THRESHOLD TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_ALPHA"
    ),
    "vLLM no longer has such an option": (
        "DEVICE SWAP_SPACE SCHEDULER_DELAY_FACTOR WORKER_USE_RAY USE_V2_BLOCK_MANAGER "
        "TOKENIZER_POOL_SIZE TOKENIZER_POOL_TYPE TOKENIZER_POOL_EXTRA_CONFIG LORA_EXTRA_VOCAB_SIZE "
        "LONG_LORA_SCALING_FACTORS ENABLE_LORA_BIAS PREEMPTION_MODE PREEMPTION_CHECK_PERIOD "
        "PREEMPTION_CPU_CAPACITY MAX_NUM_PARTIAL_PREFILLS MAX_LONG_PARTIAL_PREFILLS "
        "DISABLE_FRONTEND_MULTIPROCESSING DISABLE_MM_PREPROCESSOR_CACHE CALCULATE_KV_SCALES "
        "ENABLE_MULTIMODAL_ENCODER_DATA_PARALLEL OVERRIDE_ATTENTION_DTYPE QUANTIZATION_PARAM_PATH"
    ),
}
RETIRED = {name: advice for advice, names in _RETIRED.items() for name in names.split()}
# Values that ask for what Stoker does anyway.
_HARMLESS = {"BASE_PATH": ("/runpod-volume",), "RAW_OPENAI_OUTPUT": ("1", "true", "yes", "on")}


def _cached_model(repository: str, env: Mapping[str, str]) -> str:
    file = clean(env.get("LLAMA_CACHED_GGUF_PATH"))
    return f"{repository}/{file.removeprefix('./').lstrip('/')}" if file else repository


def _llama_flags(line: str, _: Mapping[str, str]) -> list[str]:
    """Split as inference-worker splits it: at spaces, with quotes as plain characters."""
    return line.split()


def _lora_modules(text: str, _: Mapping[str, str]) -> list[str]:
    if not text.startswith(("[", "{")):
        return text.replace(",", " ").split()
    form = 'name=path, or JSON like [{"name": "a", "path": "b"}]'
    try:
        modules = json.loads(text if text.startswith("[") else f"[{text}]")
    except ValueError:
        raise ConfigError(f"LORA_MODULES is not accepted: it must be {form}.") from None
    for position, module in enumerate(modules, 1):
        if not (isinstance(module, dict) and module.get("name") and module.get("path")):
            raise ConfigError(
                f"LORA_MODULES is not accepted: item {position} lacks a name or a path. Use {form}."
            )
    return [f"{module['name']}={module['path']}" for module in modules]


_Reader = Callable[[str, Mapping[str, str]], Any]

# A variable -> Stoker's field, the engine that it applies to (None for any), and how its value is read.
_ALIASES: dict[str, tuple[str, str | None, _Reader | None]] = {
    "OPENAI_SERVED_MODEL_NAME_OVERRIDE": ("served_model_name", None, None),
    "HUGGING_FACE_HUB_TOKEN": ("hf_token", None, None),
    "LLAMA_CACHED_MODEL": ("model_name", "llama.cpp", _cached_model),
    "LLAMA_SERVER_CMD_ARGS": ("engine_args", "llama.cpp", _llama_flags),
    "MODEL": ("model_name", "vllm", None),
    "REVISION": ("model_revision", "vllm", None),
    "VLLM_EXTRA_ARGS": ("engine_args", "vllm", None),
    "VLLM_STARTUP_TIMEOUT": ("startup_timeout", "vllm", None),
    "LORA_MODULES": ("lora_adapters", "vllm", _lora_modules),
}
ALIASES = frozenset(_ALIASES)


def borrowed(env: Mapping[str, str], engine: str) -> Borrowed:
    """The settings that other workers' variables give, where Stoker's own variable is not set."""
    found: Borrowed = {}
    for name, (field, meant_for, read) in _ALIASES.items():
        value = clean(env.get(name))
        if value and meant_for in (None, engine) and not clean(env.get(field.upper())):
            found[field] = (name, read(value, env) if read else value)
    return found


def notices(env: Mapping[str, str], engine: str) -> Iterator[str]:
    """A line for the log about each variable that does not do here what it did there. `env` is clean."""
    for name, (field, meant_for, _) in _ALIASES.items():
        if name not in env:
            continue
        if meant_for not in (None, engine):
            if "_" in name:  # a bare MODEL or REVISION may be anyone's
                yield f"{name} is ignored: it is for {meant_for}, and ENGINE is {engine}."
        elif env.get(field.upper(), env[name]) != env[name]:
            yield f"{name} is ignored, because {field.upper()} is set."
    if engine != "vllm":
        return
    for advice, names in _RETIRED.items():
        found = [n for n in names.split() if n in env and env[n].lower() not in _HARMLESS.get(n, ())]
        if found:
            verb = "are" if len(found) > 1 else "is"
            yield f"{', '.join(found)} {verb} retired and ignored: {advice}."

"""Upper-case variables as vLLM's flags, the way worker-vllm reads them: DTYPE=half is --dtype half."""

import functools
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from engine.backends.vllm.flags import Table
from utils.errors import ConfigError
from utils.settings import ServerSettings, Settings, other_workers
from utils.settings.environ import boolean

# Never flags: Stoker's own names, the platforms', and those that would put the server out of Stoker's reach.
RESERVED = frozenset(
    {name.upper() for group in (Settings, ServerSettings) for name in group.model_fields}
    | {"CONFIG", "HELP", "MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "UDS", "HEADLESS", "GRPC", "GRPC_PORT"}
    | {"SSL_KEYFILE", "SSL_CERTFILE", "SSL_CA_CERTS", "SSL_CERT_REQS", "SSL_CIPHERS", "ENABLE_SSL_REFRESH"}
    | {*other_workers.ALIASES, *other_workers.RETIRED}
)
# Flags that every vLLM has, and that the plan depends on. They serve where vLLM cannot be asked for its own.
COMMON_FLAGS: Table = {
    "gpu-memory-utilization": "value",
    "dtype": "value",
    "quantization": "value",
    "kv-cache-dtype": "value",
    "cpu-offload-gb": "value",
    "load-format": "value",
    "max-num-seqs": "value",
    "tensor-parallel-size": "value",
    "pipeline-parallel-size": "value",
    "data-parallel-size": "value",
    "tool-call-parser": "value",
    "reasoning-parser": "value",
}
# vLLM knows these flags' choices in lower case only. A plugin's parser may have any name.
_CHOICES = {"dtype", "kv-cache-dtype", "quantization", "load-format", "tokenizer-mode", "runner", "convert"}
_PARSERS = {"tool-call-parser": "TOOL_PARSER_PLUGIN", "reasoning-parser": "REASONING_PARSER_PLUGIN"}
_ALIASES = {
    "TOKENIZER_NAME": "tokenizer",
    "CUSTOM_CHAT_TEMPLATE": "chat-template",
    "OPENAI_RESPONSE_ROLE": "response-role",
    "VLLM_ATTENTION_BACKEND": "attention-backend",
    "VLLM_CONFIG_FILE": "config",
}
# What RunPod's form fills in when the user has chosen nothing.
_UNSET = {
    "MAX_NUM_BATCHED_TOKENS": "0",
    "MAX_CPU_LORAS": "0",
    "MAX_PARALLEL_LOADING_WORKERS": "0",
    "NUM_GPU_BLOCKS_OVERRIDE": "0",
    "TENSOR_PARALLEL_SIZE": "1",
}
_SPECULATIVE: dict[str, tuple[str, Any]] = {
    "SPECULATIVE_METHOD": ("method", str.lower),
    "SPECULATIVE_MODEL": ("model", str),
    "SPECULATIVE_MODEL_REVISION": ("revision", str),
    "SPECULATIVE_QUANTIZATION": ("quantization", str),
    "SPECULATIVE_MAX_MODEL_LEN": ("max_model_len", int),
    "SPECULATIVE_DRAFT_TENSOR_PARALLEL_SIZE": ("draft_tensor_parallel_size", int),
    "SPECULATIVE_ENFORCE_EAGER": ("enforce_eager", boolean),
    "NUM_SPECULATIVE_TOKENS": ("num_speculative_tokens", int),
    "NGRAM_PROMPT_LOOKUP_MAX": ("prompt_lookup_max", int),
    "NGRAM_PROMPT_LOOKUP_MIN": ("prompt_lookup_min", int),
}


def as_flags(env: Mapping[str, str], table: Table) -> dict[str, list[str]]:
    """Each flag that a variable sets, and the words that say so. `env` is clean."""
    flags = {}
    for flag, kind in table.items():
        name = _name(flag)
        if name in env and name not in RESERVED and env[name] != _UNSET.get(name):
            is_choice = flag in _CHOICES or (flag in _PARSERS and _PARSERS[flag] not in env)
            text = env[name].lower() if is_choice else env[name]
            flags[flag] = _read(name, text, functools.partial(_words, flag, kind))
    flags |= {flag: _words(flag, "value", env[name]) for name, flag in _ALIASES.items() if name in env}
    config = None if "speculative-config" in flags else _speculative(env)
    if config:
        flags["speculative-config"] = ["--speculative-config", json.dumps(config)]
    if env.get("LOAD_FORMAT", "").lower() == "bitsandbytes":
        flags.setdefault("quantization", ["--quantization", "bitsandbytes"])
    return flags


def known_names() -> set[str]:
    """The variables that are known to be meant for vLLM without asking it."""
    return {*map(_name, COMMON_FLAGS), *_ALIASES, *_SPECULATIVE}


def _name(flag: str) -> str:
    return flag.upper().replace("-", "_")


def _read(name: str, text: str, convert: Any) -> Any:
    try:
        return convert(text)
    except ValueError as error:
        reason = "it must be a whole number" if convert is int else str(error)
        raise ConfigError(f"{name}={text[:80]!r} is not accepted: {reason}.") from None


def _words(flag: str, kind: str, text: str) -> list[str]:
    if kind in ("pair", "switch"):
        if boolean(text):
            return [f"--{flag}"]
        return [f"--no-{flag}"] if kind == "pair" else []
    if kind == "list" and not text.startswith("{"):
        items = json.loads(text) if text.startswith("[") else shlex.split(text)
        return [f"--{flag}", *map(str, items)]
    if flag == "limit-mm-per-prompt" and re.fullmatch(r"(\s*\w+\s*=\s*\d+\s*(,|$))+", text):
        text = json.dumps({media: int(count) for media, count in re.findall(r"(\w+)\s*=\s*(\d+)", text)})
    return [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]


def _speculative(env: Mapping[str, str]) -> dict[str, Any] | None:
    """--speculative-config, from its older variables. vLLM tells a draft model's method from its name."""
    switches = ("SPECULATIVE_METHOD", "SPECULATIVE_MODEL", "NGRAM_PROMPT_LOOKUP_MAX")
    if all(env.get(name, "0") == "0" for name in switches):
        return None
    read = {key: _read(name, env[name], kind) for name, (key, kind) in _SPECULATIVE.items() if name in env}
    config = {key: value for key, value in read.items() if value}
    return config if "model" in config else {"method": "ngram", **config}

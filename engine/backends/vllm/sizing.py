"""What can be known before vLLM starts: whether it loads the weights' format, and whether they fit."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from engine import fitting
from engine.backends.vllm import flags
from engine.backends.vllm.options import Options
from engine.fitting import Fit
from engine.launch import Planner
from engine.models.model_info import ModelInfo
from engine.models.needs import MARGIN, Need
from engine.runtime.machine import Gpu
from utils.errors import ConfigError, HostError

log = logging.getLogger("stoker.engine")

# From 0.34 on, vLLM measures its own needs before it fills the cache, and its default is the whole GPU.
# Stoker always passes a share, so that its sums hold on any version and wherever that measuring is off.
_SHARE = 0.92  # vLLM's default where it does not measure
_SHARE_IF_MEASURED = 0.95
_MEASURES_ITSELF = (0, 34)
_SHARE_FLAGS = ("gpu-memory-utilization", "device-memory-utilization")
_BUFFERS = 1 << 30  # on each GPU: activations and CUDA graphs, which vLLM measures only as it starts
_SIDE_CACHE = 1 << 30
# A format -> the first vLLM that needs a plugin for it.
_PLUGINS_ONLY = {"gguf": (0, 24), "bitsandbytes": (0, 28), "exl2": (0,), "exl3": (0,), "mlx": (0,)}
_NEWEST = (1 << 30,)  # stands for the image's vLLM, where none is installed


def version(program: Sequence[str], planner: Planner) -> tuple[int, ...]:
    said = planner.once("version", lambda: _ask(program, "version"))
    return tuple(map(int, re.findall(r"\d+", said)[:2])) if said else _NEWEST


def check_format(
    name: str, info: ModelInfo, options: Options, program: Sequence[str], planner: Planner
) -> None:
    """Refuse weights in a format that this vLLM needs a plugin for, and has none."""
    for form in _formats(info, options):
        if form not in _PLUGINS_ONLY or version(program, planner) < _PLUGINS_ONLY[form]:
            continue
        plugins = str(planner.once("plugins", lambda: _ask(program, "plugins"))).lower()
        if form not in plugins.replace("bnb", "bitsandbytes"):
            other = "Set ENGINE=llama.cpp" if form == "gguf" else "Name a 16-bit, FP8, AWQ or GPTQ repository"
            raise ConfigError(
                f"Cannot use {name!r} (MODEL_NAME): this vLLM has no plugin for {form} weights. "
                f"{other}, or install such a plugin in the image."
            )


def _formats(info: ModelInfo, options: Options) -> list[str]:
    """The formats that the files, their configuration and the user's options name."""
    config = info.keys.get("quantization_config") or info.keys.get("quantization")
    if not isinstance(config, dict):
        config = {}
    method = config.get("quant_method")
    if not method and "quantization" in info.keys and "bits" in config:
        method = "mlx"
    container = "gguf" if info.is_gguf and info.keys else None
    return [str(form).lower() for form in (container, method, options.value("quantization")) if form]


def fit(info: ModelInfo, options: Options, wanted: Fit, program: Sequence[str], planner: Planner) -> Fit:
    """Complete `wanted`, which has the slots, the context and the GPUs, with its `share` and its `need`.

    vLLM gives its cache whatever the weights leave, so only weights that leave nothing are refused.
    """
    gpus = wanted.gpus
    most_share = _most_share(options, program, planner)
    own_share = _own_share(options, gpus)
    takes_little = bool(planner.task) and not own_share
    if not info.tensors or _changes_weights(info, options):
        share = _as_share(_BUFFERS + _SIDE_CACHE, gpus[0]) if takes_little else _share(gpus, most_share)
        return wanted._replace(share=own_share or share)
    token_bytes = _token_bytes(info.keys, options)
    least_cache = max((wanted.context or 0) * token_bytes, 1)

    def need(info: ModelInfo, gpus: Sequence[Gpu]) -> Need:
        weights = _loaded_bytes(info, options)
        if takes_little:
            return Need(weights, _SIDE_CACHE, _BUFFERS, MARGIN)
        given = len(gpus) * min(_given_bytes(gpu, own_share, most_share) for gpu in gpus)  # in equal parts
        buffers = _BUFFERS * len(gpus)
        margin = MARGIN if planner.task else sum(gpu.free for gpu in gpus) - given
        return Need(weights, max(given - weights - buffers, least_cache), buffers, margin)

    def fits(info: ModelInfo, gpus: Sequence[Gpu]) -> bool:
        return sum(need(info, gpus)) <= sum(gpu.free for gpu in gpus)

    needed = need(info, gpus)
    share = _as_share(sum(needed) - MARGIN, gpus[0]) if takes_little else _share(gpus, most_share)
    result = wanted._replace(need=needed, share=own_share or share)
    if not fits(info, gpus):
        raise fitting.refusal(info, result, fits, ["MAX_MODEL_LEN"] if least_cache > 1 else [])
    if needed.cache < fitting.LEAST_CONTEXT * token_bytes and not (wanted.context or planner.task):
        tokens = needed.cache // token_bytes
        log.warning("The weights leave room for only about %d tokens. A larger GPU would give more.", tokens)
        return result._replace(short_context=True)
    return result


def share_flag(fit: Fit, options: Options) -> list[str]:
    if fit.share is None or any(options.has(flag) for flag in _SHARE_FLAGS):
        return []
    return [f"--{_SHARE_FLAGS[0]}", f"{fit.share:g}"]


def _most_share(options: Options, program: Sequence[str], planner: Planner) -> float:
    """Of a GPU, for all of the worker's engines together."""
    is_measured = version(program, planner) >= _MEASURES_ITSELF
    if is_measured and not options.is_off("enable-extensible-kv-cache"):
        return _SHARE_IF_MEASURED
    return _SHARE


def _own_share(options: Options, gpus: Sequence[Gpu]) -> float | None:
    """The share that the user has set. One that vLLM would refuse after the download is refused now."""
    text = next(filter(None, map(options.value, _SHARE_FLAGS)), None)
    if text is None:
        return None
    refusal = f"GPU_MEMORY_UTILIZATION={text!r} (or --gpu-memory-utilization) is not accepted"
    try:
        share = float(text)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise ConfigError(f"{refusal}: it must be a fraction up to 1, such as 0.9.")
    first = gpus[0]
    left = 1 - first.claimed / _capacity(first)
    if share > left:
        raise ConfigError(f"{refusal}: the worker's other models leave {left:.2f}. Lower it, or unset it.")
    return share


def _given_bytes(gpu: Gpu, own_share: float | None, most_share: float) -> int:
    """What vLLM may fill of one GPU."""
    if own_share:
        return min(int(own_share * gpu.total), gpu.free)
    return max(min(int(most_share * gpu.total) - gpu.claimed, gpu.free - MARGIN), 0)


def _share(gpus: Sequence[Gpu], most_share: float) -> float:
    """One figure serves all the GPUs. It is a share of the real card, whatever GPU_MEMORY_GB states."""
    shares = []
    for gpu in gpus:
        given = min(_given_bytes(gpu, None, most_share), most_share * _capacity(gpu) - gpu.claimed)
        shares.append(_as_share(given, gpu))
    return min(shares)


def _as_share(count: float, gpu: Gpu) -> float:
    return max(round(count / _capacity(gpu), 3), 0.001)


def _capacity(gpu: Gpu) -> int:
    return gpu.capacity or gpu.total


def _changes_weights(info: ModelInfo, options: Options) -> bool:
    """Whether vLLM quantises the weights as it loads, keeps some elsewhere, or is told its cache's size."""
    named = ["cpu-offload-gb", "offload-group-size", "kv-cache-memory-bytes"]
    if not info.keys.get("quantization_config"):
        named.append("quantization")
    return any(options.value(flag) not in (None, "0") for flag in named)


def _loaded_bytes(info: ModelInfo, options: Options) -> int:
    loaded = info.weights_bytes * (options.number("data-parallel-size") or 1)
    stored_as = (info.keys.get("torch_dtype"), info.keys.get("dtype"))
    is_halved = "float32" in stored_as and options.value("dtype") not in ("float", "float32")
    return loaded // 2 if is_halved else loaded


def _token_bytes(config: dict[str, Any], options: Options) -> int:
    """The cache's bytes for one token. 0 for unusual layers, which may take less and must not be refused."""
    kinds = config.get("layer_types") or ["full_attention"]
    slides = config.get("sliding_window") and config.get("use_sliding_window") is not False
    unusual = any(re.search("lora_rank|mamba|ssm|hybrid|linear|chunk|attn_", key) for key in config)
    is_quantised = options.value("kv-cache-dtype") not in (None, "auto")
    if slides or unusual or is_quantised or set(kinds) != {"full_attention"}:
        return 0
    try:
        head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return 4 * int(config["num_hidden_layers"]) * int(config["num_key_value_heads"]) * int(head)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return 0


def _ask(program: Sequence[str], what: str) -> Any:
    try:
        return flags.ask(flags.interpreter(program), what)
    except HostError:
        return None

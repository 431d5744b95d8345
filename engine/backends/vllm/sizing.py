"""What can be known before vLLM starts: whether it loads the weights' format, and whether they fit."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from engine import fitting
from engine.backends.vllm import flags
from engine.backends.vllm.options import Options
from engine.launch import Planner
from engine.models.needs import MARGIN, Need
from engine.models.survey import Survey
from engine.runtime.machine import Gpu
from utils.errors import ConfigError, HostError

_UTILISATION = 0.9  # the share of a GPU that vLLM takes, unless told
_BUFFERS = 1 << 30  # on each GPU: activations and CUDA graphs, which vLLM measures only as it starts
_SIDE_CACHE = 1 << 30
# A format -> the first vLLM that needs a plugin for it.
_PLUGINS_ONLY = {"gguf": (0, 24), "bitsandbytes": (0, 28), "exl2": (0,), "exl3": (0,), "mlx": (0,)}
_NEWEST = (1 << 30,)  # stands for the image's vLLM, where none is installed


def version(program: Sequence[str], planner: Planner) -> tuple[int, ...]:
    said = planner.once("version", lambda: _ask(program, "version"))
    return tuple(map(int, re.findall(r"\d+", said)[:2])) if said else _NEWEST


def check_format(
    name: str, survey: Survey, options: Options, program: Sequence[str], planner: Planner
) -> None:
    config = survey.keys.get("quantization_config") or survey.keys.get("quantization")
    config = config if isinstance(config, dict) else {}
    method = config.get("quant_method") or (
        "mlx" if "quantization" in survey.keys and "bits" in config else None
    )
    forms = ("gguf" if survey.is_gguf and survey.keys else None, method, options.value("quantization"))
    for form in filter(_PLUGINS_ONLY.__contains__, map(str, forms)):
        if version(program, planner) >= _PLUGINS_ONLY[form]:
            plugins = str(planner.once("plugins", lambda: _ask(program, "plugins"))).lower()
            if form not in plugins.replace("bnb", "bitsandbytes"):
                other = (
                    "Set ENGINE=llama.cpp" if form == "gguf" else "Name a 16-bit, FP8, AWQ or GPTQ repository"
                )
                raise ConfigError(
                    f"Cannot use {name!r} (MODEL_NAME): this vLLM has no plugin for {form} weights. "
                    f"{other}, or install such a plugin in the image."
                )


def fit(
    survey: Survey, options: Options, gpus: Sequence[Gpu], slots: int, context: int | None, *, beside: bool
) -> fitting.Fit:
    """vLLM gives its cache whatever the weights leave, so only weights that leave nothing are refused."""
    # These change the weights as they load, or keep some of them elsewhere.
    unknown = ["cpu-offload-gb", "offload-group-size", "kv-cache-memory-bytes"]
    unknown += [] if survey.keys.get("quantization_config") else ["quantization"]
    if not (gpus and survey.tensors) or any(options.value(flag) not in (None, "0") for flag in unknown):
        return fitting.Fit(slots, context, gpus=tuple(gpus))
    share = _UTILISATION
    with contextlib.suppress(ValueError):
        share = float(options.value("gpu-memory-utilization") or share)
    stored_as = (survey.keys.get("torch_dtype"), survey.keys.get("dtype"))
    halved = "float32" in stored_as and options.value("dtype") not in ("float", "float32")

    least_cache = max((context or 0) * _token_bytes(survey.keys, options), 1)

    def need(survey: Survey, gpus: Sequence[Gpu]) -> Need:
        weights = survey.weights_bytes // (2 if halved else 1) * (options.number("data-parallel-size") or 1)
        if beside:
            return Need(weights, _SIDE_CACHE, _BUFFERS, MARGIN)
        fixed = Need(weights, 0, _BUFFERS * len(gpus), round(sum(gpu.total * (1 - share) for gpu in gpus)))
        return fixed._replace(cache=max(sum(gpu.free for gpu in gpus) - sum(fixed), least_cache))

    def fits(survey: Survey, gpus: Sequence[Gpu]) -> bool:
        return sum(need(survey, gpus)) <= sum(gpu.free for gpu in gpus)

    result = fitting.Fit(slots, context, need=need(survey, gpus), gpus=tuple(gpus))
    if not fits(survey, gpus):
        raise fitting.refusal(survey, result, fits, ["MAX_MODEL_LEN"] if least_cache > 1 else [])
    return result


def _token_bytes(config: dict[str, Any], options: Options) -> int:
    """Of one token in a plain cache. 0 where the layers may take less, so that no refusal is wrong."""
    kinds = config.get("layer_types") or ["full_attention"]
    slides = config.get("sliding_window") and config.get("use_sliding_window") is not False
    unusual = any(re.search("lora_rank|mamba|ssm|hybrid|linear|chunk|attn_", key) for key in config)
    if (
        slides
        or unusual
        or set(kinds) != {"full_attention"}
        or options.value("kv-cache-dtype") not in (None, "auto")
    ):
        return 0
    try:
        head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return 4 * int(config["num_hidden_layers"]) * int(config["num_key_value_heads"]) * int(head)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return 0


def shared_utilisation(fit: fitting.Fit, *, beside: bool) -> float | None:
    """The share of a GPU for a vLLM that has it in common with others; None for one that does not."""
    if not fit.gpus:
        return None
    first = fit.gpus[0]
    if beside:
        return (sum(fit.need) - fit.need.margin if fit.need else _BUFFERS) / first.total
    return _UTILISATION - first.claimed / first.total if first.claimed else None


def _ask(program: Sequence[str], what: str) -> Any:
    try:
        return flags.ask(flags.interpreter(program), what)
    except HostError:
        return None

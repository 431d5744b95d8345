"""What a PEFT folder's adapter_config.json asks for."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

# These are applied, or say only how the adapter was trained or which tensors it has.
_HANDLED = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "megatron_core"),
    *("qalora_group_size", "eva_config", "loftq_config", "corda_config"),
}
_FEATURES = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "modules_to_save": "whole saved modules",
    "trainable_token_indices": "trainable tokens",
    "bias": "trained biases",
    "lora_bias": "trained biases",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on bare parameters",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
_PEFTS_DEFAULT = 8  # of both r and lora_alpha

MERGE = "Merge it into its base with peft's merge_and_unload(), and serve that model."


class Unusable(Exception):
    """Why an adapter is refused. It follows "Cannot use NAME: "."""


class LoraConfig:
    """Building one raises Unusable for anything but plain LoRA."""

    def __init__(self, values: Mapping[str, Any], *, gguf: bool) -> None:
        self._values = values
        kind = values.get("peft_type") or "LORA"
        if kind != "LORA":
            raise Unusable(f"its peft_type is {_shown(kind)}, and only LORA is supported. {MERGE}")
        init = values.get("init_lora_weights")
        if init not in _INITS_THAT_KEEP_THE_BASE:
            raise Unusable(
                f"its init_lora_weights is {_shown(init)}, which may have changed the base's own weights. "
                f"Save it as plain LoRA, with path_initial_model_for_weight_conversion. Or: {MERGE}"
            )
        for key, value in values.items():
            if value and value != "none" and key not in _HANDLED and (gguf or not _vllm_applies(key, value)):
                feature = _FEATURES.get(key, "an option that Stoker does not know")
                raise Unusable(
                    f"it uses {feature} ({key} = {_shown(value)}), which is not supported. {MERGE}"
                )

    def rank(self, module: str) -> float:
        """`module` is a name such as model.layers.0.mlp.up_proj."""
        rank = self._number("r", "rank_pattern", module)
        if rank <= 0:
            raise Unusable(f"its adapter_config.json gives a rank of {rank}.")
        return rank

    def scale(self, module: str) -> float:
        """What peft multiplies B times A by."""
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._values.get("use_rslora") else rank
        return self._number("lora_alpha", "alpha_pattern", module) / divisor

    @property
    def covers_every_layer(self) -> bool:
        """False if it may have been trained on some layers only."""
        values = self._values
        names_layers = re.search(r"\d", str(values.get("target_modules")))
        is_limited = values.get("layers_to_transform") not in (None, []) or values.get("exclude_modules")
        return not (names_layers or is_limited)

    @property
    def base_class(self) -> str:
        """Such as LlamaForCausalLM. peft records it only for an adapter that has no task_type."""
        mapping = self._values.get("auto_mapping")
        return str(mapping.get("base_model_class") or "") if isinstance(mapping, dict) else ""

    def _number(self, key: str, patterns_key: str, module: str) -> float:
        """As in peft, the first pattern that matches the end of the module's name wins."""
        value = self._values.get(key, _PEFTS_DEFAULT)
        patterns = self._values.get(patterns_key) or {}
        try:
            matching = (one for end, one in patterns.items() if re.match(rf"(.*\.)?({end})$", module))
            value = next(matching, value)
        except (re.error, AttributeError):
            raise Unusable(f"its {patterns_key} is not a table of regular expressions.") from None
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise Unusable(f"its adapter_config.json gives {_shown(value)} for {key}, which is not a number.")
        return value


def _vllm_applies(key: str, value: Any) -> bool:
    """It adapts the experts of a mixture, and swaps a classifier's head."""
    if key == "modules_to_save":
        return isinstance(value, list) and all(name in ("classifier", "score") for name in value)
    return key == "target_parameters"


def _shown(value: Any) -> str:
    return json.dumps(value)[:80]

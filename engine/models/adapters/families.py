"""The model families whose adapters are converted, and the names and shapes of their matrices."""

from collections.abc import Mapping
from typing import Any

# Transformers' model_type -> the GGUF architecture. `make test-peft` compares each with peft.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
}
NAMES = "Llama, Mistral, Qwen 2 and 3, Gemma 1 to 3 and Phi-3"

_SEPARATE = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_FUSED = {
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
PROJECTIONS = {*_SEPARATE, *_FUSED}


def tensor_name(architecture: str, layer: int, projection: str) -> str | None:
    """A matrix's name in a GGUF. None if this architecture has no such projection."""
    name = (_FUSED if architecture == "phi3" else _SEPARATE).get(projection)
    return f"blk.{layer}.{name}.weight" if name else None


def shapes_from_config(config: Mapping[str, Any]) -> dict[str, list[int]]:
    """Each projection's outputs and inputs, by its GGUF name. Empty if config.json does not settle them."""
    architecture = ARCHITECTURES.get(str(config.get("model_type")), "")
    text = config.get("text_config") or config
    try:
        width = int(text["hidden_size"])
        inner = int(text["intermediate_size"])
        layers = int(text["num_hidden_layers"])
        heads = int(text["num_attention_heads"])
        # Gemma's and Qwen 3's defaults for these do not follow from the other sizes.
        has_own_defaults = architecture.startswith(("gemma", "qwen3"))
        head = int(text["head_dim"] if has_own_defaults else text.get("head_dim") or width // heads)
        keys = head * int(text["num_key_value_heads"])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return {}
    queries = head * heads
    by_projection = {
        "self_attn.q_proj": [queries, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.qkv_proj": [queries + 2 * keys, width],
        "self_attn.o_proj": [width, queries],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.gate_up_proj": [2 * inner, width],
        "mlp.down_proj": [width, inner],
    }
    shapes = {}
    for layer in range(layers if architecture else 0):
        for projection, shape in by_projection.items():
            name = tensor_name(architecture, layer, projection)
            if name:
                shapes[name] = shape
    return shapes

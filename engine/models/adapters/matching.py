"""Matches an adapter's tensors to its base model's, and refuses one that was made for another model."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from engine.models.adapters import families, lineage
from engine.models.adapters.config import MERGE, LoraConfig, Unusable
from engine.models.model_info import ModelInfo
from engine.models.names import public_name

_PREFIX = "base_model.model."
_LORA_TENSOR = re.compile(r"(.+)\.lora_[AB]\.weight")
# A multimodal wrapper holds the language model under one of two names, by the version of Transformers.
_LAYER = re.compile(r"(?:model|language_model\.model|model\.language_model)\.layers\.(\d+)\.(\w+\.\w+)")
_VISION = re.compile(r"(?:model\.)?(?:vision_tower|multi_modal_projector)\.")


@dataclass(frozen=True)
class Base:
    name: str
    info: ModelInfo
    is_vouched_for: bool = False  # the user has named it for this adapter, so their names need not agree

    @property
    def architecture(self) -> str:
        """As a GGUF names it. Empty if that is not known."""
        if self.info.is_gguf:
            return str(self.info.keys.get("general.architecture", ""))
        return families.ARCHITECTURES.get(str(self.info.keys.get("model_type")), "")

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        return self.info.shapes if self.info.is_gguf else families.shapes_from_config(self.info.keys)

    @property
    def layers(self) -> int:
        return len({name.split(".")[1] for name in self.shapes if name.startswith("blk.")})

    def mismatch(self, difference: str) -> Unusable:
        return Unusable(f"it was made for another base model than {public_name(self.name)}: {difference}.")


class Pair(NamedTuple):
    """One module's A and B, and how to write them. It travels to the converter as JSON."""

    module: str  # its tensors' names without `.lora_A.weight` and `.lora_B.weight`
    target: str  # the base's tensor in a GGUF; empty for a vision layer, which must be untrained
    scale: float
    rotary_heads: int = 0  # B's rows are reordered within each of so many heads, as the base's were


def check_gguf(adapter: ModelInfo, base: Base) -> None:
    architecture = adapter.keys.get("general.architecture")
    if base.architecture and architecture != base.architecture:
        raise base.mismatch(f"its architecture is {architecture}, and the base's {base.architecture}")
    for name, a in adapter.shapes.items():
        # An embedding's pair is stored another way, and is left to the engine.
        if base.shapes and name.startswith("blk.") and name.endswith(".lora_a"):
            target = name.removesuffix(".lora_a")
            b = adapter.shapes.get(f"{target}.lora_b", [])
            _check_shape(target, [*b[:-1], *a[-1:]], base.shapes.get(target), base)


def check_peft(adapter: ModelInfo, base: Base, *, gguf: bool) -> list[Pair]:
    """The pairs to convert. Without `gguf` the engine reads the folder, and judges modules unknown here."""
    config = LoraConfig(adapter.adapter or {}, gguf=gguf)
    _check_lineage(lineage.recorded_base(adapter.adapter or {}), config, base)
    if gguf:
        _check_convertible(base)
    pairs = []
    layers = set()
    for module, (a, b) in _matrices(adapter, gguf=gguf).items():
        name = module.removeprefix(_PREFIX)
        place = _LAYER.fullmatch(name)
        if not (place and place[2] in families.PROJECTIONS):
            if gguf and not _VISION.match(name):
                raise Unusable(f"it adapts {name}, which Stoker does not convert. {MERGE}")
            pairs.append(Pair(module, "", 0))
            continue
        if not (len(a) == len(b) == 2 and a[0] == b[1] == config.rank(name)):
            raise Unusable(f"the tensors of {name} do not have the rank that adapter_config.json gives.")
        layers.add(int(place[1]))
        target = families.tensor_name(base.architecture, int(place[1]), place[2]) or ""
        if base.shapes:
            _check_shape(name, [b[0], a[1]], base.shapes.get(target), base)
        pairs.append(Pair(module, target, config.scale(name), _rotary_heads(target, base)))
    if gguf and not layers:
        raise Unusable("it holds no LoRA tensors for a language model's layers.")
    if layers and base.shapes and config.covers_every_layer and max(layers) + 1 != base.layers:
        raise base.mismatch(f"it has {max(layers) + 1} layers, and the base {base.layers}")
    return pairs


def _check_lineage(recorded: str, config: LoraConfig, base: Base) -> None:
    model_type = re.sub(r"(For[A-Z]\w+|Model)$", "", config.base_class).lower()
    architecture = families.ARCHITECTURES.get(model_type)
    if architecture and base.architecture and architecture != base.architecture:
        raise base.mismatch(f"it was trained on a {config.base_class}, and the base is a {base.architecture}")
    if not base.is_vouched_for and lineage.are_different_models(recorded, base.name):
        raise base.mismatch(
            f"it was trained on {recorded}. Serve it on that model. To use it on this one all the same, "
            "change base_model_name_or_path in its adapter_config.json"
        )


def _check_convertible(base: Base) -> None:
    if not base.shapes:
        raise Unusable(f"converting it needs the header of {base.name}. {base.info.unread}".strip())
    if base.architecture not in families.ARCHITECTURES.values():
        raise Unusable(
            f"its base's architecture is {base.architecture}, and Stoker converts adapters for "
            f"{families.NAMES}. If {public_name(base.name)} is the right base, name a file from "
            "llama.cpp's convert_lora_to_gguf.py, or set ENGINE=vllm."
        )


def _matrices(adapter: ModelInfo, *, gguf: bool) -> dict[str, tuple[list[int], list[int]]]:
    """The shapes of A and B, by module."""
    found = {}
    for name in adapter.shapes:
        tensor = _LORA_TENSOR.fullmatch(name)
        if not tensor:
            if gguf:
                raise Unusable(f"it holds the tensor {name}, which Stoker does not convert. {MERGE}")
            continue
        a = adapter.shapes.get(f"{tensor[1]}.lora_A.weight")
        b = adapter.shapes.get(f"{tensor[1]}.lora_B.weight")
        if a is None or b is None:
            raise Unusable(f"it holds {name} without the other half of that pair.")
        found[tensor[1]] = (a, b)
    return found


def _check_shape(name: str, shape: list[int], in_base: list[int] | None, base: Base) -> None:
    if in_base is None:
        raise base.mismatch(f"it adapts {name}, which that model of {base.layers} layers lacks")
    if shape != in_base:
        own, wanted = (" x ".join(map(str, sizes)) for sizes in (shape, in_base))
        raise base.mismatch(f"its {name} is {own}, and the base's {wanted}")


def _rotary_heads(target: str, base: Base) -> int:
    """Of these families, only Llama's and Mistral's GGUFs have their queries and keys reordered."""
    if base.architecture != "llama" or not base.info.is_gguf:
        return 0
    heads = base.info.number("attention.head_count")
    counts = {"attn_q": heads, "attn_k": base.info.number("attention.head_count_kv") or heads}
    count = counts.get(target.split(".")[-2], 0)
    if count is None:
        raise Unusable(f"the header of {base.name} does not give one number of attention heads.")
    return count

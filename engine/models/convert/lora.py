"""Writes a PEFT adapter as a GGUF one. adapters/matching.py has decided what becomes of each tensor."""

from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

from engine.models.adapters.config import MERGE, Unusable
from engine.models.adapters.matching import Pair
from engine.models.convert.llama import interleave
from engine.models.convert.source import Array, Checkpoint, Tensor, Untested
from engine.models.plan import ADAPTER_WEIGHTS
from engine.models.task import require_space


def write(folder: Path, architecture: str, pairs: Sequence[Pair], path: Path) -> None:
    """Raises Unusable, or ValueError for a damaged file."""
    stored = {tensor.name: tensor for tensor in Checkpoint(folder, [ADAPTER_WEIGHTS]).tensors()}
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # A file has one alpha, and modules may each have their own. So B is scaled here, and with an alpha of 0
    # llama.cpp scales nothing.
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)

    written = []
    for pair in pairs:
        a = stored[f"{pair.module}.lora_A.weight"]
        b = stored[f"{pair.module}.lora_B.weight"]
        if pair.target:
            written.append((pair, a, b))
            for ending, tensor in (("lora_a", a), ("lora_b", b)):
                writer.add_tensor_info(
                    f"{pair.target}.{ending}", tensor.shape, tensor.DTYPE, 4 * tensor.count
                )
        elif _values(b).any():  # training on text alone leaves a vision layer's B at zero
            raise Unusable(f"it has trained {pair.module}, and llama.cpp adapts no vision layers. {MERGE}")
    path.parent.mkdir(parents=True, exist_ok=True)
    require_space(path.parent, sum(4 * (a.count + b.count) for _, a, b in written), "convert an adapter")
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for pair, a, b in written:
            scaled = _values(b) * np.float32(pair.scale)
            writer.write_tensor_data(_values(a))
            writer.write_tensor_data(interleave(scaled, pair.rotary_heads) if pair.rotary_heads else scaled)
    finally:
        writer.close()


def _values(tensor: Tensor) -> Array:
    try:
        values = tensor.load()
    except Untested:
        raise Unusable(f"its tensors are {tensor.stored_as}. Save them as BF16, F16 or F32.") from None
    if not np.isfinite(values).all():
        raise Unusable(f"{tensor.name} holds NaN or infinity, as after a training run that diverged.")
    return values

"""Converts a few kinds of safetensors model to GGUF. Runs in the child.

A wrong conversion still loads and answers, only a little worse, so nobody would notice. A model is therefore
converted only if it is of a kind whose result was compared with llama.cpp's own converter.
"""

import struct
import time
from pathlib import Path
from typing import Any

import gguf

from engine.models import header, store
from engine.models.adapters.families import shapes_from_config
from engine.models.convert.bert import BertEmbedder, BertReranker
from engine.models.convert.llama import Llama
from engine.models.convert.source import Checkpoint, Recipe, Tensor, Untested
from engine.models.model_info import ModelInfo
from engine.models.names import NotConverted, Reference
from engine.models.plan import ADAPTER_CONFIG, weights_in
from engine.models.store import atomic
from engine.models.task import Meter, locked, require_space
from engine.models.task_runner import log
from utils.errors import ConfigError

_RECIPES: dict[str, type[Recipe]] = {
    "LlamaForCausalLM": Llama,
    "BertModel": BertEmbedder,
    "BertForSequenceClassification": BertReranker,
}
_FILE_TYPES = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "F32": gguf.LlamaFileType.ALL_F32,
}
# What a model's own files raise when they are not as their format says.
_MALFORMED = (Untested, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, struct.error)


def examine(ref: Reference, folder: Path, weights: list[str]) -> Recipe:
    """The recipe for a model, or a refusal. The weights are only named, and need not be there yet."""
    source = Checkpoint(folder, weights)
    try:
        if (folder / ADAPTER_CONFIG).exists():
            raise ref.refuse("it holds both a model and a PEFT adapter. Give each a folder of its own.")
        architecture = ", ".join(source.config.get("architectures") or ["unnamed"])
        if architecture not in _RECIPES:
            raise Untested(f"the architecture {architecture}")
        if source.config.get("quantization_config"):
            raise Untested("weights that are already quantised")
        if not all(name.endswith(".safetensors") for name in weights):
            raise Untested("weights that are not safetensors")
        return _RECIPES[architecture](source)
    except _MALFORMED as error:
        raise _refusal(ref, error) from None


def predict(ref: Reference, folder: Path, weights: dict[str, int]) -> ModelInfo:
    """Describe the GGUF that a conversion would write. `weights` holds the size of each file."""
    recipe = examine(ref, folder, list(weights))
    writer = gguf.GGUFWriter(None, recipe.architecture)
    try:
        recipe.describe(writer)
    except _MALFORMED as error:
        raise _refusal(ref, error) from None
    keys = {name: entry.value for name, entry in writer.kv_data[0].items()}
    keys = {name: len(value) if isinstance(value, list) else value for name, value in keys.items()}
    stored_bytes = 4 if "float32" in (recipe.config.get("torch_dtype"), recipe.config.get("dtype")) else 2
    kind = gguf.GGMLQuantizationType[ref.quant.upper() or recipe.default_type]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    layers = max(int(keys.get(f"{recipe.architecture}.block_count", 1)), 1)
    layer_bytes = sum(weights.values()) // stored_bytes * block_bytes // block // layers
    tensors = {f"blk.{index}.all": layer_bytes for index in range(layers)}
    shapes = shapes_from_config(recipe.config)
    return ModelInfo(keys, tensors, source_bytes=sum(weights.values()), shapes=shapes)


def convert(reference: dict[str, Any], folder: str, target: str) -> None:
    ref = Reference(**reference)
    result = Path(target)
    recipe = examine(ref, Path(folder), weights_in(store.files_in(Path(folder), depth=1)))
    kind = ref.quant.upper() or recipe.default_type
    with locked(result.with_suffix(".lock"), f"convert {ref.name}"):
        if header.is_whole(result):
            return
        log.info("Converting %s to GGUF (%s), once", ref.name, kind)
        started = time.monotonic()
        try:
            with atomic(result) as draft:
                _write(recipe, draft, kind, result.stem)
        except _MALFORMED as error:
            raise _refusal(ref, error) from None
        log.info("Converted in %.1f s", time.monotonic() - started)


def _write(recipe: Recipe, path: Path, kind: str, name: str) -> None:
    writer = gguf.GGUFWriter(path, recipe.architecture)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(name)
    recipe.describe(writer)
    writer.add_file_type(_FILE_TYPES[kind])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    tensors = [(tensor, _storage(tensor, kind)) for tensor in recipe.tensors()]
    total = 0
    for tensor, storage in tensors:
        block, block_bytes = gguf.GGML_QUANT_SIZES[storage]
        count = tensor.count // block * block_bytes
        writer.add_tensor_info(tensor.name, tensor.shape, tensor.DTYPE, count, storage)
        total += count
    require_space(path.parent, total, f"convert {name}")
    meter = Meter("Converting to GGUF", total)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, storage in tensors:  # one at a time, so memory holds one tensor and not the model
            data = gguf.quantize(tensor.load(), storage)
            writer.write_tensor_data(data)
            meter.add(data.nbytes)
    finally:
        writer.close()


def _storage(tensor: Tensor, kind: str) -> gguf.GGMLQuantizationType:
    if len(tensor.shape) == 1 or tensor.name in ("position_embd.weight", "token_types.weight"):
        kind = "F32"
    elif kind == "Q8_0" and tensor.shape[-1] % 32:
        kind = "F16"
    return gguf.GGMLQuantizationType[kind]


def _refusal(ref: Reference, error: Exception) -> ConfigError:
    if not isinstance(error, Untested):
        return ref.refuse(f"its files are damaged or incomplete ({type(error).__name__}: {error}).")
    return ref.refuse(
        f"it has no GGUF file, and Stoker's converter is not tested on {error}. "
        "Name a GGUF repository of this model (their names usually end in -GGUF), or set ENGINE=vllm.",
        NotConverted,
    )

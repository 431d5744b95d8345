"""Writes the copy that engine/models/doubled.py describes. Runs in the child."""

import contextlib
import os
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from engine.models import doubled, header
from engine.models.store import atomic
from engine.models.task import require_space
from engine.models.wordpiece import WORD_START
from utils.errors import ConfigError

_TOKENS = gguf.Keys.Tokenizer.LIST
_EMBEDDINGS = "token_embd.weight"
_CLASSIFIER = ("cls.output.weight", "cls.output.bias")


def write(source: str, target: str) -> None:
    path = Path(target)
    require_space(path.parent, 2 * os.path.getsize(source), f"prepare {path.name}")
    try:
        with atomic(path, locked=False) as draft:
            _write(Path(source), draft)
    except (ValueError, LookupError) as error:
        raise ConfigError(f"Cannot use {source!r}: the file is damaged ({error}).") from None


def _write(source: Path, target: Path) -> None:
    reader = gguf.GGUFReader(source)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    architecture = reader.fields[gguf.Keys.General.ARCHITECTURE].contents()
    keys = _doubled_vocabulary(dict(header.entries(source)))
    changed = {_EMBEDDINGS: _doubled_embeddings(tensors)}
    if _CLASSIFIER[0] in tensors:
        # The embeddings route is the only one that takes token ids, and it reads a whole vector's width.
        width = changed[_EMBEDDINGS].shape[1]
        changed |= {name: _padded(tensors[name], width) for name in _CLASSIFIER if name in tensors}
        keys[f"{architecture}.classifier.output_labels"] = [str(index) for index in range(width)]

    writer = gguf.GGUFWriter(target, architecture)
    writer.add_bool(doubled.MARK, True)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in (gguf.Keys.General.ARCHITECTURE, *keys):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if name in changed:
            writer.add_tensor(name, changed[name])
        else:
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _doubled_vocabulary(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys that change."""
    size = len(keys[_TOKENS])
    added = {
        _TOKENS: [WORD_START + doubled.spelling(token) for token in range(size)],
        gguf.Keys.Tokenizer.TOKEN_TYPE: [int(gguf.TokenType.NORMAL)] * size,
        gguf.Keys.Tokenizer.SCORES: [0.0] * size,
    }
    return {name: keys[name] + more for name, more in added.items() if name in keys}


def _doubled_embeddings(tensors: dict[str, gguf.ReaderTensor]) -> NDArray[Any]:
    stored = tensors[_EMBEDDINGS]
    first = _numbers(stored)
    second = first
    if _CLASSIFIER[0] in tensors:  # the engine adds segment 0 to every token
        segments = _numbers(tensors["token_types.weight"]).reshape(-1, first.shape[1])[:2]
        second = first + (segments[-1] - segments[0])
    is_exact = stored.tensor_type == gguf.GGMLQuantizationType.F32
    return np.concatenate([first, second], dtype=np.float32 if is_exact else np.float16)


def _padded(tensor: gguf.ReaderTensor, width: int) -> NDArray[Any]:
    """A classifier with one output becomes one with `width` outputs, of which the others are 0."""
    is_bias = tensor.name.endswith(".bias")
    padded = np.zeros(width if is_bias else (width, width), np.float32)
    padded[:1] = _numbers(tensor)
    return padded


def _numbers(tensor: gguf.ReaderTensor) -> NDArray[Any]:
    return gguf.dequantize(tensor.data, tensor.tensor_type)

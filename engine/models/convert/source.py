"""Reads a model's folder: its JSON files, its added tokens and its safetensors."""

import json
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import gguf
import numpy as np
from numpy.typing import NDArray

from engine.models import safetensors
from utils import text

Array = NDArray[np.float32]

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Untested(Exception):
    """Completes "the converter is not tested on ..."."""


@dataclass(frozen=True)
class Tensor:
    DTYPE: ClassVar = np.dtype(np.float32)

    name: str
    shape: tuple[int, ...]
    file: Path
    offset: int
    stored_as: str
    change: Callable[[Array], Array] | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def load(self) -> Array:
        if self.stored_as not in _DTYPES:
            raise Untested(f"tensors of type {self.stored_as}")
        data = np.fromfile(self.file, _DTYPES[self.stored_as], self.count, offset=self.offset)
        if data.size != self.count:
            raise ValueError(f"{self.file.name} is cut short")
        if self.stored_as == "BF16":  # the upper half of a float32
            data = (data.astype(np.uint32) << 16).view(np.float32)
        array: Array = data.astype(np.float32, copy=False).reshape(self.shape)
        return self.change(array) if self.change else array


class Checkpoint:
    def __init__(self, folder: Path, weights: list[str]) -> None:
        self.folder = folder
        self._weights = weights

    def json(self, name: str, default: Any = None) -> Any:
        """A file's content. Without a default, the file must exist."""
        path = self.folder / name
        if not path.is_file():
            if default is None:
                raise Untested(f"a model without {name}")
            return default
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{name} is not JSON: {error}") from None

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(self.json("config.json"))

    @cached_property
    def tokenizer(self) -> dict[str, Any]:
        return dict(self.json("tokenizer.json"))

    def vocabulary(self) -> tuple[list[str], list[gguf.TokenType]]:
        """Every token by id, and its type. Ids that the tokenizer leaves out get a filler."""
        size = self.config["vocab_size"]
        tokens = [f"[PAD{index}]" for index in range(size)]
        types = [gguf.TokenType.UNUSED] * size
        for token, index in self.tokenizer["model"]["vocab"].items():
            tokens[index] = token
            types[index] = gguf.TokenType.NORMAL
        for added in self.tokenizer.get("added_tokens", []):
            if not added["special"]:
                raise Untested(f"an added token that is not special, such as {added['content']!r}")
            tokens[added["id"]] = added["content"]
            types[added["id"]] = gguf.TokenType.CONTROL
        return tokens, types

    def special_tokens(self, *, merges: bool) -> gguf.SpecialVocab:
        """The special tokens and chat template. `gguf` reads only plain UTF-8, so it is given copies."""
        patterns = ("config.json", "tokenizer*.json", "chat_template.*", "additional_chat_templates/*.jinja")
        with tempfile.TemporaryDirectory() as clean:
            for path in (path for pattern in patterns for path in self.folder.glob(pattern)):
                copy = clean / path.relative_to(self.folder)
                copy.parent.mkdir(exist_ok=True)
                copy.write_bytes(text.decode_unicode(path.read_bytes(), path.name).encode())
            return gguf.SpecialVocab(clean, load_merges=merges, n_vocab=self.config["vocab_size"])

    def tensors(self) -> list[Tensor]:
        found = []
        for path in (self.folder / name for name in self._weights):
            for name, entry in safetensors.read(path).items():
                found.append(Tensor(name, entry.shape, path, entry.offset, entry.dtype))
        return found


class Recipe(ABC):
    """How one architecture is converted. Building it raises Untested for a model outside its range."""

    architecture: ClassVar[str]
    default_type: ClassVar[str]

    def __init__(self, source: Checkpoint) -> None:
        self.source = source
        self.config = source.config

    @abstractmethod
    def describe(self, writer: gguf.GGUFWriter) -> None:
        """Add the hyperparameters and the tokenizer."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """The tensors, under their GGUF names."""

    def describe_shape(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.config["num_hidden_layers"])
        writer.add_context_length(self.config["max_position_embeddings"])
        writer.add_embedding_length(self.config["hidden_size"])
        writer.add_feed_forward_length(self.config["intermediate_size"])
        writer.add_head_count(self.config["num_attention_heads"])

    def renamed(self, tensors: list[Tensor], architecture: gguf.MODEL_ARCH) -> list[Tensor]:
        names = gguf.get_tensor_name_map(architecture, self.config["num_hidden_layers"])
        result = []
        for tensor in tensors:
            name = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise Untested(f"a model with the tensor {tensor.name}")
            result.append(replace(tensor, name=name))
        return result


def require(values: Mapping[str, Any] | None, where: str, **tested: tuple[Any, ...]) -> None:
    """Refuse unless each key has one of its tested values. An absent key counts as None."""
    for key, allowed in tested.items():
        value = (values or {}).get(key)
        if value not in allowed:
            raise Untested(f"{where} with {key} = {json.dumps(value)[:80]}")

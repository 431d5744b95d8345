"""A model's header and the size of its tensors, read without loading or downloading its weights."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.models import header, quants, safetensors, store
from engine.models.plan import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_ADAPTER, is_peft_only, weights_in


@dataclass
class ModelInfo:
    """It travels from the child process as JSON."""

    keys: dict[str, Any] = field(default_factory=dict)  # a GGUF's header, or a folder's config.json
    tensors: dict[str, int] = field(default_factory=dict)  # bytes, by tensor; for a folder, by file
    projector_bytes: int = 0
    is_gguf: bool = True
    others: dict[str, int] = field(default_factory=dict)  # bytes of each quantisation on offer, as ":Q8_0"
    unread: str = ""  # why the header could not be read; empty if it was
    source_bytes: int = 0  # of the weights that a conversion would start from
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of a GGUF's tensors, or an adapter's
    adapter: dict[str, Any] | None = None  # a PEFT folder's adapter_config.json

    @property
    def is_adapter(self) -> bool:
        return self.adapter is not None or self.keys.get("general.type") == "adapter"

    def number(self, name: str) -> int | None:
        """One of the GGUF architecture's keys, such as `context_length`."""
        value = self.keys.get(f"{self.keys.get('general.architecture')}.{name}")
        return value if isinstance(value, int) and value > 0 else None

    @property
    def weights_bytes(self) -> int:
        return sum(self.tensors.values())


def of_headers(headers: Iterable[header.Header], projector_bytes: int = 0) -> ModelInfo:
    """`headers` are those of a model's shards, in order."""
    info = ModelInfo(projector_bytes=projector_bytes)
    for shard in headers:
        info.keys = info.keys or shard.keys
        info.tensors |= shard.tensors
        info.shapes |= shard.shapes
    return info


def of_peft(config: bytes, files: dict[str, int], entries: Mapping[str, safetensors.Entry]) -> ModelInfo:
    """Raises ValueError."""
    try:
        values = json.loads(config)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise ValueError(f"{ADAPTER_CONFIG} is not a JSON object")
    shapes = {name: list(entry.shape) for name, entry in entries.items()}
    return ModelInfo({}, files, is_gguf=False, shapes=shapes, adapter=values)


def of_broken_peft(error: Exception) -> ModelInfo:
    return ModelInfo(is_gguf=False, adapter={}, unread=f"Its files are damaged or incomplete ({error}).")


def of_adapter(path: Path) -> ModelInfo:
    """`path` is a GGUF file, or a PEFT folder, which may hold a model too."""
    if not path.is_dir():
        return of_disk(path)
    is_pickled = not (path / ADAPTER_WEIGHTS).exists()
    weights = path / (PICKLED_ADAPTER if is_pickled else ADAPTER_WEIGHTS)
    try:
        entries = {} if is_pickled else safetensors.read(weights)
        return of_peft((path / ADAPTER_CONFIG).read_bytes(), {weights.name: weights.stat().st_size}, entries)
    except (OSError, ValueError) as error:
        return of_broken_peft(error)


def of_disk(path: Path, projector: Path | None = None) -> ModelInfo:
    """`path` is a folder, a GGUF file, or the first of its shards."""
    try:
        if path.is_dir():
            names = store.files_in(path, depth=1)
            if is_peft_only(names):
                return of_adapter(path)
            files = {name: (path / name).stat().st_size for name in weights_in(names)}
            return ModelInfo(store.read_json(path / "config.json"), files, is_gguf=False)
        shards = [header.read(path.with_name(name)) for name in quants.all_shards(path.name)]
        return of_headers(shards, os.path.getsize(projector) if projector else 0)
    except (OSError, ValueError) as error:
        cause = str(error) or "it is cut short"
        return ModelInfo(unread=f"The header of {path.name} cannot be read ({cause}).")

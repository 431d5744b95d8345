"""A model's header and the size of its tensors, read without loading or downloading its weights."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.models import header, quants, store
from engine.models.plan import weights_in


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
    return info


def of_disk(path: Path, projector: Path | None = None) -> ModelInfo:
    """`path` is a folder, a GGUF file, or the first of its shards."""
    try:
        if path.is_dir():
            files = {name: (path / name).stat().st_size for name in weights_in(store.files_in(path, depth=1))}
            return ModelInfo(store.read_json(path / "config.json"), files, is_gguf=False)
        shards = [header.read(path.with_name(name)) for name in quants.all_shards(path.name)]
        return of_headers(shards, os.path.getsize(projector) if projector else 0)
    except (OSError, ValueError) as error:
        cause = str(error) or "it is cut short"
        return ModelInfo(unread=f"The header of {path.name} cannot be read ({cause}).")

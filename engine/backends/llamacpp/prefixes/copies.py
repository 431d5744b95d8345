"""Saved slots on disk, within a budget, and whether copying one is quicker than computing it again."""

import asyncio
import collections
import contextlib
import os
import shutil
import statistics
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from engine.backends.llamacpp.prefixes.prompts import common_length
from engine.models.model_info import ModelInfo
from engine.runtime.machine import ram_bytes
from utils import scratch

LEAST_SHARED_BYTES = 512  # of text: about 128 tokens
MOST_BYTES = 8 << 30

_MOST_COPIES = 64
_SAFETY = 2  # computing must take this many times as long as copying


@dataclass(eq=False)
class Copy:
    prompt: bytes
    known_shared: int = 0  # bytes at its start that other requests are known to have too
    name: str = field(default_factory=lambda: f"{uuid.uuid4().hex}.kv")
    tokens: int = 0
    size: int = 0
    readers: int = 0  # requests that wait for it, or restore it
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)  # saved, or given up


class Rate:
    """Milliseconds for a token, as the median of the last few measurements. 0 until there are three."""

    def __init__(self) -> None:
        self._samples: collections.deque[float] = collections.deque(maxlen=9)
        self.ms = 0.0

    def add(self, ms: float, tokens: int) -> None:
        self._samples.append(ms / max(tokens, 1))
        self.ms = statistics.median(self._samples) if len(self._samples) >= 3 else 0


class Copies:
    def __init__(self, folder: Path, model: ModelInfo) -> None:
        self.computing = Rate()
        self.copying = Rate()
        self.budget = min(MOST_BYTES, ram_bytes() // 8, _free_bytes(folder) // 4)
        self._folder = folder
        self._all: list[Copy] = []  # the most recently used comes last
        self._token_bytes = _estimated_token_bytes(model)  # until a save has shown the true size

    def __contains__(self, copy: Copy) -> bool:
        return copy in self._all

    def pays(self, saved_bytes: int, copied_bytes: int) -> bool:
        """Both are lengths of text: what need not be computed, and the whole prompt that is copied."""
        is_quicker = saved_bytes * self.computing.ms > _SAFETY * copied_bytes * self.copying.ms
        return saved_bytes >= LEAST_SHARED_BYTES and (is_quicker or not self.computing.ms)

    def best(self, prompt: bytes, cached: int) -> Copy | None:
        """The copy for a slot that holds `cached` bytes of the prompt. It may not be saved yet."""
        gains = {copy: common_length(prompt, copy.prompt) - cached for copy in self._all}
        paying = [copy for copy, gain in gains.items() if self.pays(gain, len(copy.prompt))]
        return max(paying, key=gains.__getitem__, default=None)

    def use(self, copy: Copy) -> None:
        """Add it, or mark it as the last to be dropped."""
        self._all = [*(other for other in self._all if other is not copy), copy]

    def make_room(self, copy: Copy) -> bool:
        """Set its size aside, by dropping the copies that were used longest ago."""
        size = round(copy.tokens * self._token_bytes)
        if size > self.budget:
            return False
        # A stray file was left by an engine that has restarted since, or written for a caller who had gone.
        try:
            for stray in self._names_on_disk() - {kept.name for kept in self._all}:
                (self._folder / stray).unlink(missing_ok=True)
        except OSError:
            return False
        for old in [old for old in self._all if old.is_settled.is_set() and not old.readers]:
            if self._size + size > self.budget or len(self._all) > _MOST_COPIES:
                self.drop(old)
        has_room = self._size + size <= self.budget
        copy.size = size if has_room else 0
        return has_room

    def saved(self, copy: Copy, size: int) -> None:
        copy.size = size
        self._token_bytes = size / max(copy.tokens, 1)
        copy.is_settled.set()
        if not size or self._size > self.budget:  # an older server reports a failed write as no bytes
            self.drop(copy)

    def drop(self, copy: Copy) -> None:
        with contextlib.suppress(ValueError):
            self._all.remove(copy)
        copy.is_settled.set()
        with contextlib.suppress(OSError):
            (self._folder / copy.name).unlink()

    def is_on_disk(self, copy: Copy) -> bool:
        try:
            return copy.name in self._names_on_disk()
        except OSError:
            return False

    def _names_on_disk(self) -> set[str]:
        scratch.restore(self._folder)
        return set(os.listdir(self._folder))

    @property
    def _size(self) -> int:
        return sum(copy.size for copy in self._all)


def _estimated_token_bytes(model: ModelInfo) -> float:
    """A key and a value in f16, for each layer."""
    layers = model.number("block_count") or 0
    width = model.number("embedding_length") or 0
    heads = model.number("attention.head_count") or 1
    kv_heads = model.number("attention.head_count_kv") or heads
    return 4 * layers * width * kv_heads / heads


def _free_bytes(folder: Path) -> int:
    try:
        scratch.restore(folder)
        return shutil.disk_usage(folder).free
    except OSError:
        return 0

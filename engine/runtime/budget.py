"""Shares the GPUs' memory among a worker's engines, whose starts are planned in threads, side by side."""

import threading
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeVar, cast

from engine.runtime.machine import Gpu

T = TypeVar("T")


class Claim:
    """One engine's part of the memory. It is given its `share` of what the claims before it have left."""

    def __init__(self, after: "Claim | None" = None) -> None:
        self.share = Fraction(1)
        self._earlier: list[Claim] = [*after._earlier, after] if after else []
        self._readings: dict[str, Any] = after._readings if after else {}
        self._readings_lock: threading.Lock = after._readings_lock if after else threading.Lock()
        self._made = threading.Event()
        self._gpu = ""
        self._bytes = 0

    def measured(self, what: str, measure: Callable[[], T]) -> T:
        """One reading for all the engines, taken before any of them has started to fill the GPUs."""
        with self._readings_lock:
            if what not in self._readings:
                self._readings[what] = measure()
            return cast(T, self._readings[what])

    def left_of(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """The GPUs less the earlier claims. It waits for those, which are made before any download."""
        left = []
        for gpu in gpus:
            claimed = sum(claim._bytes_on(gpu) for claim in self._earlier)
            free = max(gpu.free - claimed, 0)
            own = int(free * self.share)
            left.append(gpu._replace(free=own, claimed=claimed + free - own))
        return left

    def _bytes_on(self, gpu: Gpu) -> int:
        self._made.wait()
        return self._bytes if self._gpu == gpu.name else 0

    def make(self, gpu: Gpu | None = None, count: int = 0) -> None:
        """Claim `count` bytes. Only the first call counts. Later plans wait for it, even for 0 bytes."""
        if not self._made.is_set():
            self._gpu = gpu.name if gpu else ""
            self._bytes = count
            self._made.set()

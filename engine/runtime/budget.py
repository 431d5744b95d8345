"""Shares the GPUs' memory among a worker's engines, whose starts are planned in threads, side by side."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from engine.runtime.machine import Gpu

T = TypeVar("T")


class Claim:
    """One engine's part of the memory. It is given what the claims before it have left."""

    def __init__(self, after: "Claim | None" = None) -> None:
        self._earlier: list[Claim] = [*after._earlier, after] if after else []
        self._readings: dict[str, Any] = after._readings if after else {}
        self._reading: threading.Lock = after._reading if after else threading.Lock()
        self._made = threading.Event()
        self._gpu, self._bytes = "", 0

    def measured(self, what: str, measure: Callable[[], T]) -> T:
        """One reading for all the engines, taken before any of them has started to fill the GPUs."""
        with self._reading:
            if what not in self._readings:
                self._readings[what] = measure()
            return cast(T, self._readings[what])

    def left_of(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Waits for the earlier claims, which are made before any download."""
        left = []
        for gpu in gpus:
            claimed = sum(c._bytes for c in self._earlier if c._made.wait() and c._gpu == gpu.name)
            left.append(gpu._replace(free=max(gpu.free - claimed, 0), claimed=claimed))
        return left

    def make(self, gpu: Gpu | None = None, count: int = 0) -> None:
        """Only the first call counts. Every plan must end with one, if only for nothing."""
        if not self._made.is_set():
            self._gpu, self._bytes = gpu.name if gpu else "", count
            self._made.set()

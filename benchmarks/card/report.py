"""The measured times: saved, read again, and held to the goals."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.card.loads import LOADS
from benchmarks.card.servers import BARE_FLAGS, DEFAULT, WORKER
from benchmarks.tables import header, row

GOAL_OVER_TUNED = 0.9
GOAL_WITHOUT_KV_ROWS = 0.95  # over the default server, on every load: such a build gains less from a pool

Times = dict[str, float | None]  # seconds by side; None for one that failed a job


@dataclass(frozen=True)
class Setup:
    version: str  # of llama.cpp
    has_kv_rows: bool
    model: str | None  # None on the simulated card
    scale: float

    def __str__(self) -> str:
        card = f"{self.model}, at scale {self.scale:g}" if self.model else "a simulated 24 GB card"
        kv_rows = "with" if self.has_kv_rows else "without"
        return f"llama.cpp {self.version} {kv_rows} kv_rows, {card}"


@dataclass(frozen=True)
class Ratio:
    speed: float | None  # the worker's, over a bare server's; None if either was not measured
    goal: float | None

    @property
    def is_missed(self) -> bool:
        return self.speed is not None and self.goal is not None and self.speed < self.goal

    def cells(self) -> tuple[str, str]:
        speed = "not measured" if self.speed is None else f"{self.speed:.2f}"
        return speed, f"{self.goal:g}" if self.goal else ""


@dataclass
class Report:
    setup: Setup
    times: dict[str, Times] = field(default_factory=dict)  # by load

    def add(self, load: str, side: str, seconds: float | None) -> None:
        self.times.setdefault(load, {})[side] = seconds

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n")

    def add_saved(self, path: Path) -> None:
        try:
            saved = json.loads(path.read_text())
            setup = Setup(**saved["setup"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"Cannot read figures from {path}: {error}") from None
        if setup != self.setup:
            raise SystemExit(f"{path} is of {setup}, and this run is of {self.setup}.")
        for load, times in saved["times"].items():
            for side, seconds in times.items():
                self.add(load, side, seconds)

    def ratios(self, load: str) -> tuple[Ratio, Ratio]:
        """Over the default server, and over the fastest bare server that answered the whole load."""
        times = self.times[load]
        over_default = _speed(times, [DEFAULT])
        over_tuned = _speed(times, list(BARE_FLAGS))
        if not self.setup.has_kv_rows:
            return Ratio(over_default, GOAL_WITHOUT_KV_ROWS), Ratio(over_tuned, None)
        return Ratio(over_default, LOADS[load].goal), Ratio(over_tuned, GOAL_OVER_TUNED)

    def missed(self) -> list[str]:
        return [
            load
            for load, times in self.times.items()
            if _has_failed(times) or any(ratio.is_missed for ratio in self.ratios(load))
        ]

    def print(self) -> None:
        loads = [load for load in LOADS if load in self.times]
        sides = [WORKER, *BARE_FLAGS]
        header(f"Seconds: {self.setup}", "Load", *sides)
        for load in loads:
            row(f"`{load}`", *(_seconds_cell(self.times[load], side) for side in sides))
        header("The worker's speed", "Load", "Over default", "Goal", "Over the best tuned", "Goal")
        for load in loads:
            row(f"`{load}`: {LOADS[load].description}", *self._speed_cells(load))
        missed = self.missed()
        if missed:
            print("\nMissed:", ", ".join(missed))

    def _speed_cells(self, load: str) -> list[str]:
        if LOADS[load].goal is None:
            return ["failed" if _has_failed(self.times[load]) else "whole", "whole", "", ""]
        over_default, over_tuned = self.ratios(load)
        return [*over_default.cells(), *over_tuned.cells()]


def _has_failed(times: Times) -> bool:
    return WORKER in times and times[WORKER] is None


def _speed(times: Times, rivals: list[str]) -> float | None:
    if any(side not in times for side in [WORKER, *rivals]):
        return None
    own_s = times[WORKER]
    if own_s is None:
        return 0
    return min(times[side] or math.inf for side in rivals) / own_s


def _seconds_cell(times: Times, side: str) -> str:
    if side not in times:
        return ""
    seconds = times[side]
    return "failed" if seconds is None else f"{seconds:.1f}"

"""This machine's GPUs, CPUs and memory."""

import contextlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from engine.runtime import cgroups

CPUS = Path("/sys/devices/system/cpu")
_OWN_USE = 2 << 30  # a driver, and the context of whoever asks, take less than this


class Gpu(NamedTuple):
    free: int  # bytes
    total: int
    name: str = "0"
    claimed: int = 0  # by this worker's other engines, and no longer part of `free`

    @property
    def is_shared(self) -> bool:
        """Whether another program holds some of its memory."""
        return self.total - self.free - self.claimed > _OWN_USE


@dataclass(frozen=True)
class Machine:
    gpus: tuple[str, ...] = ()  # NVIDIA GPUs that are present, by name
    usable_gpus: int = 0  # how many of them CUDA_VISIBLE_DEVICES leaves

    @classmethod
    def detect(cls) -> "Machine":
        lines = [line for line in _nvidia_smi("-L") if line.startswith("GPU ")]
        gpus = tuple(line.partition(": ")[2].partition(" (UUID")[0] for line in lines)
        gpus = gpus or tuple("NVIDIA GPU" for _ in Path("/dev").glob("nvidia[0-9]*"))
        visible = _visible()
        return cls(gpus, len(gpus) if visible is None else min(len(gpus), len(visible)))

    def memory(self) -> list[Gpu]:
        """Of each usable GPU, as the driver tells it; none if it does not, as for a MIG slice."""
        query = ("--query-gpu=index,uuid,memory.free,memory.total", "--format=csv,noheader,nounits")
        rows = [line.split(", ") for line in _nvidia_smi(*query)] if self.usable_gpus else []
        rows = [row for row in rows if len(row) == 4 and row[2].isdecimal() and row[3].isdecimal()]
        if (visible := _visible()) is not None:
            rows = [row for name in visible for row in rows if name == row[0] or row[1].startswith(name)]
        return [Gpu(int(free) << 20, int(total) << 20, index) for index, _, free, total in rows]


def ram_bytes() -> int:
    """The main memory that this process and its children may use: the container's limit, if it has one."""
    return min(_installed_ram_bytes(), cgroups.memory_limit() or sys.maxsize)


def _installed_ram_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def thread_limit() -> int | None:
    """The threads that an engine should compute with; None if the process may use every core.

    Left alone, engines start a thread for each of the host's physical cores. The threads wait for each
    other at every step, so a single one too many for a quota or an affinity mask stalls them all.
    """
    if sys.platform != "linux":
        return None
    threads = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
    if quota := cgroups.cpu_quota():
        threads = min(threads, max(int(quota), 1))
    host_cores = len({_core_of(cpu) for cpu in range(os.cpu_count() or 1)})
    return threads if threads < host_cores else None


def _core_of(cpu: int) -> str:
    """A text that is the same for the hyper-threads of one core."""
    try:
        return (CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return f"cpu{cpu}"


def has_avx2() -> bool:
    with contextlib.suppress(OSError):
        return "avx2" in Path("/proc/cpuinfo").read_text().split()
    return False


def _visible() -> list[str] | None:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return [entry.strip() for entry in visible.split(",") if entry.strip() not in ("", "-1")]


def _nvidia_smi(*arguments: str) -> list[str]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        run = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return run.stdout.splitlines()

"""This machine's GPUs, CPUs and memory."""

import contextlib
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from engine.runtime import cgroups, nvidia
from utils.errors import ConfigError, FaultyHost, StartupError

CPUS = Path("/sys/devices/system/cpu")
_OWN_USE = 2 << 30  # the driver, and the CUDA context of the program that measures, take less than this
_GPUS_SHARE_OF_MAIN_MEMORY = 0.75  # where they have none of their own; the rest is for everything else


class UnknownGpuMemory(StartupError):
    """There is a GPU, and nothing says how much memory it has."""


class _NotReported(UnknownGpuMemory, ConfigError):
    pass


class _DriverFailed(UnknownGpuMemory, FaultyHost):
    pass


class Gpu(NamedTuple):
    free: int  # bytes
    total: int
    name: str = "0"
    claimed: int = 0  # by this worker's other engines, and no longer part of `free`
    capacity: int = 0  # of the real device, where `total` is only what the worker may use of it

    @property
    def is_shared(self) -> bool:
        """Whether another program holds some of its memory."""
        return self.total - self.free - self.claimed > _OWN_USE


@dataclass(frozen=True)
class Machine:
    gpus: tuple[str, ...] = ()  # NVIDIA GPUs and MIG slices that are present, by name
    usable_gpus: int = 0  # how many of them CUDA will use
    # The repr is part of the key under which a start that had to shrink is remembered.
    devices: tuple[nvidia.Device, ...] = field(default=(), repr=False)  # the usable ones, if they are real
    driver_failure: str = field(default="", repr=False)

    @classmethod
    def detect(cls) -> "Machine":
        present, failure = nvidia.present()
        usable = nvidia.usable(present)
        return cls(tuple(device.name for device in present), len(usable), tuple(usable), failure)

    @property
    def gpu_shares_main_memory(self) -> bool:
        return any(device.shares_main_memory for device in self.devices)

    def memory(self) -> list[Gpu]:
        """Of each usable GPU; none if the driver does not tell it."""
        if self.gpu_shares_main_memory:
            share = int(min(ram_bytes(), _available_ram_bytes()) * _GPUS_SHARE_OF_MAIN_MEMORY)
            return [Gpu(share, share, capacity=_installed_ram_bytes())]
        readings = zip(self.devices, nvidia.memory(self.devices), strict=False)
        return [Gpu(memory.free, memory.total, device.card_index) for device, memory in readings]

    def unknown_memory(self) -> UnknownGpuMemory:
        """The refusal for an engine that cannot be sized, because `memory` gave nothing."""
        advice = "Set GPU_MEMORY_GB to the memory that the worker may use, such as 24."
        if self.driver_failure:
            return _DriverFailed(f"The GPU's memory is not known: {self.driver_failure}. {advice}")
        names = ", ".join(device.name for device in self.devices)
        return _NotReported(f"nvidia-smi does not report the memory of this GPU ({names}). {advice}")


def ram_bytes() -> int:
    """The main memory that this process and its children may use: the container's limit, if it has one."""
    return min(_installed_ram_bytes(), cgroups.memory_limit() or sys.maxsize)


def _installed_ram_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _available_ram_bytes() -> int:
    with contextlib.suppress(OSError):
        found = re.search(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
        if found:
            return int(found[1]) << 10
    return _installed_ram_bytes()


def thread_limit() -> int | None:
    """The threads that an engine should compute with; None if the process may use every core.

    Left alone, engines start a thread for each of the host's physical cores. The threads wait for each
    other at every step, so a single one too many for a quota or an affinity mask stalls them all.
    """
    if sys.platform != "linux":
        return None
    threads = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
    quota = cgroups.cpu_quota()
    if quota:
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

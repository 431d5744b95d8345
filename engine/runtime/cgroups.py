"""The CPU and memory limits of this process's control groups, version 1 or 2."""

import contextlib
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the process may use; None if there is no quota."""
    quotas = []
    for folder in _folders("cpu"):
        quota_and_period = _numbers(folder / "cpu.max")
        if not quota_and_period:
            quota_and_period = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        if len(quota_and_period) == 2:
            quotas.append(quota_and_period[0] / quota_and_period[1])
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """In bytes. Past `memory.high` the kernel kills nothing, but it slows the process to a crawl."""
    limits = []
    for folder in _folders("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return min(limits, default=None)


def _folders(controller: str) -> list[Path]:
    """Of the process's group and of every group above it, since the limits of all of them hold.

    A container may be told the host's path for its group and find that group at the mount's root.
    So the roots are always listed, and some of the other folders may not exist.
    """
    folders = [MOUNT, MOUNT / controller]
    with contextlib.suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 names no controller
                group = PurePosixPath(path.lstrip("/"))
                folders += [MOUNT / controllers / level for level in (group, *group.parents)]
    return folders


def _numbers(file: Path) -> list[int]:
    """The file's positive numbers. Its words for no limit, `max` and `-1`, are left out."""
    try:
        words = file.read_text().split()
    except OSError:
        return []
    return [int(word) for word in words if word.isdecimal() and int(word) > 0]

"""Tells a file system that workers can share from object storage, such as RunPod's global volumes."""

import contextlib
import fcntl
import functools
import logging
import os
import stat
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger("stoker.models")


@functools.cache
def is_safe_to_write(folder: Path) -> bool:
    """False if the folder's file system lacks something that a cache relies on. Each is tried only once.

    A folder that cannot be written at all counts as safe: whoever writes there reports that error.
    """
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    probe = existing / f".stoker-probe-{os.urandom(8).hex()}"
    try:
        probe.touch()
    except OSError:
        return True
    other = probe.with_suffix(".other")
    try:
        lacking = _first_lacking(probe, other)
    finally:
        for path in (probe, other):
            with contextlib.suppress(OSError):
                path.unlink()
    if lacking:
        log.warning(
            "The file system of %s has no %s, so workers only read it. Fill it with `stoker fetch`.",
            folder,
            lacking,
        )
    return not lacking


def _first_lacking(probe: Path, other: Path) -> str | None:
    # A mount of object storage may grant locks within one machine, and hide that it renames by copying.
    # It cannot make a hard link, though.
    features: dict[str, Callable[[], bool]] = {
        "file locks": lambda: _locks(probe),
        "hard links": lambda: _links(probe, other),
        "symbolic links": lambda: _symlinks(probe, other),
        "permission bits": lambda: _marks_programs(probe),
        "atomic rename": lambda: _renames(probe, other),
    }
    for name, works in features.items():
        try:
            if not works():
                return name
        except OSError:
            return name
    return None


def _locks(probe: Path) -> bool:
    with probe.open("r+b") as holder, probe.open("r+b") as rival:
        fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # SMB refuses with the second
            return True
    return False


def _links(probe: Path, other: Path) -> bool:
    os.link(probe, other)
    other.unlink()
    return True


def _symlinks(probe: Path, other: Path) -> bool:
    os.symlink(probe.name, other)
    other.unlink()
    return True


def _marks_programs(probe: Path) -> bool:
    """Some network volumes ignore chmod and show every file as a program, which is enough."""
    with contextlib.suppress(OSError):
        os.chmod(probe, 0o755)
    return bool(probe.stat().st_mode & stat.S_IXUSR)


def _renames(probe: Path, other: Path) -> bool:
    inode = probe.stat().st_ino
    os.replace(probe, other)
    return other.stat().st_ino == inode

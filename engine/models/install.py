"""Installs an engine from conda-forge into the cache, on a machine that has none.

A conda prefix holds its own path and cannot be renamed into place. So it is built where it stays, under a
lock, and counts as installed only once its marker exists.
"""

import logging
import os
import platform
import re
import sys
from pathlib import Path

from engine.models import store
from utils.errors import ConfigError, HostError

# The versions that the tests run on. The newest is taken where conda-forge has no such build.
TESTED = {"llama.cpp": "9222", "ollama": "0.24.0"}

MARKER = "stoker-installed.json"

log = logging.getLogger("stoker.models")


def ensure_program(package: str, program: str, cache: Path, *, cuda: bool) -> Path:
    """The path of `program` from a conda-forge package (a name, or a spec like `python 3.10.*`).

    Installs it unless that was done before, in which case the network is not used.
    """
    prefix = prefix_of(package, cache, cuda=cuda)
    marker = read_marker(prefix_of(package, store.BAKED, cuda=cuda), program) or read_marker(prefix, program)
    if marker is None:
        from engine.models import task_runner

        request = {"package": package, "program": program, "prefix": str(prefix), "cuda": cuda}
        task_runner.run("engine.models.conda:install", f"install {package}", **request)
        marker = read_marker(prefix, program)
        if marker is None:
            if (prefix / MARKER).exists() and not (prefix / "bin" / program).exists():
                raise ConfigError(f"conda-forge's {package} has no program {program}. Set ENGINE_COMMAND.")
            raise HostError(f"{program} cannot be run from {prefix}. Set STOKER_CACHE to another disk.")
    if cuda and not marker.get("cuda"):
        log.warning(
            "THE GPU WILL NOT BE USED: conda-forge had no CUDA build of %s for this machine's driver, so "
            "this is its CPU build. Update the driver and delete %s, or set ENGINE_COMMAND to a CUDA build.",
            package,
            marker["prefix"],
        )
    return Path(marker["prefix"], "bin", program)


def prefix_of(package: str, cache: Path, *, cuda: bool) -> Path:
    """The folder is named for what was asked, so a release that tests a newer version installs that."""
    name = re.sub(r"[^\w.]+", "-", f"{package} {TESTED.get(package, '')}").strip("-.")
    machine = f"{sys.platform}-{platform.machine().lower()}"
    return cache.absolute() / "programs" / machine / f"{name}-{'cuda' if cuda else 'cpu'}"


def read_marker(prefix: Path, program: str) -> dict[str, str] | None:
    """The record of a finished install, unless the prefix has since been moved or emptied."""
    marker = store.read_json(prefix / MARKER)
    try:
        in_place = os.path.samefile(marker["prefix"], prefix)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return marker if in_place and os.access(prefix / "bin" / program, os.X_OK) else None

"""Solves and installs a conda-forge package with rattler. Runs in the child, for install.py."""

import asyncio
import itertools
import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import rattler
from rattler.exceptions import SolverError
from rattler.install import InstallerReporter

from engine.models.install import MARKER, TESTED, read_marker
from engine.models.progress import size
from engine.models.store import atomic
from engine.models.task import Meter, locked, require_space
from engine.models.task_runner import log
from utils.errors import HostError, StartupError

CHANNEL = "conda-forge"

_UNPACKED_PER_BYTE = 3


def install(package: str, program: str, prefix: str, cuda: bool) -> None:
    target = Path(prefix)
    with locked(target.with_name(f"{target.name}.lock"), f"install {package}"):
        if read_marker(target, program):
            return
        started = time.monotonic()
        # Kept until the end, so that a start that is killed does not fetch finished packages again.
        downloads = target.with_name(f"{target.name}.downloads")
        if target.exists():
            (target / MARKER).unlink(missing_ok=True)
            shutil.rmtree(target)
        try:
            record = asyncio.run(_install(package, target, downloads, cuda))
        except (StartupError, OSError):
            raise
        except Exception as error:  # rattler's errors share no base class
            cause = " ".join(str(error).split())[:400]
            raise HostError(
                f"Cannot install {package} from {CHANNEL} ({cause}). Check the network and the free space in "
                "STOKER_CACHE, or install it yourself and put it on PATH or in ENGINE_COMMAND."
            ) from None
        shutil.rmtree(downloads, ignore_errors=True)
        build = f"{record.name.normalized} {record.version} {record.build}"
        with atomic(target / MARKER) as draft:
            draft.write_text(json.dumps({"prefix": prefix, "build": build, "cuda": "cuda" in build}))
        log.info("Installed %s in %.1f s", build, time.monotonic() - started)
        tested = TESTED.get(package)
        if tested and tested != str(record.version):
            log.warning(
                "Stoker is tested with %s %s, which has no such build for this machine", package, tested
            )


def attempts(package: str, *, cuda: bool) -> Iterator[tuple[str, list[str], bool]]:
    """What to ask the solver for, best first: a spec, constraints, and whether it may see the driver."""
    name, _, version = package.partition(" ")
    if version:
        versions = [version]
    elif name in TESTED:
        versions = [f"=={TESTED[name]}", "*"]
    else:
        versions = ["*"]
    if cuda:
        for wanted in versions:
            # A CUDA 12 build also runs on newer drivers, which matters when machines share a volume.
            yield f"{name} {wanted} cuda*", ["cuda-version <13"], True
            yield f"{name} {wanted} cuda*", [], True
    for wanted in versions:
        # On a Mac the solver's own choice is the build that uses Metal.
        if name in TESTED and sys.platform != "darwin":
            yield f"{name} {wanted} cpu*", [], False
        yield f"{name} {wanted}", [], False


async def solve(package: str, cache: Path, *, cuda: bool) -> list[rattler.RepoDataRecord]:
    gateway = rattler.Gateway(cache_dir=cache)
    overrides = rattler.VirtualPackageOverrides.from_env()  # CONDA_OVERRIDE_CUDA, for a build with no GPU
    machine = [found.into_generic() for found in rattler.VirtualPackage.detect(overrides)]
    without_driver = [found for found in machine if not found.name.normalized.startswith("__cuda")]
    failure = None
    for spec, constraints, driver in attempts(package, cuda=cuda):
        virtual = machine if driver else without_driver
        try:
            return await rattler.solve(
                [CHANNEL], [spec], gateway=gateway, virtual_packages=virtual, constraints=constraints
            )
        except SolverError as error:
            failure = " ".join(str(error).split())[:400]
    raise HostError(
        f"{CHANNEL} has no build of {package} for this machine ({failure}). "
        "Install it yourself, and put it on PATH or in ENGINE_COMMAND."
    )


async def _install(package: str, prefix: Path, downloads: Path, cuda: bool) -> rattler.RepoDataRecord:
    log.info("Installing %s from %s into %s, once", package, CHANNEL, prefix)
    records = await solve(package, downloads / "index", cuda=cuda)
    total = sum(record.size or 0 for record in records)
    require_space(prefix.parent, total * _UNPACKED_PER_BYTE, f"install {package}")
    log.info("Downloading %d packages: %s", len(records), size(total))
    await rattler.install(
        records,
        prefix,
        cache_dir=downloads / "packages",
        execute_link_scripts=False,
        show_progress=False,
        reporter=_Progress(Meter(f"Installing {package}", total)),  # type: ignore[abstract]
    )
    return next(record for record in records if record.name.normalized == package.split()[0].lower())


class _Progress(InstallerReporter):
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._ids = itertools.count()
        self._arrived: dict[int, int] = {}

    def on_download_start(self, cache_entry: int) -> int:
        return next(self._ids)

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._meter.add(progress - self._arrived.get(download_idx, 0))
        self._arrived[download_idx] = progress

"""Reads weights from a network volume over many requests at once. An engine would ask for a piece at a time.

They are read into the page cache while the engine starts, or else copied to the local disk first. A copy is
the quicker on FUSE, which lets only a dozen reads through the cache be under way. It is the only help on a
mount that drops the cache whenever a file is opened.
"""

import contextlib
import logging
import mmap
import os
import re
import resource
import shutil
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from engine.models import quants, store
from engine.models.integrity import Stamp
from engine.models.plan import weights_in
from engine.models.search import Weights
from engine.runtime.machine import ram_bytes
from utils import scratch

log = logging.getLogger("stoker.engine")

READERS = 32
PIECE_BYTES = 1 << 20
MOUNTS = Path("/proc/self/mounts")

_SHARE_OF_MEMORY = 0.6  # beyond it, what was read ahead would be dropped before the engine came to it
_SHARE_OF_DISK_KEPT = 0.15  # RunPod's SDK stops a worker that has under a tenth free
_REMOTE = re.compile(r"fuse(?!blk|.*overlay)|nfs|cifs|smb|ceph|lustre|9p|virtiofs|gluster|beegfs|gpfs|weka")
_one_copy_at_a_time = threading.Lock()


class Preload:
    """The reading begins at once. `mode` is that of PRELOAD_WEIGHTS."""

    def __init__(self, weights: Weights, mode: str, may_copy: bool) -> None:
        self._weights = weights
        self._mode = mode
        self._may_copy = may_copy
        self._copied: Weights | None = None
        self._stamps: dict[Path, Stamp] = {}  # of the originals before the copy, and of the copies after it
        self._is_settled = threading.Event()  # set once it is known whether the engine gets a copy
        if mode == "off" or (mode == "auto" and not is_remote(weights.path)):
            self._is_settled.set()
        else:
            threading.Thread(target=self._run, daemon=True).start()

    def weights(self) -> Weights:
        """Blocks only while a copy is being made. A copy is dropped once it or its original has changed."""
        if self._may_copy:
            self._is_settled.wait()
        with contextlib.suppress(OSError):
            if self._copied and all(Stamp.of(path) == stamp for path, stamp in self._stamps.items()):
                return self._copied
        return self._weights

    def _run(self) -> None:
        began = time.monotonic()
        memory = int(ram_bytes() * _SHARE_OF_MEMORY)
        try:
            sizes = {path: path.stat().st_size for path in _files(self._weights)}
            total = sum(sizes.values())
            keeps_cache = True
            wants_copy = self._mode == "copy"
            first = next(iter(sizes), None)
            if self._mode == "auto" and first and not _is_cached(first):
                keeps_cache = _is_cached(first)  # the first call has read the page into the cache
                wants_copy = not keeps_cache or _file_system(first).startswith("fuse")
            if self._may_copy and wants_copy and total <= memory and self._copy(sizes):
                done = f"{total / 1e9:.2f} GB of weights copied to the local disk"
            elif keeps_cache:
                self._is_settled.set()
                _in_parallel(_pieces(sizes, memory), dict.fromkeys(sizes))
                done = f"{min(total, memory) / 1e9:.2f} GB of weights read ahead"
            else:
                log.info(
                    "The weights are not read ahead: their volume keeps no cache, and no copy can be made."
                )
                return
            log.info("Start-up: %s in %.2f s", done, time.monotonic() - began)
        except OSError as error:
            log.warning("The weights could not be read ahead (%s). The engine reads them itself.", error)
        finally:
            self._is_settled.set()

    def _copy(self, sizes: dict[Path, int]) -> bool:
        """False if there is no room, or it fails."""
        folder = None
        total = sum(sizes.values())
        try:
            with _one_copy_at_a_time:  # or two engines could count on the same room
                folder = scratch.new_folder()
                disk = shutil.disk_usage(folder)
                if disk.free - total < _SHARE_OF_DISK_KEPT * disk.total or is_remote(folder):
                    return False
                copies = {path: folder / path.name for path in sizes}
                self._stamps = {path: Stamp.of(path) for path in sizes}
                _in_parallel(_pieces(sizes, total), copies)
                self._stamps |= {copy: Stamp.of(copy) for copy in copies.values()}
        except OSError as error:
            log.warning("The weights could not be copied to the local disk (%s).", error)
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            return False
        projector = copies[self._weights.projector] if self._weights.projector else None
        self._copied = replace(self._weights, path=copies[self._weights.path], projector=projector)
        return True


def is_remote(path: Path) -> bool:
    return bool(_REMOTE.match(_file_system(path)))


def _file_system(path: Path) -> str:
    try:
        mounts = [line.split() for line in os.fsdecode(MOUNTS.read_bytes()).splitlines()]
    except OSError:
        return ""
    real = Path(os.path.realpath(path))
    kinds = {}
    for _, escaped, kind, *_ in mounts:
        mount_point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)  # \040 is a space
        kinds[mount_point] = kind
    return next((kinds[str(above)] for above in (real, *real.parents) if str(above) in kinds), "")


def _is_cached(path: Path) -> bool:
    """Whether a page in the middle of the file was in memory. This reads that page."""
    if sys.platform != "linux" or not path.stat().st_size:
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as content:
        content.madvise(mmap.MADV_RANDOM)
        content.seek(len(content) // 2)
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        content.read_byte()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt == faults


def _files(weights: Weights) -> list[Path]:
    """In the order in which an engine reads them."""
    path = weights.path
    if path.is_dir():
        return [path / name for name in sorted(weights_in(store.files_in(path, depth=1)))]
    shards = [path.with_name(name) for name in quants.all_shards(path.name)]
    return [*shards, weights.projector] if weights.projector else shards


def _pieces(sizes: dict[Path, int], most_bytes: int) -> Sequence[tuple[Path, int, int]]:
    pieces = [
        (path, offset, min(PIECE_BYTES, size - offset))
        for path, size in sizes.items()
        for offset in range(0, size, PIECE_BYTES)
    ]
    return pieces if sum(sizes.values()) <= most_bytes else pieces[: most_bytes // PIECE_BYTES]


def _in_parallel(pieces: Sequence[tuple[Path, int, int]], copies: Mapping[Path, Path | None]) -> None:
    """Read the pieces, and write each to its file's copy, if it has one."""
    waiting = iter(pieces)  # shared by the threads
    failures: list[OSError] = []

    def read() -> None:
        with mmap.mmap(-1, PIECE_BYTES) as buffer, memoryview(buffer) as view:  # aligned, for O_DIRECT
            try:
                for path, offset, size in waiting:
                    if failures:
                        return
                    if os.preadv(sources[path], [view], offset) != size:
                        raise OSError(f"{path.name} changed while it was read")
                    if path in targets and os.pwrite(targets[path], view[:size], offset) != size:
                        raise OSError("the local disk is full")
            except OSError as error:
                failures.append(error.with_traceback(None))

    with contextlib.ExitStack() as stack:

        def opened(path: Path, flags: int) -> int:
            fd = os.open(path, flags, 0o600)
            stack.callback(os.close, fd)
            return fd

        sources = {path: opened(path, os.O_RDONLY) for path in copies}
        targets = {path: opened(copy, os.O_WRONLY | os.O_CREAT) for path, copy in copies.items() if copy}
        for path in targets:
            with contextlib.suppress(OSError):
                sources[path] = opened(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
        readers = [threading.Thread(target=read, daemon=True) for _ in range(READERS)]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()
    if failures:
        raise failures[0]

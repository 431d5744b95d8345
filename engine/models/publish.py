"""Copies what `stoker fetch` has verified onto a volume that has no locks and no atomic rename.

Each file is written once, front to back, under its own name. Its record follows it, and the files that make
a model findable come last. So a worker finds a model whole or not at all, wherever the copy is stopped.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from engine.models import doubled, store
from engine.models.integrity import Record, Stamp, has_digest, read_record, record_path
from engine.models.progress import size
from utils.errors import HostError

log = logging.getLogger("stoker.models")

_BLOCK_BYTES = 16 << 20


def publish(files: Iterable[Path], cache: Path, volume: Path) -> None:
    """`files` are those that an audit has checked. Those that lie on the volume get only their records."""
    published = []
    try:
        for path in sorted(files):
            record = read_record(cache, path)
            if not record or not record.intact:
                continue
            if path.is_relative_to(cache / doubled.FOLDER):  # no worker would find it under this path
                continue
            if path.is_relative_to(volume):
                _write_record(volume, path, record)
            elif path.is_relative_to(cache):
                published.append(path.relative_to(cache))
                _copy(path, volume / published[-1], volume, record)
        # A model's folder is two levels down: hub/REPOSITORY or ollama/STORE.
        for model in sorted({Path(*path.parts[:2]) for path in published}):
            _copy_indexes(cache / model, volume / model)
    except OSError as error:
        raise HostError(f"Cannot copy the model to {volume}: {error}. Check STOKER_CACHE.") from None


def _copy(source: Path, target: Path, volume: Path, record: Record) -> None:
    if not (target.is_file() and has_digest(target, record.digest)):
        log.info("Copying %s to %s: %s", source.name, volume, size(record.stamp.size))
        record_path(volume, target).unlink(missing_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as reader, target.open("wb") as writer:
            shutil.copyfileobj(reader, writer, _BLOCK_BYTES)
            writer.flush()
            os.fsync(writer.fileno())
        if not has_digest(target, record.digest):
            raise HostError(f"{target} differs from what was written. Run one `stoker fetch` at a time.")
    _write_record(volume, target, record)


def _write_record(volume: Path, path: Path, record: Record) -> None:
    on_volume = replace(record, stamp=Stamp.of(path), inode=path.stat().st_ino)
    _write(record_path(volume, path), json.dumps(asdict(on_volume)).encode())


def _copy_indexes(source: Path, target: Path) -> None:
    for index in _files_below(source / "listings") + _files_below(source / "manifests"):
        _write(target / index.relative_to(source), index.read_bytes())
    for ref in _files_below(source / "refs"):
        revision = str(ref.relative_to(source / "refs"))
        commits = dict.fromkeys(store.commits(source, revision) + store.commits(target, revision))
        _write(store.ref_path(target, revision), "\n".join(commits).encode())


def _files_below(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("[!.]*") if path.is_file()]


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)

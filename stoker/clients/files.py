"""Writing files so that a kill leaves the old one or the new one, never half of either."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

from stoker.clients.errors import ClientError


def check_writable(path: Path) -> None:
    """Refuse before any request is paid for."""
    if path.exists() and not path.is_file():
        raise ClientError(f"Cannot write {path}: it is not a regular file.")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise ClientError(f"Cannot write {path}: its folder does not exist.")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise ClientError(f"Cannot write {path}: permission denied.")


def digest_of(file: IO[bytes]) -> str:
    """The SHA-256 of the whole file."""
    digest = hashlib.sha256()
    file.seek(0)
    while block := file.read(1 << 16):
        digest.update(block)
    return digest.hexdigest()


@contextlib.contextmanager
def replacing(path: Path, mode_of: Path | None = None) -> Iterator[BinaryIO]:
    """The new file has the permissions of the old one, or of `mode_of`."""
    path = path.resolve()
    mode_of = mode_of or path
    draft = path.with_name(f".{path.name}.part")
    try:
        with draft.open("wb") as file:
            if mode_of.exists():
                shutil.copymode(mode_of, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

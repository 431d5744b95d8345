"""Reads the header of a safetensors file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_MAX_HEADER_BYTES = 100 << 20


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    offset: int  # from the start of the file


def parse(name: str, file_bytes: int, read: Callable[[int, int], bytes]) -> dict[str, Entry]:
    """`read` gives the file's bytes from one offset up to another. Raises ValueError."""
    length = int.from_bytes(read(0, min(8, file_bytes)), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError(f"{name} is not a safetensors file; it may be a Git LFS pointer")
    start = 8 + length
    if start > file_bytes:
        raise ValueError(f"{name} is cut short")
    entries = {}
    data_bytes = 0
    try:
        for key, entry in sorted(json.loads(read(8, start)).items()):
            if key != "__metadata__":
                first, end = map(int, entry["data_offsets"])
                entries[key] = Entry(tuple(map(int, entry["shape"])), str(entry["dtype"]), start + first)
                data_bytes = max(data_bytes, end)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"the header of {name} is damaged") from None
    if start + data_bytes > file_bytes:
        raise ValueError(f"{name} is cut short")
    return entries


def read(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:

        def between(first: int, end: int) -> bytes:
            file.seek(first)
            return file.read(end - first)

        return parse(path.name, path.stat().st_size, between)

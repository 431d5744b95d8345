"""Reads the start of a GGUF file. The `gguf` package would take seconds, as it parses the vocabulary."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

MAGIC = b"GGUF"

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_STRING_BYTES = 64 << 20


def gguf_metadata(path: Path) -> dict[str, Any]:
    """The scalar keys that precede the tokenizer's arrays."""
    return {key: value for key, value in entries(path, past_tokenizer=False) if not isinstance(value, list)}


def context_length(path: Path) -> int | None:
    """The context that the model was trained for, if its header says."""
    seen: dict[str, Any] = {}
    for key, value in entries(path):
        seen[key] = value
        if isinstance(length := seen.get(f"{seen.get('general.architecture')}.context_length"), int):
            return length or None
    return None


def entries(path: Path, *, past_tokenizer: bool = True) -> Iterator[tuple[str, Any]]:
    """Each key and value. A damaged file gives what could be read: the engine judges what loads."""
    with contextlib.suppress(OSError, ValueError, KeyError, struct.error), path.open("rb") as file:
        magic, version, _tensors, keys = struct.unpack("<4sIQQ", file.read(24))
        for _ in range(keys if magic == MAGIC and version in (2, 3) else 0):
            key, kind = _value(file, _STRING), _number(file, "I")
            if kind == _ARRAY and key.startswith("tokenizer.") and not past_tokenizer:
                return
            yield key, _array(file) if kind == _ARRAY else _value(file, kind)


def _number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]


def _value(file: BinaryIO, kind: int) -> Any:
    if kind != _STRING:
        return _number(file, _SCALARS[kind])
    size = _number(file, "Q")
    if size > _MAX_STRING_BYTES or len(raw := file.read(size)) < size:
        raise ValueError("the string is cut short")
    return raw.decode(errors="replace")


def _array(file: BinaryIO) -> list[Any]:
    kind, count = _number(file, "I"), _number(file, "Q")
    return [_value(file, kind) for _ in range(count)]

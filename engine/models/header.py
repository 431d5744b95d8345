"""Reads the header of a GGUF file. The `gguf` package would take seconds, as it builds the vocabulary."""

import contextlib
import functools
import itertools
import math
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAGIC = b"GGUF"

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
_MAX_KEPT_ITEMS = 1024  # an array with an item for each layer is kept, and a vocabulary only counted
_BITS = {0: 32, 1: 16, 8: 8.5}  # per weight, in the types that Stoker converts to: F32, F16 and Q8_0
_ALIGNMENT = 32
_DAMAGED = (OSError, ValueError, KeyError, OverflowError)


class CutShort(ValueError):
    """The header goes on past the bytes that were given."""


@dataclass
class Header:
    keys: dict[str, Any] = field(default_factory=dict)  # a long array is replaced by its length
    tensors: dict[str, int] = field(default_factory=dict)  # name -> bytes
    shapes: dict[str, list[int]] = field(default_factory=dict)  # in numpy's order: a matrix's rows first
    types: set[int] = field(default_factory=set)  # ggml's numbers for the tensors' types
    is_whole: bool = True  # the file reaches the end of its last tensor, as far as that type's size is known
    keys_end: int = 0  # the offset at which the keys end


def parse(start: bytes | mmap.mmap, file_bytes: int) -> Header:
    """`start` is the beginning of a file of `file_bytes`. Raises ValueError if it holds no whole header."""
    reader = _Reader(start)
    header = Header()
    offsets = {}  # of each tensor, from the start of the data
    data_bytes = 0.0
    try:
        header.keys = dict(reader.entries(keep_all=False))
        header.keys_end = reader.at
        for _ in range(reader.tensor_count):
            name = reader.value(_STRING)
            (dimensions,) = reader.unpack("I")
            *shape, kind, offset = reader.unpack(f"{dimensions}QIQ")
            offsets[name] = offset
            header.shapes[name] = shape[::-1]
            data_bytes = max(data_bytes, offset + math.prod(shape) * _BITS.get(kind, 0) / 8)
            header.types.add(kind)
    except (KeyError, OverflowError) as error:
        raise ValueError("the header is damaged") from error
    data_start = math.ceil(reader.at / _ALIGNMENT) * _ALIGNMENT
    header.is_whole = data_start + data_bytes <= file_bytes
    # A tensor ends where the next begins, which holds for types that are newer than this code too.
    places = [*sorted(offsets.items(), key=lambda item: item[1]), ("", file_bytes - reader.at)]
    header.tensors = {name: max(end - at, 0) for (name, at), (_, end) in itertools.pairwise(places)}
    return header


def read(path: Path) -> Header:
    """Raises OSError or ValueError."""
    with _mapped(path) as content:
        return parse(content, len(content))


def is_whole(path: Path) -> bool:
    """False for a converted file that is missing, cut short or has a damaged header."""
    try:
        status = path.stat()
        return _is_whole(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except _DAMAGED:
        return False


@functools.lru_cache(maxsize=8)
def _is_whole(path: Path, version_of_file: object) -> bool:
    """Cached, because a start asks several times and each answer reads through the whole vocabulary."""
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(MAGIC) and int.from_bytes(start[4:], "little") > 3:
        return True  # a newer version than Stoker reads, so only the engine can tell
    return read(path).is_whole


def gguf_metadata(path: Path) -> dict[str, Any]:
    """The scalar keys that precede the tokenizer's arrays."""
    return {key: value for key, value in entries(path, past_tokenizer=False) if not isinstance(value, list)}


def entries(path: Path, *, past_tokenizer: bool = True) -> Iterator[tuple[str, Any]]:
    """Each key and value. A damaged file gives what could be read: the engine judges what loads."""
    with contextlib.suppress(*_DAMAGED), _mapped(path) as content:
        yield from _Reader(content).entries(keep_all=True, past_tokenizer=past_tokenizer)


def without_tensors(start: bytes, header: Header) -> bytes:
    """A file with this header's keys and an empty tensor of each type: an engine reads it, then gives up."""
    # Renaming this key keeps the engine from looking for the other shards.
    keys = start[24 : header.keys_end].replace(b"split.count", b"split.COUNT")
    tensors = [struct.pack("<Q4sIQIQ", 4, b"t%03d" % (kind % 1000), 1, 0, kind, 0) for kind in header.types]
    counts = struct.pack("<Q", len(tensors)) + start[16:24]
    return start[:8] + counts + keys + b"".join(tensors) + bytes(64)


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


class _Reader:
    def __init__(self, content: bytes | mmap.mmap) -> None:
        self._content = content
        self.at = 0
        magic, version, self.tensor_count, self._key_count = self.unpack("4sIQQ")
        if magic != MAGIC or version not in (2, 3):
            raise ValueError("it is not a GGUF file of version 2 or 3")

    def entries(self, *, keep_all: bool, past_tokenizer: bool = True) -> Iterator[tuple[str, Any]]:
        for _ in range(self._key_count):
            key = self.value(_STRING)
            (kind,) = self.unpack("I")
            if kind == _ARRAY and key.startswith("tokenizer.") and not past_tokenizer:
                return
            yield key, self._array(keep_all) if kind == _ARRAY else self.value(kind)

    def unpack(self, form: str) -> tuple[Any, ...]:
        try:
            start = self._skip(struct.calcsize(f"<{form}"))
        except struct.error:
            raise ValueError("the header is damaged") from None
        return struct.unpack_from(f"<{form}", self._content, start)

    def value(self, kind: int) -> Any:
        if kind != _STRING:
            return self.unpack(_SCALARS[kind])[0]
        start = self._skip(self.unpack("Q")[0])
        return self._content[start : self.at].decode(errors="replace")

    def _array(self, keep_all: bool) -> list[Any] | int:
        kind, count = self.unpack("IQ")
        if keep_all or count <= _MAX_KEPT_ITEMS:
            return [self.value(kind) for _ in range(count)]
        if kind != _STRING:
            self._skip(count * struct.calcsize(_SCALARS[kind]))
            return int(count)
        # A start walks up to a million strings here, so the loop does the least that it can.
        at = self.at
        content = self._content
        length_at = struct.Struct("<Q").unpack_from
        try:
            for _ in range(count):
                at += 8 + length_at(content, at)[0]
        except struct.error:
            raise CutShort from None
        self._skip(at - self.at)
        return int(count)

    def _skip(self, count: int) -> int:
        """Move on by `count` bytes, and return where they began."""
        start = self.at
        self.at += count
        if self.at > len(self._content):
            raise CutShort
        return start

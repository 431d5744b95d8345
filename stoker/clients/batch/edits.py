"""Noticing that someone has edited an output, and keeping their version before it is overwritten."""

import itertools
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

from stoker.clients import codec
from stoker.clients.client import log
from stoker.clients.files import digest_of, replacing

_CHECKSUM = re.compile(rb',"checksum":"([0-9a-f]{8})"\}')
_CHECKSUM_BYTES = len(',"checksum":"12345678"}')
_FIELDS_OF_ANY_LINE = {"id", "line", "batch", "usage", "response", "lowered_max_tokens"}
_FIELDS_OF_A_FAILURE = _FIELDS_OF_ANY_LINE | {"error"}
_FIELDS_OF_AN_ANSWER = _FIELDS_OF_ANY_LINE | {"text", "finish_reason", "parsed", "embedding"}


def keep_a_copy(path: Path) -> None:
    """As NAME.edited-1.EXT, or with the next number. A version that is kept already is not kept again."""
    if not path.exists() or not path.stat().st_size:
        return
    for count in itertools.count(1):
        kept = path.with_stem(f"{path.stem}.edited-{count}")
        if not kept.exists():
            with replacing(kept, mode_of=path) as copy, path.open("rb") as file:
                shutil.copyfileobj(file, copy)
            break
        if digest_at(kept) == digest_at(path):
            break
    log.warning("%s may hold your edits, so it is kept as %s.", path, kept)


def digest_at(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return digest_of(file)


def line_with_checksum(result: dict[str, Any]) -> bytes:
    """A line of the results file. Its last field is the CRC-32 of the bytes before that field."""
    fields = {name: value for name, value in result.items() if name != "checksum"}
    start = codec.line(fields).removesuffix(b"}\n")
    return start + b',"checksum":"%08x"}\n' % zlib.crc32(start)


def is_edited(line: bytes, result: dict[str, Any]) -> bool:
    """In the lines of earlier releases, which have no checksum, only an added field shows."""
    if "checksum" not in result:
        usual = _FIELDS_OF_A_FAILURE if "error" in result else _FIELDS_OF_AN_ANSWER
        return not result.keys() <= usual
    line = line.rstrip()
    found = _CHECKSUM.fullmatch(line[-_CHECKSUM_BYTES:])
    return not found or int(found[1], 16) != zlib.crc32(line[:-_CHECKSUM_BYTES])

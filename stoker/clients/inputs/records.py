"""Cutting CSV into its records, whose quoted cells may run over many lines, and a record into its cells."""

import functools
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from stoker.clients.inputs.cells import without_stray_spaces
from stoker.clients.inputs.lines import STRAY_MARKS
from stoker.clients.inputs.rows import MAX_ROW_CHARS

_PIECE_CHARS = 1 << 20
_INSIDE_QUOTES = '[^"]*(?:""[^"]*)*'


class Record(NamedTuple):
    line: int
    last_line: int
    text: str | None  # None if it is too long to hold
    is_closed: bool = True  # False if the file ends inside its quotes


def records(text: IO[str], separator: str, first_line: int) -> Iterator[Record]:
    """`text` stands at the start of the line with that number."""
    # Each match is a quoted cell. Its group is the closing quote, and is empty if the cell is still open.
    quoted = re.compile(rf'(?:\A|{re.escape(separator)}) *"{_INSIDE_QUOTES}("?)')
    line = first_line
    while start := text.readline(_PIECE_CHARS):
        piece = start.lstrip(STRAY_MARKS)
        pieces = []
        size = 0
        last_line = line
        in_quotes = False
        while piece:
            size += len(piece)
            if size <= MAX_ROW_CHARS:
                pieces.append(piece)
            if '"' in piece:
                closings = quoted.findall(f'"{piece}' if in_quotes else piece)
                in_quotes = "" in closings
            if piece.endswith("\n"):
                if not in_quotes:
                    break
                last_line += 1
            piece = text.readline(_PIECE_CHARS)
        whole = "".join(pieces).replace("\0", "").strip(STRAY_MARKS).removesuffix("\n")
        yield Record(line, last_line, whole if size <= MAX_ROW_CHARS else None, not in_quotes)
        line = last_line + 1


def split(record: str, separator: str, *, is_padded: bool) -> list[str] | None:
    """None if a cell has text after its closing quote. What stands in quotes is kept exactly."""
    tidy = str.strip if is_padded else without_stray_spaces
    if '"' not in record:
        return [tidy(cell) for cell in record.split(separator)]
    cells = []
    at = 0
    while at <= len(record):
        found = _cell_pattern(separator).match(record, at)
        if not found:
            return None
        quoted, bare = found.groups()
        cells.append(tidy(bare) if quoted is None else quoted.replace('""', '"'))
        at = found.end() + len(separator)
    return cells


@functools.cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    mark = re.escape(separator)
    return re.compile(rf' *"({_INSIDE_QUOTES})" *(?={mark}|\Z)|(?! *")([^{mark}]*)')

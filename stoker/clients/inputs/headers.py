"""Which line of a table is its header."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import IO

from stoker.clients.errors import ClientError
from stoker.clients.inputs.cells import plain_name
from stoker.clients.inputs.lines import FENCE, numbered
from stoker.clients.inputs.rows import MAX_ROW_CHARS, Reading

HEADER_WITHIN_LINES = 30

_MOST_HEADER_LINES = 8  # a quoted name may run over several, as a survey's questions do


@dataclass
class Header:
    """A line near the top of a table, as it would be read if it were the header."""

    line: int
    separator: str  # empty in a workbook
    cells: list[str]
    lines: int = 1

    @property
    def names(self) -> list[str]:
        return [plain_name(cell) for cell in self.cells]

    @property
    def alone(self) -> bool:
        return len(self.cells) == 1

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return max((place for place, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def is_remark(self) -> bool:
        """A comment, a code fence or Excel's `sep=`."""
        first = self.cells[0] if self.cells else ""
        return first.startswith(("# ", "sep=")) or bool(FENCE.fullmatch(first))


def top_lines(text: IO[str], separators: str = ",\t;|", *, as_released: bool = False) -> list[Header]:
    """The first lines of a text, each cut at each of the separators."""
    most_lines = 1 if as_released else _MOST_HEADER_LINES
    top = [
        (number, line)
        for number, line in islice(numbered(text), HEADER_WITHIN_LINES)
        if isinstance(line, str)
    ]
    lines = [line.replace("\0", "")[:100_000] for _, line in top]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    headers = []
    for place, (number, _) in enumerate(top):
        for separator in separators:
            reader = csv.reader(lines[place : place + most_lines], delimiter=separator, skipinitialspace=True)
            cells = next(reader)
            if reader.line_num > 1 and any(cell.endswith("\n") for cell in cells):  # an unclosed quote
                reader = csv.reader([lines[place]], delimiter=separator, skipinitialspace=True)
                cells = next(reader)
            headers.append(Header(number, separator, cells, reader.line_num))
    return headers


def best_header(top: Sequence[Header], wanted: Sequence[str], *, as_released: bool = False) -> Header | None:
    """The first line that names the most wanted column. A title or Excel's `sep=` may come before it.

    `as_released` finds the header that the first release did, whose results count the rows below it.
    """
    names = [plain_name(name) for name in wanted]
    best = None
    filled = (header for header in top if header.filled)
    for _, readings in groupby(filled, lambda header: header.line):
        found = [
            (rank, header) for header in readings for rank, name in enumerate(names) if name in header.names
        ]
        here = min(found, key=lambda one: (one[0], -len(one[1].cells)), default=None)
        if best:  # a word on its own is a title, if a better header follows it
            return here[1] if here and (here[0] < best[0] or not (here[1].alone or as_released)) else best[1]
        # Under `prompt` alone, a line such as `prompt, in short` is a prompt.
        if here and (here[0] == 0 if as_released else not here[1].alone or here[1].names == ["prompt"]):
            return here[1]
        best = here
    return best and best[1]


def check_header(header: Header, top: Sequence[Header], reading: Reading, name: str) -> None:
    """Refuse a header that may be a row of data, or that has a needed column twice."""
    known = {plain_name(column) for column in reading.known_columns}
    if len(known.intersection(header.names)) < 2 and (rival := _rival(header, top)):
        word = next(word for word in map(plain_name, reading.wanted) if word in header.names)
        raise ClientError(
            f"{no_column(name, rival, reading)} Line {header.line} has `{word}` too, but may be a row of "
            "data: if it is the header, delete the lines above it."
        )
    for column in map(plain_name, reading.template.fields if reading.template else reading.wanted):
        if header.names.count(column) > 1:
            raise ClientError(f"{name}, line {header.line}, has two `{column}` columns.")


def no_column(name: str, header: Header, reading: Reading) -> str:
    flag = "--template" if reading.template else "--column"
    return (
        f"{name} has no `{reading.wanted[0]}` column (see {flag}). It has: {', '.join(header.filled)[:300]}."
    )


def likely_header(top: Sequence[Header]) -> Header | None:
    """For a message: the first line that is about as wide as the lines of the table."""
    lines = [line for line in top if line.filled and not line.is_remark]
    several = [line for line in lines if len(line.filled) > 1]
    if not lines:
        return None
    if len({line.line for line in several}) * 2 < len({line.line for line in lines}):
        return lines[0]
    return max((line for line in several if line.line == several[0].line), key=lambda line: line.width)


def _rival(header: Header, top: Sequence[Header]) -> Header | None:
    """A line above `header` that could be the header instead. A title is narrower, or stands apart."""
    above = [line for line in top if line.line < header.line and line.filled and not line.is_remark]
    if not above:
        return None
    widths = {line.separator: line.width for line in top if line.line == header.line}
    blank_lines = {line.line for line in top if not line.filled}
    stands_apart = header.line - 1 in blank_lines and header.line + header.lines not in blank_lines
    for line in above:
        width = widths[line.separator]
        # Where cells are written out, a table's lines all have as many, and a title need not.
        is_title = stands_apart and line.separator and len(line.cells) != len(header.cells)
        is_comparable = line.separator == header.separator or width > 1 or header.alone
        if len(line.filled) > 1 and line.width >= width and is_comparable and not is_title:
            return line
    if header.width == 1:
        return None if stands_apart else above[0]
    # In a table of one column, a row may have a comma in it.
    below = [line for line in top if line.line > header.line and line.separator == header.separator]
    single = [line for line in below if line.filled and line.alone and not line.is_remark]
    if header.separator and not stands_apart and len(single) > sum(line.width > 1 for line in below):
        return above[0]
    return None

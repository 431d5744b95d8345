"""Which line of a table is its header."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, groupby, islice
from typing import IO, NamedTuple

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
    def has_one_cell(self) -> bool:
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
        return first.lower().startswith(("# ", "sep=")) or bool(FENCE.fullmatch(first))


class Match(NamedTuple):
    """A line that names a wanted column."""

    rank: int  # the column's place among the wanted ones: 0 is the best
    header: Header


def top_lines(text: IO[str], separators: str = ",\t;|", most_lines: int = _MOST_HEADER_LINES) -> list[Header]:
    """The first lines of a text, each cut at each of the separators. A header may span `most_lines`."""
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


def best_header(top: Sequence[Header], wanted: Sequence[str]) -> Header | None:
    """The first line that names a wanted column. A title or Excel's `sep=` may come before it."""
    first, following = first_matches(top, wanted)
    if not first:
        return None
    # `prompt` alone is always the header: a line such as `prompt, in short` below it is a prompt.
    may_be_title = first.header.has_one_cell and first.header.names != ["prompt"]
    if may_be_title and following and (following.rank < first.rank or not following.header.has_one_cell):
        return following.header
    return first.header


def first_matches(top: Sequence[Header], wanted: Sequence[str]) -> tuple[Match | None, Match | None]:
    """The match of the first line that names a wanted column, and that of the next line with any text."""
    names = [plain_name(name) for name in wanted]
    lines = groupby((header for header in top if header.filled), lambda header: header.line)
    matches = (_best_match(list(readings), names) for _, readings in lines)
    matches_from_first = dropwhile(lambda match: match is None, matches)
    return next(matches_from_first, None), next(matches_from_first, None)


def _best_match(readings: list[Header], names: list[str]) -> Match | None:
    """Of one line cut at each separator: the reading with the best name, and then with the most cells."""
    for rank, name in enumerate(names):
        naming = [header for header in readings if name in header.names]
        if naming:
            return Match(rank, max(naming, key=lambda header: len(header.cells)))
    return None


def wanted_name_in(header: Header, reading: Reading) -> str:
    """The wanted column by which the header was found."""
    return next(name for name in map(plain_name, reading.wanted) if name in header.names)


def check_header(header: Header, top: Sequence[Header], reading: Reading, name: str) -> None:
    """Refuse a header that may be a row of data, or that has a needed column twice."""
    known = {plain_name(column) for column in reading.known_columns}
    is_certain = len(known.intersection(header.names)) >= 2
    other = None if is_certain else _other_header(header, top)
    if other:
        raise ClientError(
            f"{no_column(name, other, reading)} Line {header.line} has `{wanted_name_in(header, reading)}` "
            "too, but may be a row of data: if it is the header, delete the lines above it."
        )
    needed = reading.template.fields if reading.template else reading.wanted
    for column in map(plain_name, needed):
        if header.names.count(column) > 1:
            raise ClientError(f"{name}, line {header.line}, has two `{column}` columns.")


def no_column(name: str, header: Header, reading: Reading) -> str:
    flag = "--template" if reading.template else "--column"
    return (
        f"{name} has no `{reading.wanted[0]}` column (see {flag}). It has: {', '.join(header.filled)[:300]}."
    )


def likely_header(top: Sequence[Header]) -> Header | None:
    """The line whose cells an error lists as the columns, when no line names a wanted one."""
    filled = [line for line in top if line.filled and not line.is_remark]
    if not filled:
        return None
    wide = [line for line in filled if len(line.filled) > 1]
    has_one_column = len({line.line for line in wide}) * 2 < len({line.line for line in filled})
    if has_one_column:
        return filled[0]
    readings_of_first = [line for line in wide if line.line == wide[0].line]
    return max(readings_of_first, key=lambda line: line.width)


def _other_header(header: Header, top: Sequence[Header]) -> Header | None:
    """A line above `header` that could be the header instead. A title is narrower, or stands apart."""
    above = [line for line in top if line.line < header.line and line.filled and not line.is_remark]
    if not above:
        return None
    # A blank line before the header sets the table apart, unless the file has one between all its rows.
    blank_lines = {line.line for line in top if not line.filled}
    stands_apart = header.line - 1 in blank_lines and header.line + header.lines not in blank_lines
    for line in above:
        # In CSV all lines of a table have the same number of cells, and a title need not.
        is_title = stands_apart and line.separator and len(line.cells) != len(header.cells)
        if not is_title and _is_as_wide(line, header, top):
            return line
    if not stands_apart and _is_in_one_column(header, top):
        return above[0]
    return None


def _is_as_wide(line: Header, header: Header, top: Sequence[Header]) -> bool:
    """Whether `line` has several cells, and no fewer than the header's line cut at the same separator."""
    width = next(one.width for one in top if one.line == header.line and one.separator == line.separator)
    is_comparable = line.separator == header.separator or width > 1 or header.has_one_cell
    return is_comparable and len(line.filled) > 1 and line.width >= width


def _is_in_one_column(header: Header, top: Sequence[Header]) -> bool:
    """Whether the table has one column, so that `header` may be a row of it, perhaps with a comma."""
    if header.width == 1:
        return True
    below = [line for line in top if line.line > header.line and line.separator == header.separator]
    narrow = [line for line in below if line.filled and line.has_one_cell and not line.is_remark]
    wide = [line for line in below if line.width > 1]
    return bool(header.separator) and len(narrow) > len(wide)

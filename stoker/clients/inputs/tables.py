"""CSV and TSV with a header, as spreadsheets and people write them."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, zip_longest
from typing import IO, Any

from stoker.clients.inputs.cells import Cells, as_text, distinct, plain_name
from stoker.clients.inputs.lines import FENCE, Values, numbered
from stoker.clients.inputs.rows import MAX_ROW_CHARS, TOO_LONG, BadRow

HEADER_WITHIN_LINES = 30

_MOST_HEADER_LINES = 8  # a quoted name may run over several, as a survey's questions do

Notice = Callable[[str], None]
_Line = tuple[int, str | BadRow]


@dataclass
class Header:
    line: int
    separator: str
    cells: list[str]
    lines: int = 1

    @property
    def names(self) -> list[str]:
        return [plain_name(cell) for cell in self.cells]

    @property
    def alone(self) -> bool:
        return len(self.cells) == 1


def best_header(
    lines: Iterable[Header], wanted: Sequence[str], *, as_released: bool = False
) -> Header | None:
    """The first line that names the most wanted column. A title or Excel's `sep=` may come before it."""
    names, best = [plain_name(name) for name in wanted], None
    filled = (header for header in lines if any(map(str.strip, header.cells)))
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


def find_header(
    text: IO[str], wanted: Sequence[str], separators: str = ",\t;|", *, as_released: bool = False
) -> Header | None:
    """`as_released` finds the header that the first release did, whose results count the rows below it."""
    most_lines = 1 if as_released else _MOST_HEADER_LINES
    top = [
        (number, line)
        for number, line in islice(numbered(text), HEADER_WITHIN_LINES)
        if isinstance(line, str)
    ]
    lines = [line.replace("\0", "")[:100_000] for _, line in top]

    def headers() -> Iterator[Header]:
        for place, (number, _) in enumerate(top):
            for separator in separators:
                reader = csv.reader(
                    lines[place : place + most_lines], delimiter=separator, skipinitialspace=True
                )
                cells = next(reader)
                if reader.line_num > 1 and any(cell.endswith("\n") for cell in cells):  # an unclosed quote
                    reader = csv.reader([lines[place]], delimiter=separator, skipinitialspace=True)
                    cells = next(reader)
                yield Header(number, separator, cells, reader.line_num)

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    return best_header(headers(), wanted, as_released=as_released)


def read_table(text: IO[str], header: Header, notice: Notice) -> Values:
    lines = numbered(text)
    above = [
        (number, [str(line).strip(f"{header.separator} \n")]) for number, line in islice(lines, header.line)
    ]
    deque(islice(lines, header.lines - 1), maxlen=0)
    return as_cells(chain(above, _records(lines, header, notice)), header, notice)


def as_cells(rows: Iterable[tuple[int, Sequence[Any] | BadRow]], header: Header, notice: Notice) -> Values:
    """The rows below the header, by their columns' names. `rows` starts at the top of the file."""
    names, columns = header.names, distinct(cell.strip() for cell in header.cells)
    for number, given in rows:
        if isinstance(given, BadRow):
            yield number, given
            continue
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in given]
        text = "".join(map(as_text, cells))
        if not text or FENCE.fullmatch(text) or number == header.line:
            continue
        if number < header.line:
            if not text.startswith("sep="):
                notice(f"line {header.line} is taken for the header, and what stands above it is passed over")
            continue
        if not header.alone and plain_name(cells[0]) == names[0] and [*map(plain_name, cells)] == names:
            notice(f"line {number} repeats the header, and is passed over")
            continue
        row = Cells(zip_longest(columns, cells[: len(columns)]))
        for place in (place for place, name in enumerate(names) if not name):
            if row[columns[place]] in (None, ""):  # the trailing separator that some programs write
                del row[columns[place]]
        if extra := [
            (place, cell) for place, cell in enumerate(cells, 1) if place > len(columns) and as_text(cell)
        ]:
            row.update((f"column_{place}", cell) for place, cell in extra)
            if header.separator:
                count = f"it has {len(cells)} cells and the header has {len(columns)}"
                row.problem = f"{count}: put quotes around a cell that holds {header.separator!r}"
        yield number, row


def _records(
    lines: Iterator[_Line], header: Header, notice: Notice
) -> Iterator[tuple[int, list[str] | BadRow]]:
    """A quote that is never closed spoils its own line: the lines it swallowed are read again."""
    unread: deque[_Line] = deque()
    taken: list[_Line] = []

    def take() -> Iterator[str]:
        while item := unread.popleft() if unread else next(lines, None):
            taken.append(item)
            if isinstance(item[1], BadRow):
                raise csv.Error(TOO_LONG)
            yield item[1].replace("\0", "")

    while True:
        taken.clear()
        try:
            cells = next(
                csv.reader(take(), delimiter=header.separator, skipinitialspace=True, strict=True), None
            )
        except csv.Error:
            unread.extendleft(reversed(taken[1:]))
            number, line = taken[0]
            yield number, line if isinstance(line, BadRow) else _unquoted(line, header)
            continue
        if cells is None:
            return
        number, line = taken[0]
        needed = len(header.cells) - 1
        looks_like_rows = all(str(one).count(header.separator) >= needed for _, one in taken)
        if len(taken) > 1 and looks_like_rows and (needed or header.separator == "\t"):
            notice(
                f"lines {number} to {taken[-1][0]} are read as one row, because a quote opens on the first "
                "and closes on the last. If they are several, quote each such cell and double its own"
            )
        # With one column there is nothing to separate, and people leave their commas unquoted.
        typed = header.alone and len(cells) > 1 and len(taken) == 1
        yield number, [str(line)] if typed else cells


def _unquoted(line: str, header: Header) -> list[str] | BadRow:
    """Read a line that breaks CSV's rules for quotes, where it can mean only one thing."""
    padded = re.sub(rf'" +(?={re.escape(header.separator)}|$)', '"', line)
    try:
        return next(csv.reader([padded], delimiter=header.separator, skipinitialspace=True, strict=True))
    except csv.Error:
        if line.count('"') % 2 == 0 and (header.alone or header.separator == "\t"):
            return [line] if header.alone else line.split("\t")
    return BadRow("a quoted cell is not closed, or has text after its closing quote")

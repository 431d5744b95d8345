"""The rows of a table, by their columns' names. CSV is read as spreadsheets and people write it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import IO, Any

from stoker.clients.errors import BadRow
from stoker.clients.inputs.cells import (
    Cells,
    Shown,
    as_text,
    distinct,
    plain_name,
    unescape_formula,
    without_stray_spaces,
)
from stoker.clients.inputs.headers import Header
from stoker.clients.inputs.lines import FENCE, Unreadable, Values, numbered
from stoker.clients.inputs.records import Record, records, split
from stoker.clients.inputs.rows import TOO_LONG

Notice = Callable[[str], None]

# The last columns of a table that `stoker batch` wrote.
_OWN_COLUMNS = re.compile(r",(finish_reason|embedding)(_\d+)?,error(_\d+)?(,|$)")


def read_table(text: IO[str], header: Header, notice: Notice) -> Values:
    top = _read_through_header(text, header)
    if any(_has_content(line, header.separator) for line in top[: header.line - 1]):
        notice(above_the_header(header))
    # Spaces after the header's separators show that the file is laid out with them.
    is_padded = f"{header.separator} " in re.sub('"[^"]*"', "", top[header.line - 1])
    is_own_output = bool(_OWN_COLUMNS.search(",".join(header.names)))

    def rows() -> Iterator[tuple[int, list[str] | BadRow]]:
        for record in records(text, header.separator, len(top) + 1):
            cells = _cells_of(record, header, is_padded, notice)
            if is_own_output and not isinstance(cells, BadRow):
                cells = [unescape_formula(cell) for cell in cells]
            yield record.line, cells

    names = [unescape_formula(cell) for cell in header.cells] if is_own_output else header.cells
    return as_cells(rows(), Header(header.line, header.separator, names), notice)


def _read_through_header(text: IO[str], header: Header) -> list[str]:
    return [str(line) for _, line in islice(numbered(text), header.line + header.lines - 1)]


def _has_content(line: str, separator: str) -> bool:
    is_markup = FENCE.fullmatch(line) or line.lower().startswith("sep=")
    return bool(line.strip(f"{separator} \n")) and not is_markup


def count_rows(text: IO[str], header: Header) -> Iterator[None]:
    """One item for each row, without the work of reading it."""
    top = _read_through_header(text, header)
    header_text = top[-1].rstrip("\n")
    for record in records(text, header.separator, len(top) + 1):
        if record.text and record.text != header_text and record.text.strip(f'{header.separator} "`'):
            yield None


def above_the_header(header: Header) -> str:
    return f"line {header.line} is taken for the header, and what stands above it is passed over"


def as_cells(rows: Iterable[tuple[int, Sequence[Any] | BadRow]], header: Header, notice: Notice) -> Values:
    """`rows` are those below the header."""
    names = header.names
    columns = distinct(cell.strip() for cell in header.cells)
    unnamed = [column for column, name in zip(columns, names, strict=True) if not name]
    for number, cells in rows:
        if isinstance(cells, BadRow):
            yield number, cells
            continue
        if _is_blank(cells):
            continue
        if _repeats_header(cells, names):
            notice(f"line {number} repeats the header, and is passed over")
            continue
        row = Cells(zip_longest(columns, cells[: len(columns)]))
        for column in unnamed:
            if row[column] in (None, ""):  # the trailing separator that some programs write
                del row[column]
        surplus = enumerate(cells[len(columns) :], len(columns) + 1)
        extra = {f"column_{place}": cell for place, cell in surplus if cell not in (None, "")}
        row.update(extra)
        if extra and header.separator:
            count = f"it has {len(cells)} cells and the header has {len(columns)}"
            row.problem = f"{count}: put quotes around a cell that holds {header.separator!r}"
        yield number, row


def _repeats_header(cells: Sequence[Any], names: list[str]) -> bool:
    if len(names) == 1 or plain_name(cells[0]) != names[0]:  # the first cell settles most rows cheaply
        return False
    return [plain_name(cell) for cell in cells] == names


def _is_blank(cells: Sequence[Any]) -> bool:
    text = "".join(map(as_text, cells))
    if text.strip():
        return bool(FENCE.fullmatch(text))
    return not any(isinstance(cell, Shown) and cell.problem for cell in cells)


def _cells_of(record: Record, header: Header, is_padded: bool, notice: Notice) -> list[str] | BadRow:
    if not record.is_closed:
        raise _unclosed(record)
    is_one_line = record.line == record.last_line
    if record.text is None:
        return BadRow(TOO_LONG if is_one_line else f"{TOO_LONG}, and ends on line {record.last_line}")
    cells = split(record.text, header.separator, is_padded=is_padded)
    if cells is None:
        return _with_stray_quotes(record, record.text, header)
    if is_one_line:
        # With one column there is nothing to separate, and people leave their commas unquoted.
        return [without_stray_spaces(record.text)] if header.has_one_cell and len(cells) > 1 else cells
    separators = len(header.cells) - 1
    looks_like_rows = all(line.count(header.separator) >= separators for line in record.text.split("\n"))
    if looks_like_rows and (separators or header.separator == "\t"):
        notice(
            f"lines {record.line} to {record.last_line} are read as one row, because a quote opens on the "
            "first and closes on the last. If they are several, quote each such cell and double its own"
        )
    return cells


def _with_stray_quotes(record: Record, text: str, header: Header) -> list[str] | BadRow:
    """Read a record that breaks CSV's rules for quotes, where it can mean only one thing."""
    if record.line != record.last_line or text.count('"') % 2:
        raise _unclosed(record)
    if header.has_one_cell:
        return [without_stray_spaces(text)]
    if header.separator == "\t":
        return [without_stray_spaces(cell) for cell in text.split("\t")]
    return BadRow("a quoted cell has text after its closing quote")


def _unclosed(record: Record) -> Unreadable:
    return Unreadable(
        f"line {record.line}, opens a quote that is not closed at the end of its cell, so nobody can tell "
        'where the row ends. Close it, and write a quote inside a cell as ""'
    )

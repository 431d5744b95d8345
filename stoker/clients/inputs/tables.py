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
    unguarded,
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
    top = [str(line) for _, line in islice(numbered(text), header.line + header.lines - 1)]
    for line in top[: header.line - 1]:
        if line.strip(f"{header.separator} \n") and not (FENCE.fullmatch(line) or line.startswith("sep=")):
            notice(above_the_header(header))
    # Spaces after the header's separators show that the file is laid out with them.
    is_padded = f"{header.separator} " in re.sub('"[^"]*"', "", top[header.line - 1])
    rows: Iterable[tuple[int, list[str] | BadRow]] = (
        (record.line, _cells_of(record, header, is_padded, notice))
        for record in records(text, header.separator, len(top) + 1)
    )
    if _OWN_COLUMNS.search(",".join(header.names)):
        header = Header(header.line, header.separator, [unguarded(cell) for cell in header.cells])
        rows = (
            (line, cells if isinstance(cells, BadRow) else [unguarded(cell) for cell in cells])
            for line, cells in rows
        )
    return as_cells(rows, header, notice)


def count_rows(text: IO[str], header: Header) -> Iterator[None]:
    """One item for each row, without the work of reading it."""
    top = [str(line) for _, line in islice(numbered(text), header.line + header.lines - 1)]
    repeated = top[-1].rstrip("\n")
    for record in records(text, header.separator, len(top) + 1):
        if record.text and record.text != repeated and record.text.strip(f'{header.separator} "`'):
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
        if not header.alone and plain_name(cells[0]) == names[0] and [*map(plain_name, cells)] == names:
            notice(f"line {number} repeats the header, and is passed over")
            continue
        row = Cells(zip_longest(columns, cells[: len(columns)]))
        for column in unnamed:
            if row[column] in (None, ""):  # the trailing separator that some programs write
                del row[column]
        beyond = enumerate(cells[len(columns) :], len(columns) + 1)
        extra = {f"column_{place}": cell for place, cell in beyond if cell not in (None, "")}
        row.update(extra)
        if extra and header.separator:
            count = f"it has {len(cells)} cells and the header has {len(columns)}"
            row.problem = f"{count}: put quotes around a cell that holds {header.separator!r}"
        yield number, row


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
        return [without_stray_spaces(record.text)] if header.alone and len(cells) > 1 else cells
    needed = len(header.cells) - 1
    looks_like_rows = all(line.count(header.separator) >= needed for line in record.text.split("\n"))
    if looks_like_rows and (needed or header.separator == "\t"):
        notice(
            f"lines {record.line} to {record.last_line} are read as one row, because a quote opens on the "
            "first and closes on the last. If they are several, quote each such cell and double its own"
        )
    return cells


def _with_stray_quotes(record: Record, text: str, header: Header) -> list[str] | BadRow:
    """Read a record that breaks CSV's rules for quotes, where it can mean only one thing."""
    if record.line != record.last_line or text.count('"') % 2:
        raise _unclosed(record)
    if header.alone:
        return [without_stray_spaces(text)]
    if header.separator == "\t":
        return [without_stray_spaces(cell) for cell in text.split("\t")]
    return BadRow("a quoted cell has text after its closing quote")


def _unclosed(record: Record) -> Unreadable:
    return Unreadable(
        f"line {record.line}, opens a quote that is not closed at the end of its cell, so nobody can tell "
        'where the row ends. Close it, and write a quote inside a cell as ""'
    )

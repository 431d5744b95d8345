"""Writing the table as a workbook, with the number formats, widths and hidden parts of an XLSX input."""

import datetime
import math
import re
from collections.abc import Sequence
from typing import Any, BinaryIO

from stoker.clients.batch.joining import Joined
from stoker.clients.errors import ClientError
from stoker.clients.extras import require
from stoker.clients.inputs.cells import Cells, ColumnLayout, Shown, continued_name, plain_value, writable_text

MAX_ROWS = 1_048_575  # below the header
MAX_COLUMNS = 16_384
MAX_CELL_CHARS = 32_767

# XML cannot hold these, so Excel stores them as _x000B_, and escapes the `_` of text that looks like that.
_TO_ESCAPE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]|_(?=x[0-9A-Fa-f]{4}_)")
_ESCAPE_CHARS = len("_x000B_")


def check_size(rows: int = 0, columns: int = 0) -> None:
    for count, most, what in ((rows, MAX_ROWS, "rows"), (columns, MAX_COLUMNS, "columns")):
        if count > most:
            raise ClientError(f"An XLSX file holds at most {most:,} {what}: write CSV or Parquet.")


def write_xlsx(joined: Joined, file: BinaryIO) -> None:
    """A text that is too long for one cell goes on in further columns."""
    openpyxl = require("openpyxl", "An XLSX file")
    spans = [1] * len(joined.columns)  # how many of the sheet's columns each column takes
    for values in joined:
        spans = [max(span, len(_parts(value))) for span, value in zip(spans, values, strict=True)]
    check_size(columns=sum(spans))
    names = [
        continued_name(name, part) if part else name
        for name, span in zip(joined.columns, spans, strict=True)
        for part in range(span)
    ]

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    for place, name in enumerate(names, 1):
        layout = joined.source.layouts.get(name, ColumnLayout())
        if layout != ColumnLayout():
            column = sheet.column_dimensions[openpyxl.utils.get_column_letter(place)]
            column.width = layout.width
            column.hidden = layout.is_hidden

    def append(values: Sequence[Any], spans: Sequence[int]) -> None:
        cells: list[Any] = []
        for value, span in zip(values, spans, strict=True):
            made = [openpyxl.cell.WriteOnlyCell(sheet, part) for part in _parts(value)[:span]]
            for cell in made:
                _format(cell, value)
            cells += made + [None] * (span - len(made))
        sheet.append(cells)

    append(names, [1] * len(names))
    for line, (row, result) in enumerate(joined.pairs(), 2):
        if isinstance(row.record, Cells) and row.record.is_hidden:
            sheet.row_dimensions[line].hidden = True
        append(joined.cells(row, result), spans)
    book.save(file)


def _format(cell: Any, value: Any) -> None:
    if isinstance(cell.value, str):
        is_error = isinstance(value, Shown) and value.is_error
        cell.data_type = "e" if is_error else "s"  # or text that begins with `=` would be a formula
    if isinstance(value, Shown):
        cell.number_format = value.number_format


def _parts(given: Any) -> list[Any]:
    """What to put into a cell, and into those after it."""
    value = plain_value(given)
    if value is None or value == "":
        return []
    # Excel keeps 15 digits, so a longer number is written as text, unless it came from a workbook.
    if isinstance(value, int | float) and (abs(value) < 1e15 or isinstance(given, Shown)):
        return [value]
    is_moment = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    if is_moment and not getattr(value, "tzinfo", None):
        return [value]
    text = re.sub("[\ufffe\uffff]", "\ufffd", writable_text(value))
    parts = []
    while text:
        size = _chars_that_fit(text)
        parts.append(_escaped(text[:size]))
        text = text[size:]
    return parts


def _chars_that_fit(text: str) -> int:
    """How much of the text's start one cell holds, once it is escaped."""
    size = min(len(text), MAX_CELL_CHARS)
    while True:
        excess = _length_in_excel(_escaped(text[:size])) - MAX_CELL_CHARS
        if excess <= 0:
            return size
        size -= math.ceil(excess / _ESCAPE_CHARS)


def _escaped(text: str) -> str:
    return _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _length_in_excel(text: str) -> int:
    """An emoji counts as two."""
    return len(text.encode("utf-16-le")) // 2

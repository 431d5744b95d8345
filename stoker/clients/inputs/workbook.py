"""The table in an XLSX workbook: which sheet has it, and its rows."""

import contextlib
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import IO

import openpyxl

from stoker.clients.errors import ClientError
from stoker.clients.inputs.cells import (
    CONTINUED,
    Cells,
    ColumnLayout,
    as_text,
    distinct,
    plain_name,
    plain_value,
)
from stoker.clients.inputs.headers import (
    HEADER_WITHIN_LINES,
    Header,
    best_header,
    check_header,
    likely_header,
    no_column,
)
from stoker.clients.inputs.lines import Values
from stoker.clients.inputs.rows import Reading
from stoker.clients.inputs.tables import Notice, above_the_header, as_cells
from stoker.clients.inputs.worksheet import SheetRow, Worksheet, stored_rows, with_merges_filled


class Workbook:
    """The sheet that is asked for, else the first that has the wanted column, visible sheets first.

    `scratch` holds its parsed rows.
    """

    def __init__(
        self, file: IO[bytes], scratch: IO[bytes], name: str, reading: Reading, notice: Notice
    ) -> None:
        self._scratch = scratch
        self._name = name
        self._reading = reading
        self._notice = notice
        self._sheet, self._header = self._choose(self._candidates(_sheets_of(file)))
        self.title = self._sheet.title
        columns = distinct(cell.strip() for cell in self._header.cells)
        self.layouts: dict[str, ColumnLayout] = {
            column: self._sheet.layout(place) for place, column in enumerate(columns, 1)
        }

    def values(self) -> Values:
        is_hidden = False  # of the row that `as_cells` took last, which is the one that it yields

        def numbered() -> Iterator[tuple[int, list[object]]]:
            nonlocal is_hidden
            for row in self._rows_below_the_header():
                is_hidden = row.is_hidden
                yield row.line, row.cells

        continued = [column for column in self.layouts if CONTINUED.fullmatch(column)]
        for line, cells in as_cells(numbered(), self._header, self._notice):
            cells.is_hidden = is_hidden
            if is_hidden:
                self._notice("hidden rows are answered too: delete those that should not be")
            _join_long_texts(cells, continued)
            yield line, cells

    def _rows_below_the_header(self) -> Iterator[SheetRow]:
        rows = (row for row in stored_rows(self._scratch) if row.line > self._header.line)
        return with_merges_filled(rows, self._sheet.merges, len(self._header.cells))

    def _candidates(self, sheets: list[Worksheet]) -> list[Worksheet]:
        """A name wins over a number, which counts the visible tabs."""
        wanted = self._reading.sheet
        if wanted is None:
            return sheets
        exact = [sheet for sheet in sheets if sheet.title == wanted]
        alike = [sheet for sheet in sheets if plain_name(sheet.title) == plain_name(wanted)]
        visible = [sheet for sheet in sheets if not sheet.is_hidden]
        numbered = [sheet for number, sheet in enumerate(visible, 1) if str(number) == wanted.strip()]
        found = exact or alike or numbered
        if len(found) != 1:
            titles = ", ".join(repr(sheet.title) for sheet in sheets)[:300]
            raise ClientError(f"{self._name} has no sheet {wanted!r} (see --sheet). It has: {titles}.")
        return found

    def _choose(self, sheets: list[Worksheet]) -> tuple[Worksheet, Header]:
        tops = {}
        for sheet in sheets:
            with contextlib.closing(sheet.parse()) as rows:
                tops[sheet] = _top_lines(rows)
        headers = {sheet: best_header(top, self._reading.wanted) for sheet, top in tops.items()}
        found = {sheet: header for sheet, header in headers.items() if header}
        if not found:
            raise self._no_sheet(tops)
        refusals = []
        for sheet, header in found.items():
            sheet.store(self._scratch)
            top = _without_merged_titles(tops[sheet], header, sheet)
            try:
                check_header(header, top, self._reading, f"{self._name}, sheet {sheet.title!r},")
            except ClientError as refusal:
                refusals.append(refusal)
                continue
            self._announce(sheet, [other for other in found if other is not sheet])
            if any(line.filled for line in tops[sheet][: header.line - 1]):
                self._notice(above_the_header(header))
            return sheet, self._with_merged_names(header, sheet)
        raise refusals[0]

    def _no_sheet(self, tops: dict[Worksheet, list[Header]]) -> ClientError:
        headers = {sheet.title: likely_header(top) for sheet, top in tops.items()}
        lacks = [no_column(f"Sheet {title!r}", one, self._reading) for title, one in headers.items() if one]
        start = f"No sheet of {self._name} ({', '.join(headers)}) has the column."
        if self._reading.sheet is not None:
            return ClientError(
                lacks[0] if lacks else f"Sheet {next(iter(headers))!r} of {self._name} is empty."
            )
        return ClientError(" ".join([start, *lacks[:5]]))

    def _announce(self, sheet: Worksheet, others: list[Worksheet]) -> None:
        if others:
            self._notice(
                f"only the sheet {sheet.title!r} is read, though {others[0].title!r} has the column too "
                "(see --sheet)"
            )
        if sheet.is_hidden and self._reading.sheet is None:
            self._notice(f"the hidden sheet {sheet.title!r} is read, since no visible one has the column")

    def _with_merged_names(self, header: Header, sheet: Worksheet) -> Header:
        """A header may have two rows. A name that is merged over both is stored only in the upper one."""
        names = list(header.cells)
        top = _top_lines(stored_rows(self._scratch))
        for area in sheet.merges:
            if area.top < header.line <= area.bottom and area.left <= len(top[area.top - 1].cells):
                names += [""] * (area.left - len(names))
                names[area.left - 1] = top[area.top - 1].cells[area.left - 1]
        return Header(header.line, "", names)


def _sheets_of(file: IO[bytes]) -> list[Worksheet]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read anyway
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    with zipfile.ZipFile(file) as archive:
        # openpyxl gives this setting as true where the file does not have it.
        settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
    was_calculated = not re.search(rb'fullCalcOnLoad="(1|true)"', settings)
    sheets = (Worksheet(sheet, was_calculated) for sheet in book.worksheets)
    return sorted(sheets, key=lambda sheet: sheet.is_hidden)


def _top_lines(rows: Iterable[SheetRow]) -> list[Header]:
    """One for each of the first lines, blank ones too."""
    cells = {row.line: row.cells for row in takewhile(lambda row: row.line <= HEADER_WITHIN_LINES, rows)}
    return [
        Header(line, "", [as_text(cell) for cell in cells.get(line, ())])
        for line in range(1, max(cells, default=0) + 1)
    ]


def _without_merged_titles(top: list[Header], header: Header, sheet: Worksheet) -> list[Header]:
    """Above the header, text that is merged across columns is a title or names a group of columns."""
    titles = {area.top for area in sheet.merges if area.right > area.left and area.top < header.line}
    return [Header(line.line, "", []) if line.line in titles else line for line in top]


def _join_long_texts(row: Cells, continued: list[str]) -> None:
    """Put together a text that `stoker batch` wrote into several columns."""
    for column in continued:
        first = CONTINUED.sub(r"\1", column)
        rest = row.pop(column) if first in row else None
        if rest:
            row[first] = as_text(plain_value(row[first])) + as_text(plain_value(rest))

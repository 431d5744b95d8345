"""The cells of one sheet as Excel shows them, read a row at a time."""

import contextlib
import pickle
import warnings
from collections.abc import Generator, Iterator
from typing import IO, Any, NamedTuple

from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from stoker.clients.inputs.cells import ColumnLayout, Shown
from stoker.clients.inputs.formats import format_of_style, shown

_UNSAVED = "is a formula with no saved value: open the workbook in Excel or LibreOffice, and save it"


class SheetRow(NamedTuple):
    line: int
    cells: list[Any]
    is_hidden: bool


class Merge(NamedTuple):
    """Rows and columns are counted from 1."""

    top: int
    bottom: int
    left: int
    right: int


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """openpyxl's own way of reading by rows leaves out merges, hidden rows and formulas with no value."""

    def __init__(self, source: IO[bytes], sheet: Any, was_calculated: bool) -> None:
        super().__init__(source, sheet._shared_strings, data_only=True)
        self._book = sheet.parent
        self._was_calculated = was_calculated

    def parse_cell(self, element: Any) -> tuple[int, Any]:
        """The column and the content."""
        cell = super().parse_cell(element)
        number_format = format_of_style(self._book, cell["style_id"] or 0)
        formula = element.find(FORMULA_TAG)
        if formula is not None and self._is_unsaved(element):
            problem = f"cell {element.get('r', '')} {_UNSAVED}"
            return cell["column"], Shown("", f"={formula.text or ''}", number_format, problem=problem)
        if cell["data_type"] == "e" and cell["value"]:
            return cell["column"], Shown(cell["value"], cell["value"], number_format, is_error=True)
        return cell["column"], shown(cell["value"], number_format, self._book.epoch)

    def _is_unsaved(self, element: Any) -> bool:
        saved = element.findtext(VALUE_TAG)
        if element.get("t") in ("str", "inlineStr"):  # the value may be an empty text
            return False
        # XlsxWriter gives every formula the value 0, and asks Excel to calculate them on opening.
        return not saved or (saved == "0" and not self._was_calculated)


class Worksheet:
    def __init__(self, sheet: Any, was_calculated: bool) -> None:
        self.title: str = sheet.title
        self.is_hidden: bool = sheet.sheet_state != "visible"
        # These two are known only once `parse` has read the whole sheet.
        self.merges: list[Merge] = []
        self._columns: list[dict[str, str]] = []
        self._sheet = sheet
        self._was_calculated = was_calculated

    def parse(self) -> Generator[SheetRow, None, None]:
        """The rows that the file has. A merged area's content is only in its first cell."""
        with self._sheet._get_source() as source:
            parser = _Parser(source, self._sheet, self._was_calculated)
            for line, found in parser.parse():
                filled = {column: content for column, content in found if content is not None}
                cells = [filled.get(column) for column in range(1, max(filled, default=0) + 1)]
                yield SheetRow(line, cells, _is_hidden(parser.row_dimensions.pop(str(line), {})))
        areas = parser.merged_cells.mergeCell if parser.merged_cells else ()
        self.merges = sorted(Merge(one.min_row, one.max_row, one.min_col, one.max_col) for one in areas)
        self._columns = list(parser.column_dimensions.values())

    def store(self, file: IO[bytes]) -> None:
        """Parse it once, since a run goes through the rows several times."""
        file.seek(0)
        file.truncate()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about extensions, which are not read anyway
            for row in self.parse():
                pickle.dump(row, file)

    def layout(self, column: int) -> ColumnLayout:
        for span in self._columns:
            if int(span["min"]) <= column <= int(span.get("max", span["min"])):
                return ColumnLayout(float(span.get("width", 0)), _is_hidden(span))
        return ColumnLayout()


def stored_rows(file: IO[bytes]) -> Iterator[SheetRow]:
    file.seek(0)
    with contextlib.suppress(EOFError):
        while True:
            yield pickle.load(file)


def with_merges_filled(rows: Iterator[SheetRow], merges: list[Merge], width: int) -> Iterator[SheetRow]:
    """Give each cell of a merged area its content, up to the column `width`. `merges` are in order."""
    waiting = merges[::-1]
    open_areas: dict[Merge, Any] = {}
    for row in rows:
        cells = row.cells + [None] * (width - len(row.cells))
        while waiting and waiting[-1].top <= row.line:
            area = waiting.pop()
            if area.top == row.line and area.left <= width:
                open_areas[area] = cells[area.left - 1]
        open_areas = {area: content for area, content in open_areas.items() if area.bottom >= row.line}
        for area, content in open_areas.items():
            for column in range(area.left, min(area.right, width) + 1):
                cells[column - 1] = content
        # A row with no cell of its own is blank, or the lower part of a record that is several rows high.
        if row.cells:
            yield row._replace(cells=cells)


def _is_hidden(attributes: dict[str, str]) -> bool:
    return attributes.get("hidden") in ("1", "true")

"""Tables that are not text: Excel's workbooks, Parquet files and DataFrames."""

import contextlib
import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import IO, Any, TypeGuard

from stoker.clients.errors import ClientError
from stoker.clients.extras import require
from stoker.clients.inputs.cells import Cells, as_text
from stoker.clients.inputs.lines import Values
from stoker.clients.inputs.tables import HEADER_WITHIN_LINES, Header, Notice, as_cells, best_header

_BATCH_ROWS = 256
_ESCAPED = re.compile("_x(00[01][0-9A-F])_")
_EXCEL_ERRORS = frozenset({"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!"})


@contextlib.contextmanager
def _reading(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (ClientError, MemoryError):
        raise
    except Exception as error:  # the libraries raise what their zip, XML and Thrift readers do
        cause = f"{type(error).__name__}: {error}"[:200]
        raise ClientError(f"{name} is not {kind} that can be read ({cause}): save it as CSV.") from None


def read_workbook(file: IO[bytes], name: str, wanted: Sequence[str], notice: Notice) -> Values:
    """The first sheet that has one of the `wanted` columns. A formula gives its saved value."""
    openpyxl = require("openpyxl", "An XLSX file")
    with _reading(name, "a workbook"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which are not read anyway
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        if _has_unsaved_formulas(file):
            notice("some formulas have no saved value, and are read as empty: open and save it in Excel")
        found = []
        for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
            sheet.reset_dimensions()  # some programs write wrong ones, which would hide rows
            top = enumerate(islice(sheet.values, HEADER_WITHIN_LINES), 1)
            headers = (Header(line, "", [as_text(cell) for cell in cells]) for line, cells in top)
            if header := best_header(headers, wanted):
                found.append((sheet, header))
        if not found:
            sheets = ", ".join(book.sheetnames)
            raise ClientError(f"No sheet of {name} ({sheets}) has a `{wanted[0]}` column: see --column.")
        (sheet, header), *others = found
        if others:
            notice(
                f"only the sheet {sheet.title!r} is read, though {others[0][0].title!r} has the column too"
            )
        yield from as_cells(enumerate((_shown(row, notice) for row in sheet.values), 1), header, notice)


def _shown(cells: Sequence[Any], notice: Notice) -> list[Any]:
    """Excel stores a carriage return as `_x000D_`."""
    for error in _EXCEL_ERRORS.intersection(cells):
        notice(f"some cells hold Excel's {error}, which is read as that text")
    return [
        _ESCAPED.sub(lambda code: chr(int(code[1], 16)), cell).replace("\r\n", "\n")
        if isinstance(cell, str)
        else cell
        for cell in cells
    ]


def _has_unsaved_formulas(file: IO[bytes]) -> bool:
    """As in a workbook that Excel has never opened. Only the top of each sheet is looked at."""
    with zipfile.ZipFile(file) as archive:
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/sheet"))
        return any(
            re.search(
                rb'<c (?![^>]*t="str")[^>]*><f[^<]*</f>(<v ?/>|<v></v>)?</c>',
                archive.open(name).read(1 << 20),
            )
            for name in sheets
        )


def parquet_file(file: IO[bytes], name: str) -> Any:
    parquet = require("pyarrow.parquet", "A Parquet file")
    with _reading(name, "a Parquet file"):
        return parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)


def read_parquet(file: IO[bytes], name: str) -> Values:
    with _reading(name, "a Parquet file"):
        batches = parquet_file(file, name).iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from enumerate((without_nan(Cells(row)) for row in rows), 1)


def is_frame(rows: object) -> TypeGuard[Any]:
    return hasattr(rows, "itertuples")


def frame_rows(frame: Any) -> Iterable[Cells]:
    names = [str(name) for name in frame.columns]
    for values in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        plain = (value.tolist() if hasattr(value, "tolist") else value for value in values)  # from NumPy's
        yield Cells(zip(names, plain, strict=True))


def without_nan(row: dict[str, Any]) -> dict[str, Any]:
    """pandas has NaN for an empty cell."""
    return (Cells if isinstance(row, Cells) else dict)(
        (name, None if isinstance(value, float) and math.isnan(value) else value)
        for name, value in row.items()
    )

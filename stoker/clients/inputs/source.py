"""The input of a run, in any accepted form: a file, standard input, or rows in memory."""

import contextlib
import gzip
import io
import itertools
import os
import pickle
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from stoker.clients.client import log
from stoker.clients.errors import ClientError
from stoker.clients.extras import reading_with_library, require
from stoker.clients.files import digest_of
from stoker.clients.inputs import encoding, frames
from stoker.clients.inputs.cells import MISSING, Cells, ColumnLayout, look_up, root_of
from stoker.clients.inputs.lines import Unreadable, Values
from stoker.clients.inputs.rows import Reading, Row
from stoker.clients.inputs.shapes import make_row
from stoker.clients.inputs.text_file import Format, TextFile

Input = str | os.PathLike[str] | Iterable[Any]

MOST_NOTICES = 10


class Source:
    """Reads a private copy, so that a pipe can be read twice and an edit cannot change a run."""

    values: Callable[[], Values]

    def __init__(self, name: str, reading: Reading) -> None:
        self.name = name
        self.reading = reading
        self.digest = ""  # SHA-256 of the file's bytes
        self.sheet: str | None = None  # the name of the sheet that --sheet picked
        self.arrow_types: dict[str, Any] = {}  # of a Parquet file's columns
        self.layouts: dict[str, ColumnLayout] = {}  # of a workbook's columns
        # For counting: an item for each row, as cheaply as the form allows.
        self.each_row: Callable[[], Iterable[object]] = lambda: ()
        self._said: set[str] = set()

    def rows(self) -> Iterator[Row]:
        """All rows, from the first. It may be called again."""
        try:
            for index, (line, value) in enumerate(self.values()):
                if index == 0 and isinstance(value, Cells):
                    self._check_columns(value)
                yield make_row(index, line, value, self.reading)
        except Unreadable as error:
            raise ClientError(f"{self.name}, {error}.") from None
        except UnicodeError as error:
            raise ClientError(f"{self.name} is damaged or in another encoding: {error}.") from None

    def count_quickly(self, most: int) -> int:
        """The number of rows, up to `most`. It may come out low for a damaged file."""
        with contextlib.suppress(UnicodeError):  # `rows` reports it
            return sum(1 for _ in itertools.islice(self.each_row(), most))
        return 0

    def notice(self, text: str) -> None:
        """Log a warning once, though the rows are read several times."""
        if text not in self._said and len(self._said) < MOST_NOTICES:
            self._said.add(text)
            log.warning("%s: %s.", self.name, text)

    def _check_columns(self, first: Cells) -> None:
        reading = self.reading
        needed: list[tuple[list[str], str]]  # names of which the table must have one, and the flag to see
        if reading.template:
            needed = [([name], "--template") for name in reading.template.fields]
        else:
            needed = [(reading.prompt_columns, "--column")]
        if reading.id_column:
            needed.append(([reading.id_column], "--id-column"))
        if reading.system_column and reading.system_column != "system":
            needed.append(([reading.system_column], "--system-column"))
        for names, flag in needed:
            if all(look_up(first, name) is MISSING for name in (*names, *map(root_of, names))):
                has = ", ".join(first)[:300]
                raise ClientError(f"{self.name} has no `{names[0]}` column (see {flag}). It has: {has}.")


@contextlib.contextmanager
def open_source(
    given: Input,
    reading: Reading,
    form: Format | None,
    named_encoding: str | None,
    text_reader: type[TextFile] = TextFile,
) -> Iterator[Source]:
    with contextlib.ExitStack() as stack:

        def scratch_file() -> IO[bytes]:
            return stack.enter_context(tempfile.TemporaryFile())

        copy = scratch_file()
        if not isinstance(given, str | os.PathLike):
            _refuse_sheet("The input", reading)
            yield _of_memory(given, copy, reading)
            return
        source = _of_file(given, copy, reading)
        if _starts_with(copy, b"\x1f\x8b"):
            copy = _unpacked(copy, scratch_file(), source.name)
        suffix = Path(Path(given).name.lower().removesuffix(".gz")).suffix
        is_workbook = _starts_with(copy, b"PK\x03\x04")
        if not is_workbook:
            _refuse_sheet(source.name, reading)
        if is_workbook:
            _open_workbook(source, copy, scratch_file())
        elif _starts_with(copy, b"PAR1" if suffix == ".parquet" else b"PAR1\x15"):  # text may begin PAR1
            _open_parquet(source, copy)
        else:
            codec = named_encoding or encoding.detect(copy, source.name, "name its encoding with --encoding")
            copy.seek(0)
            text = stack.enter_context(io.TextIOWrapper(copy, codec, errors="surrogateescape"))
            _open_text(source, text_reader(text, source.name, suffix, reading, source.notice), form)
        yield source


def _refuse_sheet(name: str, reading: Reading) -> None:
    if reading.sheet is not None:
        raise ClientError(f"{name} is not an XLSX workbook, which --sheet needs.")


def _of_file(given: str | os.PathLike[str], copy: IO[bytes], reading: Reading) -> Source:
    """Copy the file, or standard input for `-`. The source has no reader yet."""
    path = Path(given)
    is_stdin = str(given) == "-"
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as file:
            shutil.copyfileobj(file, copy)
    except OSError as error:
        raise ClientError(f"Cannot read {path}: {error.strerror}.") from None
    source = Source("Standard input" if is_stdin else str(path), reading)
    source.digest = digest_of(copy)
    return source


def _open_text(source: Source, file: TextFile, named_form: Format | None) -> None:
    form = named_form or file.form()
    source.values = lambda: file.values(form)
    source.each_row = lambda: file.each_row(form)


def _open_workbook(source: Source, file: IO[bytes], scratch: IO[bytes]) -> None:
    for library in ("openpyxl", "xlfmt"):
        require(library, "An XLSX file")
    from stoker.clients.inputs.workbook import Workbook

    with reading_with_library(source.name, "a workbook"):
        workbook = Workbook(file, scratch, source.name, source.reading, source.notice)
    source.values = workbook.values
    source.layouts = workbook.layouts
    if source.reading.sheet is not None:
        source.sheet = workbook.title


def _open_parquet(source: Source, file: IO[bytes]) -> None:
    parquet = frames.parquet_file(file, source.name)
    source.values = lambda: frames.read_parquet(file, source.name)
    source.each_row = lambda: range(parquet.metadata.num_rows)
    source.arrow_types = {column.name: column.type for column in parquet.schema_arrow}


def _of_memory(rows: Iterable[Any], copy: IO[bytes], reading: Reading) -> Source:
    if isinstance(rows, dict | bytes) or not isinstance(rows, Iterable):
        raise ClientError(
            "The input must be a file's name, a list or other iterable of rows, or a DataFrame."
        )
    if frames.is_frame(rows):
        rows = frames.frame_rows(rows)
    count = 0
    for count, row in enumerate(rows, 1):
        try:
            pickle.dump(frames.without_nan(row) if isinstance(row, dict) else row, copy)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise ClientError(f"Row {count} of the input is not plain data: {error}.") from None

    def values() -> Values:
        copy.seek(0)
        return ((line, pickle.load(copy)) for line in range(1, count + 1))

    source = Source("The input", reading)
    source.values = values
    source.each_row = lambda: range(count)
    source.digest = digest_of(copy)
    return source


def _starts_with(file: IO[bytes], mark: bytes) -> bool:
    file.seek(0)
    return file.read(len(mark)) == mark


def _unpacked(packed: IO[bytes], plain: IO[bytes], name: str) -> IO[bytes]:
    packed.seek(0)
    try:
        with gzip.GzipFile(fileobj=packed, mode="rb") as file:
            shutil.copyfileobj(file, plain)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ClientError(f"{name} is damaged or cut short: {error}.") from None
    return plain

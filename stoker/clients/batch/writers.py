"""The forms of output, apart from the results file itself."""

import csv
import datetime
import io
import itertools
import re
from collections.abc import Callable
from typing import Any, BinaryIO

from stoker.clients import codec
from stoker.clients.batch.joining import Joined
from stoker.clients.client import log
from stoker.clients.extras import require
from stoker.clients.inputs.cells import as_text

Writer = Callable[[Joined, BinaryIO], None]

XLSX_ROWS, XLSX_CELL_CHARS = 1_048_575, 32_767

_BATCH_ROWS = 1024
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?%?")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def _text(value: Any) -> str:
    return re.sub("[\ud800-\udfff\0]", "\ufffd", as_text(value))


def write_csv(joined: Joined, file: BinaryIO, separator: str = ",") -> None:
    """With a byte-order mark, without which Excel misreads UTF-8. Text that Excel would run gets a `'`."""

    def inert(value: Any) -> str:
        text = _text(value)
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    rows = itertools.chain([joined.columns], joined)
    csv.writer(text, delimiter=separator).writerows(map(inert, row) for row in rows)
    text.detach()


def write_xlsx(joined: Joined, file: BinaryIO) -> None:
    openpyxl = require("openpyxl", "An XLSX file")
    book, shortened = openpyxl.Workbook(write_only=True), 0
    sheet = book.create_sheet("Results")

    def cell(value: Any) -> Any:
        nonlocal shortened
        is_number = isinstance(value, int | float) and abs(value) < 1e15  # Excel keeps 15 digits
        is_moment = isinstance(value, datetime.date | datetime.time) and not getattr(value, "tzinfo", None)
        if value is None or value == "" or is_number or is_moment:
            return None if value == "" else value
        shortened += len(text := _NOT_IN_XML.sub("\ufffd", _text(value))) > XLSX_CELL_CHARS
        made = openpyxl.cell.WriteOnlyCell(sheet, text[:XLSX_CELL_CHARS])
        made.data_type = "s"  # or text that begins with `=` would be a formula
        return made

    for row in itertools.chain([joined.columns], joined):
        sheet.append([cell(value) for value in row])
    book.save(file)
    if shortened:
        log.warning(
            "%d cells were cut at Excel's %d characters. CSV and Parquet hold them whole.",
            shortened,
            XLSX_CELL_CHARS,
        )


def write_parquet(joined: Joined, file: BinaryIO) -> None:
    """A column keeps its type in a Parquet input, or the one that all its values have; else it is text."""
    arrow, parquet = (require(name, "A Parquet file") for name in ("pyarrow", "pyarrow.parquet"))
    seen: list[set[str]] = [set() for _ in joined.columns]
    for row in joined:
        for kinds, value in zip(seen, row, strict=True):
            kinds |= {_kind(value)} if value is not None else set()
    types = {
        "bool": arrow.bool_(),
        "int": arrow.int64(),
        "float": arrow.float64(),
        "float int": arrow.float64(),
        "datetime": arrow.timestamp("us"),
        "date": arrow.date32(),
        "vector": arrow.list_(arrow.float64()),
    }
    given = joined.source.arrow_types
    typed = [
        given.get(name, types.get(" ".join(sorted(kinds))))
        for name, kinds in zip(joined.columns, seen, strict=True)
    ]
    names = map(_text, joined.columns)
    schema = arrow.schema(
        zip(names, (arrow.string() if kind is None else kind for kind in typed), strict=True)
    )
    rows = iter(joined)
    with parquet.ParquetWriter(file, schema) as writer:
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            columns = [
                [value if kind is not None or value is None else _text(value) for value in values]
                for kind, values in zip(typed, zip(*batch, strict=True), strict=True)
            ]
            writer.write_batch(arrow.record_batch(columns, schema=schema))


def _kind(value: Any) -> str:
    if (
        isinstance(value, list)
        and value
        and all(type(one) in (int, float) and abs(one) < 2**53 for one in value)
    ):
        return "vector"
    is_odd = (type(value) is int and abs(value) >= 2**53) or getattr(value, "tzinfo", None)
    return "text" if is_odd else type(value).__name__


def write_openai_batch(joined: Joined, file: BinaryIO) -> None:
    """The lines that OpenAI's Batch API gives. A failed row has `error`, and no `response`."""
    for row, result in joined.pairs():
        name, error, body = f"batch_req_{row.index + 1}", result.get("error"), result.get("response")
        if "embedding" in result:
            vectors = [result["embedding"]] if isinstance(row.content, str) else result["embedding"]
            data = [{"object": "embedding", "index": at, "embedding": one} for at, one in enumerate(vectors)]
            body = {
                "object": "list",
                "data": data,
                "model": result["batch"]["model"],
                "usage": result["usage"],
            }
        response = None if error else {"status_code": 200, "request_id": name, "body": body}
        error = error and {"code": error["type"], "message": error["message"]}
        file.write(
            codec.line({"id": name, "custom_id": str(result["id"]), "response": response, "error": error})
        )


BY_SUFFIX: dict[str, Writer] = {
    ".csv": write_csv,
    ".tsv": lambda joined, file: write_csv(joined, file, "\t"),
    ".xlsx": write_xlsx,
    ".parquet": write_parquet,
}

"""The forms of output, apart from the results file itself."""

import codecs
import itertools
from collections.abc import Callable
from typing import Any, BinaryIO

from stoker.clients import codec
from stoker.clients.batch.joining import Joined
from stoker.clients.batch.xlsx import write_xlsx
from stoker.clients.extras import require
from stoker.clients.inputs.cells import escape_formula, plain_value, writable_text
from stoker.clients.inputs.rows import Row

Writer = Callable[[Joined, BinaryIO], None]

_BATCH_ROWS = 1024


def write_csv(joined: Joined, file: BinaryIO, separator: str = ",") -> None:
    """With a byte-order mark, without which Excel misreads UTF-8. Text that Excel would run gets a `'`."""

    def field(cell: Any) -> str:
        value = plain_value(cell)  # a workbook's text is written as it is, and its numbers as they are shown
        text = escape_formula(writable_text(value if isinstance(value, str) else cell))
        # The csv module would not quote for spaces at the ends, and they would be lost on reading it back.
        if text != text.strip() or any(mark in text for mark in (separator, '"', "\n", "\r")):
            return '"' + text.replace('"', '""') + '"'
        return text

    file.write(codecs.BOM_UTF8)
    for row in itertools.chain([joined.columns], joined):
        file.write(f"{separator.join(map(field, row))}\r\n".encode())


def write_parquet(joined: Joined, file: BinaryIO) -> None:
    arrow = require("pyarrow", "A Parquet file")
    parquet = require("pyarrow.parquet", "A Parquet file")
    types = _column_types(joined, arrow)
    schema = arrow.schema(
        (writable_text(name), arrow.string() if column_type is None else column_type)
        for name, column_type in zip(joined.columns, types, strict=True)
    )
    rows = joined.plain_rows()
    with parquet.ParquetWriter(file, schema) as writer:
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            columns = []
            for place, column_type in enumerate(types):
                values = [row[place] for row in batch]
                if column_type is None:
                    values = [None if value is None else writable_text(value) for value in values]
                columns.append(values)
            writer.write_batch(arrow.record_batch(columns, schema=schema))


def _column_types(joined: Joined, arrow: Any) -> list[Any]:
    """A column keeps its type in a Parquet input, or gets the one that all its values have. None is text."""
    kinds_by_column: list[set[str]] = [set() for _ in joined.columns]
    for row in joined.plain_rows():
        for kinds, value in zip(kinds_by_column, row, strict=True):
            if value is not None:
                kinds.add(_kind(value))
    type_by_kinds = {
        ("bool",): arrow.bool_(),
        ("int",): arrow.int64(),
        ("float",): arrow.float64(),
        ("float", "int"): arrow.float64(),
        ("datetime",): arrow.timestamp("us"),
        ("date",): arrow.date32(),
        ("vector",): arrow.list_(arrow.float64()),
    }
    return [
        joined.source.arrow_types.get(name, type_by_kinds.get(tuple(sorted(kinds))))
        for name, kinds in zip(joined.columns, kinds_by_column, strict=True)
    ]


def _kind(value: Any) -> str:
    if isinstance(value, list) and value and all(map(_fits_a_float, value)):
        return "vector"
    is_too_large = type(value) is int and not _fits_a_float(value)
    if is_too_large or getattr(value, "tzinfo", None):  # a typed column would lose digits, or the time zone
        return "text"
    return type(value).__name__


def _fits_a_float(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**53


def write_openai_batch(joined: Joined, file: BinaryIO) -> None:
    """The lines that OpenAI's Batch API gives. A failed row has `error`, and no `response`."""
    for row, result in joined.pairs():
        name = f"batch_req_{row.index + 1}"
        line: dict[str, Any] = {"id": name, "custom_id": str(result["id"]), "response": None, "error": None}
        if result.get("error"):
            line["error"] = {"code": result["error"]["type"], "message": result["error"]["message"]}
        else:
            body = _embeddings_body(row, result) if "embedding" in result else result.get("response")
            line["response"] = {"status_code": 200, "request_id": name, "body": body}
        file.write(codec.line(line))


def _embeddings_body(row: Row, result: dict[str, Any]) -> dict[str, Any]:
    """The reply that the row would have got alone."""
    vectors = [result["embedding"]] if isinstance(row.content, str) else result["embedding"]
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": at, "embedding": one} for at, one in enumerate(vectors)],
        "model": result["batch"]["model"],
        "usage": result["usage"],
    }


BY_SUFFIX: dict[str, Writer] = {
    ".csv": write_csv,
    ".tsv": lambda joined, file: write_csv(joined, file, "\t"),
    ".xlsx": write_xlsx,
    ".parquet": write_parquet,
}

"""The forms of output, apart from the results file itself."""

import codecs
import itertools
from collections.abc import Callable
from typing import Any, BinaryIO

from stoker.clients import codec
from stoker.clients.batch.joining import Joined
from stoker.clients.batch.xlsx import write_xlsx
from stoker.clients.extras import require
from stoker.clients.inputs.cells import guarded, plain_value, writable_text

Writer = Callable[[Joined, BinaryIO], None]

_BATCH_ROWS = 1024


def write_csv(joined: Joined, file: BinaryIO, separator: str = ",") -> None:
    """With a byte-order mark, without which Excel misreads UTF-8. Text that Excel would run gets a `'`."""

    def field(cell: Any) -> str:
        value = plain_value(cell)
        text = guarded(writable_text(value if isinstance(value, str) else cell))
        # The csv module would not quote for spaces at the ends, and they would be lost on reading it back.
        if text != text.strip() or any(mark in text for mark in (separator, '"', "\n", "\r")):
            return '"' + text.replace('"', '""') + '"'
        return text

    file.write(codecs.BOM_UTF8)
    for row in itertools.chain([joined.columns], joined):
        file.write(f"{separator.join(map(field, row))}\r\n".encode())


def write_parquet(joined: Joined, file: BinaryIO) -> None:
    """A column keeps its type in a Parquet input, or the one that all its values have; else it is text."""
    arrow, parquet = (require(name, "A Parquet file") for name in ("pyarrow", "pyarrow.parquet"))
    seen: list[set[str]] = [set() for _ in joined.columns]
    for row in joined.plain_rows():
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
    names = map(writable_text, joined.columns)
    schema = arrow.schema(
        zip(names, (arrow.string() if kind is None else kind for kind in typed), strict=True)
    )
    rows = joined.plain_rows()
    with parquet.ParquetWriter(file, schema) as writer:
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            columns = [
                [value if kind is not None or value is None else writable_text(value) for value in values]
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

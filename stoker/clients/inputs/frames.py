"""Tables whose columns have types: Parquet files and DataFrames."""

import math
from collections.abc import Iterable
from typing import IO, Any, TypeGuard

from stoker.clients.extras import reading_with_library, require
from stoker.clients.inputs.cells import Cells
from stoker.clients.inputs.lines import Values

_BATCH_ROWS = 256


def parquet_file(file: IO[bytes], name: str) -> Any:
    parquet = require("pyarrow.parquet", "A Parquet file")
    with reading_with_library(name, "a Parquet file"):
        return parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)


def read_parquet(file: IO[bytes], name: str) -> Values:
    with reading_with_library(name, "a Parquet file"):
        batches = parquet_file(file, name).iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from enumerate((without_nan(Cells(row)) for row in rows), 1)


def is_frame(rows: object) -> TypeGuard[Any]:
    return hasattr(rows, "itertuples")


def frame_rows(frame: Any) -> Iterable[Cells]:
    names = [str(name) for name in frame.columns]
    without_gaps = frame.astype(object).where(frame.notna(), None)
    for values in without_gaps.itertuples(index=False, name=None):
        # `tolist` turns NumPy's arrays and scalars into Python's.
        plain = (value.tolist() if hasattr(value, "tolist") else value for value in values)
        yield Cells(zip(names, plain, strict=True))


def without_nan(row: dict[str, Any]) -> dict[str, Any]:
    """With None in place of NaN, which pandas has for an empty cell."""
    cleaned = {
        name: None if isinstance(value, float) and math.isnan(value) else value for name, value in row.items()
    }
    return Cells(cleaned) if isinstance(row, Cells) else cleaned

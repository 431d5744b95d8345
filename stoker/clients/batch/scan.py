"""A first pass over the rows: how many there are, and what in them is likely a mistake."""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from stoker.clients.batch import xlsx
from stoker.clients.batch.options import BatchOptions
from stoker.clients.errors import ClientError
from stoker.clients.inputs.cells import MISSING, look_up
from stoker.clients.inputs.rows import Row
from stoker.clients.inputs.source import Source
from stoker.clients.inputs.template import Template


class InputInfo(NamedTuple):
    rows: int
    columns: int  # different names, over all rows. Counted no further than a workbook could hold
    rows_name_models: bool  # some rows have a `model` of their own


def scan_input(source: Source, options: BatchOptions) -> InputInfo:
    count = 0
    rows_name_models = False
    lacks_id_column = bool(options.id_column)
    columns: set[str] = set()
    first_lines: dict[str, int] = {}  # of each kind of mistake
    with contextlib.closing(sqlite3.connect("")) as ids:  # on disk once it is large
        ids.execute("CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID")
        for row in source.rows():
            count += 1
            rows_name_models |= "model" in row.parameters
            if len(columns) <= xlsx.MAX_COLUMNS:
                columns.update(row.record)
            if options.id_column and look_up(row.record, options.id_column) is not MISSING:
                lacks_id_column = False
            for mistake in _likely_mistakes(row, source.reading.template, options, ids):
                first_lines.setdefault(mistake, row.line)
    if not count:
        raise ClientError(f"{source.name} has no rows.")
    if lacks_id_column:
        raise ClientError(f"No row of {source.name} has `{options.id_column}` (see --id-column).")
    for mistake, line in first_lines.items():
        source.notice(f"line {line}, and perhaps later ones, {mistake}")
    return InputInfo(count, len(columns), rows_name_models)


def _likely_mistakes(
    row: Row, template: Template | None, options: BatchOptions, ids: sqlite3.Connection
) -> Iterator[str]:
    """Also adds the row's id to `ids`."""
    is_new_id = ids.execute("INSERT OR IGNORE INTO seen VALUES (?)", [ascii(str(row.id))]).rowcount
    if not is_new_id:
        yield "has the id of an earlier row. Each result has its `line` too"
    if template and not row.problem and template.takes_nothing_from(row.record):
        yield "is blank in all that --template takes from it, and is sent all the same"
    last_message = row.content[-1] if isinstance(row.content, list) else None
    if isinstance(last_message, dict) and last_message.get("role") == "assistant":
        yield "ends with an assistant's turn, which the model will continue. Take out a reference answer"
    if row.system and options.system and not options.system_column:
        yield "has a `system` of its own, which wins over --system. `--system-column none` leaves it out"

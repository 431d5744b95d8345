"""A first pass over the rows: how many there are, and what in them is likely a mistake."""

import contextlib
import sqlite3
from typing import NamedTuple

from stoker.clients.batch import xlsx
from stoker.clients.batch.options import BatchOptions
from stoker.clients.errors import ClientError
from stoker.clients.inputs.cells import MISSING, look_up
from stoker.clients.inputs.source import Source


class Survey(NamedTuple):
    rows: int
    columns: int  # different names, over all rows. Counted no further than a workbook could hold
    name_models: bool  # some rows have a `model` of their own


def survey(source: Source, options: BatchOptions) -> Survey:
    count, name_models, has_ids = 0, False, False
    columns: set[str] = set()
    first_lines: dict[str, int] = {}  # of each kind of mistake
    with contextlib.closing(sqlite3.connect("")) as ids:  # on disk once it is large
        ids.execute("CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID")
        for row in source.rows():
            count, name_models = count + 1, name_models or "model" in row.parameters
            if len(columns) <= xlsx.MAX_COLUMNS:
                columns.update(row.record)
            has_ids = has_ids or look_up(row.record, options.id_column or "") is not MISSING
            last = row.content[-1] if isinstance(row.content, list) else None
            is_new = ids.execute("INSERT OR IGNORE INTO seen VALUES (?)", [ascii(str(row.id))]).rowcount
            mistakes = {
                "has the id of an earlier row. Each result has its `line` too": not is_new,
                "ends with an assistant's turn, which the model will continue. Take out a reference answer": (
                    isinstance(last, dict) and last.get("role") == "assistant"
                ),
                "has a `system` of its own, which wins over --system. `--system-column none` leaves it out": (
                    row.system and options.system and not options.system_column
                ),
            }
            for mistake in filter(mistakes.__getitem__, mistakes):
                first_lines.setdefault(mistake, row.line)
    if not count:
        raise ClientError(f"{source.name} has no rows.")
    if options.id_column and not has_ids:
        raise ClientError(f"No row of {source.name} has `{options.id_column}` (see --id-column).")
    for mistake, line in first_lines.items():
        source.notice(f"line {line}, and perhaps later ones, {mistake}")
    return Survey(count, len(columns), name_models)

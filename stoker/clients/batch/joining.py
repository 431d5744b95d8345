"""The input's rows with their results beside them: what a table holds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.clients.batch.stamps import stamped_lines
from stoker.clients.inputs.cells import distinct, plain_value
from stoker.clients.inputs.rows import Row
from stoker.clients.inputs.source import Source


class Joined:
    """Can be read again and again, a row at a time. The results file must be in order."""

    def __init__(self, source: Source, results: Path, fields: list[str]) -> None:
        self.source = source
        self._results = results
        input_keys: dict[Any, None] = {}  # dicts, since they keep the order in which names are first seen
        answer_fields = dict.fromkeys(fields)
        has_text = has_vectors = False
        for row, result in self.pairs():
            input_keys |= dict.fromkeys(row.record)
            has_text |= not row.embeds
            has_vectors |= row.embeds
            if not fields:  # a schema that is a union or a reference names no fields of its own
                answer_fields |= {name: None for answer in _objects(result) for name in answer}
        self._input_keys = list(input_keys)
        self._fields = list(answer_fields)
        self._own = ["answer", "finish_reason"] if has_text else []
        if has_vectors:
            self._own.append("embedding")
        self._own.append("error")

        # Where names clash, the input's columns keep theirs first, and the schema's fields last.
        self.input_columns = distinct(map(str, input_keys))
        own_columns = distinct(self._own, self.input_columns)
        field_columns = distinct(self._fields, [*self.input_columns, *own_columns])
        self.new_columns = [*field_columns, *own_columns]
        self.columns = [*self.input_columns, *self.new_columns]

    def pairs(self) -> Iterator[tuple[Row, dict[str, Any]]]:
        rows = self.source.rows()
        for _, result in stamped_lines(self._results):
            yield next(row for row in rows if row.index == result["batch"]["row"]), result

    def __iter__(self) -> Iterator[list[Any]]:
        """The cells of each row that has a result."""
        return (self.cells(row, result) for row, result in self.pairs())

    def cells(self, row: Row, result: dict[str, Any]) -> list[Any]:
        """In the order of `columns`."""
        own = result | {"answer": result.get("text"), "error": result.get("error", {}).get("message")}
        return [
            *(row.record.get(key) for key in self._input_keys),
            *(_field_cell(result, name) for name in self._fields),
            *(own.get(name) for name in self._own),
        ]

    def plain_rows(self) -> Iterator[list[Any]]:
        """With a workbook's values in place of the texts that it shows."""
        return ([plain_value(cell) for cell in cells] for cells in self)


def _field_cell(result: dict[str, Any], name: str) -> Any:
    """A field of the parsed answer; with `n` > 1, a list of them."""
    values = [answer.get(name) for answer in _objects(result)]
    if not values:
        return None
    return values if isinstance(result.get("text"), list) else values[0]


def _objects(result: dict[str, Any]) -> list[dict[str, Any]]:
    """The parsed answers that are JSON objects."""
    parsed = result.get("parsed")
    answers = parsed if isinstance(result.get("text"), list) else [parsed]
    return [answer for answer in answers or () if isinstance(answer, dict)]

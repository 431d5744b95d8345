"""The input's rows with their results beside them: what a table holds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.clients.batch.results import stamped_lines
from stoker.clients.inputs.cells import distinct, plain_value
from stoker.clients.inputs.rows import Row
from stoker.clients.inputs.source import Source


class Joined:
    """Can be read again and again, a row at a time. The results file must be in order."""

    def __init__(self, source: Source, results: Path, fields: list[str]) -> None:
        self.source, self._results = source, results
        given: dict[Any, None] = {}
        found, has_text, has_vectors = dict.fromkeys(fields), False, False
        for row, result in self.pairs():
            given |= dict.fromkeys(row.record)
            has_text, has_vectors = has_text or not row.embeds, has_vectors or row.embeds
            if not fields:  # as with a schema that is a union, or a reference
                found |= {name: None for answer in _objects(result) for name in answer}
        self._given, self._fields = list(given), list(found)
        self._own = ["answer", "finish_reason"] * has_text + ["embedding"] * has_vectors + ["error"]
        self.input_columns = distinct(map(str, given))
        # The answer's own columns keep their names before a field of the schema does.
        own = distinct(self._own, self.input_columns)
        self.new_columns = [*distinct(self._fields, [*self.input_columns, *own]), *own]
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
        answers = _objects(result)
        is_single = not isinstance(result.get("text"), list)
        fields = ([answer.get(name) for answer in answers] or None for name in self._fields)
        own = result | {"answer": result.get("text"), "error": result.get("error", {}).get("message")}
        return [
            *map(row.record.get, self._given),
            *(values[0] if values and is_single else values for values in fields),
            *map(own.get, self._own),
        ]

    def plain_rows(self) -> Iterator[list[Any]]:
        """With a workbook's values in place of the texts that it shows."""
        return ([plain_value(cell) for cell in cells] for cells in self)


def _objects(result: dict[str, Any]) -> list[dict[str, Any]]:
    parsed = result.get("parsed")
    answers = parsed if isinstance(result.get("text"), list) else [parsed]
    return [answer for answer in answers or () if isinstance(answer, dict)]

"""The results file, which is also the record of what is done. docs/batch.md describes the format.

Lines are appended as answers arrive, and put in input order by rewriting the file. Each says which run and
which request it belongs to, so it follows its row when the input is edited.
"""

import contextlib
import sqlite3
from array import array
from pathlib import Path
from typing import IO, Any

from stoker.clients import codec
from stoker.clients.batch import first_release
from stoker.clients.batch.edits import is_edited, line_with_checksum
from stoker.clients.batch.results_file import ResultsFile
from stoker.clients.batch.stamps import RequestKey, Stamp, lines_in, refusal, stamped_lines
from stoker.clients.files import replacing
from stoker.clients.inputs.rows import Row
from stoker.clients.reply import is_empty

_ABSENT = -1

# A stored answer is unclaimed until a row with its request claims it. `is_spare` says which file holds it,
# and `changes` has the fields of its line that change with its new row.
_TABLES = """
    CREATE TABLE unclaimed (request TEXT, is_spare INT, at INT, max_tokens INT, is_cut INT);
    CREATE INDEX by_request ON unclaimed (request, is_spare, is_cut, at);
    CREATE TABLE claimed (row INTEGER PRIMARY KEY, is_spare INT, at INT, changes BLOB);
"""
_BEST_UNCLAIMED = """
    SELECT rowid, is_spare, at, max_tokens, is_cut FROM unclaimed
    WHERE request = ? ORDER BY is_spare, is_cut, at LIMIT 1
"""


def is_cut(result: dict[str, Any]) -> bool:
    return "length" in _as_list(result.get("finish_reason"))


def _is_answer(result: dict[str, Any]) -> bool:
    """Earlier releases stored an empty text as an answer."""
    has_empty_text = any(isinstance(text, str) and is_empty(text) for text in _as_list(result.get("text")))
    return "error" not in result and not has_empty_text


def _as_list(value: Any) -> list[Any]:
    """A field of a line holds a list only when `n` > 1."""
    return value if isinstance(value, list) else [value]


def _line_at(file: IO[bytes], offset: int) -> bytes:
    file.seek(offset)
    return file.readline().rstrip() + b"\n"


class Results:
    """Holds eight bytes a row in memory: where its line starts. Call `claim` for each row, then `begin`.

    An answer that no row claims is paid for all the same, so it waits in FILE.spare for a later run.
    """

    def __init__(self, path: Path, stamp: Stamp, rows: int) -> None:
        self.path = path
        self._stamp = stamp
        self._spare = path.with_name(f"{path.name}.spare")
        self._offsets = array("q", [_ABSENT]) * rows
        self.kept = 0
        self._is_of_this_input = False
        self._index = sqlite3.connect("")  # on disk once it is large
        self._index.executescript(_TABLES)
        self._file = ResultsFile(path)
        try:
            self._read()
        except BaseException:
            self.close()
            raise

    def _read(self) -> None:
        for offset, line, result in lines_in(self._file.copy, self.path):
            self._file.has_edits |= is_edited(line, result)
            self._add_to_index(result, offset, is_spare=False)
        if self.path.exists():  # deleting the results starts afresh
            for offset, result in stamped_lines(self._spare):
                self._add_to_index(result, offset, is_spare=True)

    def _add_to_index(self, result: dict[str, Any], offset: int, *, is_spare: bool) -> None:
        if not _is_answer(result):
            return
        stored = result["batch"]
        path = self._spare if is_spare else self.path
        if first_release.wrote(stored):
            first_release.adopt(self._stamp, stored, path)
            if stored["row"] < len(self._offsets) and not self.has(stored["row"]):
                self._keep(stored["row"], is_spare, offset, None)
            return
        self._stamp.adopt(stored, path)
        self._is_of_this_input |= stored.get("file") == self._stamp.file
        # An answer that the context cut would be no longer with a higher limit.
        is_cut_by_limit = is_cut(result) and "lowered_max_tokens" not in result
        entry = (stored["request"], is_spare, offset, stored.get("max_tokens"), is_cut_by_limit)
        self._index.execute("INSERT INTO unclaimed VALUES (?, ?, ?, ?, ?)", entry)

    def has(self, row: int) -> bool:
        return self._offsets[row] != _ABSENT

    def claim(self, row: Row, key: RequestKey) -> None:
        """Keep an answer to the same request, unless it was cut by a lower limit than this run's."""
        if self.has(row.index):
            return
        found = self._index.execute(_BEST_UNCLAIMED, [key.request]).fetchone()
        if not found:
            return
        rowid, is_spare, offset, stored_limit, was_cut = found
        self._is_of_this_input = True
        if key.max_tokens and (stored_limit is None or stored_limit > key.max_tokens):
            raise refusal(self.path, f"other parameters (--max-tokens was higher than {key.max_tokens})")
        if was_cut and stored_limit != key.max_tokens:
            return
        self._index.execute("DELETE FROM unclaimed WHERE rowid = ?", [rowid])
        stamp = self._stamp.for_row(row.index, RequestKey(key.request, stored_limit))
        self._keep(row.index, is_spare, offset, codec.line({"id": row.id, "line": row.line, "batch": stamp}))

    def _keep(self, row: int, is_spare: bool, offset: int, changes: bytes | None) -> None:
        self._index.execute("INSERT INTO claimed VALUES (?, ?, ?, ?)", (row, is_spare, offset, changes))
        self._offsets[row] = offset
        self.kept += 1

    def usage_of(self, row: int) -> dict[str, Any] | None:
        """The token counts of a row that has claimed an answer. Only before `begin`."""
        claimed = self._index.execute("SELECT at FROM claimed WHERE row = ? AND NOT is_spare", [row])
        found = claimed.fetchone()
        usage = codec.loads(_line_at(self._file.copy, found[0])).get("usage") if found else None
        return usage if isinstance(usage, dict) else None

    def check_input(self) -> None:
        """Refuse answers whose input had another name and shares no row with this one."""
        if not (self._is_of_this_input or self.kept) and self._unclaimed().fetchone():
            raise refusal(self.path, "another input file or sheet")

    def _unclaimed(self) -> sqlite3.Cursor:
        return self._index.execute("SELECT is_spare, at FROM unclaimed ORDER BY rowid")

    def begin(self) -> None:
        """Write the file anew with the claimed lines, so that no row is ever in it twice."""
        has_spare = bool(self._unclaimed().fetchone())
        with contextlib.ExitStack() as stack:
            # The stack ends these in reverse: a line enters the new results before it leaves the spare file.
            new_spare = stack.enter_context(replacing(self._spare)) if has_spare else None
            new = stack.enter_context(self._file.rewriting())
            old_spare = stack.enter_context(self._spare.open("rb")) if self._spare.exists() else None

            def stored_line(is_spare: bool, offset: int) -> bytes:
                return _line_at(old_spare if old_spare and is_spare else self._file.copy, offset)

            if new_spare:
                new_spare.writelines(stored_line(is_spare, offset) for is_spare, offset in self._unclaimed())
            for row, is_spare, offset, changes in self._index.execute("SELECT * FROM claimed ORDER BY row"):
                line = stored_line(is_spare, offset)
                if changes:
                    line = line_with_checksum(codec.loads(line) | codec.loads(changes))
                self._offsets[row] = new.tell()
                new.write(line)
        if not has_spare:
            self._spare.unlink(missing_ok=True)

    def close(self) -> None:
        self._index.close()
        self._file.close()

    def add(self, row: Row, key: RequestKey, result: dict[str, Any]) -> None:
        line = {"id": row.id, **result, "line": row.line, "batch": self._stamp.for_row(row.index, key)}
        self._offsets[row.index] = self._file.append(line_with_checksum(line))

    def sort(self) -> None:
        with self._file.rewriting() as new:
            for row, offset in enumerate(self._offsets):
                if offset != _ABSENT:
                    self._offsets[row] = new.tell()
                    new.write(_line_at(self._file.copy, offset))

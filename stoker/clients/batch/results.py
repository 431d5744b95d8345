"""The results file, which is also the record of what is done. docs/batch.md describes the format.

Lines are appended as answers arrive, and put in input order by rewriting the file. Each says which run and
which request it belongs to, so it follows its row when the input is edited.
"""

import codecs
import contextlib
import sqlite3
from array import array
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from stoker.clients import codec
from stoker.clients.batch.edits import is_edited, line_with_checksum
from stoker.clients.batch.results_file import ResultsFile
from stoker.clients.errors import ClientError
from stoker.clients.files import replacing
from stoker.clients.inputs.rows import Row
from stoker.clients.reply import is_empty

VERSION = 1

_ABSENT = -1
_DIFFERENCES = {"input": "another input file", "parameters": "other parameters", "model": "another model"}


class Asked(NamedTuple):
    """A row's request, as a line records it."""

    request: str  # a hash of it, without the run's limit
    max_tokens: int | None  # that limit


@dataclass
class Stamp:
    """What must be the same for two runs to share a results file."""

    input: str
    parameters: str
    settings: str  # as `parameters`, without --max-tokens
    file: str  # the input's name
    model: str | None = None  # None until the server or an earlier line has named it

    def on(self, row: int, asked: Asked) -> dict[str, Any]:
        return {"version": VERSION, "row": row, **asdict(self), **asked._asdict()}

    def adopt(self, found: dict[str, Any], path: Path) -> None:
        """Refuse a stamp that differs, and take its model if none is known yet."""
        self.model = self.model or found["model"]
        # A line that does not say which request it answers holds only for the very same run.
        for name in ("settings", "model") if "request" in found else _DIFFERENCES:
            if found.get(name) != getattr(self, name):
                named = f" ({found[name]}, not {self.model})" if name == "model" else ""
                raise refusal(path, f"{_DIFFERENCES.get(name, 'other parameters')}{named}")


def refusal(path: Path, difference: str) -> ClientError:
    both = f" and {path.stem}" if path.suffix == ".results" else ""
    return ClientError(
        f"{path} belongs to a run with {difference}: choose another --output, or move it{both} away."
    )


def stamped_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's offset and value."""
    if path.exists():
        with path.open("rb") as file:
            for offset, _, value in _lines_in(file, path):
                yield offset, value


def _lines_in(file: IO[bytes], path: Path) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
    """Each line's offset, bytes and value. A last line that a kill cut short is passed over."""
    file.seek(0)
    end = 0
    for number, raw in enumerate(file, 1):
        end += len(raw)
        raw = raw.removeprefix(codecs.BOM_UTF8)
        if not raw.strip(b" \t\r\n\0"):
            continue
        try:
            value = codec.loads(raw)
        except ValueError:
            if not raw.endswith(b"\n") and b'{"id":'.startswith(raw[:6]):
                return
            value = None
        _check_stamp(value, path, number)
        yield end - len(raw), raw, value


def _line_at(file: IO[bytes], offset: int) -> bytes:
    file.seek(offset)
    return file.readline().rstrip() + b"\n"


def _check_stamp(value: Any, path: Path, number: int) -> None:
    stamp = value.get("batch") if isinstance(value, dict) else None
    stamp = stamp if isinstance(stamp, dict) else {}
    if isinstance(version := stamp.get("version"), int) and version > VERSION:
        raise ClientError(f"{path} has format version {version}, which takes a newer Stoker.")
    if not (isinstance(stamp.get("row"), int) and stamp["row"] >= 0 and stamp.keys() >= _DIFFERENCES.keys()):
        raise ClientError(
            f"{path}, line {number}, is not a line that `stoker batch` wrote: "
            "remove it, or choose another --output."
        )


def is_of_first_release(path: Path) -> bool:
    """Whether it, or its file of jobs, has lines that know their rows only by number."""
    with contextlib.suppress(ClientError, OSError):  # the run reports a file that is not one of results
        lines = (
            line for name in (path, Path(f"{path}.jobs")) if name.is_file() for _, line in stamped_lines(name)
        )
        return any("request" not in line["batch"] and "error" not in line for line in lines)
    return False


def _is_answer(result: dict[str, Any]) -> bool:
    """Earlier releases stored an empty text as an answer."""
    text = result.get("text")
    texts = text if isinstance(text, list) else [text]
    return "error" not in result and not any(isinstance(one, str) and is_empty(one) for one in texts)


def is_cut(result: dict[str, Any]) -> bool:
    reasons = result.get("finish_reason")
    return "length" in (reasons if isinstance(reasons, list) else [reasons])


class Results:
    """Holds eight bytes a row in memory: where its line starts. Call `claim` for each row, then `begin`.

    An answer that no row claims is paid for all the same, so it waits in FILE.spare for a later run.
    """

    def __init__(self, path: Path, stamp: Stamp, rows: int) -> None:
        self.path, self._stamp = path, stamp
        self._spare = path.with_name(f"{path.name}.spare")
        self._offsets = array("q", [_ABSENT]) * rows
        self.kept = 0
        self._is_of_this_file = False
        self._index = sqlite3.connect("")  # on disk once it is large
        self._index.executescript("""
            CREATE TABLE unclaimed (request TEXT, is_spare INT, at INT, max_tokens INT, is_cut INT);
            CREATE INDEX by_request ON unclaimed (request, is_spare, is_cut, at);
            CREATE TABLE claimed (row INTEGER PRIMARY KEY, is_spare INT, at INT, place BLOB);
        """)
        self._file = ResultsFile(path)
        try:
            self._read()
        except BaseException:
            self.close()
            raise

    def _read(self) -> None:
        for offset, line, value in _lines_in(self._file.copy, self.path):
            self._file.has_edits |= is_edited(line, value)
            self._note(value, False, offset)
        if self.path.exists():  # deleting the results starts afresh
            for offset, value in stamped_lines(self._spare):
                self._note(value, True, offset)

    def _note(self, value: dict[str, Any], is_spare: int, offset: int) -> None:
        if not _is_answer(value):
            return
        self._stamp.adopt(found := value["batch"], self._spare if is_spare else self.path)
        self._is_of_this_file |= found.get("file") == self._stamp.file
        if "request" in found:
            could_go_on = is_cut(value) and "lowered_max_tokens" not in value
            entry = (found["request"], is_spare, offset, found.get("max_tokens"), could_go_on)
            self._index.execute("INSERT INTO unclaimed VALUES (?, ?, ?, ?, ?)", entry)
        elif found["row"] < len(self._offsets) and not self.has(found["row"]):
            self._keep(found["row"], is_spare, offset, None)

    def has(self, row: int) -> bool:
        return self._offsets[row] != _ABSENT

    def claim(self, row: Row, asked: Asked) -> None:
        """Keep an answer to the same request, unless it was cut by a lower limit than this run's."""
        query = "SELECT rowid, * FROM unclaimed WHERE request = ? ORDER BY is_spare, is_cut, at LIMIT 1"
        if self.has(row.index) or not (found := self._index.execute(query, [asked.request]).fetchone()):
            return
        key, _, is_spare, offset, limit, was_cut = found
        self._is_of_this_file = True
        if asked.max_tokens and (limit is None or limit > asked.max_tokens):
            raise refusal(self.path, f"other parameters (a higher --max-tokens than {asked.max_tokens})")
        if not (was_cut and limit != asked.max_tokens):
            self._index.execute("DELETE FROM unclaimed WHERE rowid = ?", [key])
            stamp = self._stamp.on(row.index, Asked(asked.request, limit))
            self._keep(
                row.index, is_spare, offset, codec.line({"id": row.id, "line": row.line, "batch": stamp})
            )

    def _keep(self, row: int, is_spare: int, offset: int, place: bytes | None) -> None:
        self._index.execute("INSERT INTO claimed VALUES (?, ?, ?, ?)", (row, is_spare, offset, place))
        self._offsets[row] = offset
        self.kept += 1

    def check_input(self) -> None:
        if not (self._is_of_this_file or self.kept) and self._unclaimed().fetchone():
            raise refusal(self.path, _DIFFERENCES["input"])

    def _unclaimed(self) -> sqlite3.Cursor:
        return self._index.execute("SELECT is_spare, at FROM unclaimed ORDER BY rowid")

    def begin(self) -> None:
        """Write the file anew with the claimed lines, so that no row is ever in it twice."""
        has_spare = bool(self._unclaimed().fetchone())
        with contextlib.ExitStack() as stack:
            # The stack ends these in reverse: a line enters the new results before it leaves the spare file.
            new_spare = stack.enter_context(replacing(self._spare)) if has_spare else None
            new = stack.enter_context(self._file.rewriting())
            files = [self._file.copy]
            if self._spare.exists():
                files.append(stack.enter_context(self._spare.open("rb")))
            if new_spare:
                new_spare.writelines(_line_at(files[is_spare], at) for is_spare, at in self._unclaimed())
            for row, is_spare, offset, place in self._index.execute("SELECT * FROM claimed ORDER BY row"):
                line = _line_at(files[is_spare], offset)
                self._offsets[row] = new.tell()
                new.write(line_with_checksum(codec.loads(line) | codec.loads(place)) if place else line)
        if not has_spare:
            self._spare.unlink(missing_ok=True)

    def close(self) -> None:
        self._index.close()
        self._file.close()

    def add(self, row: Row, asked: Asked, result: dict[str, Any]) -> None:
        line = {"id": row.id, **result, "line": row.line, "batch": self._stamp.on(row.index, asked)}
        self._offsets[row.index] = self._file.append(line_with_checksum(line))

    def sort(self) -> None:
        with self._file.rewriting() as new:
            for row, offset in enumerate(self._offsets):
                if offset != _ABSENT:
                    self._offsets[row] = new.tell()
                    new.write(_line_at(self._file.copy, offset))

"""The results file, which is also the record of what is done. docs/batch.md describes the format.

Lines are appended as answers arrive, and put in input order by rewriting the file. Each says which run
it belongs to, so resuming needs no other file, except for the ids of queue jobs.
"""

import codecs
from array import array
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stoker.clients import codec
from stoker.clients.errors import ClientError
from stoker.clients.files import replacing

VERSION = 1

_ABSENT = -1
_DIFFERENCES = {"input": "another input file", "parameters": "other parameters", "model": "another model"}


@dataclass
class Stamp:
    """What must be the same for two runs to share a results file."""

    input: str
    parameters: str
    model: str | None = None  # None until the server or an earlier line has named it

    def on(self, row: int) -> dict[str, Any]:
        return {"version": VERSION, "row": row, **asdict(self)}

    def adopt(self, found: dict[str, Any], path: Path) -> None:
        """Refuse a stamp that differs, and take its model if none is known yet."""
        self.model = self.model or found["model"]
        for name, what in _DIFFERENCES.items():
            if found[name] != getattr(self, name):
                named = f" ({found[name]}, not {self.model})" if name == "model" else ""
                raise ClientError(
                    f"{path} belongs to a run with {what}{named}: choose another --output, or delete it."
                )


def stamped_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's offset and value. A last line that a kill cut short is passed over."""
    if not path.exists():
        return
    with path.open("rb") as file:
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
            yield end - len(raw), value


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


class Results:
    """Holds eight bytes a row in memory: where its line starts."""

    def __init__(self, path: Path, stamp: Stamp, rows: int) -> None:
        """Keep the answers that the file already has. Nothing is written until `begin`."""
        self._path, self._stamp = path, stamp
        self._offsets = array("q", [_ABSENT]) * rows
        self.kept = 0
        for offset, value in stamped_lines(path):
            if "error" not in value:
                stamp.adopt(value["batch"], path)
                if (row := value["batch"]["row"]) < rows and not self.has(row):
                    self._offsets[row] = offset
                    self.kept += 1

    def has(self, row: int) -> bool:
        return self._offsets[row] != _ABSENT

    def begin(self) -> None:
        """Drop the lines of failed rows, so that no row is ever in the file twice."""
        self._path.touch()
        self.sort()

    def add(self, row: int, result: dict[str, Any]) -> None:
        with self._path.open("ab") as file:
            offset = file.tell()
            file.write(codec.line({**result, "batch": self._stamp.on(row)}))
        self._offsets[row] = offset

    def sort(self) -> None:
        with replacing(self._path) as new, self._path.open("rb") as old:
            for row, offset in enumerate(self._offsets):
                if offset != _ABSENT:
                    old.seek(offset)
                    self._offsets[row] = new.tell()
                    new.write(old.readline().rstrip() + b"\n")

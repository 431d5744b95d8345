"""The ids of submitted queue jobs, kept in FILE.jobs beside the results until their rows are written."""

from pathlib import Path
from typing import Any

from stoker.clients import codec
from stoker.clients.batch.results import Asked, Stamp, stamped_lines
from stoker.clients.files import replacing


class Jobs:
    def __init__(self, results: Path, stamp: Stamp, url: str) -> None:
        self._path = results.with_name(f"{results.name}.jobs")
        self._stamp, self._url = stamp, url
        self.open: dict[int, dict[str, Any]] = {}  # by row, the latest job that has not been seen to end
        latest = {}
        for _, entry in stamped_lines(self._path):
            stamp.adopt(found := entry["batch"], self._path)
            if entry.get("url") == url:
                latest[found["row"]] = entry
        # By request, or by row where the entry names none.
        self._earlier: dict[Asked | int, dict[int, dict[str, Any]]] = {}
        for row, entry in latest.items():
            found = entry["batch"]
            key = Asked(found["request"], found.get("max_tokens")) if "request" in found else row
            self._earlier.setdefault(key, {})[row] = entry

    def claim(self, row: int, asked: Asked, *, is_answered: bool) -> None:
        """Call this for each row. A job follows its request when the input has been edited."""
        entries = self._earlier.get(row) or self._earlier.get(asked) or {}
        entry = entries.pop(row, None) or (entries.popitem()[1] if entries and not is_answered else None)
        if entry and not is_answered:
            self.open[row] = {**entry, "batch": self._stamp.on(row, asked)}

    def add(self, row: int, asked: Asked, job: str, lowered_max_tokens: int | None) -> None:
        entry = {"id": job, "url": self._url, "lowered_max_tokens": lowered_max_tokens}
        entry = self.open[row] = {**entry, "batch": self._stamp.on(row, asked)}
        with self._path.open("ab") as file:
            file.write(codec.line(entry))

    def settle(self, row: int) -> None:
        self.open.pop(row, None)

    def tidy(self) -> None:
        """Leave only the open jobs in the file, and no file if there are none."""
        if not self.open:
            self._path.unlink(missing_ok=True)
            return
        with replacing(self._path) as file:
            file.writelines(map(codec.line, self.open.values()))

"""The ids of submitted queue jobs, kept in FILE.jobs beside the results until their rows are written."""

from pathlib import Path
from typing import Any

from stoker.clients import codec
from stoker.clients.batch.results import Results, Stamp, stamped_lines
from stoker.clients.files import replacing


class Jobs:
    def __init__(self, output: Path, stamp: Stamp, url: str, results: Results) -> None:
        self._path = output.with_name(f"{output.name}.jobs")
        self._stamp, self._url = stamp, url
        self.open: dict[int, dict[str, Any]] = {}  # by row, the latest job that has not been seen to end
        for _, entry in stamped_lines(self._path):
            stamp.adopt(entry["batch"], self._path)
            row = entry["batch"]["row"]
            if entry.get("url") == url and not results.has(row):
                self.open[row] = entry

    def add(self, row: int, job: str, lowered_max_tokens: int | None) -> None:
        entry = {"id": job, "url": self._url, "lowered_max_tokens": lowered_max_tokens}
        entry = self.open[row] = {**entry, "batch": self._stamp.on(row)}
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

"""The ids of submitted queue jobs, kept in FILE.jobs beside the results until their rows are written."""

from pathlib import Path
from typing import Any

from stoker.clients import codec
from stoker.clients.batch import first_release
from stoker.clients.batch.stamps import RequestKey, Stamp, jobs_file, stamped_lines
from stoker.clients.files import replacing

Entry = dict[str, Any]


class Jobs:
    def __init__(self, results: Path, stamp: Stamp, url: str) -> None:
        self._path = jobs_file(results)
        self._stamp = stamp
        self._url = url
        self.open: dict[int, Entry] = {}  # by row, the latest job that has not been seen to end
        # The jobs of earlier runs: by request and then by row, or by row alone if they name no request.
        self._by_request: dict[RequestKey, dict[int, Entry]] = {}
        self._by_row: dict[int, Entry] = {}
        self._earlier: dict[int, Entry] = {}  # those that rows have claimed, until they are picked up
        for row, entry in self._latest_entries().items():
            stored = entry["batch"]
            if first_release.wrote(stored):
                self._by_row[row] = entry
            else:
                key = RequestKey(stored["request"], stored.get("max_tokens"))
                self._by_request.setdefault(key, {})[row] = entry

    def _latest_entries(self) -> dict[int, Entry]:
        """By row, the last job that was submitted to this URL. Refuses the jobs of another run."""
        latest = {}
        for _, entry in stamped_lines(self._path):
            stored = entry["batch"]
            if first_release.wrote(stored):
                first_release.adopt(self._stamp, stored, self._path)
            else:
                self._stamp.adopt(stored, self._path)
            if entry.get("url") == self._url:
                latest[stored["row"]] = entry
        return latest

    def claim(self, row: int, key: RequestKey, *, is_answered: bool) -> None:
        """Call this for each row. A job follows its request when the input has been edited."""
        same_request = self._by_request.get(key, {})
        entry = self._by_row.pop(row, None) or same_request.pop(row, None)
        if is_answered:  # its job is taken out all the same, so that no other row picks it up
            return
        if not entry and same_request:
            _, entry = same_request.popitem()
        if entry:
            self.open[row] = self._earlier[row] = {**entry, "batch": self._stamp.for_row(row, key)}

    def take_earlier(self, row: int) -> Entry | None:
        """The row's job from an earlier run, once: a second attempt must not read the same answer."""
        return self._earlier.pop(row, None)

    def add(self, row: int, key: RequestKey, job: str, lowered_max_tokens: int | None) -> None:
        self.open[row] = {
            "id": job,
            "url": self._url,
            "lowered_max_tokens": lowered_max_tokens,
            "batch": self._stamp.for_row(row, key),
        }
        with self._path.open("ab") as file:
            file.write(codec.line(self.open[row]))

    def mark_ended(self, row: int) -> None:
        self.open.pop(row, None)

    def rewrite(self) -> None:
        """Leave only the open jobs in the file, and no file if there are none."""
        if not self.open:
            self._path.unlink(missing_ok=True)
            return
        with replacing(self._path) as file:
            file.writelines(map(codec.line, self.open.values()))

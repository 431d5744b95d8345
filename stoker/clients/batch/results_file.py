"""The bytes of the results file, which someone may edit, replace or delete while a run writes it."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from stoker.clients.batch.edits import digest_at, keep_a_copy
from stoker.clients.files import digest_of, replacing


class ResultsFile:
    """Writes go to the file and to a private copy. Only the copy is read, so no edit can move a line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.copy: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self.has_edits = False  # made before this run
        if path.exists():
            with path.open("rb") as file:
                shutil.copyfileobj(file, self.copy)

    def append(self, line: bytes) -> int:
        """Returns the line's offset in the copy."""
        with self._path.open("ab") as file:
            file.write(line)
        offset = self.copy.seek(0, io.SEEK_END)
        self.copy.write(line)
        return offset

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[IO[bytes]]:
        """Yields a file for the new content. `copy` has the old one until the block ends."""
        new = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            yield new
            with replacing(self._path) as file:
                new.seek(0)
                shutil.copyfileobj(new, file)
                if self.has_edits or digest_at(self._path) != digest_of(self.copy):
                    keep_a_copy(self._path)
        except BaseException:
            new.close()
            raise
        self.copy.close()
        self.copy = new
        self.has_edits = False

    def close(self) -> None:
        self.copy.close()

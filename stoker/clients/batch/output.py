"""Where a run's results go. A table is written from a results file that lies beside it."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stoker.clients.batch import writers, xlsx
from stoker.clients.batch.edits import digest_at, keep_a_copy
from stoker.clients.batch.joining import Joined
from stoker.clients.batch.results import stamped_lines
from stoker.clients.errors import ClientError
from stoker.clients.extras import require
from stoker.clients.files import check_writable, replacing

_LIBRARIES = {".xlsx": "openpyxl", ".parquet": "pyarrow"}
_NOT_WRITTEN = (".gz", ".zip", ".xls", ".ods")


class Output:
    def __init__(
        self, path: Path | None, results: Path, writer: writers.Writer | None, is_stdout: bool
    ) -> None:
        self.path, self.results, self.writer, self._is_stdout = path, results, writer, is_stdout

    @property
    def is_xlsx(self) -> bool:
        return self.writer is xlsx.write_xlsx

    def write(self, joined: Joined) -> None:
        if self.writer and self.path:
            _write_table(self.path, self.writer, joined)
        elif self.writer:
            self.writer(joined, sys.stdout.buffer)
            self._is_stdout = False

    def print_results(self) -> None:
        """Standard output cannot be resumed, so it gets what there is, however the run ended."""
        if self._is_stdout and self.results.exists():
            with self.results.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.flush()


def _write_table(path: Path, writer: writers.Writer, joined: Joined) -> None:
    """A hidden file has the digest of the table as it was written. Any other version is someone's work."""
    record = path.with_name(f".{path.name}.sha256")
    with replacing(path) as file:
        writer(joined, file)
        file.flush()
        new = digest_at(Path(file.name))
        recorded = record.read_text(errors="replace").strip() if record.exists() else ""
        if digest_at(path) not in (recorded, new):
            keep_a_copy(path)
    record.write_text(f"{new}\n")


@contextlib.contextmanager
def open_output(given: str | os.PathLike[str] | None, openai_batch: bool) -> Iterator[Output]:
    """With `-` or None, the results last only as long as the block."""
    writer: writers.Writer | None = writers.write_openai_batch if openai_batch and given is not None else None
    if given is None or str(given) == "-":
        with tempfile.TemporaryDirectory() as folder:
            output = Output(None, Path(folder, "results.jsonl"), writer, given is not None)
            try:
                yield output
            finally:
                output.print_results()
        return
    check_writable(path := Path(given))
    suffix, beside = path.suffix.lower(), path.with_name(f"{path.name}.results")
    if openai_batch and suffix in writers.BY_SUFFIX:
        raise ClientError(f"--openai-batch writes JSON Lines, and {path} has a table's extension.")
    if openai_batch or beside.exists() or not _holds_results(path):
        if suffix in _NOT_WRITTEN:
            raise ClientError(f"Cannot write {path}: end its name in .jsonl, {', '.join(writers.BY_SUFFIX)}.")
        writer = writer or writers.BY_SUFFIX.get(suffix)
    if writer and suffix in _LIBRARIES:
        require(_LIBRARIES[suffix], f"Writing {path}")
    if writer and not beside.exists() and path.exists() and path.stat().st_size:
        raise ClientError(
            f"{path} exists, with no {beside.name} beside it: choose another --output, or move it away."
        )
    with _locked(path):
        yield Output(path, beside if writer else path, writer, False)


def _holds_results(path: Path) -> bool:
    """The first release wrote a results file under any name."""
    with contextlib.suppress(ClientError):
        return path.with_name(f"{path.name}.jobs").exists() or any(stamped_lines(path))
    return False


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    real = path.resolve()
    lock = FileLock(real.with_name(f".{real.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise ClientError(f"Another `stoker batch` is writing {path}.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()

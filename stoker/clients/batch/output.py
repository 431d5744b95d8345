"""Where a run's results go. A table is written from a results file that lies beside it."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stoker.clients.batch import first_release, writers, xlsx
from stoker.clients.batch.edits import digest_at, keep_a_copy
from stoker.clients.batch.joining import Joined
from stoker.clients.errors import ClientError
from stoker.clients.extras import require
from stoker.clients.files import check_writable, replacing

_LIBRARIES = {".xlsx": "openpyxl", ".parquet": "pyarrow"}
_NOT_WRITTEN = (".gz", ".zip", ".xls", ".ods")


@dataclass
class Output:
    path: Path | None  # None for standard output, or when only the caller gets the rows
    results: Path
    writer: writers.Writer | None  # None if the results file is itself the output
    prints_results: bool = False

    @property
    def is_xlsx(self) -> bool:
        return self.writer is xlsx.write_xlsx

    def write(self, joined: Joined) -> None:
        if self.writer and self.path:
            _write_table(self.path, self.writer, joined)
        elif self.writer:
            self.writer(joined, sys.stdout.buffer)
            self.prints_results = False

    def print_results(self) -> None:
        """Standard output cannot be resumed, so it gets what there is, however the run ended."""
        if self.prints_results and self.results.exists():
            with self.results.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.flush()


def _write_table(path: Path, writer: writers.Writer, joined: Joined) -> None:
    """A hidden file has the digest of the table as it was written. Any other version was edited."""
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
    if given is None or str(given) == "-":
        is_stdout = given is not None
        writer = writers.write_openai_batch if openai_batch and is_stdout else None
        with tempfile.TemporaryDirectory() as folder:
            output = Output(None, Path(folder, "results.jsonl"), writer, prints_results=is_stdout)
            try:
                yield output
            finally:
                output.print_results()
    else:
        output = _output_at(Path(given), openai_batch)
        with _locked(Path(given)):
            yield output


def _output_at(path: Path, openai_batch: bool) -> Output:
    """Choose the writer by the name, and refuse a file that cannot or must not be written."""
    check_writable(path)
    suffix = path.suffix.lower()
    beside = path.with_name(f"{path.name}.results")
    if not (openai_batch or beside.exists()) and first_release.is_results_file(path):
        return Output(path, path, None)
    if openai_batch and suffix in writers.BY_SUFFIX:
        raise ClientError(f"--openai-batch writes JSON Lines, and {path} has a table's extension.")
    if suffix in _NOT_WRITTEN:
        raise ClientError(f"Cannot write {path}: end its name in .jsonl, {', '.join(writers.BY_SUFFIX)}.")
    writer = writers.write_openai_batch if openai_batch else writers.BY_SUFFIX.get(suffix)
    if not writer:
        return Output(path, path, None)
    if suffix in _LIBRARIES:
        require(_LIBRARIES[suffix], f"Writing {path}")
    if not beside.exists() and path.exists() and path.stat().st_size:
        raise ClientError(
            f"{path} exists, with no {beside.name} beside it: choose another --output, or move it away."
        )
    return Output(path, beside, writer)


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

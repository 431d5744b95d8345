"""Downloads that survive a killed process. Runs in the child.

huggingface_hub resumes within one process only: each start gets a new temporary file. So its HTTP session
is used here directly. A file is fetched in pieces, several at once, into one partial file, and a journal
beside that says how far each piece has come.
"""

import contextlib
import functools
import hashlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import get_session

from engine.models.integrity import Verdict, Verifier
from engine.models.progress import size
from engine.models.retries import is_ranged, retrying, status_of
from engine.models.task import Meter, require_space
from engine.models.task_runner import log
from utils.errors import HostError

PIECE_BYTES = 64 << 20
CONNECTIONS = 16  # at first
MOST_CONNECTIONS = 64

_MIN_PIECE_BYTES = 1 << 20
_BLOCK_BYTES = 4 << 20
_SAVE_EVERY_S = 0.25
_WORTH_DOUBLING = 1.4
_FEWEST_CONNECTIONS = 4


@dataclass(frozen=True)
class Download:
    url: str
    target: Path
    size: int
    sha256: str | None  # the Hub states it for large files
    git_id: str = ""  # and this for small ones


def download(
    wanted: list[Download], scratch: Path, headers: dict[str, str], label: str, verifier: Verifier
) -> None:
    """Fetch the files that are not there yet. A target appears only whole and checked. Call under a lock."""
    missing = [item for item in wanted if not _is_there(item, verifier)]
    if not missing:
        return
    scratch.mkdir(parents=True, exist_ok=True)
    files = [_Partial(item, scratch, headers) for item in missing]
    total = sum(item.size for item in missing)
    done = sum(file.bytes_done for file in files)
    require_space(scratch, total - done, f"download {label}")
    resuming = f", resuming after {size(done)}" if done else ""
    log.info("Downloading %s: %s%s", label, size(total), resuming)
    meter = Meter(f"Downloading {label}", total, done)

    # The pools are not shut down after a failure: it ends the process, and their threads with it.
    connections = _Connections(done)
    file_threads = ThreadPoolExecutor(CONNECTIONS)
    running = {file_threads.submit(file.complete, connections, meter, verifier) for file in files}
    while running:
        finished, running = wait(running, _SAVE_EVERY_S, FIRST_EXCEPTION)
        connections.adapt(sum(file.bytes_done for file in files))
        for file in files:
            file.save()
        for future in finished:
            future.result()
    file_threads.shutdown()
    connections.shutdown()
    with contextlib.suppress(OSError):  # another quantisation may be half fetched
        scratch.rmdir()


def _is_there(item: Download, verifier: Verifier) -> bool:
    """Whether the target exists and is intact. A damaged one is removed, to make room for the new one."""
    if not item.target.is_file():
        return False
    verdict = verifier.check(item.target)
    if verdict in (Verdict.UNRECORDED, Verdict.UNCONFIRMED):
        verdict = verifier.compare(item.target, item.sha256 or item.git_id)
    if verdict is not Verdict.INTACT:
        item.target.unlink(missing_ok=True)
    return verdict is Verdict.INTACT


class _Connections(ThreadPoolExecutor):
    """Doubles the transfers that run at once while that is faster, and halves them at a 429 or 503."""

    def __init__(self, bytes_done: int) -> None:
        super().__init__(MOST_CONNECTIONS)
        self._allowed = CONNECTIONS
        self._running = 0
        self._changed = threading.Condition()
        self._sampled_at = time.monotonic()
        self._sampled_bytes = bytes_done
        self._rate_before = 0.0  # bytes a second, before the last doubling

    @contextlib.contextmanager
    def connection(self) -> Iterator[None]:
        """Around one request. Waits until another is allowed."""
        with self._changed:
            self._changed.wait_for(lambda: self._running < self._allowed)
            self._running += 1
        try:
            yield
        except Exception as error:
            if status_of(error) in (429, 503):
                self._allowed = max(self._allowed // 2, _FEWEST_CONNECTIONS)
                self._rate_before = math.inf  # never double again
            raise
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify()

    def adapt(self, bytes_done: int) -> None:
        now = time.monotonic()
        elapsed_s = now - self._sampled_at
        if elapsed_s < _SAVE_EVERY_S / 2:
            return
        rate = (bytes_done - self._sampled_bytes) / elapsed_s
        self._sampled_at = now
        self._sampled_bytes = bytes_done
        with self._changed:
            if rate > _WORTH_DOUBLING * self._rate_before and self._allowed < MOST_CONNECTIONS:
                self._allowed *= 2
                self._rate_before = rate
                self._changed.notify_all()


class _Partial:
    """A file being downloaded. Every write has a fixed offset, so two workers that share it do no harm."""

    def __init__(self, item: Download, scratch: Path, headers: dict[str, str]) -> None:
        key = hashlib.sha256(item.url.encode()).hexdigest()[:16]
        self.item = item
        self._headers = {**headers, "Accept-Encoding": "identity"}
        self._data = scratch / f"{key}.part"
        self._journal = scratch / f"{key}.done"
        self._journal_lock = threading.Lock()
        self._link: str | None = None  # where the Hub last redirected a request to
        step = min(PIECE_BYTES, max(_MIN_PIECE_BYTES, math.ceil(item.size / MOST_CONNECTIONS)))
        # Each piece is keyed by the offset of its first byte.
        self._ends = {start: min(start + step, item.size) for start in range(0, item.size, step)}
        self._reached = {start: start for start in self._ends}
        if not self._data.exists():
            self._journal.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            self._resume(self._journal.read_bytes(), step)
        self._saved = dict(self._reached)

    def _resume(self, journal: bytes, step: int) -> None:
        """An earlier start may have used another piece size, so one span can cover several pieces."""
        for span in re.findall(rb" (\d+)-(\d+);", journal):
            first, reached = map(int, span)
            if reached > self.item.size:
                continue
            for start in range(first // step * step, reached, step):
                if first <= self._reached[start] < reached:
                    self._reached[start] = min(reached, self._ends[start])

    @property
    def bytes_done(self) -> int:
        return sum(reached - start for start, reached in self._reached.items())

    def save(self) -> None:
        """Add to the journal how far each piece has come."""
        with self._journal_lock:
            moved = {start: at for start, at in self._reached.items() if at != self._saved[start]}
            if moved:
                with self._journal.open("a") as journal:
                    journal.write("".join(f" {start}-{at};" for start, at in moved.items()))
                self._saved.update(moved)

    def complete(self, pool: _Connections, meter: Meter, verifier: Verifier) -> None:
        name = self.item.target.name
        resumed = self.bytes_done > 0
        # The file stays open after a failure: threads may still write, so its number must not be reused.
        fd = os.open(self._data, os.O_RDWR | os.O_CREAT, 0o666)
        digest = self._fill(fd, pool, meter)
        if resumed and digest != self.item.sha256:  # a power cut can lose data that the journal counts
            log.warning("The partial download of %s may be damaged; starting it again", name)
            meter.add(-self.item.size)
            self._forget()
            digest = self._fill(fd, pool, meter)
        os.ftruncate(fd, self.item.size)  # bytes that something appended were not hashed
        os.fsync(fd)
        os.close(fd)
        self._forget()
        if self.item.sha256 not in (None, digest):
            self._data.unlink(missing_ok=True)
            raise HostError(f"{name} arrived damaged: its SHA-256 is not what the Hub lists.")
        self.item.target.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._data.replace(self.item.target)
        except FileNotFoundError:  # on a volume that ignores locks, another worker may have moved it
            if not self.item.target.is_file():
                raise
        else:
            verifier.vouch(self.item.target, digest)

    def _forget(self) -> None:
        with self._journal_lock:
            self._reached.update({start: start for start in self._ends})
            self._saved = dict(self._reached)
            self._journal.unlink(missing_ok=True)

    def _fill(self, fd: int, pool: _Connections, meter: Meter) -> str:
        """Fetch the missing pieces, and hash them in order as they arrive. Returns the file's SHA-256."""
        missing = [start for start, end in self._ends.items() if self._reached[start] < end]
        pending: dict[int, Future[None]] = {}

        def fetch(start: int, on_range: Callable[[], None] = lambda: None) -> None:
            def attempt() -> None:
                with pool.connection():
                    self._fetch(fd, start, meter, on_range)

            retrying(attempt, attempts=5, progress=lambda: self._reached[start])

        def fan_out() -> None:
            later = [start for start in missing[1:] if start not in pending]
            pending.update({start: pool.submit(fetch, start) for start in later})

        # The first answer shows whether the server honours ranges. If not, it carries the whole file.
        if missing:
            fetch(missing[0], fan_out)
        digest = hashlib.sha256()
        for start, end in self._ends.items():
            if start in pending:
                pending[start].result()
            for offset in range(start, end, _BLOCK_BYTES):
                digest.update(os.pread(fd, min(_BLOCK_BYTES, end - offset), offset))
        return digest.hexdigest()

    def _fetch(self, fd: int, start: int, meter: Meter, on_range: Callable[[], None]) -> None:
        end = self._ends[start]
        offset = min(self._reached[start], end - 1)
        with self._open(f"bytes={offset}-{end - 1}") as response:
            ranged = is_ranged(response, offset)
            if ranged:
                on_range()
            else:
                offset = 0
                end = self.item.size
            try:
                for block in response.iter_bytes():
                    _write(fd, block[: max(end - offset, 0)], offset)
                    offset += len(block)
                    meter.add(len(block))
                    if ranged:
                        self._reached[start] = min(offset, end)
            except Exception:
                if not ranged:  # the next attempt starts from the beginning
                    meter.add(-offset)
                raise
        if offset != end:
            raise ValueError(f"{self.item.target.name} does not have the size that the Hub lists")

    @contextlib.contextmanager
    def _open(self, wanted: str) -> Iterator[Any]:
        """The Hub counts each request against its rate limit, so its signed link is used until that fails."""
        stream = functools.partial(get_session().stream, "GET", follow_redirects=True)
        link = self._link  # another thread may clear it
        if link:
            headers = {
                name: value for name, value in self._headers.items() if name.lower() != "authorization"
            }
            with stream(link, headers={**headers, "Range": wanted}) as response:
                if response.status_code < 400 or response.status_code == 429:
                    yield response
                    return
        with stream(self.item.url, headers={**self._headers, "Range": wanted}) as response:
            is_elsewhere = urlsplit(str(response.url)).netloc != urlsplit(self.item.url).netloc
            self._link = str(response.url) if is_elsewhere and response.status_code == 206 else None
            yield response


def _write(fd: int, block: bytes, offset: int) -> None:
    while block:
        written = os.pwrite(fd, block, offset)
        block = block[written:]
        offset += written

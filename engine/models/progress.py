"""Shows a child's progress on stderr: a bar on a terminal, an occasional log line elsewhere."""

import logging
import sys
import time
from typing import TYPE_CHECKING

from utils import logs

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_EVERY_S = 10.0

log = logging.getLogger("stoker.models")


def size(count: float) -> str:
    """A number of bytes in words."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    if count >= 1e7:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e6:.1f} MB"


class Display:
    def __init__(self) -> None:
        self._label: str | None = None
        self._bar: Progress | None = None
        self._logged_at = 0.0
        self._logged_bytes = 0

    def update(self, label: str, done: int, total: int) -> None:
        """Report `done` of `total` bytes. A new label starts a new bar, once no other is shown."""
        now = time.monotonic()
        if label != self._label:
            self.close()
            self._label = label
            self._logged_at = now
            self._logged_bytes = done
        wants_bar = not self._bar and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        if wants_bar and logs.progress_bar.acquire(blocking=False):
            self._bar = _start_bar(label)
        elapsed_s = now - self._logged_at
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        elif elapsed_s and elapsed_s >= LOG_EVERY_S:
            speed = size(max(done - self._logged_bytes, 0) / elapsed_s)
            log.info("%s: %s of %s, %s/s", label, size(done), size(total), speed)
            self._logged_at = now
            self._logged_bytes = done

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            logs.progress_bar.release()
        self._label = None
        self._bar = None


def _start_bar(label: str) -> "Progress":
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    class CursorStays(Console):
        """A worker that is killed mid-download must not leave the terminal without a cursor."""

        def show_cursor(self, show: bool = True) -> bool:
            return False

    console = CursorStays(stderr=True)
    label_column = Column(no_wrap=True, max_width=console.width // 2 - 4)  # the bar must stay on one line
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False, table_column=label_column),
        progress.BarColumn(),
        progress.DownloadColumn(table_column=Column(no_wrap=True)),
        progress.TransferSpeedColumn(table_column=Column(no_wrap=True)),
        progress.TimeRemainingColumn(table_column=Column(no_wrap=True)),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(label, total=None)
    bar.start()
    return bar

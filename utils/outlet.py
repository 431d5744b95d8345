"""Standard output and error that never make their writer wait for whoever reads them."""

import atexit
import collections
import io
import os
import select
import sys
import threading
from typing import Any

MAX_WAITING_BYTES = 1_000_000

_LAST_WAIT_S = 2


class Outlet(io.RawIOBase):
    """Writes at once while the reader keeps up. Beyond a backlog it drops lines, and later says how many."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._is_terminal = os.isatty(fd)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(lambda: self._drained.wait(_LAST_WAIT_S))

    def _reset(self) -> None:
        self._backlog: collections.deque[bytes] = collections.deque()
        self._waiting_bytes = 0
        self._dropped_lines = 0
        self._lock = threading.RLock()
        self._drained = threading.Event()
        self._drained.set()
        self._room = select.poll()
        self._room.register(self._fd, select.POLLOUT)

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return self._is_terminal

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = bytes(data)
        with self._lock:
            # A pipe that has any room takes PIPE_BUF bytes without blocking. A terminal may not.
            while rest and not self._is_terminal and self._drained.is_set() and self._room.poll(0):
                written = self._write(rest[: select.PIPE_BUF])
                rest = rest[written:]
            if self._waiting_bytes > MAX_WAITING_BYTES or self._dropped_lines:
                self._dropped_lines += rest.count(b"\n")
            elif rest:
                self._backlog.append(rest)
                self._waiting_bytes += len(rest)
                if self._drained.is_set():
                    self._drained.clear()
                    threading.Thread(target=self._drain, daemon=True).start()
        return len(data)

    def _write(self, data: bytes) -> int:
        try:
            return os.write(self._fd, data)
        except BlockingIOError:
            select.select([], [self._fd], [], 0.1)
            return 0
        except OSError:  # the reader is gone
            return len(data)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if self._backlog:
                    data = self._backlog.popleft()
                    self._waiting_bytes -= len(data)
                elif self._dropped_lines:
                    data = b"%d lines were dropped here, because nobody read them.\n" % self._dropped_lines
                    self._dropped_lines = 0
                else:
                    self._drained.set()
                    return
            while data:
                written = self._write(data)
                data = data[written:]


def install(*names: str) -> None:
    """Put an Outlet behind `stdout` or `stderr`, unless the program has replaced it."""
    for name in names:
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__") and stream:
            stream.flush()
            outlet: Any = Outlet(stream.fileno())
            text = io.TextIOWrapper(outlet, stream.encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, text)

"""Follows the log of a server that the template starts, whose exit Stoker cannot see."""

import asyncio
import collections
import contextlib
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from engine import backends
from engine.runtime import diagnosis
from stoker.platforms.vast.settings import VastSettings
from utils import aio, logs
from utils.errors import ConfigError, HostError
from utils.settings import Settings

log = logging.getLogger("stoker.engine")

SETTLE_S = 2  # for the rest of a failure's output, or for the server to show that it lives
LOAD_LINE_WAIT_S = 10
_POLL_S = 0.1
_MAX_READ_BYTES = 1_000_000
_MAX_LINE_CHARS = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _ErrorLine(NamedTuple):
    phrase: str
    check_at: float  # when to ask the server whether it is healthy, by `time.monotonic()`


class LogFile:
    """The file may appear late, be emptied, or be replaced."""

    def __init__(self, path: Path, settings: Settings, vast: VastSettings) -> None:
        if not settings.engine_url:
            raise ConfigError("VAST_LOG_FILE is for a server that already runs: set ENGINE_URL, or unset it.")
        self._path = path.expanduser()
        self._needs_load_line = bool(vast.vast_log_load)
        self._timeout_s = settings.startup_timeout
        named = settings.is_set("engine")
        usual = backends.configured(settings).patterns if named else backends.every_pattern()
        self._load = _any_of(vast.vast_log_load, usual.load)
        self._error = _any_of(vast.vast_log_error, usual.error)
        self._info = _any_of(vast.vast_log_info, usual.info)
        self._secrets = logs.secrets_in((), os.environ)
        self._loaded = asyncio.Event()
        self._serving = False  # from then on its output may hold prompts, and none is shown
        self._tail: collections.deque[str] = collections.deque(maxlen=20)
        self._error_line: _ErrorLine | None = None  # unless the server has shown since that it lives
        self._inode = -1
        self._offset = 0
        self._partial_line = b""
        with contextlib.suppress(OSError):
            found = self._path.stat()
            if found.st_mtime < _boot_time():  # all of it is from an earlier boot
                self._inode = found.st_ino
                self._offset = found.st_size

    async def loaded(self) -> None:
        """Wait for the load line. A built-in one may be missing: wording changes, and logs get emptied."""
        timeout_s = self._timeout_s if self._needs_load_line else LOAD_LINE_WAIT_S
        try:
            await aio.within(timeout_s, self._loaded.wait())
        except TimeoutError:
            if self._needs_load_line:
                waited = f"{self._timeout_s:g} s (STARTUP_TIMEOUT)"
                raise HostError(f"No line of VAST_LOG_LOAD appeared in {self._path} in {waited}.") from None
            log.warning("%s shows no load line, but the server is ready. Check VAST_LOG_FILE.", self._path)
        self._serving = True

    async def follow(self, healthy: Callable[[], Awaitable[bool]]) -> NoReturn:
        """Raise if an error line is followed by no line of progress, and the server is not `healthy()`."""
        while True:
            before = self._offset
            for line in self._new_lines():
                self._see(line)
            behind = self._offset - before == _MAX_READ_BYTES
            if self._error_line and not behind and time.monotonic() > self._error_line.check_at:
                if not await healthy():
                    raise HostError(self._failure_message(self._error_line.phrase))
                self._error_line = None
            await asyncio.sleep(0 if behind else _POLL_S)

    def _failure_message(self, phrase: str) -> str:
        opening = f"The server has failed: {self._path} says {phrase!r}."
        has_served = self._serving or self._loaded.is_set()
        return opening if has_served else f"{opening} {diagnosis.last_output(self._tail)}"

    def _see(self, line: str) -> None:
        if not self._serving:
            line = logs.masked(line, self._secrets)
            self._tail.append(line)
        error = self._error.search(line)
        load = self._load.search(line)
        if error:
            self._error_line = self._error_line or _ErrorLine(error[0], time.monotonic() + SETTLE_S)
        elif load or self._info.search(line):
            self._error_line = None  # the server has been started again
            if not self._serving:
                log.info("engine | %s", line)
            if load:
                self._loaded.set()

    def _new_lines(self) -> Iterator[str]:
        try:
            with self._path.open("rb") as file:
                found = os.fstat(file.fileno())
                if found.st_ino != self._inode or found.st_size < self._offset:
                    self._inode = found.st_ino
                    self._offset = 0
                    self._partial_line = b""
                file.seek(self._offset)
                fresh = file.read(_MAX_READ_BYTES)
        except FileNotFoundError:
            return
        except OSError as error:
            raise ConfigError(f"Cannot read VAST_LOG_FILE={self._path}: {error.strerror or error}.") from None
        self._offset += len(fresh)
        *whole, rest = re.split(rb"[\r\n]", self._partial_line + fresh)
        self._partial_line = rest[:_MAX_LINE_CHARS]
        for raw in filter(None, whole):
            # A writer that did not notice the file being emptied leaves a run of NULs before its line.
            line = raw.lstrip(b"\0")[:_MAX_LINE_CHARS].decode(errors="replace")
            yield _COLOUR.sub("", line)


def _any_of(texts: tuple[str, ...], usual: tuple[str, ...]) -> re.Pattern[str]:
    """A pattern for the owner's `texts` if there are any, else for the engine's `usual` patterns."""
    patterns = [re.escape(text) for text in texts] or usual
    return re.compile("|".join(patterns) or "(?!)")  # with none, nothing matches


def _boot_time() -> float:
    """When this container started."""
    import psutil

    try:
        return float(psutil.Process(1).create_time())
    except psutil.Error:
        return 0

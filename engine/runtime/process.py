"""One run of an engine's program: its process group and its output."""

import asyncio
import collections
import logging
import re
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import NoReturn

from engine.launch import Launch
from engine.runtime.diagnosis import Patterns, diagnose
from utils import aio, logs, reaper
from utils.errors import ConfigError

log = logging.getLogger("stoker.engine")

_STOP_GRACE_S = 5
_MAX_LINE_BYTES = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# The worker's own keys, and names that TGI would read as its flags.
_WITHHELD = ("API_KEY", "HOST", "PORT", "RUNPOD_AI_API_KEY", "MASTER_TOKEN")


class Process:
    def __init__(self, launch: Launch, label: str = "engine") -> None:
        env = {
            name: value for name, value in launch.environment.items() if name not in _WITHHELD
        } | launch.env
        self._label = label
        self.output: collections.deque[str] = collections.deque(maxlen=2000)
        self.log_line: Callable[[str], tuple[int, str]] = lambda line: (logging.INFO, line)
        self._secrets = logs.secrets_in(launch.command, env)
        log.info("Starting the %s: %s", label, logs.masked_command(launch.command, env))
        try:
            self._child = subprocess.Popen(
                launch.command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(
                f"Cannot run {launch.command[0]}: {error.strerror}. Check ENGINE_COMMAND."
            ) from None
        self.pid = self._child.pid
        self._release = reaper.watch(self.pid)
        # A thread, so that a busy event loop never leaves the engine blocked on a full pipe.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._exit = aio.in_thread(self._wait)

    async def exited(self) -> int:
        """The exit code, once the last output has been read."""
        return await asyncio.shield(self._exit)

    async def fails(self, name: str, patterns: Patterns) -> NoReturn:
        """Raise the cause if the program exits. Wait on this while it starts."""
        raise diagnose(name, await self.exited(), self.output, patterns)

    async def stop(self, *, force: bool = False) -> None:
        """End the whole process group: SIGTERM, a bounded wait, SIGKILL."""
        try:
            if not force:
                reaper.signal_group(self.pid, signal.SIGTERM)
                await asyncio.wait([self._exit], timeout=_STOP_GRACE_S)
        finally:
            reaper.signal_group(self.pid, signal.SIGKILL)
            self._release()
        await asyncio.wait([self._exit], timeout=_STOP_GRACE_S)

    def _wait(self) -> int:
        code = self._child.wait()
        self._reader.join(0.2)  # a surviving grandchild may hold the pipe open
        return code

    def _read(self) -> None:
        assert self._child.stdout
        with self._child.stdout as pipe:
            whole = True
            while raw := pipe.readline(_MAX_LINE_BYTES):
                starts_line, whole = whole, raw.endswith(b"\n")
                # A progress bar redraws itself after carriage returns; its last state is enough.
                line = _COLOUR.sub("", raw.decode(errors="replace")).rstrip().rpartition("\r")[2]
                if line and starts_line:
                    level, text = self.log_line(logs.masked(line, self._secrets))
                    self.output.append(text)
                    log.log(level, "%s | %s", self._label, text)

"""One run of an engine's program: its process group and its output."""

import asyncio
import collections
import itertools
import json
import logging
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from engine.runtime.diagnosis import Patterns, diagnose
from utils import aio, logs, reaper
from utils.errors import ConfigError

log = logging.getLogger("stoker.engine")
output_log = logging.getLogger(logs.ENGINE_OUTPUT)

_STOP_GRACE_S = 5
_REMIND_EVERY_S = 30  # in a quiet log, that the engine is still starting
_MAX_LINE_BYTES = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Keys that are for other services, RunPod's addresses, and names that TGI would read as its flags.
# Stoker also reads its own keys from names in lower case.
_WITHHELD = re.compile(
    r"(?i:((ENGINE|EMBEDDING|RERANK|RUNPOD|RUNPOD_AI|VAST|CONTAINER|OPENAI|ANTHROPIC)_)?API_KEYS?)"
    r"|(MASTER|JUPYTER|OPEN_BUTTON)_TOKEN|RUNPOD_WEBHOOK_\w+|HOST|PORT"
)


def inheritable(environment: Mapping[str, str]) -> dict[str, str]:
    """The worker's variables that an engine may see."""
    return {name: value for name, value in environment.items() if not _WITHHELD.fullmatch(name)}


def _spawn(command: Sequence[str], env: dict[str, str], stdin: int) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            command,
            env=env,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise ConfigError(f"Cannot run {command[0]}: {error.strerror}. Check ENGINE_COMMAND.") from None


class EarlyProcess:
    """An engine's program, started early. It reads its arguments and variables from stdin, as JSON."""

    def __init__(self, command: Sequence[str], env: dict[str, str], program_words: int) -> None:
        """`program_words` counts the words of the later command that name the program, and are not sent."""
        self._child = _spawn(command, env, subprocess.PIPE)
        self._program_words = program_words
        self._release = reaper.watch(self._child.pid)
        self._is_used = False

    def begin(
        self, command: Sequence[str], env: dict[str, str]
    ) -> "tuple[subprocess.Popen[bytes], Callable[[], None]] | None":
        """Send the command. Returns the process, and the function that releases it from the reaper.

        None if it has been used before, or has died.
        """
        if self._is_used or not self._child.stdin:
            return None
        self._is_used = True
        try:
            with self._child.stdin as pipe:
                pipe.write(json.dumps([command[self._program_words :], env]).encode() + b"\n")
        except OSError:
            self.dismiss()
            return None
        return self._child, self._release

    def dismiss(self) -> None:
        reaper.signal_group(self._child.pid, signal.SIGKILL)
        self._child.wait()
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            pipe.close()
        self._release()


class Process:
    def __init__(
        self, command: Sequence[str], env: dict[str, str], label: str, early: EarlyProcess | None = None
    ) -> None:
        """`env` is the program's whole environment. `early` stands in for a new process, if it can."""
        self._label = label
        self.output: collections.deque[str] = collections.deque(maxlen=2000)
        self.log_line: Callable[[str], tuple[int, str]] = lambda line: (logging.INFO, line)
        self._secrets = logs.secrets_in(command, env)
        if logs.is_quiet():
            log.info("Starting the %s. LOG_LEVEL=debug shows its command and its output.", label)
        else:
            log.info("Starting the %s: %s", label, logs.masked_command(command, env))
        begun = early.begin(command, env) if early else None
        if begun:
            self._child, self._release = begun
        else:
            self._child = _spawn(command, env, subprocess.DEVNULL)
            self._release = reaper.watch(self._child.pid)
        self.pid = self._child.pid
        # A thread, so that a busy event loop never leaves the engine blocked on a full pipe.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._exit = aio.in_thread(self._wait)

    async def exited(self) -> int:
        """The exit code, once the last output has been read."""
        return await asyncio.shield(self._exit)

    async def fails(self, name: str, patterns: Patterns) -> NoReturn:
        """Raise the cause if the program exits. Wait on this while it starts."""
        for waited_s in itertools.count(_REMIND_EVERY_S, _REMIND_EVERY_S):
            has_exited, _ = await asyncio.wait([self._exit], timeout=_REMIND_EVERY_S)
            if has_exited:
                break
            if logs.is_quiet() and not logs.progress_bar.locked():
                log.info("The %s is still starting, after %d s.", self._label, waited_s)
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
            line_has_ended = True
            while raw := pipe.readline(_MAX_LINE_BYTES):
                starts_line = line_has_ended  # the rest of an overlong line is dropped
                line_has_ended = raw.endswith(b"\n")
                # A progress bar redraws itself after carriage returns; its last state is enough.
                line = _COLOUR.sub("", raw.decode(errors="replace")).rstrip().rpartition("\r")[2]
                if line and starts_line:
                    level, text = self.log_line(logs.masked(line, self._secrets))
                    self.output.append(text)
                    output_log.log(level, "%s | %s", self._label, text)

"""Runs slow, heavy work in a short-lived process, so that numpy, rattler and the Hub's client stay out
of the worker's memory. This is the parent's side; task.py is the child's."""

import contextlib
import json
import logging
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

from engine.models.names import NotConverted
from engine.models.progress import Display
from utils.errors import ConfigError, HostError, NoSuchAdapter, StartupError
from utils.settings.environ import environment

# Starts a message, in a stream that also carries whatever libraries print.
MARK = "\x1e"

# The child takes the parent's import path, so a `utils` in the working folder cannot hide Stoker's.
_START = "import sys; sys.path[:] = sys.argv[1:]; from engine.models.task import main; main()"

# The errors that keep their class on the way from the child, the most specific first.
_KINDS = {kind.__name__: kind for kind in (NoSuchAdapter, NotConverted, ConfigError, HostError)}

log = logging.getLogger("stoker.models")


def run(function: str, purpose: str, /, **arguments: Any) -> Any:
    """Call `module:function` in a child and return its result; both travel as JSON.

    The child ends when this process does, however that happens. `purpose` completes "Cannot ...".
    """
    command = [sys.executable, "-c", _START, *sys.path]
    request = json.dumps({"function": function, "purpose": purpose, "arguments": arguments})
    pipe = subprocess.PIPE
    try:
        # A new session keeps Ctrl-C for the parent; the request goes by pipe because it holds a token.
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=_env(), start_new_session=True
        )
    except OSError as error:
        raise HostError(f"Cannot {purpose}: no process could be started ({error}).") from None
    assert process.stdin and process.stdout
    tail: deque[str] = deque(maxlen=8)
    with process, contextlib.closing(Display()) as display:
        try:
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), request.encode() + b"\n")
            outcome = _relay(process.stdout, display, tail)
            if outcome is None:
                process.wait()
        finally:
            process.kill()
    if outcome is None:
        cause = "was killed, perhaps for lack of memory" if process.returncode == -9 else "failed"
        output = "".join(f"\n  {line}" for line in tail)
        raise HostError(f"Cannot {purpose}: its process {cause} (exit code {process.returncode}).{output}")
    if "error" in outcome:
        raise _KINDS[outcome["kind"]](outcome["error"])
    return outcome["result"]


def kind_of(error: StartupError) -> str:
    return next((name for name, kind in _KINDS.items() if isinstance(error, kind)), HostError.__name__)


def _relay(lines: Iterable[bytes], display: Display, tail: deque[str]) -> dict[str, Any] | None:
    for line in lines:
        text, _, payload = line.decode(errors="replace").partition(MARK)
        text = text.strip()
        if text:
            tail.append(text)
            log.debug("%s", text)
        if not payload.endswith("\n"):
            continue
        message: dict[str, Any] = json.loads(payload)
        if "progress" in message:
            display.update(*message["progress"])
        elif "log" in message:
            display.close()
            log.log(message["level"], "%s", message["log"])
        else:
            return message
    return None


def _env() -> dict[str, str]:
    """The Hub's variables are cleaned like any setting, and may come from .env."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env.update({name: value for name, value in environment().items() if name.startswith("HF_")})
    return {"HF_HUB_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1", **env}

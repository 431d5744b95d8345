"""Asks llama-server, before it is started, which GPUs it can use and whether it knows a model."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from engine.backends.llamacpp.log import PATTERNS
from engine.launch import LOOPBACK
from engine.runtime.diagnosis import Cause, find_cause
from engine.runtime.machine import Gpu, Machine

_DEVICE = re.compile(r"^\s+(([A-Za-z]+)\d+): .*\((\d+) MiB, (\d+) MiB free\)", re.MULTILINE)
_TIMEOUT_S = 30


class Devices(NamedTuple):
    gpus: dict[str, Gpu]  # by the name that --device takes
    output: list[str]


def devices(program: Sequence[str], machine: Machine) -> Devices | None:
    """None if the program does not say, or if nothing hints at a GPU: asking costs up to a second.

    A GPU that shares main memory, as a laptop's does, is no hint: filling it would starve the rest.
    """
    if not (machine.gpus or os.path.exists("/dev/kfd") or os.environ.get("GGML_VK_VISIBLE_DEVICES")):
        return None
    output = _run([*program, "--list-devices"], dict(os.environ))
    if "Available devices" not in output:
        return None
    found = [entry for entry in _DEVICE.findall(output) if int(entry[2])]
    # A build with two backends lists each card twice.
    gpus = {
        name: Gpu(int(free) << 20, int(total) << 20, name)
        for name, api, total, free in found
        if api == found[0][1]
    }
    return Devices(gpus, output.splitlines())


def too_old_for(program: Sequence[str], stub: Path) -> str | None:
    """The engine's complaint about a model's header, if the cure is a newer engine."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    env |= {"LLAMA_ARG_FIT": "off", "CUDA_VISIBLE_DEVICES": ""}
    if not re.search(r"^version: ", _run([*program, "--version"], env), re.MULTILINE):
        return None  # a wrapper, which might do anything with the stub
    output = _run([*program, "-m", str(stub), "--host", LOOPBACK, "--port", "0"], env)
    found = find_cause(output.splitlines(), PATTERNS)
    return found[1] if found and found[0] is Cause.TOO_OLD else None


def has_load_mode(program: Sequence[str]) -> bool:
    return "--load-mode" in _run([*program, "--help"], dict(os.environ))


def _run(command: Sequence[str], env: dict[str, str]) -> str:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        run = subprocess.run(command, env=env, timeout=_TIMEOUT_S, **pipes)  # type: ignore[call-overload]
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return str(run.stdout.decode(errors="replace"))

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
    """The GPUs that the program lists; None if it cannot list them.

    Asking costs up to a second, so it is done only where there is a sign of a GPU. A laptop's integrated
    GPU does not count: filling its memory would leave none for other programs.
    """
    if not (machine.gpus or os.path.exists("/dev/kfd") or os.environ.get("GGML_VK_VISIBLE_DEVICES")):
        return None
    output = _run([*program, "--list-devices"], dict(os.environ))
    if "Available devices" not in output:
        return None
    gpus = {}
    first_api = None
    for name, api, total_mib, free_mib in _DEVICE.findall(output):
        if not int(total_mib):
            continue
        first_api = first_api or api
        if api == first_api:  # a build for two APIs, such as CUDA and Vulkan, lists each card twice
            gpus[name] = Gpu(int(free_mib) << 20, int(total_mib) << 20, name)
    return Devices(gpus, output.splitlines())


def too_old_for(program: Sequence[str], stub: Path) -> str | None:
    """The engine's complaint about a model's header, if it shows that the engine is too old."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    env |= {"LLAMA_ARG_FIT": "off", "CUDA_VISIBLE_DEVICES": ""}
    if not re.search(r"^version: ", _run([*program, "--version"], env), re.MULTILINE):
        return None  # a wrapper, which might do anything with the stub
    output = _run([*program, "-m", str(stub), "--host", LOOPBACK, "--port", "0"], env)
    found = find_cause(output.splitlines(), PATTERNS)
    return found[1] if found and found[0] is Cause.TOO_OLD else None


def has_load_mode(program: Sequence[str]) -> bool:
    return "--load-mode" in _help(program)


def has_f16_mask(program: Sequence[str]) -> bool:
    """No option shows it, so a build is known by one that came later."""
    return "--kv-unified-per-slot" in _help(program)


def _help(program: Sequence[str]) -> str:
    return _run([*program, "--help"], {**os.environ, "CUDA_VISIBLE_DEVICES": ""})


def _run(command: Sequence[str], env: dict[str, str]) -> str:
    try:
        run = subprocess.run(
            command,
            env=env,
            timeout=_TIMEOUT_S,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return run.stdout.decode(errors="replace")

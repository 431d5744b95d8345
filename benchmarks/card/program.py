"""Finds the llama-server to measure, and tells which build it is."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from engine.models.install import ensure_program
from engine.runtime.machine import Machine
from tests.support import models


def find(named: str | None, *, needs_gpu: bool) -> Path:
    found = shutil.which(os.path.expanduser(named or "llama-server"))
    if found:
        return Path(found).absolute()
    if named:
        raise SystemExit(f"--server names {named!r}, which is not a program that can run.")
    cuda = needs_gpu and bool(Machine.detect().gpus)
    return ensure_program("llama.cpp", "llama-server", models.CACHE, cuda=cuda)


def version(server: Path) -> str:
    run = subprocess.run([server, "--version"], capture_output=True, text=True, timeout=60)
    found = re.search(r"^version: (.+)", run.stdout + run.stderr, re.MULTILINE)
    if not found:
        raise SystemExit(f"{server} does not answer --version as llama-server does.")
    return found[1]


def has_kv_rows(server: Path) -> bool:
    """Whether a sequence attends only over its own part of the pool.

    The version cannot tell, since conda-forge's 9222 calls itself 1.
    """
    server = server.resolve()
    files = [server, *server.parent.glob("libllama.*"), *server.parent.parent.glob("lib*/libllama.*")]
    return any(b"kv_rows" in file.read_bytes() for file in files)

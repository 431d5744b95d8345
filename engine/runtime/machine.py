"""The GPUs of this machine."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    gpus: tuple[str, ...] = ()  # NVIDIA GPUs that are present, by name
    usable_gpus: int = 0  # how many of them CUDA_VISIBLE_DEVICES leaves

    @classmethod
    def detect(cls) -> "Machine":
        gpus = _listed() or tuple("NVIDIA GPU" for _ in Path("/dev").glob("nvidia[0-9]*"))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return cls(gpus, len(gpus))
        chosen = [entry for entry in visible.split(",") if entry.strip() not in ("", "-1")]
        return cls(gpus, min(len(gpus), len(chosen)))


def _listed() -> tuple[str, ...]:
    if not (program := shutil.which("nvidia-smi")):
        return ()
    try:
        run = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    lines = [line for line in run.stdout.splitlines() if line.startswith("GPU ")]
    return tuple(line.partition(": ")[2].partition(" (UUID")[0] for line in lines)

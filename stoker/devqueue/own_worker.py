"""How `stoker dev` starts Stoker's own worker: its command and its variables."""

from pathlib import Path

from engine.fitting import GB
from engine.runtime.machine import Machine
from stoker import lifecycle
from stoker.child import python_command
from utils.settings import Settings

GAVE_UP = 78  # the exit code of a worker whose engine cannot be started or kept running


def command(handler_file: Path | None) -> list[str]:
    return python_command("stoker.commands._dev_worker", *([str(handler_file)] if handler_file else []))


def variables(settings: Settings, workers: int) -> dict[str, str]:
    """An engine fills the memory that it finds, so each of several workers gets an equal share."""
    env = {lifecycle.LOCAL_QUEUE_VARIABLE: "true"}
    if workers > 1:
        sizes_gb = settings.gpu_memory_gb or [gpu.free / GB for gpu in Machine.detect().memory()]
        if sizes_gb:
            env["GPU_MEMORY_GB"] = ",".join(f"{size / workers:.3f}" for size in sizes_gb)
    return env

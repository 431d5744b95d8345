"""GPUs that this machine lacks: a stand-in for the driver's tool, and plans made for stated cards."""

import os
import shlex
from pathlib import Path

import pytest

from engine import backends
from engine.launch import Planner
from engine.runtime.machine import Machine
from utils.settings import Settings


def script(path, source):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{source}\n")
    Path(path).chmod(0o755)
    return Path(path).absolute()


def driver(*cards):
    """The variables under which nvidia-smi shows these cards, each as (free, total) in MiB."""
    names = [f"GPU {index}: NVIDIA L4 (UUID: GPU-{index}a)" for index in range(len(cards))]
    rows = [f"{index}, GPU-{index}a, {free}, {total}" for index, (free, total) in enumerate(cards)]
    names, rows = (f"printf '%s\\n' {shlex.join(lines)}" for lines in (names, rows))
    tool = script("driver/nvidia-smi", f'if [ "$1" = -L ]; then {names}; else {rows}; fi')
    return {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}


def planned(model, gpu=None, *, shrinks=0, **env):
    """The launch that a dry run plans for a model on `gpu` gigabytes."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODEL_NAME": model, "GPU_MEMORY_GB": gpu or "", **env}.items():
            patch.setenv(name, str(value))
        settings = Settings.load()
        planner = Planner(settings, Machine.detect(), 0, dry_run=True, shrinks=shrinks)
        return backends.configured(settings).plan(planner)

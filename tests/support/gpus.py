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


def driver(*cards, name="NVIDIA L4"):
    """The variables under which nvidia-smi shows these cards, each as (free, total) in MiB."""
    names = [f"GPU {index}: {name} (UUID: GPU-{index}a)" for index in range(len(cards))]
    rows = [f"{index}, GPU-{index}a, {free}, {total}" for index, (free, total) in enumerate(cards)]
    return _nvidia_smi(names, rows)


def sliced_driver(*slices, card_says="[Insufficient Permissions]"):
    """The same for one card with these MIG slices, each as (profile, free MiB)."""
    names = ["GPU 0: NVIDIA RTX PRO 6000 Blackwell Server Edition (UUID: GPU-0a)"]
    report = ["<nvidia_smi_log><gpu><mig_devices>"]
    for index, (profile, free) in enumerate(slices):
        names.append(f"  MIG {profile}     Device  {index}: (UUID: MIG-{index}b)")
        figures = f"<total>{free} MiB</total><free>{free} MiB</free>"
        report.append(f"<mig_device><index>{index}</index><fb_memory_usage>{figures}</fb_memory_usage>")
        report.append("</mig_device>")
    report.append("</mig_devices></gpu></nvidia_smi_log>")
    return _nvidia_smi(names, [f"0, GPU-0a, {card_says}, {card_says}"], report)


def _nvidia_smi(names, rows, report=()):
    answers = {"-L": names, "-q": report, "*": rows}
    cases = [f"{flag}) printf '%s\\n' {shlex.join(lines)};;" for flag, lines in answers.items()]
    tool = script("driver/nvidia-smi", f'case "$1" in {" ".join(cases)} esac')
    return {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}


def planned(model, gpu=None, *, shrinks=0, **env):
    """The launch that a dry run plans for a model on `gpu` gigabytes."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODEL_NAME": model, "GPU_MEMORY_GB": gpu or "", **env}.items():
            patch.setenv(name, str(value))
        settings = Settings.load()
        planner = Planner(settings, Machine.detect(), 0, dry_run=True, shrinks=shrinks)
        return backends.configured(settings).plan(planner)

"""Says what an engine that has started serves, and whether its model is on the GPU."""

import logging
import os
from collections.abc import Sequence

from engine.launch import Launch
from engine.link import Link
from engine.runtime.diagnosis import NoGpu
from engine.runtime.machine import Machine

log = logging.getLogger("stoker.engine")


def announce(
    link: Link,
    launch: Launch | None,
    output: Sequence[str],
    machine: Machine,
    seconds: float,
    needs_gpu: bool,
) -> None:
    """`launch` is None for a server that Stoker did not start. With `needs_gpu`, an unused GPU is raised."""
    profile, backend, settings = link.profile, link.backend, link.settings
    assert profile
    where, on_cpu = f"at {link.client.url}", None
    if launch:
        measured = launch.fit and launch.fit.gpus and not settings.gpu_memory_gb
        where = "on the GPU" if measured else "on the CPU (no NVIDIA GPU found)"
        if advice := backend.advice(output):
            log.warning("%s", advice)
        if machine.gpus:
            hidden = None if machine.usable_gpus else why_hidden()
            on_cpu = hidden or backend.why_on_cpu(launch, output, profile)
            if isinstance(on_cpu, NoGpu) and needs_gpu:
                raise on_cpu.refusal(output)
            names = ", ".join(device.name for device in machine.devices)
            where = "NOT fully on the GPU" if on_cpu else f"on the GPU ({names})"
    context = f"context {profile.context} tokens per request" if profile.context else "context unknown"
    facts = f"{profile.served}, {profile.slots} slots, {context}, {where}"
    log.info("Start-up: %s ready in %.2f s: %s", backend.name, seconds, facts)
    if on_cpu:
        warning = "THE MODEL RUNS WHOLLY OR PARTLY ON THE CPU, though this machine has a GPU"
        log.warning("*** %s: %s ***", warning, on_cpu)
    wanted, given = settings.max_model_len, profile.context
    if wanted and given and given < wanted:
        log.warning("MAX_MODEL_LEN is %d, but the engine gives a request only %d.", wanted, given)


def why_hidden() -> str:
    """For a machine whose GPUs CUDA_VISIBLE_DEVICES all hides, on purpose or by mistake."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if names.strip().lower() in ("", "-1", "none"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return NoGpu(f"CUDA_VISIBLE_DEVICES={names!r} does not begin with a GPU's number or UUID")

"""Says what an engine that has started serves, and whether its model is on the GPU."""

import logging
import os
from collections.abc import Sequence

from engine.launch import Launch
from engine.link import Link
from engine.runtime.diagnosis import NoGpu
from engine.runtime.machine import Machine
from utils.settings import Settings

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
    profile = link.profile
    assert profile
    why_on_cpu = None
    where = f"at {link.client.url}"
    if launch:
        advice = link.backend.advice(output)
        if advice:
            log.warning("%s", advice)
        if machine.usable_gpus:
            why_on_cpu = link.backend.why_on_cpu(launch, output, profile)
        elif machine.gpus:
            why_on_cpu = why_hidden()
        if isinstance(why_on_cpu, NoGpu) and needs_gpu:
            raise why_on_cpu.refusal(output)
        where = "NOT fully on the GPU" if why_on_cpu else _device(launch, machine, link.settings)
    context = f"context {profile.context} tokens per request" if profile.context else "context unknown"
    if profile.pool:
        context += f" in a pool of {profile.pool}"
    facts = f"{profile.served}, {profile.slots} slots, {context}, {where}"
    log.info("Start-up: %s ready in %.2f s: %s", link.backend.name, seconds, facts)
    if why_on_cpu:
        warning = "THE MODEL RUNS WHOLLY OR PARTLY ON THE CPU, though this machine has a GPU"
        log.warning("*** %s: %s ***", warning, why_on_cpu)
    wanted = link.settings.max_model_len
    if wanted and profile.context and profile.context < wanted:
        log.warning("MAX_MODEL_LEN is %d, but the engine gives a request only %d.", wanted, profile.context)


def _device(launch: Launch, machine: Machine, settings: Settings) -> str:
    if machine.gpus:
        names = ", ".join(device.name for device in machine.devices)
        return f"on the GPU ({names})"
    if launch.fit and launch.fit.gpus and not settings.gpu_memory_gb:  # the engine listed another maker's
        return "on the GPU"
    return "on the CPU (no NVIDIA GPU found)"


def why_hidden() -> str:
    """For a machine whose GPUs CUDA_VISIBLE_DEVICES all hides, on purpose or by mistake."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if names.strip().lower() in ("", "-1", "none"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return NoGpu(f"CUDA_VISIBLE_DEVICES={names!r} does not begin with a GPU's number or UUID")

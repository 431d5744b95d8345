"""Which GPUs llama-server will use, and the slots and context that fit them."""

import dataclasses
import logging
import re

from engine import fitting
from engine.backends.common import lora
from engine.backends.llamacpp import headers, probe
from engine.backends.llamacpp.context import Context
from engine.backends.llamacpp.options import Options
from engine.fitting import FIRST_CONTEXT, Constraints, Fit
from engine.launch import Planner
from engine.models.model_info import ModelInfo
from engine.pool_size import AGENT_CONTEXT
from engine.runtime.diagnosis import NoGpu
from engine.runtime.machine import Gpu, ram_bytes
from utils.errors import ConfigError

log = logging.getLogger("stoker.engine")

NO_GPU = NoGpu("this llama-server found no GPU: it may be a CPU build, or the driver may be too old")
_SMALL_TOKEN_BYTES = 40 << 10  # of cache, beside which an f32 mask adds 5%
_MOST_SLOTS = 256  # that llama-server takes


def find_gpus(program: list[str], options: Options, planner: Planner) -> tuple[list[Gpu], bool]:
    """The GPUs that the engine will use, and whether it sees none of those that the machine has."""
    settings = planner.settings
    if options.wants_cpu() and planner.dry_run:
        log.info("ENGINE_ARGS keeps the model on the CPU, so there is nothing to fit.")
    if planner.fetching or options.wants_cpu():
        return [], False
    listed = None
    if not _is_for_another_machine(planner):
        listed = planner.claim.measured("devices", lambda: probe.devices(program, planner.machine))
    sees_none = bool(listed and not listed.gpus and planner.machine.usable_gpus)
    if listed and sees_none and planner.on_platform and not settings.allow_cpu:
        raise NO_GPU.refusal(listed.output)
    return _chosen_gpus(listed, options, planner), sees_none


def _chosen_gpus(listed: probe.Devices | None, options: Options, planner: Planner) -> list[Gpu]:
    """Apply --device, --main-gpu and --split-mode."""
    devices = options.value("DEVICE") or ""
    measured = None
    if listed:
        named = [listed.gpus[name] for name in devices.split(",") if name in listed.gpus]
        measured = named or list(listed.gpus.values())
    gpus = planner.gpus(measured)
    if planner.settings.gpu_memory_gb:  # stated GPUs are known only by their numbers
        numbers = re.findall(r"\d+", devices)
        gpus = [gpu for gpu in gpus if gpu.name in numbers] or gpus
    main = options.number("MAIN_GPU") or 0
    if gpus and main >= len(gpus):
        raise ConfigError(
            f"--main-gpu {main} in ENGINE_ARGS is not accepted: the last GPU is {len(gpus) - 1}."
        )
    if options.value("SPLIT_MODE") == "none" or planner.task:
        return gpus[main : main + 1]
    return gpus


def fit_model(
    program: list[str], info: ModelInfo, options: Options, gpus: list[Gpu], sees_none: bool, planner: Planner
) -> Fit:
    adapter_bytes = lora.total_bytes(planner, gguf=True)
    draft = headers.of_draft(options, planner) if gpus else None
    constraints = _constraints(info, options, planner)
    layout = options.layout(info, adapter_bytes, draft)
    usual_slots = planner.slots(on_gpu=2) if sees_none else planner.slots()
    fit = fitting.fit(info, layout, constraints, gpus, usual_slots, planner.shrinks)

    may_ask = not (constraints.total_context or _is_for_another_machine(planner))
    if may_ask and _mask_costs_tokens(fit) and planner.once("mask", lambda: probe.has_f16_mask(program)):
        layout = dataclasses.replace(layout, f16_mask=True)
        fit = fitting.fit(info, layout, constraints, gpus, usual_slots, planner.shrinks)
    if fit.pool and options.has("CTX_SIZE") and not options.number("CTX_SIZE"):
        return fit._replace(pool=0)
    if not fit.pool and constraints.total_context and fit.slots > 1 and not options.has("N_PARALLEL"):
        warning = "--ctx-size is divided among %d slots. MAX_MODEL_LEN sets it per request."
        planner.once(warning, lambda: log.warning(warning, fit.slots))
    return fit


def _mask_costs_tokens(fit: Fit) -> bool:
    """Whether a build with a smaller mask would get a pool so much larger that asking is worth its time."""
    if not (fit.pool and fit.context and fit.need and fit.gpus):
        return False
    could_grow = AGENT_CONTEXT < fit.pool < min(fit.slots * fit.context, fitting.MOST_POOL_TOKENS)
    return could_grow and fit.need.cache < fit.pool * _SMALL_TOKEN_BYTES


def _constraints(info: ModelInfo, options: Options, planner: Planner) -> Constraints:
    settings = planner.settings
    total = options.number("CTX_SIZE")
    named = {
        "MAX_CONCURRENCY": settings.max_concurrency,
        "MAX_MODEL_LEN": settings.max_model_len,
        "--ctx-size": total is not None,
        "--parallel": options.has("N_PARALLEL"),
    }
    if total == 0:  # to llama-server, 0 means the model's own context
        total = info.number("context_length")
    context = Context(info, options, settings)
    constraints = Constraints(
        slots=options.slots() or settings.max_concurrency,
        context=context.cap,
        total_context=total,
        longest=context.longest,
        own_cache_type=options.keeps_cache_type(),
        may_spill=options.may_spill(),
        named=tuple(name for name, given in named.items() if given),
        is_side_model=bool(planner.task),
    )
    if options.embeds(info):  # its buffers grow with the context, which is read in one batch
        longest = min(context.longest or FIRST_CONTEXT, FIRST_CONTEXT)
        return constraints._replace(context=settings.max_model_len, longest=longest)
    if planner.task or not context.is_pooled:
        return constraints
    return constraints._replace(
        is_pooled=True,
        slots=options.slots(),
        most_slots=min(settings.max_concurrency, _MOST_SLOTS) if settings.max_concurrency else None,
        checkpoint_room=None if _is_for_another_machine(planner) else ram_bytes() // 4,
        named=tuple(name for name in constraints.named if name != "MAX_CONCURRENCY"),
    )


def _is_for_another_machine(planner: Planner) -> bool:
    return planner.dry_run and bool(planner.settings.gpu_memory_gb)

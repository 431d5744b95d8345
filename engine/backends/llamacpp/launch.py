"""llama-server's command, sized to the memory that it will have."""

import contextlib
import dataclasses
import logging
import os
import re
import tempfile
from pathlib import Path

from engine import fitting, models
from engine.backends.common import bert, lora
from engine.backends.llamacpp import probe, suitability
from engine.backends.llamacpp.context import Context
from engine.backends.llamacpp.options import OLD_LOAD_FLAGS, Options
from engine.fitting import FIRST_CONTEXT, Constraints, Fit
from engine.launch import LOOPBACK, Launch, Planner
from engine.models import Weights, doubled, model_info
from engine.models.model_info import ModelInfo
from engine.pool_size import AGENT_CONTEXT
from engine.runtime.diagnosis import Cause, NoGpu
from engine.runtime.machine import Gpu, ram_bytes, thread_limit
from utils import scratch
from utils.errors import ConfigError
from utils.routes import Task

log = logging.getLogger("stoker.engine")

NO_GPU = NoGpu("this llama-server found no GPU: it may be a CPU build, or the driver may be too old")
_MAIN_MODELS_OWN = re.compile(r"LLAMA_ARG_(?!THREADS|DEVICE|MAIN_GPU)")
_SMALL_TOKEN_BYTES = 40 << 10  # of cache, beside which an f32 mask adds 5%
_MOST_SLOTS = 256  # that llama-server takes
# llama-server's own defaults
_USUAL_CACHE_MIB = 8192
_USUAL_CHECKPOINTS = 32


def plan(planner: Planner) -> tuple[Launch, bool]:
    """The launch, and whether the program has said that it sees no GPU."""
    with lora.explaining_base(planner):
        return _plan(planner)


def _plan(planner: Planner) -> tuple[Launch, bool]:
    withheld = tuple(name for name in os.environ if not planner.is_main and _MAIN_MODELS_OWN.match(name))
    options = _users_options(planner, withheld)
    program = planner.program("llama-server", package="llama.cpp")
    if options.flags.has(*OLD_LOAD_FLAGS) and planner.once("load", lambda: probe.has_load_mode(program)):
        options.use_load_mode()
    named_by_flags = options.named_model()
    name = named_by_flags or planner.model_name()
    if not named_by_flags or options.value("MODEL"):
        planner.preload(name, gguf=True, may_copy=not named_by_flags)

    # The model is fitted before its download, so that one which is too large costs no time.
    gpus, sees_none = _gpus(program, options, planner)
    info = _model_info(name, program, options, planner, has_gpu=bool(gpus))
    if named_by_flags:
        lora.choose_base(planner, _hub_name(options) or name, ModelInfo())
    else:
        name = lora.choose_base(planner, name, info)
    if planner.fine_tune:
        planner.preload(name, gguf=True, may_copy=True)
        info = _model_info(name, program, options, planner, has_gpu=bool(gpus))
    if _has_adapters(options, planner) and options.flags.take("--cache-ram", "-cram") is not None:
        log.warning("--cache-ram in ENGINE_ARGS is ignored: that cache would mix up the adapters' prompts.")
    task = Task.GENERATION if planner.is_extra else planner.task
    suitability.check(name, info, options, task)
    fit = _fit(program, info, options, gpus, sees_none, planner)
    planner.reserve(fit)

    weights = None if named_by_flags else planner.weights(name, gguf=True, may_copy=True)
    if weights and not info.keys:  # its header was not read before the download, or could not be
        if (gpus or planner.task) and weights.path.is_file():
            info = model_info.of_disk(weights.path, weights.projector)
        else:
            info = _brief_info(weights.path, options)
        suitability.check(name, info, options, task)
        if info.keys:
            fit = _fit(program, info, options, gpus, sees_none, planner)

    own = _model_flags(name, weights, info, options, planner)
    own += _sizing_flags(info, options, fit, planner)
    adapters = lora.paths(planner, gguf=True)
    own += _feature_flags(adapters, info, options, planner)
    copies = _folder_for_copies(info, options, fit, planner)
    if copies:
        own += ["--slot-save-path", str(copies)]
    launch = Launch(
        command=[*program, *own, *options.flags.words, "--host", LOOPBACK, "--port", str(planner.port)],
        env=_environment(options, fit, planner),
        api_key=_users_key(options),
        weights=weights,
        slots=fit.slots,
        fit=fit,
        withheld=withheld,
        scratch=copies,
        adapters=tuple(adapters),
        default_adapter=lora.default_name(planner),
    )
    return launch, sees_none


def _users_options(planner: Planner, withheld: tuple[str, ...]) -> Options:
    """The user's flags and variables, without those that Stoker has to set itself."""
    options = Options(planner.settings.engine_args, Launch([], withheld=withheld).environment)
    options.flags.forbid("--host")
    options.flags.forbid("--port")
    if not planner.fetching:
        options.check_files()
    return options


def _users_key(options: Options) -> str | None:
    """The first of the keys that the user has given the engine."""
    keys = options.flags.value("--api-key") or os.environ.get("LLAMA_API_KEY")
    return keys.split(",")[0] if keys else None


def _has_adapters(options: Options, planner: Planner) -> bool:
    return bool(
        planner.fine_tune or planner.settings.lora_adapters or planner.on_demand or options.adapters()
    )


def _model_flags(
    name: str, weights: Weights | None, info: ModelInfo, options: Options, planner: Planner
) -> list[str]:
    path = weights.path if weights else None
    # A BERT reranker runs from a copy that has segment ids, also if the user's flags name its file.
    if options.task(info) is Task.RERANK and bert.has_wordpiece(info.keys) and not planner.dry_run:
        source = _stored_path(name, weights, planner) if weights else options.value("MODEL")
        if source:
            options.flags.take("-m", "--model")
            path = doubled.copy_of(Path(source), planner.settings.cache_dir)
    own = ["-m", str(path)] if path else []
    if weights and weights.projector and not options.flags.has("--no-mmproj"):
        own += options.default("MMPROJ", weights.projector)
    return own + options.default("ALIAS", planner.served_name(planner.settings.model_name or name))


def _stored_path(name: str, weights: Weights, planner: Planner) -> Path:
    """Where the weights are kept. `weights` may be a preloaded copy, whose path differs at each start."""
    stored = planner.locate(name, gguf=True)
    return (stored or weights).path


def _feature_flags(
    adapters: dict[str, Path], info: ModelInfo, options: Options, planner: Planner
) -> list[str]:
    own = options.default("JINJA")
    for path in adapters.values():
        own += ["--lora", str(path)]
    template = lora.chat_template(planner, gguf=True)
    if template and not (options.flags.has("--chat-template") or "LLAMA_ARG_CHAT_TEMPLATE" in options.env):
        own += options.default("CHAT_TEMPLATE_FILE", template)
    if planner.settings.ngram_speculation and not (options.embeds(info) or options.has("SPEC_DRAFT_MODEL")):
        own += options.default("SPEC_TYPE", "ngram-simple")
    return own


def _sizing_flags(info: ModelInfo, options: Options, fit: Fit, planner: Planner) -> list[str]:
    own = options.default("N_PARALLEL", fit.slots)
    own += options.default("CTX_SIZE", fit.pool or fit.slots * (fit.context or 0))
    if fit.pool is not None and not options.wants_pool():
        own.append("-kvu")
    overrides = Context(info, options, planner.settings).overrides(fit)
    if overrides:  # of two values for one key, the first wins
        overrides += options.flags.values("--override-kv")
        options.flags.take("--override-kv")
        own += ["--override-kv", ",".join(overrides)]
    if not options.lets_engine_place_layers():
        own += options.default("N_GPU_LAYERS", 999)
    if fit.small_cache:
        own += [*options.default("CACHE_TYPE_K", "q8_0"), *options.default("CACHE_TYPE_V", "q8_0")]
    if planner.task and planner.machine.usable_gpus > 1:  # each further GPU would cost another margin
        own += options.default("SPLIT_MODE", "none")
    if options.embeds(info):
        own += options.default("RERANKING" if options.task(info) is Task.RERANK else "EMBEDDINGS")
        own += [*options.default("BATCH", fit.context), *options.default("UBATCH", fit.context)]
    return own


def _folder_for_copies(info: ModelInfo, options: Options, fit: Fit, planner: Planner) -> Path | None:
    """Where slots are saved to share prefixes. None with adapters: a saved slot does not name its own."""
    settings = planner.settings
    is_wanted = settings.share_prefixes and fit.slots > 1 and not (planner.dry_run or planner.fetching)
    has_adapters = _has_adapters(options, planner)
    if not is_wanted or has_adapters or options.embeds(info) or options.has("SLOT_SAVE_PATH"):
        return None
    try:
        return planner.once("copies", scratch.new_folder)
    except OSError as error:
        log.warning("Prefixes are not shared, for lack of a temporary folder (%s).", error.strerror)
        return None


def _gpus(program: list[str], options: Options, planner: Planner) -> tuple[list[Gpu], bool]:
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


def _model_info(
    name: str, program: list[str], options: Options, planner: Planner, has_gpu: bool
) -> ModelInfo:
    if options.named_model():
        info = _info_by_flags(options, planner, has_gpu)
    else:
        info = _info_by_name(name, program, options, planner, has_gpu)
    if planner.text_only or options.has("MMPROJ") or options.flags.has("--no-mmproj", "--no-mmproj-offload"):
        return dataclasses.replace(info, projector_bytes=0)
    return info


def _info_by_name(
    name: str, program: list[str], options: Options, planner: Planner, has_gpu: bool
) -> ModelInfo:
    """Before a download, the engine is shown the header: it may be too old for the model."""
    on_disk = planner.locate(name, gguf=True)
    needs_sizes = has_gpu or planner.dry_run or planner.task or planner.is_sizing
    if on_disk and on_disk.path.is_file() and (planner.fetching or not needs_sizes):
        return _brief_info(on_disk.path, options)
    if planner.fetching:  # for another machine, so all that matters is whether it brings a base
        info = planner.model_info(name, gguf=True)
        return info if info.is_adapter else ModelInfo()
    with tempfile.TemporaryDirectory() as folder:
        stub = Path(folder, "header.gguf")
        info = planner.model_info(name, gguf=True, stub=stub)
        complaint = probe.too_old_for(program, stub) if stub.exists() else None
        if complaint:
            message = f"Cannot use {name!r}: {Cause.TOO_OLD.value}. It said: {complaint.strip()}"
            if not planner.dry_run:
                raise ConfigError(message)
            log.warning("On this machine: %s", message)
    return info


def _info_by_flags(options: Options, planner: Planner, has_gpu: bool) -> ModelInfo:
    """For a model that the engine's own options name, and that the engine may fetch itself."""
    path = options.value("MODEL")
    if path:
        if planner.dry_run and not (planner.settings.engine_command or os.path.isfile(path)):
            raise ConfigError(f"There is no file {path!r} (--model in ENGINE_ARGS, or LLAMA_ARG_MODEL).")
        if has_gpu or planner.dry_run:
            return model_info.of_disk(Path(path))
        return _brief_info(Path(path), options)
    name = _hub_name(options)
    if has_gpu and name:
        try:
            return planner.model_info(name, gguf=True)
        except ConfigError as error:
            return ModelInfo(unread=error.message)
    return ModelInfo(unread="The engine fetches the model itself.")


def _hub_name(options: Options) -> str | None:
    """The model that --hf-repo and --hf-file name, in the form of MODEL_NAME."""
    repository = None if options.value("MODEL") else options.value("HF_REPO")
    file = options.flags.value("-hff", "--hf-file") or options.env.get("LLAMA_ARG_HF_FILE")
    return f"{repository.partition(':')[0]}/{file}" if repository and file else repository


def _brief_info(path: Path, options: Options) -> ModelInfo:
    """With no GPU to fit, the keys before the vocabulary are enough, and take no time to read.

    A model that may be a reranker is judged by its tensors, so its whole header is read.
    """
    info = ModelInfo(models.gguf_metadata(path) if path.is_file() else {})
    is_encoder = info.keys.get(f"{info.keys.get('general.architecture')}.attention.causal") is False
    may_rerank = options.task(info) is Task.RERANK or is_encoder
    return model_info.of_disk(path) if info.keys and may_rerank else info


def _fit(
    program: list[str], info: ModelInfo, options: Options, gpus: list[Gpu], sees_none: bool, planner: Planner
) -> Fit:
    adapter_bytes = lora.total_bytes(planner, gguf=True)
    draft = _draft_info(options, planner) if gpus else None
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


def _draft_info(options: Options, planner: Planner) -> ModelInfo | None:
    path = options.value("SPEC_DRAFT_MODEL")
    if path:
        return model_info.of_disk(Path(path))
    repository = options.value("SPEC_DRAFT_HF_REPO")
    if repository:
        with contextlib.suppress(ConfigError):  # the engine fetches it, and may accept a name that we do not
            return planner.model_info(repository, gguf=True)
    return None


def _environment(options: Options, fit: Fit, planner: Planner) -> dict[str, str]:
    """Variables, because builds that lack these options ignore a variable but stop at a flag."""
    env = {"LLAMA_ARG_WEBUI": "0", "LLAMA_ARG_UI": "0"}
    env["LLAMA_CACHE"] = str(planner.settings.cache_dir / "llama.cpp")
    threads = thread_limit()
    if threads and not options.flags.has("-t", "--threads"):
        env["LLAMA_ARG_THREADS"] = str(threads)
    # With layers and context given, the engine's own fitting is a trial load that can change nothing.
    if not any(map(options.has, ("N_GPU_LAYERS", "CTX_SIZE", "FIT"))):
        env["LLAMA_ARG_FIT"] = "off"
    if fit.pool is not None:
        # Else each new request copies every idle slot to main memory and clears it, while decoding waits.
        env["LLAMA_ARG_CACHE_IDLE_SLOTS"] = "0"
        if planner.settings.max_model_len:  # with YaRN flags, current builds undo an overridden context
            env["LLAMA_ARG_KV_UNIFIED_PER_SLOT"] = str(planner.settings.max_model_len)
    # Saved prompts and checkpoints each get a quarter of the main memory that the model leaves.
    held = sum(fit.need) if fit.need and not fit.gpus else 0
    quarter = max(ram_bytes() - held, 0) // 4
    if planner.task:  # a side model has no use for saved prompts
        env["LLAMA_ARG_CACHE_RAM"] = "0"
    elif quarter >> 20 < _USUAL_CACHE_MIB:
        env["LLAMA_ARG_CACHE_RAM"] = str(quarter >> 20)
    if fit.checkpoint_bytes:
        checkpoints = quarter // (fit.slots * fit.checkpoint_bytes)
        if checkpoints < _USUAL_CHECKPOINTS:
            env["LLAMA_ARG_CTX_CHECKPOINTS"] = str(checkpoints)
    env = {name: value for name, value in env.items() if name not in options.env}
    if _has_adapters(options, planner):  # even if the user set it: that cache mixes up the adapters' prompts
        env["LLAMA_ARG_CACHE_RAM"] = "0"
    return env

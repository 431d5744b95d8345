"""llama-server's command, sized to the memory that it will have."""

import logging
import os
import re
from pathlib import Path

from engine.backends.common import bert, lora
from engine.backends.llamacpp import headers, probe, sizing, suitability
from engine.backends.llamacpp.context import Context
from engine.backends.llamacpp.options import OLD_LOAD_FLAGS, Options
from engine.fitting import Fit
from engine.launch import LOOPBACK, Launch, Planner
from engine.models import Weights, doubled, model_info
from engine.models.model_info import ModelInfo
from engine.runtime.machine import ram_bytes, thread_limit
from utils import scratch
from utils.routes import Task

log = logging.getLogger("stoker.engine")

_MAIN_MODELS_OWN = re.compile(r"LLAMA_ARG_(?!THREADS|DEVICE|MAIN_GPU)")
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
    gpus, sees_none = sizing.find_gpus(program, options, planner)
    info = headers.of_model(name, program, options, planner, has_gpu=bool(gpus))
    if named_by_flags:
        lora.choose_base(planner, headers.hub_name(options) or name, ModelInfo())
    else:
        name = lora.choose_base(planner, name, info)
    if planner.fine_tune:
        planner.preload(name, gguf=True, may_copy=True)
        info = headers.of_model(name, program, options, planner, has_gpu=bool(gpus))
    if _has_adapters(options, planner) and options.flags.take("--cache-ram", "-cram") is not None:
        log.warning("--cache-ram in ENGINE_ARGS is ignored: that cache would mix up the adapters' prompts.")
    task = Task.GENERATION if planner.is_extra else planner.task
    suitability.check(name, info, options, task)
    fit = sizing.fit_model(program, info, options, gpus, sees_none, planner)
    planner.reserve(fit)

    weights = None if named_by_flags else planner.weights(name, gguf=True, may_copy=True)
    if weights and not info.keys:  # its header was not read before the download, or could not be
        if (gpus or planner.task) and weights.path.is_file():
            info = model_info.of_disk(weights.path, weights.projector)
        else:
            info = headers.brief(weights.path, options)
        suitability.check(name, info, options, task)
        if info.keys:
            fit = sizing.fit_model(program, info, options, gpus, sees_none, planner)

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

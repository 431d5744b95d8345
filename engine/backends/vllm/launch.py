"""vLLM's command and environment."""

import dataclasses
import json
import logging
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.backends.common import lora
from engine.backends.vllm import flags, head_start, sizing, variables
from engine.backends.vllm.options import Options
from engine.fitting import FIRST_CONTEXT, Fit
from engine.launch import LOOPBACK, Flags, Launch, Planner
from engine.models import Weights, public_name
from engine.models.model_info import ModelInfo
from engine.models.plan import ADAPTER_CONFIG
from engine.models.store import read_json
from engine.runtime import cgroups
from engine.runtime.machine import Gpu, thread_limit
from utils.errors import ConfigError, HostError
from utils.routes import Task
from utils.settings import Settings, environ

log = logging.getLogger("stoker.engine")

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the only values that --max-lora-rank takes
_FITS_ITS_CONTEXT = (0, 14)  # the first vLLM that takes --max-model-len auto
_MAX_LORAS_AT_ONCE = 8  # each one holds GPU memory, used or not
_ON_DEMAND_RANK = 64  # memory is set aside for it before any such adapter is known
_NGRAMS = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 3, "prompt_lookup_max": 5}
# These read files that Stoker's download leaves out, or none at all.
_OWN_DOWNLOADS = ("mistral", "pt", "npcache", "tensorizer", "sharded_state", "dummy")
_TAKES_NO_TEXT = re.compile(
    r"^(Whisper|Wav2Vec2|Hubert|Moonshine|Parakeet|CohereAsr|FireRed|FunASR)"
    r"|For(CTC|SpeechSeq2Seq|(Audio|Image|Video)Classification|ObjectDetection|\w*Segmentation)$"
)
_GUARD_FOLDER = str(Path(__file__).with_name("guard"))  # of the module that `Vllm.key_flags` names


def plan(planner: Planner, default_slots: int) -> Launch:
    with lora.explaining_base(planner):
        return _plan(planner, default_slots)


def _plan(given: Planner, default_slots: int) -> Launch:
    planner = given
    env = dict(planner.variables or environ.environment())
    program = planner.program("vllm")
    if not planner.is_main:
        env.pop("MAX_MODEL_LEN", None)
        options = Options(planner.settings.engine_args, {}, default_config=False)
    else:
        table = planner.once("flags", lambda: _table(program, planner))
        options = Options(planner.settings.engine_args, variables.as_flags(env, table))
    planner = _with_model_from(options, planner)
    _check_template(options.value("chat-template"), planner)

    # The model is judged before its download, so that one which vLLM cannot run costs no time.
    name = planner.model_name()
    fetched_by_vllm = _fetches_itself(name, options, env)
    needs_download = not fetched_by_vllm and not planner.preload(name, gguf=False)
    info = ModelInfo() if fetched_by_vllm else planner.model_info(name, gguf=False)
    name = lora.choose_base(planner, name, info)
    given.base = name  # its caller asks it for more adapters later
    given.fine_tune = planner.fine_tune
    if planner.fine_tune:
        planner = _with_fine_tunes_name(options, planner)
        needs_download = not planner.preload(name, gguf=False)
        info = planner.model_info(name, gguf=False)
    _check_reachable(name, info.keys)
    sizing.check_format(name, info, options, program, planner)
    if planner.task is Task.RERANK:
        _check_reranker(name, info, options)
    sequences = _sequences(options, planner, default_slots)
    fit = _fit(_with_adapters(info, planner), options, sequences, program, planner)
    planner.reserve(fit)

    starts_early = needs_download and planner.is_main and not (planner.dry_run or planner.fetching)
    with head_start.during_download(program, _environment(planner, env), starts_early) as early:
        weights = None if fetched_by_vllm else planner.weights(name, gguf=False)
        adapters = lora.paths(planner, gguf=False)

    config = info.keys
    if weights and not config:
        config = read_json(weights.path / "config.json")
        _check_reachable(name, config)
    own = _naming(name, weights, options, planner)
    own += sizing.share_flag(fit, options)
    if planner.task:
        own += options.default("runner", "pooling")
    own += _context(options, info, program, env, planner, has_gpu=bool(fit.gpus))
    own += _features(options, sequences, planner)
    own += _parallelism(options, 1 if planner.task else planner.machine.usable_gpus, config)
    own += _adapters(options, adapters, planner.settings)
    template = lora.chat_template(planner, gguf=False)
    if template:
        own += options.default("chat-template", template)

    head = _program_with_model(program, str(weights.path) if weights else name)
    command = [*head, *own, *options.words(), "--host", LOOPBACK, "--port", str(planner.port)]
    key = options.value("api-key") or env.get("VLLM_API_KEY")
    return Launch(
        command=command,
        env=_environment(planner, env),
        api_key=key,
        weights=weights,
        slots=fit.slots,
        fit=fit,
        early=early,
        adapters=tuple(adapters),
        default_adapter=lora.default_name(planner),
    )


def _with_fine_tunes_name(options: Options, planner: Planner) -> Planner:
    """The name that the user gives vLLM's model goes to the adapter, and not to its base."""
    if Flags(planner.settings.engine_args).has("--lora-modules", "--no-enable-lora"):
        raise ConfigError(
            "--lora-modules or --no-enable-lora in ENGINE_ARGS would leave out the adapter in MODEL_NAME. "
            "Name other adapters in LORA_ADAPTERS."
        )
    name = options.take("served-model-name", planner.settings.served_model_name)
    return dataclasses.replace(
        planner, settings=planner.settings.model_copy(update={"served_model_name": name})
    )


def _with_adapters(info: ModelInfo, planner: Planner) -> ModelInfo:
    adapter_bytes = lora.total_bytes(planner, gguf=False)
    if not (adapter_bytes and info.tensors):
        return info
    return dataclasses.replace(info, tensors={**info.tensors, "adapters": adapter_bytes})


def _sequences(options: Options, planner: Planner, default: int) -> int:
    """How many run at once. vLLM sets memory aside for each, so running out of it quarters the default."""
    chosen = options.number("max-num-seqs") or planner.settings.max_concurrency
    return chosen or int(default // 4**planner.shrinks)


def _fit(info: ModelInfo, options: Options, sequences: int, program: list[str], planner: Planner) -> Fit:
    settings = planner.settings
    slots = min(settings.max_concurrency or sequences, sequences)
    gpus = planner.driver_gpus()
    gpus = gpus[:1] if planner.task else _used(gpus, options, info.keys)
    wanted = Fit(slots, options.context(settings.max_model_len), gpus=tuple(gpus))
    return sizing.fit(info, options, wanted, program, planner) if gpus else wanted


def _naming(name: str, weights: Weights | None, options: Options, planner: Planner) -> list[str]:
    settings = planner.settings
    if planner.fine_tune:  # the adapter has the served name
        base = public_name(name)
        own = ["--served-model-name", f"{base}-base" if base == lora.default_name(planner) else base]
    elif settings.served_model_name:
        own = options.insist("served-model-name", settings.served_model_name)
    else:
        own = options.default("served-model-name", planner.served_name(name))
    if settings.model_revision and not weights:
        own += ["--revision", settings.model_revision]
    return own


def _features(options: Options, sequences: int, planner: Planner) -> list[str]:
    settings = planner.settings
    own = []
    if settings.trust_remote_code:
        own += options.insist("trust-remote-code")
    if options.value("tool-call-parser"):
        own += options.default("enable-auto-tool-choice")
    # CUDA graphs are given up for memory once fewer sequences have not helped, or the user has fixed those.
    sequences_are_fixed = settings.max_concurrency or options.has("max-num-seqs")
    if planner.shrinks > 1 or (planner.shrinks and sequences_are_fixed):
        own += options.default("enforce-eager")
    own += options.default("max-num-seqs", sequences)
    if settings.ngram_speculation and not planner.task:
        own += options.default("speculative-config", json.dumps(_NGRAMS))
    return own


def _program_with_model(program: list[str], model: str) -> list[str]:
    """`vllm serve` wants the model first and bare; vLLM's module entry points read only the flag."""
    if len(program) == 1 and os.path.basename(program[0]) == "vllm":
        return [*program, "serve", model]
    if program[-1] == "serve":
        return [*program, model]
    return [*program, "--model", model]


def _context(
    options: Options,
    info: ModelInfo,
    program: list[str],
    env: Mapping[str, str],
    planner: Planner,
    has_gpu: bool,
) -> list[str]:
    if planner.task:
        is_long = (info.keys.get("max_position_embeddings") or 0) > FIRST_CONTEXT
        return options.default("max-model-len", FIRST_CONTEXT) if is_long else []
    if planner.settings.max_model_len:
        return options.insist("max-model-len", planner.settings.max_model_len)
    is_asked_for = env.get("MAX_MODEL_LEN", "").lower() in ("auto", "-1")
    has_gpu = has_gpu or bool(planner.machine.usable_gpus)
    if is_asked_for or (has_gpu and sizing.version(program, planner) >= _FITS_ITS_CONTEXT):
        return options.default("max-model-len", "auto")  # the longest that fits in memory
    return []


def _table(program: list[str], planner: Planner) -> flags.Table:
    try:
        table = flags.installed(program, planner.settings.cache_dir, derive=not planner.dry_run)
    except HostError as error:
        log.warning("Variables for vLLM's rarer flags are left out, as they are not known: %s", error.message)
        return variables.COMMON_FLAGS
    if table is None:
        log.warning(
            "Variables for vLLM's rarer flags are left out here: the first start learns them, "
            "as does `python -m engine.backends.vllm_flags`."
        )
    return table or variables.COMMON_FLAGS


def _with_model_from(options: Options, planner: Planner) -> Planner:
    """A model named among vLLM's options is found, downloaded and served like one in MODEL_NAME."""
    settings = planner.settings
    named = {
        "model_name": options.take("model", settings.model_name),
        "model_revision": options.take("revision", settings.model_revision),
        "hf_token": options.take("hf-token", settings.hf_token),  # anyone can read a command line
    }
    return dataclasses.replace(planner, settings=settings.model_copy(update=named))


def _check_template(given: str | None, planner: Planner) -> None:
    """The option holds a template, or the path of one. vLLM would find that out after loading the model."""
    is_path = given and "/" in given and not set(given) & set("{}\n")  # a bare name may be one of vLLM's own
    if given and is_path and not os.path.isfile(given) and not planner.fetching:
        raise ConfigError(f"There is no file {given!r} (CHAT_TEMPLATE, or --chat-template in ENGINE_ARGS).")


def _check_reachable(name: str, config: Mapping[str, Any]) -> None:
    """vLLM serves some models only on routes that take an uploaded file, which a job cannot carry."""
    for architecture in config.get("architectures") or ():
        if _TAKES_NO_TEXT.search(str(architecture)):
            raise ConfigError(
                f"Cannot use {name!r} (MODEL_NAME): a {architecture} takes only audio or images, so no route "
                "of Stoker's reaches it. Stoker serves chat, completion, embedding and rerank models."
            )


def _check_reranker(name: str, info: ModelInfo, options: Options) -> None:
    """vLLM would turn a chat model into an embedding model, and score by its untrained vectors."""
    architectures = info.keys.get("architectures") or ()
    generates = any(str(one).endswith(("ForCausalLM", "ForConditionalGeneration")) for one in architectures)
    if generates and not (options.has("hf-overrides") or options.has("convert")):
        raise ConfigError(
            f"Cannot use {name!r} (MODEL_NAME): it is no rerank model: it has no classifier. "
            "If its makers give --hf-overrides or --convert for vLLM, put that in ENGINE_ARGS."
        )


def _fetches_itself(name: str, options: Options, env: Mapping[str, str]) -> bool:
    elsewhere = re.match(r"(?!https?:|hf:)\w+://", name)
    modelscope = env.get("VLLM_USE_MODELSCOPE", "").lower() == "true"
    return bool(elsewhere) or modelscope or options.value("load-format") in _OWN_DOWNLOADS


def _split(options: Options, gpus: int, config: Mapping[str, Any]) -> tuple[int, int]:
    """The GPUs that the other kinds of parallelism leave, and how many of them the model divides among."""
    pipeline = options.number("pipeline-parallel-size") or 1
    replicas = options.number("data-parallel-size") or 1
    free = gpus // pipeline // replicas
    heads = (config.get("text_config") or config).get("num_attention_heads") or free
    return free, max((count for count in range(1, free + 1) if heads % count == 0), default=1)


def _parallelism(options: Options, gpus: int, config: Mapping[str, Any]) -> list[str]:
    free, size = _split(options, gpus, config)
    if options.has("tensor-parallel-size") or free < 2:
        return []
    if size < free:
        log.warning(
            "Only %d of %d GPUs are used, since the model's attention heads must divide among them. "
            "Set PIPELINE_PARALLEL_SIZE to use them all.",
            size,
            free,
        )
    return ["--tensor-parallel-size", str(size)]


def _used(gpus: list[Gpu], options: Options, config: Mapping[str, Any]) -> list[Gpu]:
    count = options.number("tensor-parallel-size") or _split(options, len(gpus), config)[1]
    count *= options.number("pipeline-parallel-size") or 1
    count *= options.number("data-parallel-size") or 1
    if count <= len(gpus) or not gpus:
        return gpus[:count]
    if options.has("nnodes") or options.value("distributed-executor-backend") == "ray":
        return []  # the other GPUs are on other machines
    raise ConfigError(
        f"vLLM's parallel sizes ask for {count} GPUs, and it has {len(gpus)}. Lower TENSOR_PARALLEL_SIZE."
    )


def _adapters(options: Options, adapters: Mapping[str, Path], settings: Settings) -> list[str]:
    ranks = [_rank(path) for path in adapters.values()]
    if settings.lora_sources:
        ranks += [_ON_DEMAND_RANK] * settings.max_loaded_adapters
    if not ranks:
        return []
    rank = max(ranks)
    modules = [json.dumps({"name": name, "path": str(path)}) for name, path in adapters.items()]
    return [
        *options.insist("enable-lora"),
        *(options.insist("lora-modules", *modules) if modules else ()),
        *options.default("max-lora-rank", next((size for size in _LORA_RANKS if size >= rank), rank)),
        *options.default("max-loras", min(len(ranks), _MAX_LORAS_AT_ONCE)),
        *(options.default("max-cpu-loras", len(ranks)) if len(ranks) > _MAX_LORAS_AT_ONCE else ()),
    ]


def _rank(adapter: Path) -> int:
    """The largest among its modules. 0 in a dry run, for one that is not on disk."""
    config = read_json(adapter / ADAPTER_CONFIG)
    return int(max([config.get("r") or 0, *(config.get("rank_pattern") or {}).values()]))


def _environment(planner: Planner, env: Mapping[str, str]) -> dict[str, str]:
    # Compiled graphs and kernels take minutes to make, so they are kept where the weights are.
    kept = planner.settings.cache_dir / "vllm"
    wanted = {
        **flags.PRIVATE,
        "VLLM_CACHE_ROOT": str(kept),
        "VLLM_ENABLE_STARTUP_PLAN": "1",  # the result of profiling its memory is kept there too
        "TRITON_CACHE_DIR": str(kept / "triton"),
        "FLASHINFER_WORKSPACE_BASE": str(kept / "flashinfer"),
    }
    if sys.platform == "linux":  # vLLM's workers would otherwise listen for each other on every interface
        wanted |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if not {"HF_HOME", "HUGGINGFACE_HUB_CACHE"} & env.keys():  # for draft models and tokenizers
        wanted["HF_HUB_CACHE"] = str(kept / "hub")
    wanted |= _cpu_threads(planner, env)
    own = {name: value for name, value in wanted.items() if name not in env}
    if planner.settings.lora_sources:
        own["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if planner.settings.hf_token:
        own["HF_TOKEN"] = planner.settings.hf_token
    own["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), _GUARD_FOLDER]))
    return own


def _cpu_threads(planner: Planner, env: Mapping[str, str]) -> dict[str, str]:
    """A CPU build takes a thread for each core, whatever the quota. On a GPU, vLLM needs only one."""
    has_gpu = planner.machine.gpus or os.path.exists("/dev/kfd")
    is_chosen = "VLLM_CPU_OMP_THREADS_BIND" in env or "OMP_NUM_THREADS" in env
    threads = thread_limit()
    if has_gpu or is_chosen or not threads or not cgroups.cpu_quota():
        return {}
    return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}

"""llama-server's command."""

import logging
import os
from pathlib import Path

from engine import models
from engine.launch import LOOPBACK, MAX_DEFAULT_CONTEXT, Flags, Launch, Planner

log = logging.getLogger("stoker.engine")

_MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-mu", "--model-url", "-dr", "--docker-repo")
LAYERS = "-ngl --gpu-layers --n-gpu-layers"
_RANK_POOLING = 4


def plan(planner: Planner) -> Launch:
    settings = planner.settings
    flags = Flags(settings.engine_args)
    flags.forbid("--host")
    flags.forbid("--port")
    program = planner.program("llama-server", package="llama.cpp")
    named = flags.value(*_MODEL_FLAGS)
    name = named or planner.model_name()
    weights = None if named else planner.weights(name, gguf=True)
    trained, pooling = _header(weights.path if weights else Path(name))
    context = settings.max_model_len or min(trained or MAX_DEFAULT_CONTEXT, MAX_DEFAULT_CONTEXT)
    # Without -np the slots share one context, and when that fills every running request fails.
    slots = flags.number("-np", "--parallel") or planner.slots()

    if flags.has("-c", "--ctx-size") and slots > 1 and not flags.has("-np", "--parallel"):
        log.warning("--ctx-size is divided among %d slots. MAX_MODEL_LEN sets it per request.", slots)

    own = ["-m", str(weights.path)] if weights else []
    if weights and weights.projector and not flags.has("--no-mmproj"):
        own += flags.unless_given("--mmproj -mm", weights.projector)
    own += flags.unless_given("--alias -a", planner.served_name(settings.model_name or name))
    own += flags.unless_given("-np --parallel", slots)
    own += flags.unless_given("-c --ctx-size", context * slots)
    own += flags.unless_given(LAYERS, 999)
    own += flags.unless_given("--jinja --no-jinja")
    if pooling:  # an embedding model reads each input in one batch
        own += flags.unless_given("--reranking --rerank" if pooling == _RANK_POOLING else "--embeddings")
        own += flags.unless_given("-b --batch-size", context)
        own += flags.unless_given("-ub --ubatch-size", context)
    for path in planner.adapters(gguf=True).values():
        own += ["--lora", str(path)]

    # Variables, because builds that lack these options ignore a variable but stop at a flag.
    # With layers and context given, "fitting" them is a trial load that can change nothing.
    env = {"LLAMA_ARG_WEBUI": "0", "LLAMA_ARG_UI": "0", "LLAMA_CACHE": str(settings.cache_dir / "llama.cpp")}
    if not flags.has(*LAYERS.split(), "-c", "--ctx-size", "-fit", "--fit"):
        env["LLAMA_ARG_FIT"] = "off"
    if settings.lora_adapters:  # that cache does not tell one adapter's prompts from another's
        env["LLAMA_ARG_CACHE_RAM"] = "0"
    env = {name: value for name, value in env.items() if name not in os.environ}
    key = flags.value("--api-key") or os.environ.get("LLAMA_API_KEY")
    command = [*program, *own, *flags.words, "--host", LOOPBACK, "--port", str(planner.port)]
    return Launch(command, env, key and key.split(",")[0], weights, slots)


def _header(path: Path) -> tuple[int | None, int | None]:
    """The context that the model was trained for, and its pooling if it is an embedding model."""
    if not os.path.isfile(path):
        return None, None
    header = models.gguf_metadata(path)
    prefix = header.get("general.architecture")
    return header.get(f"{prefix}.context_length"), header.get(f"{prefix}.pooling_type")

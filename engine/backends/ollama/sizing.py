"""Fits Ollama's slots and context to the GPUs. Its cache is laid out as llama.cpp's is."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from engine import fitting
from engine.backends.ollama import store
from engine.launch import Planner, whole_number
from engine.models import Weights, model_info
from engine.models.model_info import ModelInfo
from engine.models.needs import Layout
from engine.models.store import read_json
from engine.runtime.machine import thread_limit
from utils.errors import ConfigError

_ALL_LAYERS = 999


def fit(name: str, options: dict[str, Any], planner: Planner, weights: Weights | None = None) -> fitting.Fit:
    """`options` are those of the load. `weights` are read if their header was not, before the download."""
    env = {} if planner.task else dict(os.environ)  # the variables are meant for the main model
    gpus = [] if options.get("num_gpu") == 0 else planner.driver_gpus()
    if planner.task:
        gpus = gpus[:1]
    info = ModelInfo()
    if gpus:
        info = planner.once(("ollama", name), lambda: _read_info(name, planner))
        if weights and not info.keys:
            info = model_info.of_disk(weights.path, weights.projector)
    if (info.keys.get("split.count") or 1) > 1:
        raise store.split_refusal(name)
    if planner.text_only:
        info = dataclasses.replace(info, projector_bytes=0)
    layout = _layout(info, options, env)
    constraints = _constraints(info, layout, options, env, planner)
    return fitting.fit(info, layout, constraints, gpus, planner.slots(), planner.shrinks)


def _layout(info: ModelInfo, options: dict[str, Any], env: dict[str, str]) -> Layout:
    cache_type = env.get("OLLAMA_KV_CACHE_TYPE", "").lower() or "f16"
    layers = options.get("num_gpu") or 0
    embeds = info.number("pooling_type")
    return Layout(
        key_type=cache_type,
        value_type=cache_type,
        batch=None if embeds else max(options.get("num_batch") or 512, 1),
        flash_attention=env.get("OLLAMA_FLASH_ATTENTION", "1").lower() not in ("0", "false"),
        gpu_layers=layers if layers > 0 else None,
    )


def _constraints(
    info: ModelInfo, layout: Layout, options: dict[str, Any], env: dict[str, str], planner: Planner
) -> fitting.Constraints:
    slots = planner.settings.max_concurrency or whole_number(env.get("OLLAMA_NUM_PARALLEL"))
    context = options.get("num_ctx") or whole_number(env.get("OLLAMA_CONTEXT_LENGTH"))
    named = tuple(name for name, given in (("MAX_CONCURRENCY", slots), ("MAX_MODEL_LEN", context)) if given)
    architecture = str(info.keys.get("general.architecture"))
    if planner.task or info.number("pooling_type") or store.ONE_AT_A_TIME.match(architecture):
        slots = 1
    longest = info.number("context_length")
    if context and longest:
        context = min(context, longest)  # as Ollama lowers it
    return fitting.Constraints(
        slots=slots,
        context=context,
        longest=longest,
        own_cache_type=bool(env.get("OLLAMA_KV_CACHE_TYPE")) or not layout.flash_attention,
        may_spill=options.get("num_gpu") == -1,
        named=named,
        is_side_model=bool(planner.task),
    )


def default_options(fit: fitting.Fit | None) -> dict[str, int]:
    """The options of a load by a server that Stoker has started. The user's own win over them."""
    options = {}
    # Left to itself, Ollama puts the layers that do not fit on the CPU, and says nothing.
    if fit and fit.need and fit.gpus:
        options["num_gpu"] = _ALL_LAYERS
    threads = thread_limit()
    if threads:
        options["num_thread"] = threads
    return options


def _read_info(name: str, planner: Planner) -> ModelInfo:
    full = None if os.path.exists(name) else store.full_name(name)
    holder = store.holding(name, planner.settings) if full else None
    if holder:
        layers = _layers(read_json(store.manifest_path(holder, name)))
        blobs = {kind: holder / "blobs" / layer["digest"].replace(":", "-") for kind, layer in layers.items()}
        return model_info.of_disk(blobs.get("model", Path(name)), blobs.get("projector"))
    on_hub = ModelInfo()
    if not full or store.may_be_on_hub(name):
        try:
            on_hub = planner.model_info(name, gguf=True)
        except ConfigError as error:  # finding the weights reports it, unless Ollama's registry has the name
            on_hub = ModelInfo(unread=error.message)
        may_be_in_registry = full and name.count("/") == 1
        if not (on_hub.unread and may_be_in_registry):
            return on_hub
    from engine.models import task_runner

    scheme = "http" if name.startswith("http://") else "https"
    found = ModelInfo(
        **task_runner.run(f"{__name__}:of_registry", f"read {name}", address=f"{scheme}://{full}")
    )
    if found.unread:
        found.unread = f"{on_hub.unread} {found.unread}".strip()
    return found


def of_registry(address: str) -> dict[str, Any]:
    """Runs in the child. `address` is `scheme://host/user/model:tag`."""
    from huggingface_hub import get_session

    from engine.models import remote

    path, _, tag = address.rpartition(":")
    origin, user, model = path.rsplit("/", 2)
    base = f"{origin}/v2/{user}/{model}"
    accept = "application/vnd.docker.distribution.manifest.v2+json"
    try:
        reply = get_session().get(f"{base}/manifests/{tag}", headers={"Accept": accept}, timeout=10)
        layers = _layers(reply.raise_for_status().json())
        weights = layers["model"]
        shards = {f"{base}/blobs/{weights['digest']}": weights["size"]}
        projector_bytes = layers.get("projector", {}).get("size", 0)
        info = remote.of_urls(shards, {}, projector_bytes, None)
    except Exception as error:  # the pull that follows gives the cause
        info = ModelInfo(unread=f"Ollama's registry did not describe the model ({type(error).__name__}).")
    return dataclasses.asdict(info)


def _layers(manifest: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {layer["mediaType"].rpartition(".")[2]: layer for layer in manifest.get("layers") or ()}

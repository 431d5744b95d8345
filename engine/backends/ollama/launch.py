"""Ollama's command, and where its model comes from."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.backends.ollama import address, sizing, store
from engine.backends.ollama.template import ChatTemplate
from engine.fitting import Fit
from engine.launch import LOOPBACK, Flags, Launch, Planner
from engine.models import Weights, gguf_metadata
from utils import text
from utils.errors import ConfigError, InvalidRequest
from utils.settings import Settings

# Options that Ollama takes with each request, and reloads the model for if they change.
LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread")
_TEMPLATE_FLAG = "--chat-template-file"
# Answers that only one of Ollama's built-in parsers can take apart, by architecture.
_PARSERS = {"gpt-oss": "harmony", "gptoss": "harmony", "gemma4": "gemma4"}


@dataclass
class Origin:
    name: str  # as configured
    stored_as: str
    store: Path | None = None  # None if Stoker did not start the server
    weights: Weights | None = None  # for an import
    hub_refusal: str = ""  # why the name was not taken for a Hub repository


def plan(planner: Planner) -> tuple[Launch, Origin]:
    settings = planner.settings
    if settings.lora_adapters:
        raise ConfigError("LORA_ADAPTERS is not supported by Ollama. Use ENGINE=llama.cpp or ENGINE=vllm.")
    flags = Flags(settings.engine_args)
    flags.forbid("--host")
    flags.forbid("--port")
    _take_options(flags)
    template = _read_template(flags.take(_TEMPLATE_FLAG))
    program = planner.program("ollama", package="ollama")
    fit = sizing.fit(planner.model_name(), load_options(settings), planner)
    planner.reserve(fit)
    origin = _origin(planner, template)
    if fit.gpus and not fit.need and origin.weights and origin.weights.path.is_file():
        fit = sizing.fit(planner.model_name(), load_options(settings), planner, origin.weights)
    if template and not origin.weights:
        raise ConfigError(
            f"{_TEMPLATE_FLAG} in ENGINE_ARGS needs a GGUF: {origin.name} brings its own template."
        )

    host = f"{LOOPBACK}:{planner.port}"
    if not planner.dry_run:
        host = planner.once("address", lambda: address.choose(planner.port))
    serve = [] if "serve" in program[1:] else ["serve"]
    command = [*program, *serve, *flags.words]
    env = _environment(host, origin, fit, settings)
    launch = Launch(command, env, weights=origin.weights, slots=fit.slots, fit=fit, url=f"http://{host}")
    return launch, origin


def _environment(host: str, origin: Origin, fit: Fit, settings: Settings) -> dict[str, str]:
    env = {
        "OLLAMA_HOST": host,
        "OLLAMA_ORIGINS": "",  # the user's are meant for an Ollama of their own
        "OLLAMA_MODELS": str(origin.store),
        "OLLAMA_NUM_PARALLEL": str(fit.slots),
        "OLLAMA_CONTEXT_LENGTH": str(fit.context),  # Ollama lowers it to what the model was trained for
        "OLLAMA_KEEP_ALIVE": "-1",
        "OLLAMA_LOAD_TIMEOUT": str(round(settings.startup_timeout)),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",  # pruning would delete a download that could resume, or another worker's
    }
    if fit.small_cache:
        env["OLLAMA_KV_CACHE_TYPE"] = "q8_0"
    if (fit.gpus or fit.small_cache) and "OLLAMA_FLASH_ATTENTION" not in os.environ:  # the fit assumes it
        env["OLLAMA_FLASH_ATTENTION"] = "1"
    if origin.weights:
        env["OLLAMA_GO_TEMPLATE"] = "1"  # from 0.30 on it may prefer the GGUF's, which Stoker has applied
    if not os.access(os.environ.get("HOME", ""), os.W_OK):
        env["HOME"] = str(settings.cache_dir / "ollama")  # Ollama writes a key there, or exits
    return env


def load_options(settings: Settings) -> dict[str, Any]:
    """What ENGINE_ARGS and MAX_MODEL_LEN ask of a load."""
    context = {"num_ctx": settings.max_model_len} if settings.max_model_len else {}
    return context | _take_options(Flags(settings.engine_args))


def _take_options(flags: Flags) -> dict[str, int]:
    options = {}
    for name in LOAD_OPTIONS:
        flag = "--" + name.replace("_", "-")
        value = flags.take(flag)
        if value is None:
            continue
        if not re.fullmatch(r"-?[0-9]+", value):
            raise ConfigError(f"{flag} {value!r} in ENGINE_ARGS is not accepted: it must be a whole number.")
        options[name] = int(value)
    return options


def _origin(planner: Planner, template: str | None) -> Origin:
    name = planner.model_name()
    cache = planner.settings.cache_dir
    full = None if os.path.exists(name) else store.full_name(name)
    holder = store.holding(name, planner.settings, mend=not planner.dry_run) if full else None
    if holder:
        return Origin(name, name, holder)
    if full and not store.may_be_on_hub(name):
        return Origin(name, name, store.for_pull(name, cache))
    try:
        weights = planner.weights(name, gguf=True)
    except ConfigError as error:
        if full and name.count("/") == 1:
            return Origin(name, name, store.for_pull(name, cache), hub_refusal=error.message)
        if "it is not a model name" in error.message:
            raise ConfigError(f"Cannot use {name!r} (MODEL_NAME). Use {store.FORMS}.") from None
        raise
    return _import(planner, name, weights, template)


def _import(planner: Planner, name: str, weights: Weights, template: str | None) -> Origin:
    stored_as = store.imported_name(name)
    cache = planner.settings.cache_dir
    store.refuse_shards(name, weights)
    if planner.dry_run and not weights.path.exists():
        return Origin(name, stored_as, cache / "ollama", weights)
    folder = store.for_import(stored_as, weights, template, cache)
    if not planner.dry_run and not store.has_import(folder, stored_as):
        chat_template = ChatTemplate.of_gguf(weights.path, template)
        parser = _PARSERS.get(gguf_metadata(weights.path).get("general.architecture", ""))
        if "<function=" in chat_template.source and "<parameter=" in chat_template.source:  # Qwen's XML
            parser = "qwen3.5" if "</think>" in chat_template.source else "qwen3-coder"
        config = {"parser": parser} if parser else {}
        store.write_import(folder, stored_as, weights, chat_template.as_go_template(), config)
    return Origin(name, stored_as, folder, weights)


def _read_template(path: str | None) -> str | None:
    if path is None:
        return None
    try:
        source = text.decode(Path(path).expanduser().read_bytes(), "it")
    except (OSError, InvalidRequest) as error:
        raise ConfigError(f"Cannot read {path!r} ({_TEMPLATE_FLAG} in ENGINE_ARGS): {error}") from None
    if not source.strip():
        raise ConfigError(f"Cannot use {path!r} ({_TEMPLATE_FLAG} in ENGINE_ARGS): the file is empty.")
    return source

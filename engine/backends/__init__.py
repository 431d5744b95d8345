"""The kinds of engine. Each is a package with a `Backend` subclass, named in KINDS or by ENGINE."""

import importlib
import os
import sys
from typing import Any

from engine.backends.base import Backend
from engine.runtime.diagnosis import Patterns
from utils.errors import ConfigError
from utils.settings import Settings

KINDS = {
    "llama.cpp": "llamacpp.LlamaCpp",
    "vllm": "vllm.Vllm",
    "ollama": "ollama.Ollama",
    "tgi": "tgi.Tgi",
}


def kind(name: str) -> type[Backend]:
    """`name` is a key of KINDS, or `module:Class` for a backend of the user's own."""
    refusal = f"ENGINE={name!r} is not accepted"
    if name in KINDS:
        module, _, attribute = f"{__name__}.{KINDS[name]}".rpartition(".")
    elif ":" in name:
        module, _, attribute = name.partition(":")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # last, so that it cannot hide Stoker's `utils`
    else:
        raise ConfigError(f"{refusal}: it must be one of {', '.join(KINDS)}, or module:Class.")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise ConfigError(f"{refusal}: {type(error).__name__}: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise ConfigError(f"{refusal}: {attribute} is not a subclass of engine.backends.base.Backend.")
    return found


def configured(settings: Settings) -> Backend:
    return _build(kind(settings.engine), settings)


def identify(listing: list[dict[str, Any]], settings: Settings) -> Backend:
    """A running server's backend: the user's own, else by its model list, by ENGINE, or plain OpenAI."""
    for name in KINDS if settings.engine in KINDS else ():
        if listing and kind(name).recognises(listing[0]):
            return _build(kind(name), settings)
    return configured(settings) if settings.is_set("engine") else _build(Backend, settings)


def _build(backend_class: type[Backend], settings: Settings) -> Backend:
    backend = backend_class(settings)
    if backend.patterns is Backend.patterns:
        backend.patterns = every_pattern()
    return backend


def every_pattern() -> Patterns:
    """For a server whose kind is not known: behind a proxy, it may be any of them."""
    each = [kind(name).patterns for name in KINDS]
    return Patterns(*(sum(field, ()) for field in zip(*each, strict=True)))

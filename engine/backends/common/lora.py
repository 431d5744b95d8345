"""Which LoRA adapters a launch loads, and on which base model.

A fine-tune is an adapter that MODEL_NAME names. The engine loads its base, and it answers by default.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from engine.launch import Planner
from engine.models import find
from engine.models.adapters import lineage, preparing
from engine.models.adapters.config import Unusable
from engine.models.model_info import ModelInfo
from engine.models.names import adapter_sources
from engine.models.plan import CHAT_TEMPLATE
from utils.errors import ConfigError


def choose_base(planner: Planner, name: str, info: ModelInfo) -> str:
    """The name of the weights to load: `name`, or its base if `info` says that it is an adapter.

    It sets `planner.base` and `planner.fine_tune`, which the other functions here read.
    """
    planner.fine_tune = name if info.is_adapter else None
    planner.base = name
    if not info.is_adapter:
        return name
    ref = preparing.reference(name, "MODEL_NAME", planner.settings)
    if planner.task:
        raise ref.refuse("it is an adapter, which only a chat model may be. Merge it into its base.")
    if info.unread:
        raise ref.refuse(info.unread)
    try:
        planner.base = planner.settings.base_model or lineage.base_to_load(
            info.adapter or {}, is_local=bool(ref.folder)
        )
    except Unusable as error:
        raise ref.refuse(str(error)) from None
    return planner.base


@contextlib.contextmanager
def explaining_base(planner: Planner) -> Iterator[None]:
    """Around a plan: a refusal of a fine-tune's base says where that name comes from."""
    try:
        yield
    except ConfigError as error:
        start = f"Cannot use {planner.base!r} (MODEL_NAME)"
        if planner.fine_tune in (None, planner.base) or not error.message.startswith(start):
            raise
        reason = error.message.removeprefix(start)
        raise type(error)(
            f"Cannot use {planner.base!r}, the base model of the adapter {planner.fine_tune!r}{reason} "
            "BASE_MODEL names the base, in any form that MODEL_NAME takes."
        ) from None


def default_name(planner: Planner) -> str | None:
    """The name that the fine-tune is served under, if there is one."""
    return planner.served_name(planner.fine_tune) if planner.fine_tune else None


def total_bytes(planner: Planner, *, gguf: bool) -> int:
    """The memory of all the adapters. Their headers are checked here, before any download of weights."""
    total = sum(path.stat().st_size for path in planner.on_demand.values() if path.is_file())
    for source, setting in _named(planner).values():
        total += planner.adapter_info(source, gguf=gguf, setting=setting).weights_bytes
    return total


def paths(planner: Planner, *, gguf: bool) -> dict[str, Path]:
    """By name, in the order to load them: the fine-tune, LORA_ADAPTERS, and those on demand."""
    found = {}
    for name, (source, setting) in _named(planner).items():
        key = ("adapter", source, planner.base, gguf, planner.dry_run)
        found[name] = planner.once(key, partial(planner.adapter, source, gguf=gguf, setting=setting))
    return {**found, **planner.on_demand}


def chat_template(planner: Planner, *, gguf: bool) -> Path | None:
    """The chat template that was saved with the fine-tune. Call it after `paths`."""
    if not planner.fine_tune:
        return None
    ref = preparing.reference(planner.fine_tune, "MODEL_NAME", planner.settings)
    found = find.on_disk(ref, planner.settings, gguf=gguf)
    return found.path / CHAT_TEMPLATE if found and (found.path / CHAT_TEMPLATE).is_file() else None


def _named(planner: Planner) -> dict[str, tuple[str, str]]:
    """Each name's source, and the setting that gives it."""
    named = {name: (source, "LORA_ADAPTERS") for name, source in adapter_sources(planner.settings).items()}
    if not planner.fine_tune:
        return named
    default = planner.served_name(planner.fine_tune)
    if default in named:
        raise ConfigError(f"LORA_ADAPTERS is not accepted: {default!r} is the name of MODEL_NAME.")
    return {default: (planner.fine_tune, "MODEL_NAME"), **named}

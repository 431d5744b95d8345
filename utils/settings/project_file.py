"""Reads stoker.toml: a project's model, its worker's settings, and its endpoint's shape."""

import json
import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from utils import logs, text
from utils.errors import ConfigError, InvalidRequest

NAME = "stoker.toml"

_TABLES = ("settings", "endpoint")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")


class ProjectFile(NamedTuple):
    variables: dict[str, str]  # the model and [settings], as the environment would give them
    endpoint: dict[str, Any]  # with its keys in lower case, and not yet checked


def read() -> ProjectFile:
    """The file in the working directory; an empty one if there is none."""
    top = _folded(_load(), "")
    for key, value in top.items():
        if key in _TABLES and not isinstance(value, dict):
            raise ConfigError(f"{NAME}: `{key}` must be a table. Begin it with the line [{key}].")
        if key not in (*_TABLES, "model", "model_name"):
            raise ConfigError(
                f"{NAME} has `{key}` at its top, where only `model`, [settings] and [endpoint] may stand. "
                "Move it under one of the two."
            )
    settings, endpoint = (_folded(top.pop(table, {}), f" in [{table}]") for table in _TABLES)
    if "model" in settings:
        top["settings.model"] = settings.pop("model")
    if "model_name" in settings:
        top["settings.model_name"] = settings.pop("model_name")
    if len(top) > 1:
        raise ConfigError(f"{NAME} names the model twice, as {' and '.join(top)}. Keep one.")
    for model in top.values():
        settings["model_name"] = model
    return ProjectFile(dict(_variable(key, value) for key, value in settings.items()), endpoint)


def _load() -> dict[str, Any]:
    path = Path(NAME)
    if not path.is_file():
        return {}
    import tomli

    try:
        return tomli.loads(re.sub(r"\r\n?", "\n", text.decode_unicode(path.read_bytes(), NAME)))
    except (OSError, InvalidRequest) as error:
        raise ConfigError(f"Cannot read {NAME}: {error}") from None
    except tomli.TOMLDecodeError as error:
        raise ConfigError(f'{NAME} is not TOML: {error}. Write text as name = "value".') from None


def _folded(table: dict[str, Any], place: str) -> dict[str, Any]:
    """`Max-Workers` and `MAX_WORKERS` are both `max_workers`."""
    folded = {}
    for typed, value in table.items():
        key = re.sub(r"[- ]", "_", typed.strip().lower())
        if key in folded:
            raise ConfigError(f"{NAME} has `{key}` twice{place}. Keep one.")
        folded[key] = value
    return folded


def _variable(key: str, value: Any) -> tuple[str, str]:
    name = key.upper()
    if not _VARIABLE.fullmatch(name):
        raise ConfigError(f"{NAME}: {key!r} in [settings] is not the name of a variable.")
    typed = _as_typed(name, value)
    words = typed.split() if name.endswith(("_ARGS", "_COMMAND")) else []
    if logs.secrets_in(words, {name: typed}):
        raise ConfigError(
            f"{NAME} is meant to be committed, so it may hold no secret, and `{key}` has one. "
            f"Set {name} in .env."
        )
    return name, typed


def _as_typed(name: str, value: Any) -> str:
    """A value as it would be written in a variable."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        items = [_as_typed(name, item) for item in value]
        return shlex.join(items) if name.endswith(("_ARGS", "_COMMAND")) else ",".join(items)
    if isinstance(value, dict) and name in ("LORA_ADAPTERS", "EXTRA_MODELS"):
        return ",".join(f"{served}={source}" for served, source in value.items())
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)

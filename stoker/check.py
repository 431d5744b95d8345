"""What a worker would do with these settings, found out without doing it."""

import contextlib
import logging
import logging.handlers
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from engine import backends
from engine.launch import Launch, Planner
from engine.runtime.machine import Machine
from stoker.all_settings import GROUPS
from stoker.platforms.http.settings import EndpointSettings
from utils import logs
from utils.settings import Settings, environ, other_workers
from utils.settings.environ import SettingsGroup

Rows = list[tuple[str, str]]


def report() -> str:
    """The text of `stoker check`. A wrong setting raises ConfigError before there is any."""
    environ.export_dotenv()
    env = environ.environment()
    sections = [(str(group.__doc__).splitlines()[0], _settings(group.load(env), env)) for group in GROUPS]
    settings = Settings.load(env)
    with _collected_log() as records:
        sections.append(("What a start would do", _start(settings, env)))
    notes = [*other_workers.notices(env, settings.engine), *(record.getMessage() for record in records)]

    width = max(len(name) for _, rows in sections for name, _ in rows)
    blocks = [[title, *(f"  {name:{width}}  {text}" for name, text in rows)] for title, rows in sections]
    if notes:
        blocks.append(["Notes", *(f"  {note}" for note in notes)])
    text = "\n\n".join("\n".join(map(_printable, block)) for block in blocks)
    return logs.masked(text, logs.secrets_in([*settings.engine_command, *settings.engine_args], env))


def _settings(group: SettingsGroup, env: Mapping[str, str]) -> Rows:
    rows, borrowed = [], group.borrowed(env)
    for name, field in type(group).model_fields.items():
        value = getattr(group, name)
        if name in group.model_fields_set and value is not None:
            text = _shown(value, secret=not field.repr)
            text += f"  (from {borrowed[name][0]})" if name in borrowed else ""
        elif isinstance(extra := field.json_schema_extra, dict):
            text = f"(default: {str(extra['default']).replace('`', '')})"
        else:
            text = "(not set)" if value in (None, ()) else f"(default: {_shown(value, secret=False)})"
        rows.append((name.upper(), text))
    return rows


def _shown(value: Any, *, secret: bool) -> str:
    if isinstance(value, tuple):  # a secret one is a command line, which has its secrets in known places
        return logs.masked_command(value, {}) if secret else ", ".join(map(str, value))
    if secret:
        return logs.MASK
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def _start(settings: Settings, env: Mapping[str, str]) -> Rows:
    backend = backends.configured(settings)
    if settings.engine_url:
        return [("Engine", f"none is started: jobs go to {settings.engine_url}")]
    machine = Machine.detect()
    on_platform = "RUNPOD_WEBHOOK_GET_JOB" in env or EndpointSettings.load(env).load_balanced
    launch = backend.plan(Planner(settings, machine, port=0, on_platform=on_platform, dry_run=True))
    gpus = f"{', '.join(machine.gpus)} ({machine.usable_gpus} usable)"
    return [
        ("GPUs", gpus if machine.gpus else "no NVIDIA GPU found"),
        ("Cache", str(settings.cache_dir)),
        ("Model", _model(launch, backend.name)),
        *([("Slots", str(launch.slots))] if launch.slots else []),
        ("Engine variables", _variables(launch.env)),
        ("Engine command", logs.masked_command(launch.command, {**os.environ, **launch.env})),
        ("", "(a free port takes the place of 0)"),
    ]


def _model(launch: Launch, engine: str) -> str:
    if launch.weights is None:
        return f"left to {engine}, which fetches it if it must"
    return f"{launch.weights.path} ({launch.weights.source})"


def _variables(env: Mapping[str, str]) -> str:
    secrets = logs.secrets_in([], env)
    shown = {name: logs.MASK if text in secrets else shlex.quote(text) for name, text in env.items()}
    return " ".join(f"{name}={text}" for name, text in shown.items())


def _printable(line: str) -> str:
    """A value's line breaks and terminal codes are shown, not obeyed."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line).rstrip()


@contextlib.contextmanager
def _collected_log() -> Iterator[list[logging.LogRecord]]:
    """What planning would log."""
    logger, collector = logging.getLogger("stoker"), logging.handlers.BufferingHandler(sys.maxsize)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(collector)
    try:
        yield collector.buffer
    finally:
        logger.removeHandler(collector)
        logger.setLevel(level)

import os
from pathlib import Path

import click

from engine import backends
from engine.models import integrity
from engine.models.publish import publish
from engine.roles import Role, roles
from engine.runtime.machine import Machine
from stoker import lifecycle
from stoker.commands._common import reports_errors
from utils import text
from utils.errors import ConfigError, StokerError
from utils.settings import environ

_MAX_TOKEN_BYTES = 8192


@click.command("fetch")
@click.argument("model", required=False)
@click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file that holds the Hub token, in place of HF_TOKEN.",
)
@reports_errors()
def command(model: str | None, token_file: Path | None) -> None:
    """Put a model on disk, so that a worker starts without the network.

    \b
    stoker fetch
    stoker fetch HuggingFaceTB/SmolLM2-135M-Instruct
    STOKER_CACHE=/workspace/stoker stoker fetch     onto a network volume, from a pod

    MODEL defaults to MODEL_NAME. It goes into STOKER_CACHE in the form that ENGINE reads, with
    its adapters or its base and the worker's other models, and with llama.cpp or Ollama if the machine
    lacks it. Files that are there already are verified, and mended if they are damaged. Prints
    the path of each model's weights.
    """
    if model is not None:
        if not environ.clean(model):
            raise click.UsageError("MODEL is blank. Name a model, or leave it out to use MODEL_NAME.")
        os.environ["MODEL_NAME"] = model
    token = _read_token(token_file) if token_file else None
    if token:
        os.environ["HF_TOKEN"] = token
    settings = lifecycle.prepare(prints_answers=True)
    started = [role for role in roles(settings) if not role.settings.engine_url]
    if not started:
        raise ConfigError("ENGINE_URL is set, so the weights are that server's. Unset it to fetch a model.")
    with integrity.audit() as verified:
        main_first = sorted(started, key=lambda role: role.task is not None)
        paths = [_fetch(role) for role in main_first]
    cache = settings.cache_dir
    volume = settings.read_only_cache
    if volume:
        publish(verified, cache, volume)
    for path in filter(None, paths):
        if volume and path.is_relative_to(cache):
            click.echo(volume / path.relative_to(cache))
        else:
            click.echo(path)


def _fetch(role: Role) -> Path | None:
    backend = backends.configured(role.settings)
    try:
        with role.planning(backend):
            launch = backend.fetch(role.planner(Machine.detect()))
    except StokerError as error:
        raise role.reworded(error) from None
    return launch.weights.path if launch.weights else None


def _read_token(path: Path) -> str | None:
    """None for an empty file, which is what a build gets for a secret that is not set."""
    with path.open("rb") as file:
        raw = file.read(_MAX_TOKEN_BYTES + 1)
    if len(raw) > _MAX_TOKEN_BYTES:
        raise ConfigError(f"{path} is over the limit of {_MAX_TOKEN_BYTES:,} bytes for a token.")
    token = environ.clean(text.decode_unicode(raw, str(path)))
    if token and not all("!" <= character <= "~" for character in token):
        raise ConfigError(f"{path} must hold the token and nothing else.")
    return token

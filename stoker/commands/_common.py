"""What the commands that run a worker share."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import click

from utils import logs
from utils.errors import StokerError

handler_option = click.option(
    "--handler",
    "handler_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The file that defines `handler(job)`. Default: ./handler.py, else Stoker's own.",
)

reload_option = click.option(
    "--reload", is_flag=True, help="Start anew after an edit of a .py or .jinja file, stoker.toml or .env."
)


def _export_verbose(context: click.Context, option: click.Parameter, verbose: bool) -> None:
    if verbose:
        os.environ[logs.VERBOSE_VARIABLE] = "true"


verbose_option = click.option(
    "--verbose",
    "-v",
    is_flag=True,
    expose_value=False,
    callback=_export_verbose,
    help="Show the full log, with the engine's command and its own lines.",
)


@contextlib.contextmanager
def reports_errors() -> Iterator[None]:
    """Decorates a command: Stoker's errors become one message on stderr and exit code 1."""
    try:
        yield
    except StokerError as error:
        raise click.ClickException(error.message) from error

"""What the commands that run a worker share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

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


@contextlib.contextmanager
def reports_errors() -> Iterator[None]:
    """Decorates a command: Stoker's errors become one message on stderr and exit code 1."""
    try:
        yield
    except StokerError as error:
        raise click.ClickException(error.message) from error

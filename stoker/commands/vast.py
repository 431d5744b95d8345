from pathlib import Path

import click

from stoker.commands._common import handler_option, reports_errors
from stoker.platforms.vast import worker
from stoker.project.handler import load_handler

START_SCRIPT = object()  # the context's object when worker.py runs the command


@click.command("vast")
@handler_option
@click.pass_obj
@reports_errors()
def command(started_by: object, handler_file: Path | None) -> None:
    """Serve a Vast.ai serverless endpoint, as `python -m worker` does there.

    It needs the `vast` extra, and the variables that Vast and its start script set.
    """
    worker.run(lambda: load_handler(handler_file), under_start_script=started_by is START_SCRIPT)

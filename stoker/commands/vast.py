from pathlib import Path

import click

from stoker.commands._common import handler_option, reports_errors
from stoker.platforms.vast import worker


@click.command("vast")
@handler_option
@reports_errors()
def command(handler_file: Path | None) -> None:
    """Serve a Vast.ai serverless endpoint, as `python -m worker` does there.

    It needs the `vast` extra, and the variables that Vast and its start script set.
    """
    worker.run(handler_file)

import sys
from pathlib import Path

import click

from stoker.check import findings, report
from stoker.commands._common import handler_option, reports_errors
from stoker.project.handler import load_handler
from utils.errors import StokerError
from utils.settings import gigabytes


@click.command("check")
@click.option("--gpu", metavar="GB", help="Plan for a card with this much memory: 24, or 2x24 for two.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--all", "every_setting", is_flag=True, help="Also list the settings that are not set.")
@handler_option
@reports_errors()
def command(gpu: str | None, as_json: bool, every_setting: bool, handler_file: Path | None) -> None:
    """Say whether the model fits, on which card, and with how much context.

    \b
    MODEL_NAME=Qwen/Qwen3-8B-GGUF stoker check
    MODEL_NAME=Qwen/Qwen3-8B stoker check --gpu 24 --json

    It reads the settings as a worker does, imports the handler, and masks secrets. It reads the
    model's header, but downloads no weights and installs nothing. If ENGINE is not set, it chooses one from
    the weights. It exits 1 if the model does not fit, if --gpu is given and that cannot be told, or if it
    finds a mistake.
    """
    try:
        gpu_gb = () if gpu is None else gigabytes(gpu)
    except ValueError as error:
        raise click.BadParameter(f"{error}.", param_hint="--gpu") from None
    try:
        found = findings.examine(gpu_gb, lambda: load_handler(handler_file))
    except StokerError as error:
        if as_json:
            click.echo(report.refusal_as_json(error.message))
        raise
    click.echo(report.as_json(found) if as_json else report.as_text(found, every_setting=every_setting))
    if found.problems or found.fits is False or (gpu and not found.fits):
        sys.exit(1)

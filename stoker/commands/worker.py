from pathlib import Path

import click

from stoker import entry
from stoker.commands._common import handler_option, reports_errors
from stoker.project.handler import load_handler


@click.command("worker")
@handler_option
@reports_errors()
def command(handler_file: Path | None) -> None:
    """Work on RunPod's queue, or behind its load balancer, as `python handler.py` does there."""
    if not entry.serve_platform(lambda: load_handler(handler_file)):
        raise click.ClickException(
            "RUNPOD_WEBHOOK_GET_JOB is not set. For a queue on this machine, run `stoker dev`; "
            "on a load-balancing endpoint, set ENDPOINT_TYPE=load-balancer."
        )

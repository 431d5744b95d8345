"""`stoker dev`"""

import math
from typing import Any

import click

from stoker.commands._common import handler_option, reload_option, reports_errors, verbose_option
from utils.settings.environ import split_words


def _words(context: click.Context, option: click.Parameter, value: str | None) -> list[str] | None:
    try:
        words: list[str] | None = split_words(value)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None
    if words == []:
        raise click.BadParameter("it is empty.")
    return words


@click.command("dev")
@click.option("--host", help="The address to listen on. Default: HOST, else loopback.")
@click.option("--port", type=click.IntRange(0, 65535), help="0 picks a free one. Default: PORT, else 8000.")
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="Worker processes. Each has its own engine, and an equal share of the GPU.",
)
@click.option(
    "--latency-ms",
    type=click.FloatRange(0, 10_000),
    metavar="MS",
    default=0,
    help="Round trip to add to each call that a worker makes to the queue.",
)
@click.option(
    "--command",
    "program",
    metavar="CMD",
    callback=_words,
    help="Run this worker, built on the runpod SDK, in place of Stoker's. No engine is started.",
)
@handler_option
@reload_option
@verbose_option
@reports_errors()
def command(program: list[str] | None, **options: Any) -> None:
    """Run RunPod's queue API on this machine, with real workers behind it.

    \b
    stoker dev --reload
    stoker dev --workers 2 --latency-ms 30
    stoker dev --command "python my_worker.py"
    """
    if program and options["handler_file"]:
        raise click.UsageError("--handler is for Stoker's own worker, which --command replaces: give one.")
    if math.isnan(options["latency_ms"]):
        raise click.BadParameter("it must be a number.", param_hint="--latency-ms")
    from stoker.devqueue import server

    server.run(command=program, **options)

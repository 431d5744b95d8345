import click

from stoker import check
from stoker.commands._common import reports_errors


@click.command("check")
@reports_errors()
def command() -> None:
    """Show the settings, the model's source and the engine's command.

    \b
    stoker check
    ENGINE=vllm MODEL_NAME=Qwen/Qwen3-8B stoker check

    It reads the environment and .env as a worker does, masks secrets, and starts, downloads and installs
    nothing. A wrong setting exits 1.
    """
    click.echo(check.report())

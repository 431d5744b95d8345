"""`stoker serve`"""

from pathlib import Path

import click

from stoker.child import python_command
from stoker.commands._common import handler_option, reload_option, reports_errors, verbose_option
from stoker.project.handler import load_handler
from utils import logs


@click.command("serve")
@click.option("--host", help="Beyond loopback it needs API_KEY. Default: HOST, else loopback.")
@click.option("--port", type=click.IntRange(0, 65535), help="0 picks a free one. Default: PORT, else 8000.")
@handler_option
@reload_option
@verbose_option
@reports_errors()
def command(host: str | None, port: int | None, handler_file: Path | None, reload: bool) -> None:
    """Serve the OpenAI, Anthropic, TGI and legacy vLLM APIs over HTTP.

    \b
    stoker serve
    API_KEY=secret stoker serve --host 0.0.0.0 --port 8080
    """
    if reload:
        _serve_each_version({"--host": host, "--port": port, "--handler": handler_file}, handler_file)
        return
    from stoker.platforms.http import server

    server.run(load_handler(handler_file), host=host, port=port)


def _serve_each_version(flags: dict[str, object], handler_file: Path | None) -> None:
    from stoker import lifecycle
    from stoker.project import reloading

    given = [f"{flag}={value}" for flag, value in flags.items() if value is not None]
    program = python_command("stoker.cli", "serve", *given)
    logs.configure("info", quiet=True)
    lifecycle.run(reloading.keep_current(program, handler_file))

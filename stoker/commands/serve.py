"""`stoker serve`"""

from pathlib import Path

import click

from stoker.commands._common import handler_option, reports_errors
from stoker.commands._handler import load_handler


@click.command("serve")
@click.option("--host", help="Beyond loopback it needs API_KEY. Default: HOST, else loopback.")
@click.option("--port", type=click.IntRange(0, 65535), help="0 picks a free one. Default: PORT, else 8000.")
@handler_option
@reports_errors()
def command(host: str | None, port: int | None, handler_file: Path | None) -> None:
    """Serve the OpenAI, Anthropic, TGI and legacy vLLM APIs over HTTP.

    \b
    stoker serve
    API_KEY=secret stoker serve --host 0.0.0.0 --port 8080
    """
    from stoker.platforms.http import server

    server.run(load_handler(handler_file), host=host, port=port)

import sys
from pathlib import Path

import click

from stoker.commands._common import handler_option, reports_errors, verbose_option
from stoker.platforms import local
from stoker.project.handler import load_handler


@click.command("run")
@click.argument("file", required=False, type=click.Path(allow_dash=True, path_type=Path))
@click.option("--chat", metavar="TEXT", help="Send this as a user's message, in place of a job file.")
@click.option("--stream", is_flag=True, help="With --chat: stream the answer.")
@handler_option
@verbose_option
@reports_errors()
def command(file: Path | None, chat: str | None, stream: bool, handler_file: Path | None) -> None:
    """Run one job on a real engine and print its result as JSON.

    \b
    stoker run --chat "Hi"
    stoker run job.json
    echo '{"input": {"prompt": "Once"}}' | stoker run -

    FILE defaults to test_input.json. On a terminal, --chat prints only the answer's text. A failed
    job exits 1.
    """
    if chat is None:
        if stream:
            raise click.UsageError('--stream goes with --chat. In a job file, set "stream": true.')
        job = local.read_job(file or Path(local.DEFAULT_JOB))
    elif file:
        raise click.UsageError("Give FILE or --chat, not both.")
    else:
        messages = [{"role": "user", "content": chat}]
        job = {"id": "local_test", "input": {"messages": messages, "stream": stream}}
    sys.exit(local.run(load_handler(handler_file), job, prefers_text=chat is not None))

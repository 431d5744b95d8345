"""What `bench` and `batch` share. Like them, it imports neither `engine` nor `utils`."""

import contextlib
import gc
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

INTERRUPTED = 130
OPEN_FILES = 10_240

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


def unescaped(text: str) -> str:
    """A shell passes `\\n` as two characters."""
    return re.sub(r"\\([ntr\\])", lambda found: _ESCAPES[found[1]], text)


def _template(context: click.Context, option: click.Parameter, given: str | None) -> str | None:
    return unescaped(given) if given and not given.startswith("@") else given


_OPTIONS = (
    click.option(
        "--template",
        metavar="TEXT|@FILE",
        callback=_template,
        help="The prompt, with {column} for a row's value.",
    ),
    click.option("--schema", metavar="FILE", help="A JSON Schema for the answer."),
    click.option("--choices", metavar="A,B,...", help="The answer is one of these labels."),
    click.option(
        "--system", metavar="TEXT", help="A system message for rows that have none. Implies --chat."
    ),
    click.option(
        "--system-column",
        metavar="NAME|none",
        help="Holds a row's system message. Default: system, or none with --template.",
    ),
    click.option("--sheet", metavar="NAME|N", help="A workbook's sheet. Default: the first with the column."),
    click.option("--price-per-hour", type=float, help="Of all the workers together; gives the cost."),
    click.option("--chat", is_flag=True, help="Send each prompt as a user's message to the chat route."),
    click.option("--embed", is_flag=True, help="Ask for each prompt's embedding in place of an answer."),
    click.option("--extra-body", metavar="JSON", help="An object to merge into every request."),
    click.option("--model", metavar="NAME", help="Default: the first that the endpoint lists."),
    click.option(
        "--api-key",
        metavar="KEY",
        help="Default: RUNPOD_API_KEY or OPENAI_API_KEY, also from .env, for its own service.",
    ),
    click.option(
        "--dialect",
        type=click.Choice(["openai", "queue", "tgi", "vllm"], case_sensitive=False),
        help="What the endpoint speaks. Default: what the URL suggests.",
    ),
    click.option(
        "--timeout", type=float, metavar="SECONDS", help="Longest silence of a request. Default: 900."
    ),
    click.option(
        "--format",
        type=click.Choice(["json", "csv", "text"], case_sensitive=False),
        help="The form of the prompts file; json covers JSON Lines and csv covers TSV. Default: detected.",
    ),
    click.option(
        "--column", metavar="NAME", help="The column or key that holds the prompt. Default: prompt."
    ),
    click.option("--encoding", metavar="NAME", help="The encoding of the prompts file. Default: detected."),
)


def client_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress bar swaps the stream to print above itself.
        print(record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def client_process(when_interrupted: str) -> Iterator[None]:
    """Prepare the process for many streams, and turn the clients' errors into a sentence and an exit code."""
    from stoker.clients.client import log
    from stoker.clients.errors import ClientError

    _allow_many_sockets()
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # pyarrow's own pool keeps 20 MB more
    # Collect garbage less often: a full collection stops every stream for tens of milliseconds.
    gc.set_threshold(10_000)
    handler = _ToStderr()
    log.addHandler(handler)
    try:
        yield
    except (ClientError, OSError) as error:
        raise click.ClickException(str(error)) from error
    except KeyboardInterrupt:
        click.echo(when_interrupted, err=True)
        sys.exit(INTERRUPTED)
    finally:
        log.removeHandler(handler)


def _allow_many_sockets() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < OPEN_FILES:  # a limit below 0 is no limit
            wanted = OPEN_FILES if hard < 0 else min(OPEN_FILES, hard)
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

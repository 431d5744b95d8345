import json
import re
import sys
from pathlib import Path
from typing import Any

import click

from stoker.commands._clients import client_options, client_process

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


def _unescaped(text: str) -> str:
    """A shell passes `\\n` as two characters."""
    return re.sub(r"\\([ntr\\])", lambda found: _ESCAPES[found[1]], text)


@click.command("batch")
@click.argument("input_file", metavar="INPUT")
@click.option(
    "--url",
    required=True,
    metavar="URL",
    help="An OpenAI-compatible base URL or route, a RunPod endpoint (.../v2/ID), or a /generate route.",
)
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    help="A .csv, .tsv, .xlsx or .parquet table; else JSON Lines. - is stdout.",
)
@click.option("--template", metavar="TEXT|@FILE", help="The prompt, with {column} for a row's value.")
@click.option("--schema", metavar="FILE", help="A JSON Schema for the answer. Its fields become columns.")
@click.option("--choices", metavar="A,B,...", help="The answer is one of these labels.")
@click.option("--id-column", metavar="NAME", help="Default: custom_id or id, else the row's number.")
@click.option("--limit", type=int, metavar="N", help="Run only the first N rows.")
@click.option("--dry-run", is_flag=True, help="Show the first requests, and send nothing.")
@click.option("--concurrency", type=int, help="Requests in flight. Default: 16.")
@click.option("--system", metavar="TEXT", help="A system message for rows that have none. Implies --chat.")
@click.option(
    "--system-column",
    metavar="NAME|none",
    help="Holds a row's own system message. Default: system, or none with --template.",
)
@click.option("--n", type=int, help="Answers per row. Default: 1.")
@click.option("--max-tokens", type=int, help="Longest answer. Default: 1024 for text, no limit for chat.")
@click.option("--temperature", type=float, help="Default: the server's.")
@click.option(
    "--stop", multiple=True, metavar="TEXT", help="End an answer here; \\n is a newline. May be repeated."
)
@click.option("--batch-size", type=int, help="Texts in one request for embeddings. Default: 32.")
@click.option("--openai-batch", is_flag=True, help="Write the result lines of OpenAI's Batch API.")
@click.option("--price-per-hour", type=float, help="Of all the workers together; gives the run's cost.")
@click.option("--price-per-million", metavar="IN[,OUT]", help="Of a million tokens; gives the run's cost.")
@click.option("--keep-going", is_flag=True, help="Go on though the first rows all fail alike.")
@click.option("--retries", type=int, help="After a 429, a 5xx or a dropped connection. Default: 6.")
@client_options
def command(input_file: str, url: str, output: str | None, **options: Any) -> None:
    """Run a file of prompts, or a table, through an endpoint.

    INPUT is CSV, TSV, XLSX, Parquet, JSON or text with a prompt per line, perhaps as .gz; - is stdin.
    The same command pays only for rows that are new, edited, failed or not yet run. Exits 1 if a row failed.

    \b
    stoker batch prompts.csv --url http://localhost:8000/v1 --chat -o answers.jsonl
    stoker batch reviews.xlsx --url URL --template 'Rate {title}' --choices good,bad -o rated.csv
    """
    if not (output or options["dry_run"]):
        raise click.MissingParameter(param_hint="'--output' / '-o'", param_type="option")
    from stoker.clients import run_batch
    from stoker.clients.batch import first_release

    # The first release took a stop string as it was typed, and its results resume only with the same one.
    if not (output and first_release.has_lines_in(Path(output))):
        options["stop"] = [_unescaped(stop) for stop in options["stop"]]
    if options["template"] and not options["template"].startswith("@"):
        options["template"] = _unescaped(options["template"])
    with client_process("Interrupted." if output == "-" else "Interrupted. The same command resumes."):
        summary = run_batch(input_file, url, output or "-", **options)
    if options["dry_run"]:
        for request in summary.requests:
            click.echo(json.dumps(request, ensure_ascii=False, indent=2))
        counts = f"{summary.failed:,} cannot be used, and {summary.resumed:,} have their answers"
        click.echo(f"Nothing was sent. {summary.rows - summary.failed:,} rows would be; {counts}.", err=True)
    else:
        click.echo(f"{summary.spending()}\n{summary}", err=output == "-")
    if summary.failed:
        sys.exit(1)

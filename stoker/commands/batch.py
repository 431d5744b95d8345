import json
import sys
from pathlib import Path
from typing import Any

import click

from stoker.commands._clients import client_options, client_process, unescaped


@click.command("batch")
@click.argument("input_file", metavar="INPUT")
@click.option("--url", metavar="URL", help="A running endpoint. Default: start this folder's project.")
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    help="A .csv, .tsv, .xlsx or .parquet table; else JSON Lines. - is stdout.",
)
@click.option("--id-column", metavar="NAME", help="Default: custom_id or id, else the row's number.")
@click.option("--limit", type=int, metavar="N", help="Run only the first N rows.")
@click.option("--dry-run", is_flag=True, help="Show requests, estimate tokens and cost, and send nothing.")
@click.option("--concurrency", type=int, help="Requests in flight. Default: 16, or to suit the project.")
@click.option("--n", type=int, help="Answers per row. Default: 1.")
@click.option("--max-tokens", type=int, help="Longest answer. Default: 1024 for text, no limit for chat.")
@click.option("--temperature", type=float, help="Default: the server's.")
@click.option(
    "--stop", multiple=True, metavar="TEXT", help="End an answer here; \\n is a newline. May be repeated."
)
@click.option("--batch-size", type=int, help="Texts in one request for embeddings. Default: 32.")
@click.option("--openai-batch", is_flag=True, help="Write the result lines of OpenAI's Batch API.")
@click.option("--price-per-million", metavar="IN[,OUT]", help="Of a million tokens; gives the run's cost.")
@click.option("--keep-going", is_flag=True, help="Go on though the first rows all fail alike.")
@click.option("--retries", type=int, help="After a 429, a 5xx or a dropped connection. Default: 6.")
@client_options
def command(input_file: str, url: str | None, output: str | None, **options: Any) -> None:
    """Run a table or a file of prompts through a model.

    INPUT is CSV, TSV, XLSX, Parquet, JSON or text; - is stdin. The same command resumes.

    \b
    stoker batch reviews.xlsx --template 'Rate {title}' --choices good,bad -o rated.csv
    stoker batch prompts.csv --url http://localhost:8000/v1 --chat -o answers.jsonl
    """
    if not (output or options["dry_run"]):
        raise click.MissingParameter(param_hint="'--output' / '-o'", param_type="option")
    from stoker.clients import run_batch
    from stoker.clients.batch import first_release

    # The first release took a stop string as it was typed, and its results resume only with the same one.
    if not (output and first_release.has_lines_in(Path(output))):
        options["stop"] = [unescaped(stop) for stop in options["stop"]]
    with client_process("Interrupted." if output == "-" else "Interrupted. The same command resumes."):
        summary = run_batch(input_file, url, output or "-", **options)
    if options["dry_run"]:
        for request in summary.requests:
            click.echo(json.dumps(request, ensure_ascii=False, indent=2))
        counts = f"{summary.failed:,} cannot be used, and {summary.resumed:,} have their answers"
        click.echo(f"Nothing was sent. {summary.rows - summary.failed:,} rows would be; {counts}.", err=True)
        if summary.requests:
            click.echo(summary.estimate, err=True)
    else:
        click.echo(f"{summary.spending()}\n{summary}", err=output == "-")
    if summary.failed:
        sys.exit(1)

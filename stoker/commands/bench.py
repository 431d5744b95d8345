import sys
from typing import Any

import click

from stoker.commands._clients import client_options, client_process


@click.command("bench")
@click.argument("url", required=False)
@click.option(
    "--concurrency",
    metavar="N,...",
    help="In flight, a level each. Default: 1,8,32, or up to the project's slots.",
)
@click.option("--rate", metavar="R,...", help="Poisson arrivals per second, a level each, in place of that.")
@click.option(
    "--requests", type=int, help="Per level. Default: four rounds or 30 s of arrivals, at least 16."
)
@click.option("--input-tokens", type=int, help="Length of a synthetic prompt. Default: 256.")
@click.option("--output-tokens", type=int, help="Longest answer. Default: 128.")
@click.option("--length-spread", type=float, help="Vary both lengths by up to this share, such as 0.5.")
@click.option("--shared-prefix-tokens", type=int, help="Put a shared prefix this long before each prompt.")
@click.option("--prefixes", type=int, help="How many different shared prefixes there are. Default: 1.")
@click.option("--batch-size", type=int, help="Texts in one request, with --embed. Default: 1.")
@click.option("--prompts", metavar="FILE", help="Take the prompts from a file, as `stoker batch` reads it.")
@click.option("--seed", type=int, help="Seeds the prompts and the arrivals. Default: 0.")
@click.option("--warmup", type=int, help="Requests left out after the cold start. Default: 1.")
@click.option(
    "--ignore-eos", is_flag=True, help="Make every answer run to --output-tokens (vLLM, llama.cpp)."
)
@click.option("--best-of", type=int, help="Sent as `best_of`.")
@click.option("--logprobs", type=int, help="Ask for this many log-probabilities per token.")
@click.option("--max-ttft-ms", type=float, help="A limit on the first token, for goodput and the advice.")
@click.option("--max-tpot-ms", type=float, help="A limit on the time per output token, likewise.")
@click.option("--json", metavar="FILE", help="Save the full report, with every request.")
@click.option("--plot", metavar="FILE.png", help="Save a plot of latency against throughput.")
@click.option(
    "--compare", nargs=2, metavar="A.json B.json", help="Compare two saved reports, in place of URL."
)
@client_options
def command(url: str | None, compare: tuple[str, str] | None, **options: Any) -> None:
    """Measure a model: which concurrency to set, and what a million tokens cost.

    URL is a running endpoint. Without it, this folder's project is started.

    \b
    stoker bench --prompts reviews.csv --template 'Rate {title}' --choices good,bad
    stoker bench http://localhost:8000/v1 --concurrency 1,8,32 --price-per-hour 0.69
    """
    if url and compare:
        raise click.UsageError("Give either URL or --compare.")
    from stoker.clients import compare_reports, format_report, load_report, run_bench

    with client_process("Interrupted."):
        if compare:
            click.echo(compare_reports(load_report(compare[0]), load_report(compare[1])))
            return
        report = run_bench(url, **options)
    click.echo(format_report(report))
    if not all(level["completed"] for level in report["levels"]):
        sys.exit(1)

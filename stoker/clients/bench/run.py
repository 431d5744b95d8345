"""A whole benchmark: cold start, warm-up, then each level."""

import itertools
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

from stoker.clients.bench import advice, prompts
from stoker.clients.bench.load import Load, timed_request
from stoker.clients.bench.metrics import Record, level_record, request_record
from stoker.clients.bench.options import DEFAULT_CONCURRENCY, BenchOptions
from stoker.clients.bench.plot import check_plot, save_plot
from stoker.clients.bench.report import FORMAT, VERSION, save_report
from stoker.clients.client import Client
from stoker.clients.errors import ClientError
from stoker.clients.files import check_writable
from stoker.clients.progress import progress_bar
from stoker.clients.running import block_on
from stoker.clients.transport import Body


def run_bench(url: str, **options: Any) -> Record:
    """Do what `stoker bench` does, and return its report. Options are its flags: `concurrency=[1, 8]`.

    Raises ClientError if the run cannot start. A failed request is counted, not raised.
    """
    return block_on(arun_bench(url, **options))


async def arun_bench(url: str, **options: Any) -> Record:
    """`run_bench` for async code. Whatever else runs on the loop shows up in the timings."""
    settings = BenchOptions.read(options)
    client = settings.client(url)
    _check(settings)
    plan: list[tuple[int | None, float | None]]  # each level's concurrency or rate
    if settings.rate:
        plan = [(None, rate) for rate in settings.rate]
    else:
        plan = [(concurrency, None) for concurrency in settings.concurrency or DEFAULT_CONCURRENCY]
    needed = 1 + settings.warmup + sum(settings.count(*step) for step in plan)
    bodies, warnings = prompts.bodies(settings, needed)

    async with client:
        with progress_bar("Cold start and warm-up", 1 + settings.warmup, settings.progress) as advance:
            report = await _start(client, next(bodies), settings)
            advance()
            for body in itertools.islice(bodies, settings.warmup):
                await timed_request(client, body)
                advance()
        report["warnings"] += warnings
        for concurrency, rate in plan:
            level = {"concurrency": concurrency, "rate": rate}
            count = settings.count(concurrency, rate)
            with progress_bar(advice.label(level).capitalize(), count, settings.progress) as advance:
                load = Load(client, itertools.islice(bodies, count), advance)
                measured = await load.run(concurrency, rate, settings.seed)
            figures = level_record(measured, settings.price_per_hour, advice.limits_of(report["options"]))
            _add_level(report, level | figures, client, settings)
    if settings.plot:
        save_plot(report, settings.plot)
    return report


def _check(options: BenchOptions) -> None:
    if options.rate and options.concurrency:
        raise ClientError("Give --concurrency or --rate, not both.")
    if options.prompts and (options.shared_prefix_tokens or options.length_spread):
        raise ClientError(
            "--shared-prefix-tokens and --length-spread shape made-up prompts, and not --prompts."
        )
    if options.prefixes > 1 and not options.shared_prefix_tokens:
        raise ClientError("--prefixes needs --shared-prefix-tokens.")
    if options.batch_size > 1 and not options.embed:
        raise ClientError("--batch-size needs --embed.")
    if options.plot:
        check_plot(options.plot)
    if options.json_file:
        check_writable(options.json_file)
        if options.prompts and options.json_file.resolve() == options.prompts.resolve():
            raise ClientError(f"--json is the file of prompts, {options.prompts}: choose another.")


async def _start(client: Client, body: Body, options: BenchOptions) -> Record:
    """Send the first request, and return a report with no levels yet."""
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    # Asking a serverless endpoint for its models is what wakes it, so that wait is part of the cold start.
    began = time.perf_counter()
    await client.find_model()
    cold = await timed_request(client, body, began)
    if cold.failure and (cold.failure.stops_everything or cold.failure.status in (403, 404, 405)):
        raise cold.failure
    return {
        "format": FORMAT,
        "version": VERSION,
        "started": started,
        "url": client.target.base,
        "dialect": client.dialect,
        "model": client.model,
        "options": options.model_dump(mode="json"),
        "cold_start": request_record(cold, began),
        "recommendation": None,
        "warnings": [],
        "levels": [],
    }


def _add_level(report: Record, level: Record, client: Client, options: BenchOptions) -> None:
    """The report is saved after each level, so that an interrupted run keeps what it has paid for."""
    report["levels"].append(level)
    report["warnings"] = list(dict.fromkeys([*report["warnings"], *_warnings(level, client, options)]))
    report["recommendation"] = advice.recommend(report["levels"], advice.limits_of(report["options"]))
    if options.json_file:
        save_report(report, options.json_file)


def _warnings(level: Record, client: Client, options: BenchOptions) -> Iterator[str]:
    asked = None if options.prompts or options.embed else options.output_tokens
    yield from advice.warnings_for(level, asked, shares_prefixes=bool(options.shared_prefix_tokens))
    if client.queue:
        pause_ms = client.queue.least_pause_s(level["most_in_flight"]) * 1000
        yield f"Jobs were polled, {pause_ms:.0f} ms apart, so tokens came in bursts and up to that much late."

"""A whole benchmark: cold start, warm-up, then each level."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

from stoker.clients.bench import advice, prompts
from stoker.clients.bench.load import Load, timed_request
from stoker.clients.bench.metrics import Record, level_record, request_record
from stoker.clients.bench.options import BenchOptions
from stoker.clients.bench.plot import check_plot, save_plot
from stoker.clients.bench.report import FORMAT, VERSION, save_report
from stoker.clients.client import Client
from stoker.clients.endpoint import Endpoint
from stoker.clients.errors import ClientError, RequestFailed
from stoker.clients.files import check_writable
from stoker.clients.labels import Labels
from stoker.clients.options import MAX_CONCURRENCY
from stoker.clients.progress import progress_bar
from stoker.clients.reply import Reply
from stoker.clients.running import block_on
from stoker.clients.transport import Body

_SLOTS = "The project has {} slots. For a higher level to run at once, raise MAX_CONCURRENCY."


def run_bench(url: str | None, **options: Any) -> Record:
    """Do what `stoker bench` does, and return its report. Options are its flags: `concurrency=[1, 8]`.

    With None for `url`, the project in the working folder is started for the run.
    Raises ClientError if the run cannot start. A failed request is counted, not raised.
    """
    return block_on(arun_bench(url, **options))


async def arun_bench(url: str | None, **options: Any) -> Record:
    """`run_bench` for async code. Whatever else runs on the loop shows up in the timings."""
    settings = BenchOptions.read(options)
    endpoint = Endpoint(url, settings)
    _check(settings)
    # The file is read before a project is started, so for as many slots as that could have.
    rows = prompts.rows_in_file(settings, settings.total(MAX_CONCURRENCY if endpoint.is_project else None))
    bodies = prompts.bodies(rows, settings)

    began = time.perf_counter() if endpoint.is_project else None  # loading the model is its cold start
    async with endpoint.connected() as client:
        with progress_bar("Cold start and warm-up", 1 + settings.warmup, settings.progress) as advance:
            first = next(bodies)
            labels = settings.labels
            report = await _start(client, labels.for_any_server(first) if labels else first, settings, began)
            advance()
            if labels:
                await _find_form(labels, client, first, settings)
                bodies = map(labels.worded, bodies)
            for body in itertools.islice(bodies, settings.warmup):
                await timed_request(client, body)
                advance()
        report["warnings"] += prompts.warnings_for(rows, settings, settings.total(endpoint.slots))
        levels = settings.levels(endpoint.slots)
        if endpoint.slots and any((concurrency or 0) >= endpoint.slots for concurrency, _ in levels):
            report["warnings"].append(_SLOTS.format(endpoint.slots))
        for concurrency, rate in levels:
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
    if not options.prompts and (options.template or options.sheet):
        raise ClientError("--template and --sheet read a table: name it with --prompts.")
    if options.ignore_eos and options.answer_format.response_format:
        raise ClientError("--ignore-eos goes with neither --schema nor --choices, which end an answer.")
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


async def _find_form(labels: Labels, client: Client, body: Body, options: BenchOptions) -> None:
    """Learn how `batch` would ask this server for a label. A measured request has only one attempt."""

    async def attempt(worded: Body) -> None:
        reply = Reply()
        await client.send(worded, reply)
        options.answer_format.result(reply, worded)

    with contextlib.suppress(RequestFailed):  # the levels count the failures
        await labels.ask(body, attempt)


async def _start(client: Client, body: Body, options: BenchOptions, began: float | None) -> Record:
    """Send the first request, and return a report with no levels yet."""
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    # Asking a serverless endpoint for its models is what wakes it, so that wait is part of the cold start.
    began = began or time.perf_counter()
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
        "options": options.for_report(),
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
    may_end_early = options.prompts or options.embed or options.answer_format.response_format
    asked = None if may_end_early else options.output_tokens
    shares_prefixes = bool(options.shared_prefix_tokens or options.template or options.system)
    yield from advice.warnings_for(level, asked, shares_prefixes=shares_prefixes)
    if client.queue:
        pause_ms = client.queue.least_pause_s(level["most_in_flight"]) * 1000
        yield f"Jobs were polled, {pause_ms:.0f} ms apart, so tokens came in bursts and up to that much late."

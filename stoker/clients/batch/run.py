"""Run every row of a file, a list or a DataFrame through an endpoint."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from stoker.clients.batch import first_release, xlsx
from stoker.clients.batch.joining import Joined
from stoker.clients.batch.options import BatchOptions
from stoker.clients.batch.output import open_output
from stoker.clients.batch.scan import InputInfo, scan_input
from stoker.clients.batch.sending import Run
from stoker.clients.batch.summary import BatchSummary
from stoker.clients.endpoint import Endpoint
from stoker.clients.errors import ClientError
from stoker.clients.inputs.frames import is_frame
from stoker.clients.inputs.source import Input, Source
from stoker.clients.inputs.text_file import TextFile
from stoker.clients.running import block_on

StrPath = str | os.PathLike[str]


def run_batch(input: Input, url: str | None, output: StrPath, **options: Any) -> BatchSummary:
    """Do what `stoker batch` does. Options are its flags, with underscores: `max_tokens=200`.

    With None for `url`, the project in the working folder is started for the run.
    Raises ClientError if the run cannot start or go on. A failed row is counted, not raised.
    """
    return block_on(arun_batch(input, url, output, **options))


async def arun_batch(input: Input, url: str | None, output: StrPath, **options: Any) -> BatchSummary:
    """`run_batch` for async code. Cancelling it cancels its queue jobs."""
    return await _run(input, url, output, BatchOptions.read(options))


def answer_rows(input: Input, url: str | None, output: StrPath | None = None, **options: Any) -> Any:
    """As `run_batch`, but returns the table: a DataFrame for a DataFrame, else a list of dicts.

    Give `output` for a run that can be resumed.
    """
    return block_on(aanswer_rows(input, url, output, **options))


async def aanswer_rows(input: Input, url: str | None, output: StrPath | None = None, **options: Any) -> Any:
    """`answer_rows` for async code."""
    table = None

    def collect(joined: Joined) -> None:
        nonlocal table
        table = _as_table(joined, input)

    summary = await _run(input, url, output, BatchOptions.read(options), collect)
    return summary.requests if table is None else table  # a dry run has no table


def _as_table(joined: Joined, given: Any) -> Any:
    rows = [dict(zip(joined.columns, cells, strict=True)) for cells in joined.plain_rows()]
    if not is_frame(given):
        return rows
    frame = given.iloc[[row.index for row, _ in joined.pairs()]]
    return frame.assign(**{name: [row[name] for row in rows] for name in joined.new_columns})


async def _run(
    input: Input,
    url: str | None,
    target: StrPath | None,
    options: BatchOptions,
    collect: Callable[[Joined], None] | None = None,
) -> BatchSummary:
    """`collect` gets the finished table while its files are still open."""
    began = time.monotonic()
    endpoint = Endpoint(url, options, keep_jobs=True)
    try:
        with contextlib.ExitStack() as stack:
            _check_apart(input, target)
            output = stack.enter_context(open_output(target, options.openai_batch))
            is_old = first_release.has_lines_in(output.results)
            text_reader = first_release.FirstReleaseTextFile if is_old else TextFile
            source = stack.enter_context(options.open(input, text_reader))
            info = _scan_for_xlsx(source, options) if output.is_xlsx else scan_input(source, options)
            run = stack.enter_context(
                contextlib.closing(Run(source, info, output.results, endpoint, options))
            )
            if options.dry_run:
                return run.dry_run()
            await run.finish()
            run.summary.finish(output.results, time.monotonic() - began, options)
            if output.writer or collect:
                joined = Joined(source, output.results, options.answer_format.fields)
                output.write(joined)
                if collect:
                    collect(joined)
            return run.summary
    except OSError as error:
        cause = f"Cannot go on with {target or 'the results'}: {error.strerror or error}."
        raise ClientError(f"{cause} Answers so far are kept.") from error


def _scan_for_xlsx(source: Source, options: BatchOptions) -> InputInfo:
    """Refuses a table that a workbook cannot hold. The rows are counted quickly before the slow scan."""
    most_rows = options.limit or xlsx.MAX_ROWS + 1
    if most_rows > xlsx.MAX_ROWS:
        xlsx.check_size(rows=source.count_quickly(xlsx.MAX_ROWS + 1))
    info = scan_input(source, options)
    added_columns = len(options.answer_format.fields) + len(("answer", "finish_reason", "error"))
    xlsx.check_size(min(info.rows, most_rows), info.columns + added_columns)
    return info


def _check_apart(input: Input, output: StrPath | None) -> None:
    with contextlib.suppress(OSError):
        if output and isinstance(input, str | os.PathLike) and os.path.samefile(input, output):
            raise ClientError(f"--output is the input file, {output}: choose another.")

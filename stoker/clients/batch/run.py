"""Run every row of a file, a list or a DataFrame through an endpoint."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from stoker.clients.batch import xlsx
from stoker.clients.batch.joining import Joined
from stoker.clients.batch.options import BatchOptions
from stoker.clients.batch.output import open_output
from stoker.clients.batch.results import is_of_first_release
from stoker.clients.batch.sending import Run
from stoker.clients.batch.summary import BatchSummary
from stoker.clients.batch.survey import Survey, survey
from stoker.clients.errors import ClientError
from stoker.clients.inputs.frames import is_frame
from stoker.clients.inputs.source import Input, Source
from stoker.clients.running import block_on

StrPath = str | os.PathLike[str]


def run_batch(input: Input, url: str, output: StrPath, **options: Any) -> BatchSummary:
    """Do what `stoker batch` does. Options are its flags, with underscores: `max_tokens=200`.

    Raises ClientError if the run cannot start or go on. A failed row is counted, not raised.
    """
    return block_on(arun_batch(input, url, output, **options))


async def arun_batch(input: Input, url: str, output: StrPath, **options: Any) -> BatchSummary:
    """`run_batch` for async code. Cancelling it cancels its queue jobs."""
    return await _run(input, url, output, BatchOptions.read(options))


def answer_rows(input: Input, url: str, output: StrPath | None = None, **options: Any) -> Any:
    """As `run_batch`, but returns the table: a DataFrame for a DataFrame, else a list of dicts.

    Give `output` for a run that can be resumed.
    """
    return block_on(aanswer_rows(input, url, output, **options))


async def aanswer_rows(input: Input, url: str, output: StrPath | None = None, **options: Any) -> Any:
    """`answer_rows` for async code."""
    tables: list[Any] = []

    def keep(joined: Joined) -> None:
        rows = [dict(zip(joined.columns, cells, strict=True)) for cells in joined.plain_rows()]
        if is_frame(frame := input):
            taken = frame.iloc[[row.index for row, _ in joined.pairs()]]
            tables.append(taken.assign(**{name: [row[name] for row in rows] for name in joined.new_columns}))
        tables.append(rows)

    summary = await _run(input, url, output, BatchOptions.read(options), keep)
    return tables[0] if tables else summary.requests


async def _run(
    input: Input,
    url: str,
    target: StrPath | None,
    options: BatchOptions,
    keep: Callable[[Joined], None] | None = None,
) -> BatchSummary:
    began, client = time.monotonic(), options.client(url, keep_jobs=True)
    try:
        with contextlib.ExitStack() as stack:
            _check_apart(input, target)
            output = stack.enter_context(open_output(target, options.openai_batch))
            source = stack.enter_context(options.open(input, as_released=is_of_first_release(output.results)))
            found = _survey_for_xlsx(source, options) if output.is_xlsx else survey(source, options)
            run = stack.enter_context(contextlib.closing(Run(source, found, output.results, client, options)))
            if options.dry_run:
                return run.rehearse()
            await run.finish()
            run.summary.finish(output.results, time.monotonic() - began, options)
            if output.writer or keep:
                output.write(joined := Joined(source, output.results, options.answer_format.fields))
                if keep:
                    keep(joined)
            return run.summary
    except OSError as error:
        cause = f"Cannot go on with {target or 'the results'}: {error.strerror or error}."
        raise ClientError(f"{cause} Answers so far are kept.") from error


def _survey_for_xlsx(source: Source, options: BatchOptions) -> Survey:
    """Refuses a table that a workbook cannot hold. Too many rows show before the slow pass over them."""
    most = options.limit or xlsx.MAX_ROWS + 1
    if most > xlsx.MAX_ROWS:
        xlsx.check_size(rows=source.count_quickly(xlsx.MAX_ROWS + 1))
    found = survey(source, options)
    added = len(options.answer_format.fields) + len(("answer", "finish_reason", "error"))
    xlsx.check_size(min(found.rows, most), found.columns + added)
    return found


def _check_apart(input: Input, output: StrPath | None) -> None:
    with contextlib.suppress(OSError):
        if output and isinstance(input, str | os.PathLike) and os.path.samefile(input, output):
            raise ClientError(f"--output is the input file, {output}: choose another.")

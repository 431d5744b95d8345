"""Run every row of a file through an endpoint."""

import contextlib
import functools
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from stoker.clients.batch.jobs import Jobs
from stoker.clients.batch.results import Results, Stamp, stamped_lines
from stoker.clients.client import Client, log
from stoker.clients.dialects.queue import JobUnsettled
from stoker.clients.errors import ClientError, RequestFailed
from stoker.clients.files import check_writable
from stoker.clients.inputs.rows import MAX_N, Row
from stoker.clients.inputs.source import InputFile, open_source
from stoker.clients.options import Concurrency, Options
from stoker.clients.progress import progress_bar
from stoker.clients.reply import Reply
from stoker.clients.running import block_on, in_lanes

# Servers stop a text completion at 16 tokens unless told otherwise.
DEFAULT_MAX_TOKENS = 1024
FAILURES_SHOWN = 20

StrPath = str | os.PathLike[str]


class BatchOptions(Options):
    concurrency: Concurrency = 16
    system: str | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    stop: list[str] = Field(default_factory=list)

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def defaults(self) -> dict[str, Any]:
        """What goes into the request of a row that does not say otherwise."""
        given = {
            "n": self.n if self.n > 1 else None,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "stop": self.stop or None,
        }
        return {**{name: value for name, value in given.items() if value is not None}, **self.extra_body}

    def digest(self, rows_name_models: bool) -> str:
        """Part of the stored format: an option added later may count only when it is set."""
        reading = {"format": self.format, "column": self.column, "encoding": self.encoding}
        decisive = {"body": self.defaults(), "chat": self.chat, "system": self.system, **reading}
        decisive["overrules_rows"] = rows_name_models and self.model
        text = json.dumps({name: value for name, value in decisive.items() if value}, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass
class BatchSummary:
    """Counts of rows, over the whole results file."""

    rows: int = 0
    failed: int = 0
    cut_by_length: int = 0
    lowered: int = 0
    resumed: int = 0  # answered by an earlier run

    def __str__(self) -> str:
        text = f"{self.rows:,} rows: {self.rows - self.failed:,} answered, {self.failed:,} failed, "
        text += f"{self.cut_by_length:,} cut by length"
        text += f", {self.lowered:,} with max_tokens lowered" if self.lowered else ""
        return text + (f" ({self.resumed:,} kept from an earlier run)." if self.resumed else ".")


def run_batch(input: StrPath, url: str, output: StrPath, **options: Any) -> BatchSummary:
    """Do what `stoker batch` does. Options are its flags, with underscores: `max_tokens=200`.

    Raises ClientError if the run cannot start or go on. A failed row is counted, not raised.
    """
    return block_on(arun_batch(input, url, output, **options))


async def arun_batch(input: StrPath, url: str, output: StrPath, **options: Any) -> BatchSummary:
    """`run_batch` for async code. Cancelling it cancels its queue jobs."""
    settings = BatchOptions.read(options)
    settings.chat = settings.chat or bool(settings.system)
    client = settings.client(url, keep_jobs=True)
    path = Path(output)
    check_writable(path)
    try:
        with open_source(Path(input), settings) as source, _locked(path):
            if path.exists() and path.samefile(input):
                raise ClientError(f"--output is the input file, {path}: choose another.")
            run = _Run(source, path, client, settings)
            await run.finish()
            return _summary(path, run.results.kept)
    except OSError as error:
        raise ClientError(
            f"Cannot go on with {path}: {error.strerror or error}. Answers so far are kept."
        ) from error


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    real = path.resolve()
    lock = FileLock(real.with_name(f".{real.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise ClientError(f"Another `stoker batch` is writing {path}.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


class _Run:
    def __init__(self, source: InputFile, path: Path, client: Client, options: BatchOptions) -> None:
        self._source, self._path, self._client, self._options = source, path, client, options
        self._defaults = options.defaults()
        self._failures = 0
        by_naming_a_model = Counter("model" in row.parameters for row in source.rows())
        self._rows = by_naming_a_model.total()
        if not self._rows:
            raise ClientError(f"{source.path} has no rows.")
        self._stamp = Stamp(source.digest[:16], options.digest(True in by_naming_a_model), client.model)
        self.results = Results(path, self._stamp, self._rows)
        self._jobs = Jobs(path, self._stamp, client.target.base, self.results)

    async def finish(self) -> None:
        async with self._client as client:
            if client.queue:
                client.queue.outstanding.update(job["id"] for job in self._jobs.open.values())
            if any(not row.problem for row in self._waiting()):
                # A server's list may change its order between runs. With no name, the URL stands for one.
                model = await client.find_model(self._stamp.model) or client.target.base
                now = Stamp(self._stamp.input, self._stamp.parameters, model)
                self._stamp.model = self._stamp.model or model
                now.adopt(self._stamp.on(0), self._path)
            self.results.begin()
            self._jobs.tidy()
            with progress_bar("Rows", self._rows, self._options.progress, self.results.kept) as advance:
                await in_lanes(
                    self._waiting(), self._options.concurrency, functools.partial(self._do, advance)
                )
        self.results.sort()
        self._jobs.tidy()

    def _waiting(self) -> Iterator[Row]:
        return (row for row in self._source.rows() if not self.results.has(row.index))

    async def _do(self, advance: Callable[[], None], row: Row) -> None:
        unsettled = False
        try:
            result = _answered(await self._ask(row))
        except RequestFailed as failure:
            if failure.stops_everything:
                raise
            unsettled = isinstance(failure, JobUnsettled)
            result = {"line": row.line, "error": failure.details()}
            self._show(row, failure)
        self.results.add(row.index, {"id": row.id, **result})
        if not unsettled:
            self._jobs.settle(row.index)
        advance()

    async def _ask(self, row: Row) -> Reply:
        if row.problem:
            raise RequestFailed(f"The row cannot be used: {row.problem}.", "bad_row")
        body = row.body(self._defaults, self._options.chat, self._options.system)
        if "prompt" in body and "max_completion_tokens" not in body:
            body.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        if self._options.model:  # a file made for OpenAI's batch API names OpenAI's models
            body["model"] = self._options.model
        job = self._jobs.open.get(row.index)
        if job and self._client.queue and (reply := await self._client.pick_up(job["id"], body)):
            reply.lowered_max_tokens = job["lowered_max_tokens"]
            return reply
        return await self._client.complete(body, functools.partial(self._jobs.add, row.index))

    def _show(self, row: Row, failure: RequestFailed) -> None:
        self._failures += 1
        if self._failures <= FAILURES_SHOWN:
            log.warning("%s, line %d: %s", self._source.path, row.line, failure.message[:300])
        elif self._failures == FAILURES_SHOWN + 1:
            log.warning("More rows have failed; their errors are in %s.", self._path)


def _answered(reply: Reply) -> dict[str, Any]:
    several = len(reply.choices) > 1
    return {
        "text": reply.texts if several else reply.texts[0],
        "finish_reason": reply.finish_reasons if several else reply.finish_reasons[0],
        "usage": reply.usage,
        **({"lowered_max_tokens": reply.lowered_max_tokens} if reply.lowered_max_tokens else {}),
        "response": reply.response,
    }


def _summary(path: Path, resumed: int) -> BatchSummary:
    summary = BatchSummary(resumed=resumed)
    for _, result in stamped_lines(path):
        reasons = result.get("finish_reason")
        summary.rows += 1
        summary.failed += "error" in result
        summary.cut_by_length += "length" in (reasons if isinstance(reasons, list) else [reasons])
        summary.lowered += "lowered_max_tokens" in result
    return summary

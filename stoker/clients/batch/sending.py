"""Sends the rows that have no answer yet, and records each outcome."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stoker.clients.answered import Unanswered
from stoker.clients.batch.jobs import Jobs
from stoker.clients.batch.options import BatchOptions, short_hash
from stoker.clients.batch.results import Asked, Results, Stamp, refusal
from stoker.clients.batch.summary import BatchSummary
from stoker.clients.batch.survey import Survey
from stoker.clients.client import Client, log
from stoker.clients.dialects.queue import JobUnsettled
from stoker.clients.errors import ClientError, RequestFailed
from stoker.clients.inputs.rows import Row
from stoker.clients.inputs.source import Source
from stoker.clients.progress import progress_bar
from stoker.clients.reply import Reply
from stoker.clients.running import in_lanes
from stoker.clients.transport import Body

FAILURES_SHOWN = 20
TRIAL_ROWS = 10  # if so many fail alike before any is answered, the run stops
REQUESTS_SHOWN = 3

_MOST_CHARS_TOGETHER = 1_000_000


class Run:
    """Building one reads the results so far, and writes nothing. Close it after use."""

    def __init__(
        self, source: Source, survey: Survey, path: Path, client: Client, options: BatchOptions
    ) -> None:
        self._source, self._client, self._options, self._rows = source, client, options, survey.rows
        parameters, settings = (
            options.digest(survey.name_models, with_limit=limit) for limit in (True, False)
        )
        self._stamp = Stamp(source.digest[:16], parameters, settings, Path(source.name).name, client.model)
        self._results = Results(path, self._stamp, survey.rows)
        self._jobs = Jobs(path, self._stamp, client.target.base)
        self._trial: dict[int, RequestFailed | None] = {}  # the first rows to be sent, and how they failed
        self._failures, self._due, self._has_named_model = 0, 0, False
        self._advance: Callable[[], None] = lambda: None
        for row in source.rows():
            if not row.problem:
                self._results.claim(row, asked := self._asked(row))
                self._jobs.claim(row.index, asked, is_answered=self._results.has(row.index))
            self._due += self._is_due(row)
            if self._is_due(row) and not row.problem and len(self._trial) < TRIAL_ROWS:
                self._trial[row.index] = None
        self._results.check_input()
        self._has_an_answer = bool(self._results.kept)
        self.summary = BatchSummary(resumed=self._results.kept)

    def close(self) -> None:
        self._results.close()

    def rehearse(self) -> BatchSummary:
        """`rows` are those that a run would take up, and `failed` those of them that cannot be used."""
        self.summary.rows = self._due
        for group in self._groups():
            if group[0].problem:
                self.summary.failed += 1
                self._show(group[0], _unusable(group[0]))
            elif len(self.summary.requests) < REQUESTS_SHOWN:
                self.summary.requests.append(self._body(group))
        return self.summary

    async def finish(self) -> None:
        async with self._client as client:
            if client.queue:
                client.queue.outstanding.update(job["id"] for job in self._jobs.open.values())
            if self._trial:
                # A server's list may change its order between runs. With no name, the URL stands for one.
                model = await client.find_model(self._stamp.model) or client.target.base
                if (earlier := self._stamp.model or model) != model:
                    raise refusal(self._results.path, f"another model ({earlier}, not {model})")
                self._stamp.model = model
            self._results.begin()
            self._jobs.tidy()
            kept = self._results.kept
            with progress_bar("Rows", kept + self._due, self._options.progress, kept) as self._advance:
                await in_lanes(self._groups(), self._options.concurrency, self._do)
        self._results.sort()
        self._jobs.tidy()

    def _is_due(self, row: Row) -> bool:
        return not self._results.has(row.index) and row.index < (self._options.limit or self._rows)

    def _asked(self, row: Row) -> Asked:
        body, limit = self._options.request(row)
        if body.get("model") == self._options.model:  # the stamp has it, also for a run that leaves it out
            body.pop("model", None)
        return Asked(short_hash(body, 32), limit)

    def _groups(self) -> Iterator[list[Row]]:
        """What goes into one request: a row, or neighbours that each have a text to embed in the same way."""
        group: list[Row] = []
        chars = 0
        for row in filter(self._is_due, itertools.islice(self._source.rows(), self._options.limit)):
            can_join = row.embeds and isinstance(row.content, str) and not row.problem
            is_full = len(group) == self._options.batch_size or chars > _MOST_CHARS_TOGETHER
            if group and can_join and (is_full or row.parameters != group[0].parameters):
                yield group
                group, chars = [], 0
            if can_join:
                group.append(row)
                chars += len(row.content)
            else:
                yield [row]
        if group:
            yield group

    def _body(self, group: list[Row]) -> Body:
        body, limit = self._options.request(group[0])
        if len(group) > 1:
            body["input"] = [row.content for row in group]
        return {**body, "max_tokens": limit} if limit else body

    async def _do(self, group: list[Row]) -> None:
        row, reply = group[0], None
        try:
            if row.problem:
                raise _unusable(row)
            reply = await self._ask(row, body := self._body(group))
            self.summary.count(reply.usage)
            self._check_model(reply)
            results = (
                _vectors(group, reply)
                if row.embeds
                else [self._options.answer_format.result(reply, body) | _rest(reply)]
            )
        except RequestFailed as failure:
            if failure.stops_everything:
                raise
            if isinstance(failure, Unanswered):
                reply = failure.reply
                self.summary.count(reply.usage)
            if len(group) > 1 and not (failure.passing and failure.status != 500):  # one text may be to blame
                for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                    await self._do(half)
                return
            for one in group:
                self._fail(one, failure, _rest(reply) if reply and len(group) == 1 else {})
            return
        self._has_an_answer = True
        for one, result in zip(group, results, strict=True):
            self._results.add(one, self._asked(one), result)
            self._jobs.settle(one.index)
            self._advance()

    async def _ask(self, row: Row, body: Body) -> Reply:
        if row.embeds:  # cheap to ask for again, and the next run may put other rows together
            return await self._client.complete(body)
        job = self._jobs.open.get(row.index)
        if job and self._client.queue and (reply := await self._client.pick_up(job["id"], body)):
            reply.lowered_max_tokens = job["lowered_max_tokens"]
            return reply
        return await self._client.complete(
            body, functools.partial(self._jobs.add, row.index, self._asked(row))
        )

    def _check_model(self, reply: Reply) -> None:
        wanted = self._options.model
        said = reply.response.get("model") if isinstance(reply.response, dict) else None
        is_another = wanted and isinstance(said, str) and wanted.lower() not in said.lower()
        if is_another and not self._has_named_model:
            self._has_named_model = True
            log.warning("The server answers as %r, and not as --model %r.", str(said)[:200], wanted)

    def _fail(self, row: Row, failure: RequestFailed, rest: dict[str, Any]) -> None:
        asked = Asked("", None) if row.problem else self._asked(row)
        self._results.add(row, asked, {"error": failure.details(), **rest})
        if not isinstance(failure, JobUnsettled):
            self._jobs.settle(row.index)
        self._show(row, failure)
        self._advance()
        if row.index in self._trial and not (self._has_an_answer or self._options.keep_going):
            self._trial[row.index] = failure
            kinds = {one and (one.type, one.status) for one in self._trial.values()}
            if len(kinds) == 1 and len(self._trial) == TRIAL_ROWS and self._failures < self._due:
                raise ClientError(
                    f"The first {TRIAL_ROWS} rows all failed alike, so the run stops; --keep-going goes on. "
                    f"{failure.message[:300]}"
                )

    def _show(self, row: Row, failure: RequestFailed) -> None:
        self._failures += 1
        if self._failures <= FAILURES_SHOWN:
            log.warning("%s, line %d: %s", self._source.name, row.line, failure.message[:300])
        elif self._failures == FAILURES_SHOWN + 1:
            log.warning("More rows have failed; their errors are in the output.")


def _unusable(row: Row) -> RequestFailed:
    return RequestFailed(f"The row cannot be used: {row.problem}.", "bad_row")


def _rest(reply: Reply) -> dict[str, Any]:
    lowered = {"lowered_max_tokens": reply.lowered_max_tokens} if reply.lowered_max_tokens else {}
    return {"usage": reply.usage, **lowered, "response": reply.response}


def _vectors(group: list[Row], reply: Reply) -> list[dict[str, Any]]:
    """A server counts the tokens of a whole request, so rows that were sent together have no usage."""
    vectors = reply.embeddings if isinstance(group[0].content, str) else [reply.embeddings]
    return [{"embedding": vector, "usage": reply.usage if len(group) == 1 else None} for vector in vectors]

"""Sends the rows that have no answer yet, and records each outcome."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stoker.clients.answered import Unanswered
from stoker.clients.batch.estimate import Estimate, Estimator
from stoker.clients.batch.jobs import Jobs
from stoker.clients.batch.options import BatchOptions
from stoker.clients.batch.results import Results
from stoker.clients.batch.scan import InputInfo
from stoker.clients.batch.stamps import RequestKey, Stamp, refusal
from stoker.clients.batch.summary import BatchSummary
from stoker.clients.client import Client, log
from stoker.clients.dialects.queue import JobUnsettled
from stoker.clients.endpoint import Endpoint
from stoker.clients.errors import ClientError, RequestFailed
from stoker.clients.inputs.rows import Row
from stoker.clients.inputs.source import Source
from stoker.clients.options import short_hash
from stoker.clients.progress import progress_bar
from stoker.clients.reply import Reply
from stoker.clients.running import for_each
from stoker.clients.transport import Body

FAILURES_SHOWN = 20
FIRST_ROWS = 10  # if so many fail alike before any is answered, the run stops
REQUESTS_SHOWN = 3

_MOST_CHARS_TOGETHER = 1_000_000


class Run:
    """Building one reads the results so far, and writes nothing. Close it after use."""

    def __init__(
        self, source: Source, info: InputInfo, path: Path, endpoint: Endpoint, options: BatchOptions
    ) -> None:
        self._source = source
        self._endpoint = endpoint
        self._client: Client  # once `finish` has connected
        self._options = options
        self._row_limit = options.limit or info.rows
        self._stamp = Stamp(
            input=short_hash([source.digest, source.sheet]) if source.sheet else source.digest[:16],
            parameters=options.digest(info.rows_name_models),
            settings=options.digest(info.rows_name_models, with_limit=False),
            file=Path(source.name).name + (f"[{source.sheet}]" if source.sheet else ""),
            options=options.digests_by_option(info.rows_name_models),
            model=endpoint.model,
        )
        self._results = Results(path, self._stamp, info.rows)
        self._jobs = Jobs(path, self._stamp, endpoint.base)
        self._first_rows: dict[int, RequestFailed | None] = {}  # the first to be sent, and how each failed
        self._due_count = 0
        self._failure_count = 0
        self._has_warned_of_model = False
        self._advance: Callable[[], None] = lambda: None
        self._claim_earlier_work()
        self._check_weights()
        self._has_an_answer = bool(self._results.kept)
        self.summary = BatchSummary(resumed=self._results.kept)

    def _claim_earlier_work(self) -> None:
        """Give each row its stored answer or its open job, and count the rows that are left."""
        for row in self._source.rows():
            if not row.problem:
                key = self._key_of(row)
                self._results.claim(row, key)
                self._jobs.claim(row.index, key, is_answered=self._results.has(row.index))
            if self._is_due(row):
                self._due_count += 1
                if not row.problem and len(self._first_rows) < FIRST_ROWS:
                    self._first_rows[row.index] = None
        self._results.check_input()

    def _check_weights(self) -> None:
        """A project may load other weights under the same name. This is known without starting it."""
        now = self._endpoint.weights
        earlier = self._stamp.weights
        if now and earlier and now != earlier:
            raise refusal(self._results.path, f"another model ({earlier}, not {now})")

    def close(self) -> None:
        self._results.close()

    def dry_run(self) -> BatchSummary:
        """`rows` are those that a run would take up, and `failed` those of them that cannot be used."""
        self.summary.rows = self._due_count
        for group in self._groups():
            if group[0].problem:
                self.summary.failed += 1
                self._log_failure(group[0], _unusable(group[0]))
            elif len(self.summary.requests) < REQUESTS_SHOWN:
                self.summary.requests.append(self._as_sent(group))
        self.summary.estimate = self._estimate()
        return self.summary

    def _estimate(self) -> Estimate:
        estimator = Estimator(self._options)
        for row in self._source.rows():
            if row.problem:
                continue
            if self._results.has(row.index):
                estimator.add_answered(self._as_sent([row]), self._results.usage_of(row.index))
            elif self._is_due(row):
                estimator.add_due(self._as_sent([row]))
        return estimator.estimate()

    def _as_sent(self, group: list[Row]) -> Body:
        labels = self._options.labels
        return labels.worded(self._body(group)) if labels else self._body(group)

    async def finish(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._first_rows:  # with nothing to send, no endpoint is woken and no model started
                self._client = await stack.enter_async_context(self._endpoint.connected())
                if self._client.queue:
                    self._client.queue.outstanding.update(job["id"] for job in self._jobs.open.values())
                await self._choose_model()
            self._results.begin()
            self._jobs.rewrite()
            kept = self._results.kept
            with progress_bar("Rows", kept + self._due_count, self._options.progress, kept) as advance:
                self._advance = advance
                await for_each(self._groups(), self._options.in_flight(self._endpoint.slots), self._answer)
        self._results.sort()
        self._jobs.rewrite()

    async def _choose_model(self) -> None:
        """An earlier run's model is preferred, since a server's list may change its order between runs."""
        earlier = self._stamp.model
        # If the server names no model, the project's weights or the URL stand for one.
        model = await self._client.find_model(earlier) or self._endpoint.weights or self._endpoint.base
        if earlier and earlier != model:
            raise refusal(self._results.path, f"another model ({earlier}, not {model})")
        self._stamp.model = model
        self._stamp.weights = self._endpoint.weights

    def _is_due(self, row: Row) -> bool:
        return not self._results.has(row.index) and row.index < self._row_limit

    def _key_of(self, row: Row) -> RequestKey:
        body, limit = self._options.request(row)
        # The stamp records the model, so a later run without --model must get the same hash.
        if body.get("model") == self._options.model:
            body.pop("model", None)
        return RequestKey(short_hash(body, 32), limit)

    def _groups(self) -> Iterator[list[Row]]:
        """The rows of each request: one row, or neighbours that each have a text to embed in the same way."""
        group: list[Row] = []
        chars = 0
        for row in filter(self._is_due, itertools.islice(self._source.rows(), self._options.limit)):
            can_share_request = row.embeds and isinstance(row.content, str) and not row.problem
            if not can_share_request:
                yield [row]
                continue
            is_full = len(group) == self._options.batch_size or chars > _MOST_CHARS_TOGETHER
            if group and (is_full or row.parameters != group[0].parameters):
                yield group
                group = []
                chars = 0
            group.append(row)
            chars += len(row.content)
        if group:
            yield group

    def _body(self, group: list[Row]) -> Body:
        body, limit = self._options.request(group[0])
        if len(group) > 1:
            body["input"] = [row.content for row in group]
        return {**body, "max_tokens": limit} if limit else body

    async def _answer(self, group: list[Row]) -> None:
        """Send one request, and record an answer or a failure for each of its rows."""
        first = group[0]
        if first.problem:
            self._record_failure(first, _unusable(first), None)
            return
        labels = self._options.labels
        reply = None

        async def attempt(body: Body) -> list[dict[str, Any]]:
            nonlocal reply
            reply = None
            try:
                reply = await self._send(first, body)
            except Unanswered as failure:
                reply = failure.reply
                raise
            finally:
                self.summary.count(reply.usage if reply else None)
            self._check_model(reply)
            if first.embeds:
                return _embedding_results(group, reply)
            return [self._options.answer_format.result(reply, body) | _reply_fields(reply)]

        try:
            body = self._body(group)
            results = await (labels.ask(body, attempt) if labels and not first.embeds else attempt(body))
        except RequestFailed as failure:
            await self._handle_failure(group, failure, reply)
            return
        self._has_an_answer = True
        for row, result in zip(group, results, strict=True):
            self._results.add(row, self._key_of(row), result)
            self._jobs.mark_ended(row.index)
            self._advance()

    async def _send(self, row: Row, body: Body) -> Reply:
        if row.embeds:  # its job is not kept: it is cheap, and the next run may put other rows together
            return await self._client.complete(body)
        job = self._jobs.take_earlier(row.index)
        if job and self._client.queue:
            reply = await self._client.pick_up(job["id"], body)
            if reply:
                reply.lowered_max_tokens = job["lowered_max_tokens"]
                return reply
        on_job = functools.partial(self._jobs.add, row.index, self._key_of(row))
        return await self._client.complete(body, on_job)

    def _check_model(self, reply: Reply) -> None:
        wanted = self._options.model
        said = reply.response.get("model") if isinstance(reply.response, dict) else None
        is_another = wanted and isinstance(said, str) and wanted.lower() not in said.lower()
        if is_another and not self._has_warned_of_model:
            self._has_warned_of_model = True
            log.warning("The server answers as %r, and not as --model %r.", str(said)[:200], wanted)

    async def _handle_failure(self, group: list[Row], failure: RequestFailed, reply: Reply | None) -> None:
        if failure.stops_everything:
            raise failure
        may_be_one_text = failure.status == 500 or not failure.is_transient
        if len(group) == 1:
            self._record_failure(group[0], failure, reply)
        elif may_be_one_text:  # find it by halves, so that the other texts are answered
            middle = len(group) // 2
            await self._answer(group[:middle])
            await self._answer(group[middle:])
        else:
            for row in group:
                self._record_failure(row, failure, None)

    def _record_failure(self, row: Row, failure: RequestFailed, reply: Reply | None) -> None:
        key = RequestKey("", None) if row.problem else self._key_of(row)
        result = {"error": failure.details()}
        if reply:
            result |= _reply_fields(reply)
        self._results.add(row, key, result)
        if not isinstance(failure, JobUnsettled):
            self._jobs.mark_ended(row.index)
        self._log_failure(row, failure)
        self._advance()
        if row.index in self._first_rows and not (self._has_an_answer or self._options.keep_going):
            self._first_rows[row.index] = failure
            self._stop_if_all_fail_alike(failure)

    def _stop_if_all_fail_alike(self, latest: RequestFailed) -> None:
        kind = (latest.type, latest.status)
        alike = [one for one in self._first_rows.values() if one and (one.type, one.status) == kind]
        has_rows_left = self._failure_count < self._due_count
        if len(alike) == FIRST_ROWS and has_rows_left:
            raise ClientError(
                f"The first {FIRST_ROWS} rows all failed alike, so the run stops; --keep-going goes on. "
                f"{latest.message[:300]}"
            )

    def _log_failure(self, row: Row, failure: RequestFailed) -> None:
        self._failure_count += 1
        if self._failure_count <= FAILURES_SHOWN:
            log.warning("%s, line %d: %s", self._source.name, row.line, failure.message[:300])
        elif self._failure_count == FAILURES_SHOWN + 1:
            log.warning("More rows have failed; their errors are in the output.")


def _unusable(row: Row) -> RequestFailed:
    return RequestFailed(f"The row cannot be used: {row.problem}.", "bad_row")


def _reply_fields(reply: Reply) -> dict[str, Any]:
    lowered = {"lowered_max_tokens": reply.lowered_max_tokens} if reply.lowered_max_tokens else {}
    return {"usage": reply.usage, **lowered, "response": reply.response}


def _embedding_results(group: list[Row], reply: Reply) -> list[dict[str, Any]]:
    """A server counts the tokens of a whole request, so rows that were sent together have no usage."""
    usage = reply.usage if len(group) == 1 else None
    if isinstance(group[0].content, list):  # one row with several texts
        return [{"embedding": reply.embeddings, "usage": usage}]
    return [{"embedding": vector, "usage": usage} for vector in reply.embeddings]

"""The one client under `stoker bench`, `stoker batch` and VLLMRequestGenerator."""

import asyncio
import logging
from collections.abc import Callable

from stoker.clients import errors
from stoker.clients.answered import check_answered
from stoker.clients.dialects.generate import Generate
from stoker.clients.dialects.openai_style import OpenAIStyle, route_of
from stoker.clients.dialects.queue import JobUnsettled, OnJob, QueueDialect
from stoker.clients.errors import RequestFailed
from stoker.clients.reply import Reply
from stoker.clients.retries import MAX_LOWERINGS, lowered, with_retries
from stoker.clients.target import Dialect, Target
from stoker.clients.transport import Body, PlainTransport, Transport

log = logging.getLogger("stoker.clients")

DEFAULT_TIMEOUT_S = 900.0
DEFAULT_RETRIES = 6


class Client:
    """`async with Client(url) as client: reply = await client.complete({"prompt": "Hi"})`.

    Requests are OpenAI bodies, with `prompt`, `messages` or `input`, whatever the endpoint speaks. Leaving
    the block cancels unfinished queue jobs; with `keep_jobs`, only if the task itself was cancelled.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        model: str | None = None,
        dialect: Dialect | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
        retries: int = DEFAULT_RETRIES,
        keep_jobs: bool = False,
    ) -> None:
        self.target = Target.parse(url, dialect)
        self.model = model
        self.queue: QueueDialect | None = None
        self._key = self.target.key(api_key)
        self._timeout_s = timeout
        self._retries = retries
        self._keep_jobs = keep_jobs

    async def __aenter__(self) -> "Client":
        self._transport: Transport
        self._api: OpenAIStyle | Generate | QueueDialect
        if self.target.dialect == "openai":
            from stoker.clients.openai_transport import OpenAITransport

            self._transport = OpenAITransport(self.target, self._key, self._timeout_s)
            self._api = OpenAIStyle(self._transport)
        else:
            self._transport = PlainTransport(self.target, self._key, self._timeout_s)
            if self.target.dialect == "queue":
                self.queue = QueueDialect(self._transport, self._retries)
            self._api = self.queue or Generate(self._transport)
        self._transport.key_advice = self.target.how_to_give_a_key()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self.queue:
            await self._transport.close()
            return
        was_cancelled = kind in (asyncio.CancelledError, KeyboardInterrupt)
        try:
            await self.queue.finish_submitting()
            if was_cancelled or not self._keep_jobs:
                await self.queue.cancel_all()
                left = sorted(self.queue.outstanding)
                if left:
                    log.warning("%d queue jobs could not be cancelled: %s", len(left), ", ".join(left[:20]))
        finally:
            await self._transport.close()

    @property
    def dialect(self) -> Dialect:
        return "tgi" if isinstance(self._api, Generate) and self._api.tgi else self.target.dialect

    @property
    def takes_chat(self) -> bool:
        return self.target.dialect in ("openai", "queue")

    async def find_model(self, preferred: str | None = None) -> str | None:
        """Choose the model that requests name: the given one, `preferred` if listed, else the first listed.

        Until this is called, or if the server lists none, requests name only a given model.
        """
        if self.model is None or self.target.guessed:  # the lookup also settles a guessed dialect
            listed = await self.list_models()
            if not self.model and listed:
                self.model = preferred if preferred in listed else listed[0]
        return self.model

    async def list_models(self) -> list[str]:
        """Empty if the server has no such list."""
        # A `/generate` server without `/info` may refuse it with any status, so there it is not retried.
        retries = self._retries if self.takes_chat else 0
        try:
            return await with_retries(self._api.models, retries, self._was_reached)
        except RequestFailed as failure:
            is_outage = (
                failure.is_transient or isinstance(failure, JobUnsettled) or failure.type == errors.TIMEOUT
            )
            if failure.stops_everything or (self.takes_chat and is_outage):
                raise
            return []

    async def send(self, body: Body, reply: Reply, on_job: OnJob | None = None) -> None:
        """Make one attempt, filling `reply` as the answer arrives. Raises RequestFailed."""
        if self.model:
            body = {"model": self.model, **body}
        if self.queue:
            await self.queue.send(body, reply, on_job)
        else:
            await self._api.send(body, reply)
        _check_count(body, reply)

    async def complete(self, body: Body, on_job: Callable[[str, int | None], None] | None = None) -> Reply:
        """Get an answer, retrying transient failures and lowering `max_tokens` on a context overflow.

        A reply that is empty, refused or filtered raises RequestFailed. `on_job` gets each queue job's id,
        with the lowered limit that the job carries, if any.
        """
        name = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
        limit: int | None = None

        def report_job(job: str) -> None:
            if on_job:
                on_job(job, limit)

        async def attempt() -> Reply:
            reply = Reply(lowered_max_tokens=limit)
            sent = body if limit is None else {**body, name: limit}
            await self.send(sent, reply, report_job)
            check_answered(reply, body)
            return reply

        lowerings = 0
        while True:
            try:
                return await with_retries(attempt, self._retries, self._was_reached)
            except RequestFailed as failure:
                tried = limit or body.get(name)
                limit = lowered(failure, tried if isinstance(tried, int) else None)
                if limit is None or lowerings == MAX_LOWERINGS:
                    raise
            lowerings += 1

    async def pick_up(self, job: str, body: Body) -> Reply | None:
        """The answer of a job that an earlier run submitted; None if it failed, expired or was cancelled."""
        assert self.queue
        reply = Reply()
        try:
            await self.queue.collect(job, reply)
            _check_count(body, reply)
        except JobUnsettled:
            raise
        except RequestFailed:
            return None
        check_answered(reply, body)
        return reply

    def _was_reached(self) -> bool:
        return self._transport.reached


def _check_count(body: Body, reply: Reply) -> None:
    if route_of(body) == "/embeddings":
        texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
        if all(isinstance(text, str) for text in texts) and len(reply.embeddings) != len(texts):
            message = f"The server gave {len(reply.embeddings)} embeddings for {len(texts)} texts."
            raise RequestFailed(message, errors.INVALID_RESPONSE)
    elif not reply.choices:
        raise RequestFailed("The reply holds no answer.", errors.INCOMPLETE)
    n = body.get("n")
    if isinstance(n, int) and len(reply.choices) < n:
        message = f"The server gave {len(reply.choices)} of the {n} answers that `n` asked for."
        raise RequestFailed(message, errors.INVALID_RESPONSE)

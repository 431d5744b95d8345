"""The test job, and the same request as a snippet for the user."""

import asyncio
import contextlib
import json
import shlex
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

from stoker.clients import errors
from stoker.clients.dialects.queue import QueueDialect
from stoker.clients.errors import ClientError, RequestFailed
from stoker.clients.retries import with_retries
from stoker.clients.running import block_on
from stoker.clients.target import Target
from stoker.clients.transport import PlainTransport
from stoker.deploy.api import RETRIES, TIMEOUT_S, Json, was_refused
from utils.routes import CHAT, COMPLETIONS, EMBEDDINGS, MODELS, RERANK, ROUTES, Task

T = TypeVar("T")

_QUESTION = "What is the capital of France?"
_BODIES: dict[str, Json] = {
    CHAT: {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 32, "temperature": 0},
    COMPLETIONS: {"prompt": _QUESTION, "max_tokens": 32, "temperature": 0},
    EMBEDDINGS: {"input": _QUESTION},
    **{route: {"query": _QUESTION, "documents": ["Paris", "Rome"]} for route in RERANK},
}
_TTL_MARGIN_S = 60
_POLL_RETRIES = 1000  # the start is being paid for, so only the time-out ends the wait for a queue that fails


def routes_for(tasks: Sequence[Task], allowed: Sequence[str]) -> list[str]:
    usable = [route for route in _BODIES if route in (allowed or _BODIES)]
    suited = [route for task in tasks for route in usable if ROUTES[route].task is task]
    return suited or usable[:1] or [MODELS]


def snippet(queue: Target, route: str, model: str | None) -> str:
    words = ["curl", shlex.quote(f"{queue.base}/openai{route}"), '-H "Authorization: Bearer $RUNPOD_API_KEY"']
    if route in _BODIES:
        body = {"model": model, **_BODIES[route]} if model else _BODIES[route]
        words += ["-H 'Content-Type: application/json' -d", shlex.quote(json.dumps(body))]
    return " ".join(words)


class Trial:
    def __init__(self, queue: Target, key: str | None) -> None:
        self._queue = queue
        self._key = key
        self.job: str | None = None
        self.may_have_duplicates = False  # a submission failed in a way that may have queued it

    def run(self, routes: Sequence[str], timeout_s: int) -> tuple[str, str | None]:
        """The route that answered, and the model's name. A route that is refused gives way to the next."""
        refusals = []
        for route in routes:
            try:
                return route, self._ask(route, timeout_s)
            except RequestFailed as failure:
                refusals.append(failure)
                if failure.status != 400:
                    raise
        raise refusals[0]

    def queue_has_users(self) -> bool:
        """Whether it has completed a job, or holds one. True in doubt: a live endpoint must not stop."""
        with contextlib.suppress(ClientError, KeyError, TypeError):
            jobs = self._call("/health", None, RETRIES)["jobs"]
            return any(jobs[count] for count in ("completed", "inProgress", "inQueue"))
        return True

    def worker(self) -> str | None:
        """The worker that took the job. One that has crashed is no longer in the endpoint's list."""
        with contextlib.suppress(ClientError):
            return self._about_job("status", None, 0).get("workerId") if self.job else None
        return None

    def cancel(self) -> None:
        if self.job:
            self._about_job("cancel", {}, RETRIES)

    def purge(self) -> None:
        self._call("/purge-queue", {}, RETRIES)

    def _ask(self, route: str, timeout_s: int) -> str | None:
        # With a time to live, a job cannot keep starting workers after this command has been killed.
        job_input = {"openai_route": route, "openai_input": _BODIES.get(route, {})}
        request = {"input": job_input, "policy": {"ttl": 1000 * (timeout_s + _TTL_MARGIN_S)}}

        async def submit(transport: PlainTransport) -> Json:
            try:
                return await transport.json("/run", request)
            except RequestFailed as failure:
                if not was_refused(failure):
                    self.may_have_duplicates = True
                raise

        async def ask(transport: PlainTransport) -> Any:
            try:
                queued = await with_retries(lambda: submit(transport), RETRIES)
            except RequestFailed as failure:
                cause = failure.status or failure.type
                raise ClientError(f"The queue did not take the test job ({cause}): {failure}") from None
            job = queued.get("id")
            if not isinstance(job, str):
                raise errors.from_server(queued)
            self.job = job
            status = await asyncio.wait_for(QueueDialect(transport, _POLL_RETRIES).wait(job), timeout_s)
            return status.get("output")

        try:
            output = self._connected(ask, timeout_s + TIMEOUT_S)
        except asyncio.TimeoutError:
            raise ClientError(f"It had no answer after {timeout_s} s (--timeout).") from None
        answer = output[0] if isinstance(output, list) and output else output
        if not answer:
            raise ClientError("It ended with no answer: is the image Stoker's?")
        if errors.is_error(answer):
            raise errors.from_server(answer)
        return answer.get("model") if isinstance(answer, dict) else None

    def _about_job(self, action: str, body: Json | None, retries: int) -> Json:
        return self._call(f"/{action}/{quote(str(self.job), safe='')}", body, retries)

    def _call(self, route: str, body: Json | None, retries: int) -> Json:
        return self._connected(lambda transport: with_retries(lambda: transport.json(route, body), retries))

    def _connected(self, work: Callable[[PlainTransport], Awaitable[T]], silence_s: float = TIMEOUT_S) -> T:
        async def connected() -> T:
            transport = PlainTransport(self._queue, self._key, silence_s)
            try:
                return await work(transport)
            finally:
                await transport.close()

        return block_on(connected())

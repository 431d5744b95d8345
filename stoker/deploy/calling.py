"""The test job: what it is, how it reaches an endpoint of either type, and the same call for a shell."""

import asyncio
import contextlib
import json
import shlex
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stoker.clients import errors
from stoker.clients.dialects.queue import QueueDialect
from stoker.clients.errors import ClientError, RequestFailed
from stoker.clients.retries import with_retries
from stoker.clients.target import Target
from stoker.clients.transport import PlainTransport
from stoker.deploy import watching
from stoker.deploy.api import RETRIES, TIMEOUT_S, Json, was_refused
from stoker.platforms import local
from utils import JobInput
from utils.errors import ConfigError, InvalidRequest
from utils.routes import CHAT, COMPLETIONS, EMBEDDINGS, MODELS, RERANK, ROUTES, Task

_QUESTION = "What is the capital of France?"
_BODIES: dict[str, Json] = {
    CHAT: {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 32, "temperature": 0},
    COMPLETIONS: {"prompt": _QUESTION, "max_tokens": 32, "temperature": 0},
    EMBEDDINGS: {"input": _QUESTION},
    **{route: {"query": _QUESTION, "documents": ["Paris", "Rome"]} for route in RERANK},
}
_TTL_MARGIN_S = 60
_POLL_RETRIES = 1000  # the start is being paid for, so only the time-out ends the wait for a queue that fails
_PAUSED = 409  # for 20 s or more after a stopped endpoint is given workers again
_NOT_YET = (408, _PAUSED, 429, 430, 502, 503, 504, 524)  # from a load balancer with no worker that is ready
_CURL = """curl -sS -H "Authorization: Bearer $RUNPOD_API_KEY\""""
_ITS_ID = """sed -E 's/.*"id": ?"([^"]+)".*/\\1/'"""
_IS_UNFINISHED = """printf %s "$job" | grep -Eq '"status": ?"IN_(QUEUE|PROGRESS)"'"""


def inputs_for(tasks: Sequence[Task], allowed: Sequence[str]) -> list[Any]:
    """The input in test_input.json, or else one for each route that the model may serve, likeliest first."""
    usable = [route for route in _BODIES if route in (allowed or _BODIES)]
    suited = [route for task in tasks for route in usable if ROUTES[route].task is task]
    routes = suited or usable[:1] or [MODELS]
    by_route = {route: {"openai_route": route, "openai_input": _BODIES.get(route, {})} for route in routes}
    if Path(local.DEFAULT_JOB).exists():
        own = local.read_job(Path(local.DEFAULT_JOB))["input"]
        if own != _BODIES[CHAT]:
            return [own]
        # It is still the question that `stoker init` writes, which suits only a chat model.
        by_route[CHAT] = own
    return [by_route[route] for route in routes]


class Caller:
    """Sends one job at a time."""

    def __init__(self, target: Target, key: str | None) -> None:
        self.target = target
        self._key = key
        self.worker: str | None = None  # the one that took the last job, if that is known

    @property
    def base_url(self) -> str:
        raise NotImplementedError

    def snippet(self, job_input: Any) -> str:
        """One line that waits through a cold start, and never pays for the job twice."""
        raise NotImplementedError

    async def ask(self, job_input: Any, timeout_s: float) -> None:
        """Raises unless the job is answered. Only the caller's cancellation ends the wait."""
        raise NotImplementedError

    async def has_users(self) -> bool:
        """True in doubt: a live endpoint must not be stopped."""
        return True

    async def withdraw(self, *, is_new: bool) -> str:
        """Take back what may still start a worker. Returns a warning, or nothing."""
        return ""

    @contextlib.asynccontextmanager
    async def _connected(self, silence_s: float = TIMEOUT_S) -> AsyncIterator[PlainTransport]:
        transport = PlainTransport(self.target, self._key, silence_s)
        try:
            yield transport
        finally:
            await transport.close()


class QueueCaller(Caller):
    _job: str | None = None
    _may_have_duplicates = False  # a submission failed in a way that may have queued it

    @property
    def base_url(self) -> str:
        return f"{self.target.base}/openai/v1"

    def snippet(self, job_input: Any) -> str:
        run, status = (shlex.quote(f"{self.target.base}/{route}") for route in ("run", "status/"))
        submit = f"{_CURL} {run} {_as_data({'input': job_input})}"
        wait = f'while job=$({_CURL} {status}"$id"); {_IS_UNFINISHED}; do sleep 1; done'
        return f'id=$({submit} | {_ITS_ID}); {wait}; printf %s "$job"; echo'

    async def ask(self, job_input: Any, timeout_s: float) -> None:
        self.worker = None
        # With a time to live, a job cannot keep starting workers after this command has been killed.
        request = {"input": job_input, "policy": {"ttl": round(1000 * (timeout_s + _TTL_MARGIN_S))}}
        async with self._connected(timeout_s + _TTL_MARGIN_S) as transport:
            self._job = await self._submit(transport, request)
            try:
                status = await QueueDialect(transport, _POLL_RETRIES).wait(self._job)
            except RequestFailed:
                with contextlib.suppress(ClientError):
                    self.worker = (await self._call(self._about_the_job("status"))).get("workerId")
                raise
        self._job = None
        self.worker = status.get("workerId")
        output = status.get("output")
        answer = output[0] if isinstance(output, list) and output else output
        if answer in (None, [], ""):
            raise RequestFailed(
                "It ended with no answer: the handler yielded nothing, or the image is not Stoker's."
            )
        if errors.is_error(answer):
            raise errors.from_server(answer)

    async def _submit(self, transport: PlainTransport, request: Json) -> str:
        async def post() -> Json:
            while True:
                try:
                    return await transport.json("/run", request)
                except asyncio.CancelledError:
                    self._may_have_duplicates = True
                    raise
                except RequestFailed as failure:
                    self._may_have_duplicates |= not was_refused(failure)
                    if failure.status != _PAUSED:
                        raise
                await asyncio.sleep(watching.POLL_S)

        try:
            queued = await with_retries(post, RETRIES)
        except RequestFailed as failure:
            cause = failure.status or failure.type
            raise ClientError(f"The queue did not take the test job ({cause}): {failure}") from None
        if not isinstance(queued.get("id"), str):
            raise ClientError(f"The queue did not take the test job: {errors.from_server(queued)}")
        return str(queued["id"])

    async def has_users(self) -> bool:
        with contextlib.suppress(ClientError, KeyError, TypeError):
            jobs = (await self._call("/health"))["jobs"]
            return any(jobs[count] for count in ("completed", "inProgress", "inQueue"))
        return True

    async def withdraw(self, *, is_new: bool) -> str:
        if self._job:
            await self._call(self._about_the_job("cancel"), {})
        if self._may_have_duplicates and not is_new:  # only a new queue is sure to hold nobody else's jobs
            return "A reply was lost, so another test job may wait in the queue until it expires."
        if self._may_have_duplicates:
            await self._call("/purge-queue", {})
        return ""

    def _about_the_job(self, action: str) -> str:
        return f"/{action}/{quote(str(self._job), safe='')}"

    async def _call(self, route: str, body: Json | None = None) -> Json:
        async with self._connected() as transport:
            return await with_retries(lambda: transport.json(route, body), RETRIES)


class HttpCaller(Caller):
    @property
    def base_url(self) -> str:
        return f"{self.target.base}/v1"

    def snippet(self, job_input: Any) -> str:
        route, body = as_request(job_input)
        url = shlex.quote(self.target.base + route)
        return (
            f"{_CURL} --fail --retry 30 --retry-delay 10 --retry-all-errors {url} {_as_data(body)}".rstrip()
        )

    async def ask(self, job_input: Any, timeout_s: float) -> None:
        self.worker = None
        route, body = as_request(job_input)
        async with self._connected(timeout_s + _TTL_MARGIN_S) as transport:
            while True:
                try:
                    headers = await transport.request(route, body, lambda chunk: None)
                    break
                except RequestFailed as failure:
                    if (
                        failure.status not in (None, *_NOT_YET)
                        and "no workers" not in failure.message.lower()
                    ):
                        raise
                await asyncio.sleep(watching.POLL_S)
        self.worker = headers.get("X-Runpod-Worker-Id")


def as_request(job_input: Any) -> tuple[str, Json | None]:
    """The route and body by which an HTTP caller sends this job. It is not streamed, so its status tells."""
    with contextlib.suppress(InvalidRequest, ValueError):
        job = JobInput(job_input)
        if job.openai_route:
            body = {name: value for name, value in (job.openai_input or {}).items() if name != "stream"}
            return job.openai_route, body or None
        if job.llm_input is not None:
            route, key = (CHAT, "messages") if job.messages else (COMPLETIONS, "prompt")
            return route, {**job.params, key: job.llm_input}
    raise ConfigError(
        f"A load balancer takes only HTTP requests, so {local.DEFAULT_JOB} must have `messages`, `prompt`, "
        "or `route` with `body`."
    )


def _as_data(body: Json | None) -> str:
    return "" if body is None else f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"

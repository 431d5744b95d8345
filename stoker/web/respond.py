"""A route and a body, through the handler, as an HTTP response."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator
from typing import Any

from aiohttp import web

from engine.engines import Engines
from stoker.dialects import errors
from stoker.jobs import Handler, Job, encoded
from stoker.web.bodies import json_reply
from stoker.web.keep_alive import Filler, KeepAlive, filler_for
from utils import sse
from utils.errors import EngineUnavailable, Overloaded, StokerError
from utils.routes import Dialect
from utils.scope import HUNG_UP, Scope

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_LOOK_EVERY_S = 0.25


class _Stream(web.StreamResponse):
    _send_headers_immediately = False  # aiohttp then sends them in one packet with the first token


def job_for(route: str, body: dict[str, Any] | None, engines: Engines, scope: Scope | None = None) -> Job:
    """A `body` of None makes it a GET."""
    fields: dict[str, Any] = {"openai_route": route, "openai_input": body}
    if body == {}:  # a job with an empty body would otherwise be a GET too
        fields["method"] = "POST"
    return Job({"id": f"http-{secrets.token_hex(8)}", "input": fields}, engines, scope)


async def respond(
    request: web.BaseRequest,
    handler: Handler,
    job: Job,
    wait_timeout_s: float | None = None,
    keep_alive_s: float = 0,
) -> web.StreamResponse:
    """Run one job. It raises no StokerError: the job's scope holds the outcome.

    Nothing is sent before the first output or `keep_alive_s`, so an early failure has its true status. A
    later one ends the stream with an error event. The job stops when the caller hangs up, whether or not the
    server cancels its handlers, and is refused if it has no slot after `wait_timeout_s`.
    """
    stream = _Stream(headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
    stream.content_type = "text/plain" if job.shape.dialect is Dialect.VLLM else "text/event-stream"
    stream.charset = "utf-8"
    filler = filler_for(job.shape)
    keep_alive = KeepAlive(request, stream, filler, keep_alive_s if job.shape.stream else 0)
    watch = _Watch(request, job, wait_timeout_s)
    with contextlib.closing(watch), contextlib.closing(keep_alive), contextlib.suppress(ConnectionError):
        try:
            with job:
                async with contextlib.aclosing(job.outputs(handler)) as outputs:
                    with job.scope.tripwire:
                        return await _send(request, job, outputs, stream, filler)
        except StokerError as error:
            if not stream.prepared:
                return refusal(job.shape.dialect, error)
            await stream.write(_wire(filler.fitted(job.error_event(error))))
    return stream if stream.prepared else web.Response(status=HUNG_UP)


def refusal(dialect: Dialect, error: StokerError) -> web.Response:
    """The error as the clients of this dialect expect it."""
    status, body = errors.reply(dialect, error)
    return json_reply(body, status, _HEADERS.get(status))


async def _send(
    request: web.BaseRequest,
    job: Job,
    outputs: AsyncGenerator[Any, None],
    stream: web.StreamResponse,
    filler: Filler,
) -> web.StreamResponse:
    """As a stream if the job asks for one, or if the handler's first output is an event; else as JSON."""
    held: list[Any] = []
    async for output in outputs:
        begins_stream = job.shape.stream or (not held and sse.is_framed(output))
        if not begins_stream:
            held.append(output)
            continue
        first = _wire(filler.fitted(output))
        await stream.prepare(request)
        await stream.write(first)
        async for later in outputs:
            await stream.write(_wire(filler.fitted(later)))
        return stream
    if stream.prepared:
        return stream
    body = encoded(held[0] if len(held) == 1 else held)
    response = web.Response(body=body, content_type="application/json")
    if job.shape.dialect is Dialect.TGI and job.scope.prompt_tokens:
        response.headers["x-prompt-tokens"] = str(job.scope.prompt_tokens)
        response.headers["x-generated-tokens"] = str(job.scope.completion_tokens)
    return response


def _wire(output: Any) -> bytes:
    """Text goes out as it is. Any other value that a handler yields into a stream becomes an event."""
    if isinstance(output, str):
        return output.encode(errors="replace")
    return b"data: %b\n\n" % encoded(output)


class _Watch:
    """Stops the job when its caller has left, has stopped reading, or has waited too long for a slot."""

    def __init__(self, request: web.BaseRequest, job: Job, wait_timeout_s: float | None) -> None:
        self._request = request
        self._scope = job.scope
        self._wait_timeout_s = wait_timeout_s
        self._engines = job.engines
        self._link = job.engines.link(job.shape.route, job.shape.model)
        self._waited_s = 0.0
        self._stuck_s = 0.0
        self._unsent_bytes = 0
        self._timer = asyncio.get_running_loop().call_later(_LOOK_EVERY_S, self._look)

    def close(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LOOK_EVERY_S, self._look)
        transport = self._request.transport
        if transport is None or transport.is_closing():
            self._scope.tripwire.trip(ConnectionResetError())
            return
        self._check_reader(transport)
        if self._wait_timeout_s and self._scope.sent is None:
            self._check_wait(self._wait_timeout_s)

    def _check_reader(self, transport: asyncio.Transport) -> None:
        """Cut the connection once the unsent bytes have not become fewer for STALL_TIMEOUT."""
        unsent_bytes = transport.get_write_buffer_size()
        is_stuck = 0 < self._unsent_bytes <= unsent_bytes
        self._unsent_bytes = unsent_bytes
        self._stuck_s = self._stuck_s + _LOOK_EVERY_S if is_stuck else 0
        if self._stuck_s >= self._link.settings.stall_timeout:
            transport.abort()

    def _check_wait(self, timeout_s: float) -> None:
        """Only time in which the engine is full or not ready counts, and not the handler's own."""
        is_loading = self._engines.loader is not None and self._engines.loader.is_awaited
        is_ready = self._link.scheduler.is_open and self._engines.is_prepared and not is_loading
        if is_ready and not self._link.scheduler.waiting:
            return
        self._waited_s += _LOOK_EVERY_S
        if self._waited_s < timeout_s:
            return
        limit = f"{timeout_s:g} s (WAIT_TIMEOUT). Try again."
        if is_ready:
            self._scope.tripwire.trip(Overloaded(f"No slot came free in {limit}"))
        else:
            self._scope.tripwire.trip(EngineUnavailable(f"The engine was not ready in {limit}"))

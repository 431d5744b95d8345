"""A route and a body, through the handler, as an HTTP response."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator
from typing import Any

from aiohttp import web

from engine.calls import link
from engine.calls.request import COUNT_TOKENS, EMBEDDINGS, MODELS, RERANK, TOKENIZE
from stoker import jobs as edge
from stoker.dialects import errors, spoken
from stoker.dialects.spoken import Dialect
from stoker.jobs import Handler, Job
from utils import aio, jsonio, sse
from utils.errors import EngineUnavailable, Overloaded, StokerError
from utils.scope import Trace

HUNG_UP = 499  # never sent: it stands for a caller who left, in metrics
RETRY_AFTER_S = 1
_LOOK_EVERY_S = 0.25
_NEVER_STREAMED = (MODELS, EMBEDDINGS, COUNT_TOKENS, *RERANK, TOKENIZE)
_LIVE_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Live(web.StreamResponse):
    """A stream. Its status is 200 however it ends, so `outcome` holds the one that it would have had."""

    outcome = 200
    _send_headers_immediately = False  # aiohttp then sends them in one packet with the first token


async def respond(
    request: web.BaseRequest,
    handler: Handler,
    route: str,
    body: dict[str, Any] | None,
    *,
    log_content: bool = False,
    job_trace: Trace | None = None,
    wait_timeout_s: float | None = None,
) -> web.StreamResponse:
    """Run one job; a `body` of None makes it a GET. It raises no StokerError.

    Nothing is sent before the first output, so an early failure has its true status. A later one ends
    the stream with an error event. The job stops when the caller hangs up, whether or not the server
    cancels its handlers, and is refused if it has no slot after `wait_timeout_s`.
    """
    fields = {"openai_route": route, "openai_input": body, **({"method": "POST"} if body == {} else {})}
    job, job_trace = {"id": f"http-{secrets.token_hex(8)}", "input": fields}, job_trace or Trace()
    live = Live(headers=_LIVE_HEADERS)
    outputs = edge.answer(handler, job, log_content=log_content, job_trace=job_trace)
    with contextlib.closing(_Watch(request, job_trace, wait_timeout_s)) as watch:
        try:
            try:
                async with contextlib.aclosing(outputs):
                    with watch.dog:
                        return await _send(request, job, job_trace, outputs, live)
            except StokerError as error:
                if not live.prepared:
                    return refusal(route, body, error)
                live.outcome = error.status
                await live.write(_wire(edge.error_event(job, error)))
        except ConnectionError:
            if not live.prepared:
                return web.Response(status=HUNG_UP)
            live.outcome = HUNG_UP
    return live


def refusal(route: str, body: dict[str, Any] | None, error: StokerError) -> web.Response:
    """The error as the clients of this route expect it."""
    status, said = errors.reply(spoken.dialect_of({"route": route, "body": body}), error)
    headers = {"Retry-After": str(RETRY_AFTER_S)} if status in (429, 503) else {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return web.Response(
        body=jsonio.dumps(said), status=status, headers=headers, content_type="application/json"
    )


async def _send(
    request: web.BaseRequest, job: Job, job_trace: Trace, outputs: AsyncGenerator[Any, None], live: Live
) -> web.StreamResponse:
    streamed = edge.asks_for_stream(job) and edge.route_of(job) not in _NEVER_STREAMED
    dialect = spoken.dialect_of(job["input"])
    held: list[Any] = []
    async for output in outputs:
        if not (streamed or (not held and edge.is_sse(output))):
            held.append(output)
            continue
        live.content_type = "text/plain" if dialect is Dialect.VLLM else "text/event-stream"
        live.charset = "utf-8"
        first = _wire(output)
        await live.prepare(request)
        await live.write(first)
        async for later in outputs:
            await live.write(_wire(later))
        return live
    whole = held[0] if len(held) == 1 else held
    response = web.Response(body=edge.encoded(whole), content_type="application/json")
    if dialect is Dialect.TGI and job_trace.prompt_tokens:
        response.headers["x-prompt-tokens"] = str(job_trace.prompt_tokens)
        response.headers["x-generated-tokens"] = str(job_trace.completion_tokens)
    return response


def _wire(output: Any) -> bytes:
    """Text goes out as it is. Any other value that a handler yields into a stream becomes an event."""
    if isinstance(output, str):
        return output.encode(errors="replace")
    edge.encoded(output)
    return sse.frame(output).encode()


class _Watch:
    """Trips `dog` when the caller has left, has stopped reading, or has waited too long for a slot."""

    def __init__(self, request: web.BaseRequest, job_trace: Trace, wait_timeout_s: float | None) -> None:
        self.dog = aio.Watchdog(10**9, ConnectionResetError)
        self._request, self._trace, self._wait_timeout_s = request, job_trace, wait_timeout_s
        self._engine = link.started()
        self._waited_s = self._stuck_s = 0.0
        self._unsent = 0
        self._timer = asyncio.get_running_loop().call_later(_LOOK_EVERY_S, self._look)

    def close(self) -> None:
        self._timer.cancel()
        self.dog.close()

    def _look(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LOOK_EVERY_S, self._look)
        transport, engine = self._request.transport, self._engine
        if transport is None or transport.is_closing():
            self.dog.trip(ConnectionResetError())
            return
        if engine is None:
            return
        before, self._unsent = self._unsent, transport.get_write_buffer_size()
        self._stuck_s = self._stuck_s + _LOOK_EVERY_S if 0 < before <= self._unsent else 0
        if self._stuck_s >= engine.settings.stall_timeout:
            transport.abort()
        if self._wait_timeout_s and self._trace.sent is None and (engine.waiting or not engine.is_open):
            self._waited_s += _LOOK_EVERY_S
            if self._waited_s >= self._wait_timeout_s:
                limit = f"{self._wait_timeout_s:g} s (WAIT_TIMEOUT). Try again."
                busy = Overloaded(f"No slot came free in {limit}")
                self.dog.trip(
                    busy if engine.is_open else EngineUnavailable(f"The engine was not ready in {limit}")
                )

"""The "model server" that the SDK forwards to: a private loopback server that calls the handler."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from stoker.jobs import Handler
from stoker.lifecycle import Lifecycle
from stoker.platforms.vast.failures import Failures
from stoker.web.access import check_key
from stoker.web.listening import LOOPBACK, listening
from stoker.web.respond import job_for, respond
from stoker.web.tracing import HEADER
from utils import jsonio
from utils.errors import Unauthorized
from utils.routes import GENERATE
from utils.settings import ServerSettings

# The gate sets it and the session sends it, since the SDK between them passes no header on.
forwarded_id: ContextVar[str | None] = ContextVar("forwarded_id", default=None)


@dataclass
class ModelServer:
    session: aiohttp.ClientSession  # the only client that holds the server's key
    last_refusal: str = ""  # the SDK's benchmark does not say why it failed
    answers: int = 0  # for which the engine wrote any tokens
    tokens_written: int = 0


@contextlib.asynccontextmanager
async def serving(handler: Handler, life: Lifecycle, keep_alive_s: float = 0) -> AsyncIterator[ModelServer]:
    key = secrets.token_urlsafe()
    failures = Failures()

    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            check_key(request, {key: None})
        except Unauthorized:
            raise web.HTTPUnauthorized() from None
        began = time.monotonic()
        body = await request.content.read()  # the gate has checked its size
        job = job_for(request.path, jsonio.loads(body), life.engines)
        job.scope.request_id = request.headers.get(HEADER)
        life.hold(job.scope, request.path)
        try:
            response = await respond(request, handler, job, None, keep_alive_s)
        finally:
            life.release(job.scope)
        tokens = job.scope.completion_tokens or _tokens_in_details(request.path, response)
        if tokens:
            server.answers += 1
            server.tokens_written += tokens
        error = job.scope.error
        if error and isinstance(response, web.Response):
            server.last_refusal = f"{response.status} {response.text}"
            sent = request.path.encode() + body
            shared = life.engines.link(request.path).backend.hits_every_request(error)
            response.set_status(failures.status(error, response.status, shared, sent, began))
        return response

    app = web.Application()
    app.router.add_post("/{route:.*}", answer)
    async with (
        listening(app, LOOPBACK, 0, ServerSettings()) as url,
        aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(limit=0),  # the SDK's own 100 would starve a large GPU
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {key}"},
            middlewares=(_with_request_id,),
            json_serialize=lambda value: jsonio.dumps(value).decode(),
        ) as session,
    ):
        server = ModelServer(session)
        yield server


async def _with_request_id(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    request_id = forwarded_id.get()
    if request_id:  # the start-up benchmark has none
        request.headers[HEADER] = request_id
    return await send(request)


def _tokens_in_details(route: str, response: web.StreamResponse) -> int:
    """The count in a reply of TGI's own, which has no `usage`."""
    if route != GENERATE or not isinstance(response, web.Response):
        return 0
    match jsonio.loads(response.text or "null"):
        case {"details": {"generated_tokens": int(count)}}:
            return count
    return 0

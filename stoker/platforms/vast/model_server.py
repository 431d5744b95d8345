"""The "model server" that the SDK forwards to: a private loopback server that calls the handler."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from stoker.jobs import Handler
from stoker.lifecycle import Lifecycle
from stoker.platforms.vast.failures import Failures
from stoker.web.access import check_key
from stoker.web.listening import LOOPBACK, listening
from stoker.web.respond import job_for, respond
from utils import jsonio
from utils.errors import Unauthorized
from utils.settings import ServerSettings


@dataclass
class ModelServer:
    session: aiohttp.ClientSession  # the only client that holds the server's key
    last_refusal: str = ""  # the SDK's benchmark does not say why it failed


@contextlib.asynccontextmanager
async def serving(handler: Handler, life: Lifecycle, keep_alive_s: float = 0) -> AsyncIterator[ModelServer]:
    key, failures = secrets.token_urlsafe(), Failures()

    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            check_key(request, key)
        except Unauthorized:
            raise web.HTTPUnauthorized() from None
        began, body = time.monotonic(), await request.content.read()  # the gate has bounded it
        job = job_for(request.path, jsonio.loads(body), life.pool)
        life.hold(job.scope, request.path)
        try:
            response = await respond(request, handler, job, None, keep_alive_s)
        finally:
            life.release(job.scope)
        if (error := job.scope.error) and isinstance(response, web.Response):
            server.last_refusal = f"{response.status} {response.text}"
            sent = request.path.encode() + body
            shared = life.pool.link(request.path).backend.hits_every_request(error)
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
            json_serialize=lambda value: jsonio.dumps(value).decode(),
        ) as session,
    ):
        yield (server := ModelServer(session))

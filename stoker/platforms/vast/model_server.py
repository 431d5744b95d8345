"""The "model server" that the SDK forwards to: a private loopback server that calls the handler."""

import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from stoker.jobs import Handler
from stoker.web.access import check_key
from stoker.web.listening import LOOPBACK, listening
from stoker.web.respond import respond
from utils import jsonio
from utils.errors import Unauthorized
from utils.settings import ServerSettings, Settings


@dataclass
class Bridge:
    session: aiohttp.ClientSession  # the only client that holds the server's key
    last_refusal: str = ""  # the SDK's benchmark does not say why it failed


@contextlib.asynccontextmanager
async def serving(handler: Handler, settings: Settings) -> AsyncIterator[Bridge]:
    key = secrets.token_urlsafe()

    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            check_key(request, key)
        except Unauthorized:
            raise web.HTTPUnauthorized() from None
        body = jsonio.loads(await request.content.read())  # the gate has bounded it
        response = await respond(request, handler, request.path, body, log_content=settings.log_content)
        if isinstance(response, web.Response) and response.status >= 400:
            bridge.last_refusal = f"{response.status} {response.text}"
        return response

    app = web.Application()
    app.router.add_post("/{route:.*}", answer)
    async with (
        listening(app, LOOPBACK, 0, ServerSettings()) as url,
        aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(
                limit=0
            ),  # the SDK's own stops at 100, and would starve a large GPU
            timeout=aiohttp.ClientTimeout(),
            headers={"Authorization": f"Bearer {key}"},
            json_serialize=lambda value: jsonio.dumps(value).decode(),
        ) as session,
    ):
        bridge = Bridge(session)
        yield bridge

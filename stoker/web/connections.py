"""Keeps idle, slow and malformed connections from costing a server its descriptors, or filling its log."""

import asyncio
import contextlib
import logging
import resource
import traceback
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

HEADERS_TIMEOUT_S = 20
IDLE_TIMEOUT_S = 620  # between requests: longer than load balancers keep a connection, or they would race it
MOST_CONNECTIONS = 4096

_SHARE_OF_DESCRIPTORS = 4  # the rest are for the engines, the queue and other ports


class Runner(web.AppRunner):
    """At the cap, a new connection replaces the one that has waited longest for a whole request."""

    def __init__(self, app: web.Application, **options: Any) -> None:
        super().__init__(app, **{"keepalive_timeout": IDLE_TIMEOUT_S, **options})
        self._most = min(MOST_CONNECTIONS, _descriptors() // _SHARE_OF_DESCRIPTORS)
        self._new: dict[Any, asyncio.TimerHandle] = {}  # no request has come on them yet
        self._awaited: dict[Any, web.BaseRequest | None] = {}  # oldest first, with the request that has begun
        self._open: dict[Any, asyncio.Transport] = {}
        logging.getLogger("aiohttp.server").addFilter(_without_the_request)

    async def setup(self) -> None:
        await super().setup()
        server: Any = self.server
        made, lost, handle = server.connection_made, server.connection_lost, server.request_handler

        def connection_made(connection: Any, transport: asyncio.Transport) -> None:
            made(connection, transport)
            self._admit(connection, transport)

        def connection_lost(connection: Any, error: BaseException | None = None) -> None:
            self._forget(connection)
            lost(connection, error)

        async def request_handler(request: web.BaseRequest) -> Any:
            self._stop_timer(connection := request.protocol)
            self._await(connection, request)
            try:
                return await handle(request)
            finally:
                self._await(connection, None)

        server.connection_made, server.connection_lost = connection_made, connection_lost
        server.request_handler = request_handler

    def _admit(self, connection: Any, transport: asyncio.Transport) -> None:
        while len(self._open) >= self._most and self._awaited:
            oldest = next(iter(self._awaited))
            request = self._awaited.pop(oldest)
            if request is None or not request.content.is_eof():
                self._drop(oldest)
        self._open[connection] = transport
        self._await(connection, None)
        wait_s = HEADERS_TIMEOUT_S if len(self._open) <= self._most else 0
        self._new[connection] = asyncio.get_running_loop().call_later(wait_s, self._drop, connection)

    def _await(self, connection: Any, request: web.BaseRequest | None) -> None:
        self._awaited.pop(connection, None)
        if connection in self._open:
            self._awaited[connection] = request

    def _stop_timer(self, connection: Any) -> None:
        if timer := self._new.pop(connection, None):
            timer.cancel()

    def _forget(self, connection: Any) -> None:
        self._stop_timer(connection)
        self._awaited.pop(connection, None)
        self._open.pop(connection, None)

    def _drop(self, connection: Any) -> None:
        self._open[connection].abort()
        self._forget(connection)


def _descriptors() -> int:
    """The process's limit, raised as far as the cap needs and the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_CONNECTIONS * _SHARE_OF_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _without_the_request(record: logging.LogRecord) -> bool:
    """aiohttp's errors quote the line that it could not parse, which may hold a prompt or a key."""
    if record.exc_info and (error := record.exc_info[1]):
        kind, record.exc_info = type(error).__name__, None
        if isinstance(error, HttpProcessingError | web.RequestPayloadError):
            record.msg, record.args = "Refused a malformed HTTP request (%s).", (kind,)
        else:
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            record.msg, record.args = "An HTTP request raised %s at\n%s", (kind, frames)
    return True

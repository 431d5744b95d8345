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
# Between requests. It is longer than a load balancer's, which could otherwise reuse a closing connection.
IDLE_TIMEOUT_S = 620
MOST_CONNECTIONS = 4096

_SHARE_OF_DESCRIPTORS = 4  # a port takes a quarter. The rest are for the engines, the queue and other ports


class Runner(web.AppRunner):
    """At the cap, a new connection replaces the one that has waited longest for a whole request."""

    def __init__(self, app: web.Application, **options: Any) -> None:
        super().__init__(app, **{"keepalive_timeout": IDLE_TIMEOUT_S, **options})
        self._most = min(MOST_CONNECTIONS, _descriptors() // _SHARE_OF_DESCRIPTORS)
        # These are by connection.
        self._open: dict[Any, asyncio.Transport] = {}
        self._header_timers: dict[Any, asyncio.TimerHandle] = {}  # until its first request
        self._awaited: dict[Any, web.BaseRequest | None] = {}  # oldest first, with the request that has begun
        logging.getLogger("aiohttp.server").addFilter(_without_the_request)

    async def setup(self) -> None:
        await super().setup()
        server: Any = self.server
        made = server.connection_made
        lost = server.connection_lost
        handle = server.request_handler

        def connection_made(connection: Any, transport: asyncio.Transport) -> None:
            made(connection, transport)
            self._admit(connection, transport)

        def connection_lost(connection: Any, error: BaseException | None = None) -> None:
            self._forget(connection)
            lost(connection, error)

        async def request_handler(request: web.BaseRequest) -> Any:
            connection = request.protocol
            self._stop_timer(connection)
            self._await(connection, request)
            try:
                return await handle(request)
            finally:
                self._await(connection, None)

        server.connection_made = connection_made
        server.connection_lost = connection_lost
        server.request_handler = request_handler

    def _admit(self, connection: Any, transport: asyncio.Transport) -> None:
        while len(self._open) >= self._most and self._awaited:
            oldest = next(iter(self._awaited))
            request = self._awaited.pop(oldest)
            if request is None or not request.content.is_eof():
                self._drop(oldest)
        self._open[connection] = transport
        self._await(connection, None)
        has_room = len(self._open) <= self._most
        wait_s = HEADERS_TIMEOUT_S if has_room else 0
        loop = asyncio.get_running_loop()
        self._header_timers[connection] = loop.call_later(wait_s, self._drop, connection)

    def _await(self, connection: Any, request: web.BaseRequest | None) -> None:
        """Move the connection to the end of the order in which connections are dropped."""
        self._awaited.pop(connection, None)
        if connection in self._open:
            self._awaited[connection] = request

    def _stop_timer(self, connection: Any) -> None:
        timer = self._header_timers.pop(connection, None)
        if timer:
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
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _without_the_request(record: logging.LogRecord) -> bool:
    """aiohttp's errors quote the line that it could not parse, which may hold a prompt or a key."""
    error = record.exc_info[1] if record.exc_info else None
    if error:
        kind = type(error).__name__
        record.exc_info = None
        if isinstance(error, HttpProcessingError | web.RequestPayloadError):
            record.msg = "Refused a malformed HTTP request (%s)."
            record.args = (kind,)
        else:
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            record.msg = "An HTTP request raised %s at\n%s"
            record.args = (kind, frames)
    return True

"""A POST on a session's own connections, for less CPU than `session.post` takes.

Under hundreds of streams, posts are most of the worker's work. Here aiohttp still connects, keeps the pool
and parses the reply; only the request is written directly.
"""

import asyncio
import contextlib
import select
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from utils.aio import Watchdog

# JSON under a form's content type, as the SDK sends it.
_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}
_REDIRECTS = (307, 308)  # the others would turn the post into a GET
_PEER_CLOSED = getattr(select, "POLLRDHUP", 0)  # only Linux has it


class NotSent(Exception):
    """No byte of the post has left, so it is safe to send again."""


class Unanswered(Exception):
    """The post has left, and the queue may or may not have taken it."""


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]


class Poster:
    """Posts to one address, in which `$ID` stands for a job's id."""

    def __init__(self, session: aiohttp.ClientSession, address: str) -> None:
        self._session = session
        self._address = address
        url = URL(address)
        headers = {**session.headers, **_HEADERS}
        self._origin = aiohttp.ClientRequest("POST", url, headers=headers, loop=asyncio.get_running_loop())
        self._origin.headers.popall("Content-Length", None)
        self._path = url.raw_path_qs
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in self._origin.headers.items())

    async def post(self, job_id: str, body: bytes, timeout_s: float) -> Reply:
        """Raises NotSent or Unanswered. Their text is the reason, without the URL."""
        with contextlib.closing(Watchdog(timeout_s, TimeoutError)) as deadline:
            failure: type[Exception] = NotSent
            try:
                with deadline:
                    connection = await self._connect()
                    failure = Unanswered
                    return await self._send(connection, quote(job_id, safe=":@"), body)
            except aiohttp.ClientError as error:
                raise failure(type(error).__name__) from None
            except TimeoutError:
                raise failure(f"no answer within {timeout_s:.0f} s, see POST_TIMEOUT") from None

    async def _connect(self) -> Any:
        assert self._session.connector
        connection = await self._session.connector.connect(self._origin, [], self._session.timeout)
        if _is_closed(connection.transport):
            connection.close()
            raise aiohttp.ServerDisconnectedError
        return connection

    async def _send(self, connection: Any, job_id: str, body: bytes) -> Reply:
        head = f"POST {self._path.replace('$ID', job_id)} HTTP/1.1\r\n{self._headers}"
        head += f"X-Request-ID: {job_id}\r\nContent-Length: {len(body)}\r\n\r\n"
        try:
            reply = await _exchange(connection, head.encode() + body)
        finally:
            connection.close()  # unless it has gone back to the pool
        if reply.status not in _REDIRECTS:
            return reply
        address = self._address.replace("$ID", job_id)
        headers = {**_HEADERS, "X-Request-ID": job_id}
        # The session knows how to follow a redirect, and keeps the key from other hosts.
        async with self._session.post(address, data=aiohttp.BytesPayload(body), headers=headers) as response:
            return Reply(response.status, response.headers)


def _is_closed(transport: Any) -> bool:
    """Asks the kernel too: the queue may have closed an idle connection since the event loop last looked."""
    if transport is None or transport.is_closing():
        return True
    watch = select.poll()
    watch.register(transport.get_extra_info("socket").fileno(), _PEER_CLOSED)
    return bool(watch.poll(0))


async def _exchange(connection: Any, request: bytes) -> Reply:
    protocol = connection.protocol
    transport = connection.transport
    protocol.set_response_params(read_until_eof=True)
    transport.write(request)
    try:
        message, payload = await protocol.read()
        while message.code < 200:
            message, payload = await protocol.read()
    except HttpProcessingError as error:
        raise aiohttp.ClientConnectionError from error
    # Reading keeps the connection. The status has already settled the post's fate.
    with contextlib.suppress(aiohttp.ClientError, HttpProcessingError):
        await payload.read()
        if not transport.get_write_buffer_size():  # a refusal may come before all of a large body has left
            connection.release()
    return Reply(message.code, message.headers)

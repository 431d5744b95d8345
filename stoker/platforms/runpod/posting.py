"""A POST on a session's own connections, for less CPU than `session.post` takes.

Under hundreds of streams, posts are most of the worker's work. Here aiohttp still connects, keeps the pool
and parses the reply; only the request is written directly.
"""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

# JSON under a form's content type, as the SDK sends it.
_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]


class Poster:
    """Posts to one address, in which `$ID` stands for a job's id."""

    def __init__(self, session: aiohttp.ClientSession, address: str) -> None:
        self._session, self._address = session, address
        url, headers = URL(address), {**session.headers, **_HEADERS}
        self._origin = aiohttp.ClientRequest("POST", url, headers=headers, loop=asyncio.get_running_loop())
        self._origin.headers.popall("Content-Length", None)
        self._path = url.raw_path_qs
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in self._origin.headers.items())

    async def post(self, job_id: str, body: bytes) -> Reply:
        """Raises aiohttp.ClientError."""
        job_id = quote(job_id, safe=":@")
        head = f"POST {self._path.replace('$ID', job_id)} HTTP/1.1\r\n{self._headers}"
        head += f"X-Request-ID: {job_id}\r\nContent-Length: {len(body)}\r\n\r\n"
        assert self._session.connector
        connection = await self._session.connector.connect(self._origin, [], self._session.timeout)
        try:
            reply = await _exchange(connection, head.encode() + body)
        finally:
            connection.close()  # unless it has gone back to the pool
        if 300 <= reply.status < 400:  # the session knows how to follow a redirect
            address, headers = self._address.replace("$ID", job_id), {**_HEADERS, "X-Request-ID": job_id}
            async with self._session.post(
                address, data=aiohttp.BytesPayload(body), headers=headers
            ) as response:
                return Reply(response.status, response.headers)
        return reply


async def _exchange(connection: Any, request: bytes) -> Reply:
    protocol, transport = connection.protocol, connection.transport
    if transport is None or transport.is_closing():
        raise aiohttp.ServerDisconnectedError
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

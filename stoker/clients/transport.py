"""One HTTP exchange, with every way it can fail turned into RequestFailed."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp

from stoker.clients import codec, errors
from stoker.clients.errors import RequestFailed
from stoker.clients.target import Target

Body = dict[str, Any]
Sink = Callable[[bytes], None]

CONNECT_TIMEOUT_S = 15
# Engines close a connection that has idled for 5 s; a request sent at that moment would be lost.
KEEP_ALIVE_S = 3

built_at: ContextVar[float] = ContextVar("built_at", default=0.0)
"""When the `openai` package finished building this task's latest request, which takes it milliseconds."""


class Transport(ABC):
    def __init__(self, target: Target, key: str | None, timeout_s: float) -> None:
        self.target = target
        self.timeout_s = timeout_s
        self.reached = False
        self.key_advice = ""  # added to the message of a 401 or 403
        self._key = key

    @abstractmethod
    async def request(self, route: str, body: Body | None, sink: Sink) -> Mapping[str, str]:
        """POST `body`, or GET without one. Hands the reply's bytes to `sink` and returns its headers."""

    @abstractmethod
    async def close(self) -> None: ...

    async def json(self, route: str, body: Body | None = None) -> Body:
        raw = bytearray()
        await self.request(route, body, raw.extend)
        with contextlib.suppress(ValueError):
            value = codec.loads(bytes(raw))
            if isinstance(value, dict):
                return value
        raise RequestFailed(f"{self.target.base}{route} did not answer with JSON.", errors.INVALID_RESPONSE)

    def _refused(self, route: str, status: int, headers: Mapping[str, str], text: str) -> RequestFailed:
        self.reached = True
        if self._key and len(self._key) >= 8:
            text = text.replace(self._key, "***")
        failure = errors.from_server(text, status)
        hint = ""
        if status < 400:
            hint = f"It redirects to {headers.get('location')}: use that URL."
        elif status in (401, 403):
            hint = self.key_advice if self._key else f"No key was sent. {self.key_advice}"
        if status < 400 or status in (401, 403, 404, 405):
            said = f"{self.target.base}{route} answered {status} ({failure.message}). {hint}"
            failure = RequestFailed(said, failure.type, status)
        failure.retry_after_s = _seconds(headers.get("retry-after", ""))
        return failure

    def _broken(self, error: BaseException) -> RequestFailed:
        # The `openai` package wraps aiohttp's error in others that say less.
        while error.__cause__ and not isinstance(error, aiohttp.ClientError):
            error = error.__cause__
        base = self.target.base
        reason = str(error) or type(error).__name__
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            if isinstance(error, asyncio.TimeoutError):
                reason = "the connection timed out"
            return RequestFailed(f"Cannot reach {base}: {reason}.", errors.UNREACHABLE)
        if isinstance(error, asyncio.TimeoutError):
            return RequestFailed(f"{base} was silent for {self.timeout_s:g} s (--timeout).", errors.TIMEOUT)
        if isinstance(error, aiohttp.ClientResponseError):  # this error's text holds the URL's query
            reason = error.message
        return RequestFailed(f"The connection to {base} was lost: {reason}.", errors.CONNECTION_LOST)


class PlainTransport(Transport):
    def __init__(self, target: Target, key: str | None, timeout_s: float) -> None:
        super().__init__(target, key, timeout_s)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=timeout_s),
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )
        self._proxy = target.proxy()

    async def request(self, route: str, body: Body | None, sink: Sink) -> Mapping[str, str]:
        url = self.target.base + route
        if self.target.query:
            url += f"?{self.target.query}"
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, url, json=body, allow_redirects=False, proxy=self._proxy
            ) as response:
                if response.status >= 300:
                    text = await response.text(errors="replace")
                    raise self._refused(route, response.status, response.headers, text)
                self.reached = True
                async for chunk in response.content.iter_any():
                    sink(chunk)
                return response.headers
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
            raise self._broken(error) from error

    async def close(self) -> None:
        await self._session.close()


def _seconds(retry_after: str) -> float | None:
    """The header holds a number of seconds, or a date."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None

"""HTTP through the `openai` package. Slow to import, so only OpenAI-style targets load this module."""

import contextlib
import importlib
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

import openai

from stoker.clients.errors import RequestFailed
from stoker.clients.target import Target
from stoker.clients.transport import CONNECT_TIMEOUT_S, KEEP_ALIVE_S, Body, Sink, Transport, built_at

# httpx or httpx2, whichever this release of the package is built on.
_HTTP_CLIENT_CLASS = openai.DefaultAsyncHttpxClient.__bases__[0]
_httpx = importlib.import_module(_HTTP_CLIENT_CLASS.__module__.partition(".")[0])


def _plain_headers(request: Any) -> Any:
    """The package takes headers of any name from OPENAI_* variables, so none of its headers is kept."""
    headers = {"Host": request.url.netloc.decode(), "Accept": "application/json", "User-Agent": "stoker"}
    if request.content:
        headers["Content-Type"] = "application/json"
        headers["Content-Length"] = str(len(request.content))
    return _httpx.Headers(headers)


class OpenAITransport(Transport):
    def __init__(self, target: Target, key: str | None, timeout_s: float) -> None:
        super().__init__(target, key, timeout_s)
        # llama.cpp offers keep-alive, then drops the connection after a stream. So a connection is reused
        # only once a reply has shown that the server is not llama.cpp.
        self._reuse = False
        self._client = openai.AsyncOpenAI(
            api_key=key or "none",
            base_url=target.base,
            default_query=dict(parse_qsl(target.query)),
            max_retries=0,
            timeout=openai.Timeout(timeout_s, connect=CONNECT_TIMEOUT_S),
            http_client=openai.DefaultAioHttpClient(
                limits=_httpx.Limits(max_connections=0, keepalive_expiry=KEEP_ALIVE_S),  # 0 is no limit
                follow_redirects=False,
                # The certificates still come from the environment, but Target chooses the proxy.
                trust_env=False,
                verify=_httpx.create_ssl_context(),
                proxy=target.proxy(),
                event_hooks={"request": [self._before_sending]},
            ),
        )

    async def _before_sending(self, request: Any) -> None:
        if not self.target.gets_openai_variables:
            request.headers = _plain_headers(request)
        request.headers.pop("Authorization", None)
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        if not self._reuse:
            request.headers["Connection"] = "close"
        built_at.set(time.perf_counter())

    def _call(self, route: str, body: Body | None) -> Any:
        """The package's untyped calls send a body as written, and give the reply's bytes as they come."""
        raw: dict[str, Any] = {"cast_to": _httpx.Response, "stream": True}
        return self._client.get(route, **raw) if body is None else self._client.post(route, body=body, **raw)

    async def request(self, route: str, body: Body | None, sink: Sink) -> Mapping[str, str]:
        try:
            async with contextlib.aclosing(await self._call(route, body)) as response:
                headers: Mapping[str, str] = response.headers
                self.reached = True
                self._reuse = headers.get("server") != "llama.cpp"
                async for chunk in response.aiter_bytes():
                    sink(chunk)
                return headers
        except RequestFailed:
            raise
        except openai.APIStatusError as error:
            raise self._refused(
                route, error.status_code, error.response.headers, error.response.text
            ) from None
        except Exception as error:  # a broken stream raises httpx's errors, aiohttp's or the package's
            raise self._broken(error) from error

    async def close(self) -> None:
        await self._client.close()

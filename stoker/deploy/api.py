"""RunPod's REST API, version 2. Every call blocks, and raises ClientError."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import quote

import aiohttp

from stoker.clients import errors, retries
from stoker.clients.errors import ClientError, RequestFailed
from stoker.clients.framing import Decoder
from stoker.clients.running import block_on
from stoker.clients.target import Target
from stoker.clients.transport import PlainTransport

Json = dict[str, Any]

ENDPOINTS = "/v2/serverless"
RETRIES = 6
TIMEOUT_S = 60
_PUBLIC_QUEUE = "https://api.runpod.ai"
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_LOG_LINES = 60
_LOG_WAIT_S = 10
_LOG_QUIET_S = 1


class Unsettled(ClientError):
    """A request that must not be repeated may have taken effect."""


class _Transport(PlainTransport):
    @contextlib.asynccontextmanager
    async def open(
        self, method: str, path: str, body: Json | None, masked: Callable[[str], str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One exchange, after which the transport is closed. A redirect would carry the key elsewhere."""
        url = self.target.base + path
        try:
            async with self._session.request(
                method, url, json=body, allow_redirects=False, proxy=self._proxy
            ) as response:
                if response.status >= 300:
                    # Masked before the message is cut to length, which could leave half of a secret.
                    said = masked(_problem(await response.text(errors="replace")))
                    raise self._refused(path, response.status, response.headers, said)
                yield response
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
            raise self._broken(error) from error
        finally:
            await self.close()


class Api:
    def __init__(self, url: str, key: str, masked: Callable[[str], str]) -> None:
        self.target = Target.parse(url.strip().rstrip("/").removesuffix("/v2"), "queue")
        self.key = self.target.key(key)
        self._masked = masked
        self._is_local = bool(_LOOPBACK.fullmatch(self.target.host))
        if not (self._is_local or self.target.base.startswith("https:")):
            raise ClientError("--api-url must start with https://, or the key would travel unencrypted.")

    def cards(self, count: int) -> list[Json]:
        return self._list(f"/v2/catalog/gpus?include=AVAILABILITY&product=SERVERLESS&count={count}", "gpus")

    def named(self, name: str) -> list[Json]:
        """Oldest first. RunPod lets endpoints share a name."""
        found = [endpoint for endpoint in self._list(ENDPOINTS, "endpoints") if endpoint["name"] == name]
        return sorted(found, key=lambda endpoint: (endpoint["createdAt"], endpoint["id"]))

    def create(self, body: Json) -> Json:
        """Sent again only after a failure that cannot have made an endpoint; else raises Unsettled."""
        return self._call("POST", ENDPOINTS, body)

    def update(self, endpoint: Json, changes: Json) -> Json:
        return self._call("PATCH", path_of(endpoint), changes)

    def delete(self, endpoint: Json) -> None:
        try:
            self._call("DELETE", path_of(endpoint))
        except RequestFailed as failure:
            if failure.status != 404:  # the answer to a repeat, when the first reply was lost
                raise

    def workers(self, endpoint: Json) -> list[Json]:
        return self._list(f"{path_of(endpoint)}/workers", "workers")

    def log(self, endpoint: Json, worker: str) -> list[str]:
        """A worker's last lines. The stream has no end, so it is left once it falls silent."""
        path = f"{path_of(endpoint)}/workers/{quote(worker, safe='')}/logs?tail={_LOG_LINES}"
        events: list[Any] = []

        async def read() -> None:
            decoder = Decoder()
            async with self._open("GET", path) as response:
                with contextlib.suppress(asyncio.TimeoutError):
                    while not response.content.at_eof():
                        quiet_s = _LOG_QUIET_S if events else None
                        chunk = await asyncio.wait_for(response.content.readany(), quiet_s)
                        events.extend(decoder.feed(chunk))

        with contextlib.suppress(asyncio.TimeoutError):
            block_on(asyncio.wait_for(read(), _LOG_WAIT_S))
        return [str(event.get("line", "")) for event in events[-_LOG_LINES:] if isinstance(event, dict)]

    def queue(self, endpoint: Json) -> Target:
        """Where the endpoint takes jobs. An API on loopback cannot send the key off this machine."""
        with contextlib.suppress(ClientError):
            reported = Target.parse((endpoint.get("requestUrls") or {}).get("run", ""), "queue")
            if self._is_local and _LOOPBACK.fullmatch(reported.host):
                return reported
            if not self._is_local and reported.base.startswith("https:"):
                return reported
        origin = _PUBLIC_QUEUE if self.target.at("runpod.io") else self.target.base
        return Target.parse(f"{origin}/v2/{quote(endpoint['id'], safe='')}/run", "queue")

    def _list(self, path: str, key: str) -> list[Json]:
        found = self._call("GET", path).get(key)
        if not isinstance(found, list):
            raise ClientError(f"{self.target.base}{path} lists no {key}: check --api-url.")
        return found

    def _call(self, method: str, path: str, body: Json | None = None) -> Json:
        async def attempt() -> Json:
            try:
                async with self._open(method, path, body) as response:
                    raw = b"{}" if method == "DELETE" else await response.read()
                with contextlib.suppress(ValueError):
                    reply = json.loads(raw)
                    if isinstance(reply, dict):
                        return reply
                raise RequestFailed(
                    f"{self.target.base}{path} did not answer with JSON.", errors.INVALID_RESPONSE
                )
            except RequestFailed as failure:
                raise _explained(failure, method) from None

        return block_on(retries.with_retries(attempt, RETRIES))

    def _open(
        self, method: str, path: str, body: Json | None = None
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return _Transport(self.target, self.key, TIMEOUT_S).open(method, path, body, self._masked)


def path_of(endpoint: Json) -> str:
    return f"{ENDPOINTS}/{quote(endpoint['id'], safe='')}"


def was_refused(failure: RequestFailed) -> bool:
    """Whether the request has certainly had no effect."""
    status = failure.status or 0
    return failure.type == errors.UNREACHABLE or (300 <= status < 500 and status != 408)


def _explained(failure: RequestFailed, method: str) -> ClientError:
    status = failure.status or 0
    if method == "POST" and not was_refused(failure):
        return Unsettled(failure.message)
    # A PATCH or a DELETE may be what stops an endpoint's bill, so those are retried despite a long limit.
    wait_s = failure.retry_after_s or 0
    if status == 429 and method in ("GET", "POST") and wait_s > retries.MAX_DELAY_S:
        return ClientError(f"RunPod's rate limit is used up: try again in {wait_s:.0f} s.")
    if status in (401, 403):
        return ClientError(f"{failure.message} RUNPOD_API_KEY must be a key that may manage endpoints.")
    if status in (400, 422):
        return ClientError(f"RunPod refused the request ({status}): {failure.message}")
    return failure


def _problem(text: str) -> str:
    """An RFC 9457 error as a sentence, with RunPod's list of the fields at fault."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        problem = json.loads(text)
        return " ".join(map(str, (problem["detail"], *(problem.get("errors") or ()))))
    return text

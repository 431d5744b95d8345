"""RunPod's REST API, version 2. Every call raises ClientError."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any
from urllib.parse import quote, urlencode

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
_JOBS_HOST = "api.runpod.ai"
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_SECRETS = "/v2/account/secrets"


class Unsettled(ClientError):
    """A request that must not be repeated may have taken effect."""


class Refused(ClientError):
    """RunPod has turned the request down, so it has had no effect."""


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

    def endpoints(self) -> list[Json]:
        """Oldest first. RunPod lets endpoints share a name."""
        return sorted(self._list(ENDPOINTS, "endpoints"), key=lambda one: (one["createdAt"], one["id"]))

    def create(self, body: Json) -> Json:
        """Sent again only after a failure that cannot have made an endpoint; else raises Unsettled."""
        endpoint = block_on(self._call("POST", ENDPOINTS, body, may_repeat=False))
        if not isinstance(endpoint.get("id"), str):
            raise Unsettled("RunPod's reply names no endpoint.")
        return endpoint

    def update(self, endpoint: Json, changes: Json) -> None:
        block_on(self._call("PATCH", path_of(endpoint), changes))

    def delete(self, endpoint: Json) -> None:
        self._unless_done(404, "DELETE", path_of(endpoint))

    def secrets(self) -> list[Json]:
        return self._list(_SECRETS, "secrets")

    def create_secret(self, name: str, value: str) -> None:
        self._unless_done(409, "POST", _SECRETS, {"name": name, "value": value})

    def delete_secret(self, secret: Json) -> None:
        self._unless_done(404, "DELETE", f"{_SECRETS}/{quote(secret['id'], safe='')}")

    def volumes(self, kind: str) -> list[Json]:
        """`kind` is `network` or `global`."""
        return self._list(f"/v2/{kind}-volumes", f"{kind}Volumes")

    def create_volume(self, volume: Json) -> None:
        block_on(self._call("POST", "/v2/network-volumes", volume, may_repeat=False))

    def cost(self, endpoint: Json, days: int) -> float:
        """In dollars, over the last days, of which today is one."""
        query = urlencode({"serverlessId": endpoint["id"], "bucketSize": "day", "lastN": days})
        return sum(
            day.get("totalAmount") or 0 for day in self._list(f"/v2/billing/serverless?{query}", "records")
        )

    async def workers(self, endpoint: Json) -> list[Json]:
        return await self._pages(f"{path_of(endpoint)}/workers", "workers")

    async def log(self, endpoint: Json, worker: str, start: Json) -> AsyncGenerator[Json, None]:
        """A worker's lines, from `tail` or `since`. The stream has no end of its own."""
        path = f"{path_of(endpoint)}/workers/{quote(worker, safe='')}/logs?{urlencode(start)}"
        decoder = Decoder()
        async with self._open("GET", path) as response:
            async for chunk in response.content.iter_any():
                for event in decoder.feed(chunk):
                    if isinstance(event, dict):
                        yield event

    def address(self, endpoint: Json) -> Target:
        """Where the endpoint takes jobs. An API on loopback cannot send the key off this machine."""
        urls = endpoint.get("requestUrls") or {}
        with contextlib.suppress(ClientError):
            reported = Target.parse(urls.get("run") or urls.get("base") or "", "queue")
            if self._is_local and _LOOPBACK.fullmatch(reported.host):
                return reported
            if not self._is_local and reported.base.startswith("https:"):
                return reported
        id = quote(endpoint["id"], safe="")
        if not self.target.at("runpod.io"):
            return Target.parse(f"{self.target.base}/v2/{id}", "queue")
        place = f"{id}.{_JOBS_HOST}" if is_load_balancer(endpoint) else f"{_JOBS_HOST}/v2/{id}"
        return Target.parse(place, "queue")

    def _list(self, path: str, key: str) -> list[Json]:
        return block_on(self._pages(path, key))

    async def _pages(self, path: str, key: str) -> list[Json]:
        found = []
        page = path
        while True:
            reply = await self._call("GET", page)
            if not isinstance(reply.get(key), list):
                raise ClientError(f"{self.target.base}{path} lists no {key}: check --api-url.")
            found += reply[key]
            cursor = (reply.get("pagination") or {}).get("nextCursor")
            if not cursor:
                return found
            page = f"{path}{'&' if '?' in path else '?'}{urlencode({'cursor': cursor})}"

    def _unless_done(self, status: int, method: str, path: str, body: Json | None = None) -> None:
        """`status` is the answer to a repeat, when the first reply was lost."""
        try:
            block_on(self._call(method, path, body))
        except RequestFailed as failure:
            if failure.status != status:
                raise

    async def _call(
        self, method: str, path: str, body: Json | None = None, *, may_repeat: bool = True
    ) -> Json:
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
                if not (may_repeat or was_refused(failure)):
                    raise Unsettled(failure.message) from None
                raise _explained(failure, method) from None

        return await retries.with_retries(attempt, RETRIES)

    def _open(
        self, method: str, path: str, body: Json | None = None
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return _Transport(self.target, self.key, TIMEOUT_S).open(method, path, body, self._masked)


def path_of(endpoint: Json) -> str:
    return f"{ENDPOINTS}/{quote(endpoint['id'], safe='')}"


def is_load_balancer(endpoint: Json) -> bool:
    return endpoint.get("type") == "LOAD_BALANCER"


def was_refused(failure: RequestFailed) -> bool:
    """Whether the request has certainly had no effect."""
    status = failure.status or 0
    return failure.type == errors.UNREACHABLE or (300 <= status < 500 and status != 408)


def _explained(failure: RequestFailed, method: str) -> ClientError:
    status = failure.status or 0
    # A PATCH or a DELETE may be what stops an endpoint's bill, so those are retried despite a long limit.
    wait_s = failure.retry_after_s or 0
    if status == 429 and method in ("GET", "POST") and wait_s > retries.MAX_DELAY_S:
        return Refused(f"RunPod's rate limit is used up: try again in {wait_s:.0f} s.")
    if status in (401, 403):
        return Refused(
            f"{failure.message} RUNPOD_API_KEY must be a key that may manage endpoints and secrets."
        )
    if status in (400, 402, 413, 422):
        return Refused(f"RunPod refused the request ({status}): {failure.message}")
    return failure


def _problem(text: str) -> str:
    """An RFC 9457 error as a sentence, with RunPod's list of the fields at fault."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        problem = json.loads(text)
        return " ".join(map(str, (problem["detail"], *(problem.get("errors") or ()))))
    return text

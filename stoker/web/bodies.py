"""JSON bodies: those of requests, read within bounds of size and time, and those of replies."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from utils import aio, jsonio, text
from utils.errors import InvalidRequest, Overloaded, TooLarge
from utils.scope import Scope

BODY_TIMEOUT_S = 60
WAITING_BODIES = 4  # the bytes that may wait, as a multiple of the largest body

_SMALL_BYTES = 65536  # a body up to this size is not counted: the cap on connections limits those


@dataclass
class _Share:
    """What one request has sent. It counts until the request ends, or its job gets a slot."""

    scope: Scope
    size: int = 0


_shares: dict[object, _Share] = {}  # by the task that answers the request


def json_reply(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = jsonio.dumps(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def read_json(
    request: web.BaseRequest,
    limit_bytes: int,
    timeout_s: float = BODY_TIMEOUT_S,
    *,
    scope: Scope | None = None,
) -> dict[str, Any]:
    """The body as a JSON object, whatever its Content-Type. Anything else raises InvalidRequest.

    A body that will wait as the job of `scope` counts against a budget, beyond which Overloaded is raised.
    """
    try:
        raw = await aio.within(timeout_s, _read(request, limit_bytes, scope))
    except TimeoutError:
        raise InvalidRequest(f"The request body did not arrive in {timeout_s:g} s.", status=408) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidRequest("The request body does not match its length or encoding headers.") from None
    if not raw:
        raise InvalidRequest("The request body is empty: it must be a JSON object.")
    if request.content_type == "multipart/form-data" and raw.startswith(b"--"):
        raise InvalidRequest("The request body is a form: Stoker carries only JSON, and takes no uploads.")
    content = text.decode_unicode(raw, "The request body")
    body = jsonio.read_object(content, "The request body")
    if jsonio.too_deep(body):
        raise InvalidRequest(f"The request body is nested more than {jsonio.MAX_DEPTH} levels deep.")
    if "NaN" in content or "Infinity" in content:
        _refuse_non_finite(body)
    return body


def _refuse_non_finite(body: dict[str, Any]) -> None:
    """Python writes these into JSON. Passed on, they would silently become null."""
    try:
        json.dumps(body, allow_nan=False)
    except ValueError:
        raise InvalidRequest("The request body holds NaN or Infinity, which JSON does not allow.") from None


async def _read(request: web.BaseRequest, limit_bytes: int, scope: Scope | None) -> bytes:
    parts: list[bytes] = []
    size = 0
    # The declared length gives a quick refusal; the count covers chunked and compressed bodies.
    while max(size, request.content_length or 0) <= limit_bytes:
        part = await request.content.readany()
        if not part:
            return b"".join(parts)
        parts.append(part)
        size += len(part)
        if scope and _SMALL_BYTES < size <= limit_bytes:
            _claim(size, scope, WAITING_BODIES * limit_bytes)
    raise TooLarge(f"The request body is larger than the limit of {limit_bytes:,} bytes.")


def _claim(size: int, scope: Scope, budget_bytes: int) -> None:
    """Count this request's body as `size`, or raise Overloaded if waiting bodies would pass the budget."""
    task = asyncio.current_task()
    assert task
    if task not in _shares:
        _shares[task] = _Share(scope)
        task.add_done_callback(_shares.pop)
    _shares[task].size = size
    if sum(one.size for one in _shares.values() if one.scope.sent is None) > budget_bytes:
        _shares[task].size = 0
        raise Overloaded(f"Requests of {budget_bytes:,} bytes in all are waiting already. Try again.")

"""JSON bodies: those of requests, read within bounds of size and time, and those of replies."""

import asyncio
import json
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from utils import jsonio, text
from utils.errors import InvalidRequest, TooLarge

BODY_TIMEOUT_S = 60


def json_reply(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = jsonio.dumps(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def read_json(
    request: web.BaseRequest, limit_bytes: int, timeout_s: float = BODY_TIMEOUT_S
) -> dict[str, Any]:
    """The body as a JSON object, whatever its Content-Type. Anything else raises InvalidRequest."""
    try:
        raw = await asyncio.wait_for(_read(request, limit_bytes), timeout_s)
    except asyncio.TimeoutError:
        raise InvalidRequest(f"The request body did not arrive in {timeout_s:g} s.", status=408) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidRequest("The request body does not match its length or encoding headers.") from None
    if not raw:
        raise InvalidRequest("The request body is empty: it must be a JSON object.")
    content = text.decode(raw, "The request body")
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


async def _read(request: web.BaseRequest, limit_bytes: int) -> bytes:
    parts: list[bytes] = []
    size = 0
    # The declared length gives a quick refusal; the count covers chunked and compressed bodies.
    while max(size, request.content_length or 0) <= limit_bytes:
        if not (part := await request.content.readany()):
            return b"".join(parts)
        parts.append(part)
        size += len(part)
    raise TooLarge(f"The request body is larger than the limit of {limit_bytes:,} bytes.")

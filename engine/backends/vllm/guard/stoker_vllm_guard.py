"""Makes vLLM ask for its key on every route. By itself it leaves /invocations, /tokenize and others open.

vLLM's own Python imports this as `--middleware`, so it is alone in its folder and imports none of Stoker.
"""

import hmac
import os
from typing import Any


class RequireKey:
    """ASGI middleware. /health stays open, because vLLM's own supervisor calls it with no key."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._authorization = os.fsencode(f"Bearer {os.environ['VLLM_API_KEY']}")

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})

    def _has_key(self, scope: dict[str, Any]) -> bool:
        offered = dict(scope["headers"]).get(b"authorization", b"")
        return hmac.compare_digest(offered, self._authorization)

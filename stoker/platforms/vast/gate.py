"""Wraps the SDK's request handler: checks a request before it, and relays the answer after it."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import ClientResponse, web

from stoker.lifecycle import Lifecycle
from stoker.platforms.vast.model_server import forwarded_id
from stoker.web.admission import admit
from stoker.web.bodies import read_json
from stoker.web.respond import refusal
from stoker.web.tracing import trace_of
from utils.errors import EngineUnavailable, InvalidRequest, StokerError, Unsupported
from utils.job import Shape
from utils.routes import Dialect
from utils.scope import Scope

Route = Callable[[Any], Awaitable[web.StreamResponse]]

_NO_SESSIONS = "This worker keeps no sessions: use `endpoint.request`."
# The SDK hashes and compares these unchecked, even for an unsigned request.
_AUTH_FIELDS: dict[str, tuple[type, ...]] = {
    "signature": (str,),
    "url": (str,),
    "reqnum": (int, float),
    "request_idx": (int, float, str),
}


@dataclass
class Admitted:
    """Stands in for the request inside the SDK, which would read a body of any size."""

    request: web.Request
    envelope: dict[str, Any]

    async def json(self) -> dict[str, Any]:
        return self.envelope

    def __getattr__(self, name: str) -> Any:
        return getattr(self.request, name)


class Gate:
    """Answers 503, which sends Vast's client to another worker, while this one starts or stops."""

    def __init__(self, life: Lifecycle, max_body_bytes: int) -> None:
        self.open = False
        self._life = life
        self._max_body_bytes = max_body_bytes

    def guard(self, sdk_route: Route) -> Route:
        async def guarded(request: web.Request) -> web.StreamResponse:
            scope = Scope()
            forwarded_id.set(trace_of(request).request_id)
            try:
                envelope = await read_json(request, self._max_body_bytes, scope=scope)
                _check(envelope)
                if not self.open:
                    raise EngineUnavailable("This worker is starting.")
                # The SDK refuses by expected wait.
                with admit(self._life, scope, request.path, max_waiting=math.inf):
                    return await sdk_route(Admitted(request, envelope))
            except StokerError as error:
                return refusal(Shape({"route": request.path}, self._life.settings).dialect, error)

        return guarded

    async def relay(self, caller: Admitted, answer: ClientResponse) -> web.StreamResponse:
        """Unlike the SDK's own relay, this closes `answer` when the caller leaves, which ends generation."""
        trace_of(caller.request).is_logged = True  # the model server's job has its id
        with contextlib.closing(answer):
            kept = ("Content-Type", "Cache-Control", "Retry-After")
            headers = {name: answer.headers[name] for name in kept if name in answer.headers}
            if answer.content_length is not None or not answer.ok:
                return web.Response(body=await answer.read(), status=answer.status, headers=headers)
            response = web.StreamResponse(status=answer.status, headers=headers)
            with contextlib.suppress(ConnectionResetError):  # the caller left
                await response.prepare(caller.request)
                async for piece in answer.content.iter_any():
                    await response.write(piece)
            return response


async def refuse_session(request: web.Request) -> web.StreamResponse:
    """The SDK would open a session with no signature, and at its end post to a URL of the caller's."""
    return refusal(Dialect.OPENAI, Unsupported(_NO_SESSIONS, param="session_id"))


def _check(envelope: dict[str, Any]) -> None:
    for name in ("auth_data", "payload"):
        if not isinstance(envelope.get(name), dict):
            message = f"`{name}` must be an object: send the reply of Vast's /route/ as `auth_data`, and "
            raise InvalidRequest(message + "the request as `payload`.", param=name, status=422)
    for name, kinds in _AUTH_FIELDS.items():
        if type(envelope["auth_data"].get(name)) not in kinds:
            message = f"`auth_data.{name}` is missing or wrong: send the reply of Vast's /route/ unchanged."
            raise InvalidRequest(message, param="auth_data", status=422)
    if envelope.get("session_id") is not None:
        raise Unsupported(_NO_SESSIONS, param="session_id")

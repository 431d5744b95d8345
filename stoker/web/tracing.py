"""Gives every reply an `x-request-id`, and sees to it that one line of the log has the same."""

import logging
import re
import secrets
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from stoker.web.access import offered_keys
from utils.scope import Scope

log = logging.getLogger("stoker.requests")

HEADER = "x-request-id"

_HARMLESS = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}")
# aiohttp 3.14 warns of a string as the key, and earlier versions have nothing else.
_STORED_AS: Any = web.RequestKey("trace") if hasattr(web, "RequestKey") else "stoker.trace"


@dataclass
class Trace:
    """What the log may say of one request. Its path and query may hold a key or a prompt."""

    request_id: str
    route: str | None = None  # one that the server has
    caller: str | None = None  # the name of its key in API_KEYS
    job_id: str | None = None  # of the job in a queue that it is about
    is_logged: bool = False  # by the line of its job

    def hand_over(self, scope: Scope) -> None:
        """Leave the log line to the job of this scope."""
        scope.request_id = self.request_id
        scope.caller = self.caller
        self.is_logged = True


def trace_of(request: web.BaseRequest) -> Trace:
    if _STORED_AS not in request:
        given = request.headers.get(HEADER, "")
        is_kept = _HARMLESS.fullmatch(given) and given not in offered_keys(request)
        request[_STORED_AS] = Trace(given if is_kept else f"req-{secrets.token_hex(8)}")
    trace: Trace = request[_STORED_AS]
    return trace


def traced(app: web.Application) -> web.Application:
    app.on_response_prepare.append(_mark)
    return app


async def _mark(request: web.Request, response: web.StreamResponse) -> None:
    trace = trace_of(request)
    response.headers[HEADER] = trace.request_id
    if trace.is_logged:
        return
    trace.is_logged = True
    route = trace.route or _matched_route(request)
    line = f"request {trace.request_id}: {request.method} {route or '(unknown route)'} {response.status}"
    if trace.caller:
        line += f", caller {trace.caller}"
    if trace.job_id:
        line += f", job {trace.job_id}"
    fields = {
        "request_id": trace.request_id,
        "caller": trace.caller,
        "route": route,
        "status": response.status,
    }
    log.info("%s", line, extra={"fields": fields})


def _matched_route(request: web.Request) -> str | None:
    """The pattern, such as /status/{job}. A route that takes every path has no name."""
    route = request.match_info.route
    return route.resource.canonical if route.resource and route.method != "*" else None

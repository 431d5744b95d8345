"""The server's routes, and the checks that a request passes on its way to the handler."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from engine.link import Link
from stoker.jobs import Handler
from stoker.lifecycle import Lifecycle
from stoker.platforms.http import metrics
from stoker.platforms.http.settings import HttpSettings
from stoker.web.access import Browsers, check_key
from stoker.web.admission import admit
from stoker.web.bodies import json_reply, read_json
from stoker.web.respond import job_for, refusal, respond
from stoker.web.tracing import trace_of, traced
from utils.errors import InvalidRequest, StokerError, Unauthorized
from utils.job import Shape
from utils.routes import ENGINE_ROUTES, MODELS, ONE_MODEL, ROOT, ROUTES, advice_on
from utils.scope import HUNG_UP, Scope
from utils.settings.server import Keys

HEALTH = "/health"
METRICS = "/metrics"
PING = "/ping"
_SECRET_HEADERS = ("authorization", "proxy-authorization", "x-api-key", "cookie")
_GET = ("GET", "HEAD")
_POST = ("POST",)


class Api:
    def __init__(
        self, handler: Handler, life: Lifecycle, settings: HttpSettings, keys: Keys, browsers: Browsers
    ) -> None:
        self._handler = handler
        self._settings = settings
        self._keys = keys
        self._browsers = browsers
        self._life = life
        self._metrics = metrics.Metrics(life)
        self._pings = (PING, settings.health_check_path)
        self._checks = (*self._pings, HEALTH, ROOT)
        self._methods: dict[str, tuple[str, ...]] = {
            **{path: _GET if route.method == "GET" else _POST for path, route in ROUTES.items()},
            **dict.fromkeys((METRICS, HEALTH, PING), _GET),
            **dict.fromkeys(life.settings.extra_routes, _GET + _POST),
        }

    def app(self) -> web.Application:
        app = web.Application()
        app.router.add_route("*", r"/{path:[\s\S]*}", self._dispatch)
        app.on_response_prepare.append(self._browsers.add_headers)
        return traced(app)

    def health_app(self) -> web.Application:
        async def check(request: web.Request) -> web.Response:
            try:
                self._browsers.check(request)
            except StokerError as error:
                return self._refusal(request.path, error)
            return self._health(request)

        app = web.Application()
        app.add_routes([web.get(path, check) for path in set(self._checks)])
        app.on_response_prepare.append(self._browsers.add_headers)
        return traced(app)

    async def _dispatch(self, request: web.Request) -> web.StreamResponse:
        route = MODELS if request.path.startswith(ONE_MODEL) else request.path
        scope = Scope()
        status = HUNG_UP
        is_check = request.method in _GET and route in self._checks
        trace = trace_of(request)
        trace.route = route if is_check or route in self._methods else None
        try:
            try:
                self._browsers.check(request)
                if is_check:
                    response: web.StreamResponse = self._health(request)
                elif request.method == "OPTIONS":
                    response = self._browsers.preflight(request)
                else:
                    trace.caller = check_key(request, self._keys)
                    response = await self._answer(request, route, scope)
            except StokerError as error:
                response = self._refusal(route, error)
            except ConnectionError:  # while it sent its body
                response = web.Response(status=HUNG_UP)
            # A stream says 200 however it ends, so it counts under the status that it would have had.
            status = scope.status if response.prepared and scope.status else response.status
            return response
        finally:
            if not is_check and route != METRICS and request.method != "OPTIONS":
                self._metrics.record(route if route in self._methods else "other", status, scope)

    async def _answer(self, request: web.Request, route: str, scope: Scope) -> web.StreamResponse:
        if route not in self._methods:
            message = f"There is no route {route[:100]!r}. {advice_on(route)}"
            raise InvalidRequest(message, status=404, type="route_not_found")
        methods = self._methods[route]
        if request.method not in methods:
            response = self._refusal(route, InvalidRequest(f"{route} takes {methods[0]}.", status=405))
            response.headers["Allow"] = ", ".join(methods)
            return response
        if route == METRICS:
            return web.Response(body=self._metrics.page(), headers={"Content-Type": metrics.CONTENT_TYPE})
        posts = request.method == "POST"
        needs_slot = posts or route not in ROUTES
        with admit(self._life, scope, route, self._settings.max_waiting, needs_slot=needs_slot):
            body = await read_json(request, self._settings.max_body_bytes, scope=scope) if posts else None
            if body == {} and route in ENGINE_ROUTES:
                raise InvalidRequest("The request body is an object with no fields.")
            job = job_for(request.path, body, self._life.engines, scope)
            job.raw["headers"] = _for_the_handler(request.headers)
            trace_of(request).hand_over(scope)
            return await respond(
                request, self._handler, job, self._settings.wait_timeout, self._settings.keep_alive
            )

    def _refusal(self, route: str, error: StokerError) -> web.Response:
        return refusal(Shape({"route": route}, self._life.settings).dialect, error)

    def _health(self, request: web.Request) -> web.Response:
        """RunPod reads 204 as "starting". Other probes read every 2xx as ready, so only /ping says it."""
        engines = self._life.engines
        states = {one.role.label: _state(one.link) for one in engines.supervisors}
        each = {"engines": states} if len(states) > 1 else {}
        if self._life.stop.is_set():
            return json_reply({"status": "stopping"}, 503)
        failure = engines.failure
        if failure:
            return json_reply(
                {"status": "failed", "error": self._failure(request, failure), **each}, failure.status
            )
        if engines.is_open:
            return json_reply({"status": "ready", **each})
        if request.path in self._pings:
            return web.Response(status=204)
        return json_reply({"status": "loading", **each}, 503)

    def _failure(self, request: web.Request, error: StokerError) -> dict[str, Any]:
        """Health checks need no key, but the cause quotes the engine's output, so that does."""
        try:
            check_key(request, self._keys)
        except Unauthorized:
            return {**error.details(), "message": "The engine failed. Send the API key to see why."}
        return error.details()


def _state(link: Link) -> str:
    if link.scheduler.failure:
        return "failed"
    if link.scheduler.is_paused:
        return "unloaded"
    return "ready" if link.scheduler.is_open else "loading"


def _for_the_handler(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items() if name.lower() not in _SECRET_HEADERS}

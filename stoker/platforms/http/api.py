"""The server's routes, and the checks that a request passes on its way to the handler."""

from typing import Any

from aiohttp import web

from engine.calls import request as engine_routes
from engine.runtime.supervisor import Supervisor
from stoker.dialects import spoken
from stoker.jobs import Handler
from stoker.platforms.http import metrics
from stoker.platforms.http.settings import HttpSettings
from stoker.web.access import Browsers, check_key
from stoker.web.admission import Admission
from stoker.web.bodies import read_json
from stoker.web.respond import HUNG_UP, Live, refusal, respond
from utils import jsonio
from utils.errors import InvalidRequest, StokerError, Unauthorized
from utils.scope import Trace

HEALTH, METRICS, PING = "/health", "/metrics", "/ping"
_GET, _POST = ("GET", "HEAD"), ("POST",)


class Api:
    def __init__(
        self,
        handler: Handler,
        supervisor: Supervisor,
        settings: HttpSettings,
        key: str | None,
        browsers: Browsers,
    ) -> None:
        self._handler, self._settings, self._key, self._browsers = handler, settings, key, browsers
        self._supervisor, self._link = supervisor, supervisor.link
        self.admission = Admission(self._link, settings.max_waiting)
        self._metrics = metrics.Metrics(supervisor, self.admission.active, self.admission.waiting)
        self._pings = (PING, settings.health_check_path)
        self._checks = (*self._pings, HEALTH, spoken.ROOT)
        self._methods: dict[str, tuple[str, ...]] = {
            **dict.fromkeys((*engine_routes.ROUTES, *spoken.ROUTES), _POST),
            **dict.fromkeys((engine_routes.MODELS, spoken.INFO, METRICS, HEALTH, PING), _GET),
            **dict.fromkeys(supervisor.settings.extra_routes, _GET + _POST),
        }

    def app(self) -> web.Application:
        app = web.Application()
        app.router.add_route("*", r"/{path:[\s\S]*}", self._dispatch)
        app.on_response_prepare.append(self._browsers.add_headers)
        return app

    def health_app(self) -> web.Application:
        async def check(request: web.Request) -> web.Response:
            try:
                self._browsers.check(request)
            except StokerError as error:
                return refusal(request.path, None, error)
            return self._health(request)

        app = web.Application()
        app.add_routes([web.get(path, check) for path in set(self._checks)])
        return app

    async def _dispatch(self, request: web.Request) -> web.StreamResponse:
        route, job, status = request.path, Trace(), HUNG_UP
        is_check = request.method in _GET and route in self._checks
        try:
            try:
                self._browsers.check(request)
                if is_check:
                    response: web.StreamResponse = self._health(request)
                elif request.method == "OPTIONS":
                    response = self._browsers.preflight(request)
                else:
                    check_key(request, self._key)
                    response = await self._answer(request, route, job)
            except StokerError as error:
                response = refusal(route, None, error)
            except ConnectionError:  # while it sent its body
                response = web.Response(status=HUNG_UP)
            status = response.outcome if isinstance(response, Live) else response.status
            return response
        finally:
            if not is_check and route != METRICS and request.method != "OPTIONS":
                self._metrics.record(route if route in self._methods else "other", status, job)

    async def _answer(self, request: web.Request, route: str, job: Trace) -> web.StreamResponse:
        if route not in self._methods:
            message = (
                f"There is no route {route[:100]!r}. OpenAI clients take a base URL that ends in /v1; "
                "EXTRA_ROUTES opens more of the engine's routes."
            )
            raise InvalidRequest(message, status=404, type="route_not_found")
        if request.method not in (methods := self._methods[route]):
            response = refusal(route, None, InvalidRequest(f"{route} takes {methods[0]}.", status=405))
            response.headers["Allow"] = ", ".join(methods)
            return response
        if route == METRICS:
            return web.Response(body=self._metrics.page(), headers={"Content-Type": metrics.CONTENT_TYPE})
        posts = request.method == "POST"
        with self.admission.place(job, needs_slot=posts or route not in (engine_routes.MODELS, spoken.INFO)):
            body = await read_json(request, int(self._settings.max_body_mb * 1e6)) if posts else None
            if body == {} and route in engine_routes.ROUTES:
                raise InvalidRequest("The request body is an object with no fields.")
            return await respond(
                request,
                self._handler,
                route,
                body,
                log_content=self._link.settings.log_content,
                job_trace=job,
                wait_timeout_s=self._settings.wait_timeout,
            )

    def _health(self, request: web.Request) -> web.Response:
        """RunPod reads 204 as "starting". Other probes read every 2xx as ready, so only /ping says it."""
        link = self._link
        said: dict[str, Any]
        if self.admission.closed:
            status, said = 503, {"status": "stopping"}
        elif link.failure:
            status, said = (
                link.failure.status,
                {"status": "failed", "error": self._failure(request, link.failure)},
            )
        elif link.is_open:
            status, said = 200, {"status": "ready"}
        elif request.path in self._pings:
            return web.Response(status=204)
        else:
            status, said = 503, {"status": "loading"}
        return web.Response(body=jsonio.dumps(said), status=status, content_type="application/json")

    def _failure(self, request: web.Request, error: StokerError) -> dict[str, Any]:
        """Health checks need no key, but the cause quotes the engine's output, so that does."""
        try:
            check_key(request, self._key)
        except Unauthorized:
            return {**error.details(), "message": "The engine failed. Send the API key to see why."}
        return error.details()

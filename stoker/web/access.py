"""Who may call: holders of a key, and the web pages that CORS_ORIGINS names."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from utils.errors import Unauthorized
from utils.settings.server import Keys


def offered_keys(request: web.BaseRequest) -> tuple[str, ...]:
    """What the request holds as a Bearer token, as a bare Authorization, and in x-api-key."""
    authorization = request.headers.get("Authorization", "").strip()
    scheme, _, token = authorization.partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else ""
    return bearer, authorization, request.headers.get("x-api-key", "").strip()


def check_key(request: web.BaseRequest, keys: Keys) -> str | None:
    """The caller's name, if its key has one. If there are `keys`, any other caller is Unauthorized."""
    if not keys:
        return None
    offers = [offer.encode(errors="surrogateescape") for offer in offered_keys(request)]
    callers = [
        name
        for offer in offers
        for key, name in keys.items()
        if hmac.compare_digest(offer, key.encode(errors="surrogateescape"))
    ]
    if not callers:
        problem = "wrong" if any(offers) else "missing"
        raise Unauthorized(
            f"The API key is {problem}: send API_KEY, or a key from API_KEYS without its name, "
            "as `Authorization: Bearer <key>` or `x-api-key: <key>`."
        )
    return next(filter(None, callers), None)


class Browsers:
    """Refuses requests from web pages, since any page can post to a loopback port.

    `guarded` says that callers must authenticate, so that pages need no refusal. If there are
    `local_names`, a request under any other host name is refused, which stops DNS rebinding.
    """

    def __init__(
        self, origins: tuple[str, ...], *, guarded: bool, local_names: tuple[str, ...] | None
    ) -> None:
        self._origins = origins
        self._guarded = guarded
        self._local_names = local_names

    def check(self, request: web.BaseRequest) -> None:
        if not self._guarded and "Origin" in request.headers and not self._allowed(request):
            raise _forbidden("A web page may call this server only if CORS_ORIGINS lists its origin.")
        if self._local_names is not None and not self._is_local(request.headers.get("Host", "localhost")):
            raise _forbidden(
                "With no API_KEY, this server answers only to localhost or its address. "
                "Behind a proxy, set API_KEY or ALLOW_NO_KEY=true."
            )

    def preflight(self, request: web.BaseRequest) -> web.Response:
        """Answer a CORS preflight request, which never carries the key."""
        if not self._allowed(request):
            raise _forbidden("CORS_ORIGINS does not list this origin.")
        headers = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Max-Age": "600"}
        wanted = request.headers.get("Access-Control-Request-Headers", "")
        if wanted and wanted.isascii():
            headers["Access-Control-Allow-Headers"] = wanted
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers["Vary"] = "Origin"
            if self._allowed(request):
                origin = "*" if "*" in self._origins else request.headers["Origin"]
                response.headers["Access-Control-Allow-Origin"] = origin
                response.headers["Access-Control-Expose-Headers"] = "Retry-After, x-request-id"

    def _allowed(self, request: web.BaseRequest) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and ("*" in self._origins or origin.lower() in self._origins)

    def _is_local(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name not in (self._local_names or ()) and not name.endswith(".localhost"):
                ipaddress.ip_address(name)  # raises unless it is an address, which cannot be rebound
        except ValueError:
            return False
        return True


def _forbidden(message: str) -> Unauthorized:
    return Unauthorized(message, status=403, type="permission_error")

"""What a URL says: the dialect to speak, and whose key to send."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from stoker.clients.errors import ClientError

Dialect = Literal["openai", "queue", "tgi", "vllm"]

_ROUTE = re.compile(r"(/chat/completions|/completions|/embeddings|/generate_stream|/generate|/runsync|/run)$")
_ROUTE_DIALECTS: dict[str, Dialect] = {
    "/generate": "vllm",
    "/generate_stream": "tgi",
    "/run": "queue",
    "/runsync": "queue",
}
_RUNPOD_ENDPOINT = re.compile(r"/v2/[^/]+$")
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Target:
    base: str  # the URL that routes are added to. It has no query, so it is safe to show and to store
    query: str
    host: str
    dialect: Dialect
    guessed: bool  # TGI and legacy vLLM share `/generate`, so that route alone does not settle the dialect
    chat: bool
    embeds: bool = False

    @classmethod
    def parse(cls, url: str, dialect: Dialect | None = None) -> "Target":
        origin, host, path, query = _split(url.strip())
        found = _ROUTE.search(path)
        route = found[0] if found else ""
        path = path.removesuffix(route)
        is_endpoint = not route and _RUNPOD_ENDPOINT.search(path)
        guessed = route == "/generate" and dialect is None
        if dialect is None:
            dialect = "queue" if is_endpoint else _ROUTE_DIALECTS.get(route, "openai")
        if dialect == "openai" and not route:  # complete a short URL to the API's base
            if is_endpoint:
                path += "/openai"
            if re.fullmatch(r"(.*/v2/[^/]+)?(/openai)?", path):
                path += "/v1"
        return cls(
            base=origin + path,
            query=query,
            host=host,
            dialect=dialect,
            guessed=guessed,
            chat=route == "/chat/completions",
            embeds=route == "/embeddings",
        )

    def at(self, *domains: str) -> bool:
        return any(f".{self.host}".endswith(f".{domain}") for domain in domains)

    @property
    def origin(self) -> tuple[str, str, int]:
        parts = urlsplit(self.base)
        return parts.scheme, self.host, parts.port or _DEFAULT_PORTS[parts.scheme]

    @property
    def gets_openai_variables(self) -> bool:
        """The OPENAI_* variables are for the server in OPENAI_BASE_URL, and for OpenAI if that names none."""
        return self._is_openai_server(os.environ)

    def _is_openai_server(self, env: Mapping[str, str]) -> bool:
        named = env.get("OPENAI_BASE_URL", "").strip()
        if not named:
            return self._over_tls_at("openai.com")
        with contextlib.suppress(ClientError):
            return Target.parse(named).origin == self.origin
        return False

    @property
    def key_variables(self) -> list[str]:
        """The variables whose key may go to this URL. The first that is set is sent."""
        return self._key_variables_in(os.environ)

    def _key_variables_in(self, env: Mapping[str, str]) -> list[str]:
        variables = []
        if self._over_tls_at("runpod.ai", "runpod.io"):  # not runpod.net, where anyone's pod is served
            variables.append("RUNPOD_API_KEY")
        if self._is_openai_server(env):
            variables.append("OPENAI_API_KEY")
        return variables

    def key_in_file(self, variables: Mapping[str, str]) -> str | None:
        """The key for this URL among a file's variables. Its OPENAI_BASE_URL holds for its own key only."""
        names = self._key_variables_in({**os.environ, **variables})
        return next((variables[name] for name in names if name in variables), None)

    def _over_tls_at(self, *domains: str) -> bool:
        return self.base.startswith("https://") and self.at(*domains)

    def key(self, given: str | None) -> str | None:
        if given is None:
            stored = (os.environ.get(name, "").strip() for name in self.key_variables)
            given = next(filter(None, stored), "")
        key = given.strip()
        if not (key.isascii() and key.isprintable()):
            raise ClientError("The API key holds a character that an HTTP header cannot carry.")
        return key or None

    def how_to_give_a_key(self) -> str:
        flag = "Pass the server's key with --api-key (`api_key` in Python)"
        if self.key_variables:
            return f"{flag}, or set {self.key_variables[0]}."
        return f"{flag}, or set OPENAI_API_KEY to it and OPENAI_BASE_URL to {self.base}."

    def proxy(self) -> str | None:
        """The proxy that the environment names for this URL. Loopback never has one."""
        if re.fullmatch(r"localhost|127\.[\d.]+|::1", self.host) or proxy_bypass(self.host):
            return None
        return getproxies().get(urlsplit(self.base).scheme)


def _split(url: str) -> tuple[str, str, str, str]:
    """The origin, host, path and query. With no scheme, localhost, an IP address or a port means http."""
    if "://" not in url:
        local = re.match(r"localhost\b|[\d.]+(/|$)|[^/]*:(?!443\b)\d+(/|$)", url.lower())
        url = f"{'http' if local else 'https'}://{url}"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.port != 0 and not re.search(r"[\s<>\\]", url)
    except ValueError:
        usable = False
    if not usable or not parts.hostname:
        raise ClientError("The URL is not an HTTP address, such as http://localhost:8000/v1.")
    if "@" in parts.netloc:
        raise ClientError("The URL holds a user name or password: pass the key with --api-key instead.")
    return f"{parts.scheme}://{parts.netloc}", parts.hostname.rstrip("."), parts.path.rstrip("/"), parts.query

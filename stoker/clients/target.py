"""What a URL says: the dialect to speak, and whose key to send."""

import os
import re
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
        route = found[0] if (found := _ROUTE.search(path)) else ""
        path = path.removesuffix(route)
        guessed = route == "/generate" and dialect is None
        if dialect is None:
            queue = not route and re.search(r"/v2/[^/]+$", path)
            dialect = "queue" if queue else _ROUTE_DIALECTS.get(route, "openai")
        if dialect == "openai" and not route:
            if re.search(r"/v2/[^/]+$", path):
                path += "/openai"
            if re.fullmatch(r"(.*/v2/[^/]+)?(/openai)?", path):
                path += "/v1"
        return cls(
            origin + path, query, host, dialect, guessed, route == "/chat/completions", route == "/embeddings"
        )

    def at(self, *domains: str) -> bool:
        return any(f".{self.host}".endswith(f".{domain}") for domain in domains)

    @property
    def key_variable(self) -> str | None:
        """The one variable whose key may go to this URL."""
        if self.at("openai.com"):
            return "OPENAI_API_KEY"
        if self.at("runpod.net"):  # a pod's proxy: RunPod's network, but anyone's server
            return None
        shaped = self.dialect == "queue" or re.search(r"/v2/[^/]+/openai(/|$)", self.base)
        return "RUNPOD_API_KEY" if shaped or self.at("runpod.ai", "runpod.io") else "OPENAI_API_KEY"

    def key(self, given: str | None) -> str | None:
        if given is None and self.key_variable:
            given = os.environ.get(self.key_variable)
        key = (given or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ClientError("The API key holds a character that an HTTP header cannot carry.")
        return key or None

    def proxy(self) -> str | None:
        """The proxy that the environment names for this URL. Loopback never has one."""
        if re.fullmatch(r"localhost|127\.[\d.]+|::1", self.host) or proxy_bypass(self.host):
            return None
        return getproxies().get(urlsplit(self.base).scheme)


def _split(url: str) -> tuple[str, str, str, str]:
    if "://" not in url:
        local = re.match(r"localhost\b|[\d.]+(/|$)|[^/]*:(?!443\b)\d+(/|$)", url)
        url = f"{'http' if local else 'https'}://{url}"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.port != 0 and not re.search(r"[\s<>]", url)
    except ValueError:
        usable = False
    if not usable or not parts.hostname:
        raise ClientError("The URL is not an HTTP address, such as http://localhost:8000/v1.")
    if "@" in parts.netloc:
        raise ClientError("The URL holds a user name or password: pass the key with --api-key instead.")
    return f"{parts.scheme}://{parts.netloc}", parts.hostname.rstrip("."), parts.path.rstrip("/"), parts.query

"""Downloads what a job's URLs point to, with none of the worker's keys, cookies or proxies."""

import re
import socket
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from engine.pipeline.pictures import addresses
from engine.pipeline.pictures.media import Unreadable

MAX_BYTES = 32_000_000
MAX_REDIRECTS = 5

_HEADERS = {"User-Agent": "Stoker", "Accept-Encoding": "identity"}
_REDIRECTS = (301, 302, 303, 307, 308)
_NEEDS_NO_QUOTING = re.compile(r"[!-~]*")
# One message for a private host, an unknown one and a closed port, so that it reveals nothing.
_NOT_REACHED = (
    "is a URL of a host that is not public, or cannot be reached. Send it as base64, "
    "or have the worker's owner list the host in PRIVATE_MEDIA_HOSTS"
)


class Hosts(NamedTuple):
    private: Collection[str] = ()  # allowed beside the public ones
    only: Collection[str] = ()  # if there are any, no other host is allowed


class Download(NamedTuple):
    data: bytes
    media_type: str


async def fetch(source: str, hosts: Hosts, on_bytes: Callable[[int], None]) -> Download:
    """Raises Unreadable, which never quotes the URL: it may hold a secret. The caller sets the deadline."""
    try:
        url = _url(source.strip())
        for _ in range(MAX_REDIRECTS + 1):
            async with _session(url, hosts) as session, session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return Download(await _body(response, on_bytes), response.content_type)
                url = url.join(_url(response.headers["Location"]))
    except aiohttp.ClientPayloadError:
        raise Unreadable("is a URL whose download broke off") from None
    except aiohttp.ClientSSLError:
        raise Unreadable("is a URL of a host whose TLS or certificate is not valid") from None
    except (aiohttp.ClientError, OSError, ValueError):
        raise Unreadable(_NOT_REACHED) from None
    raise Unreadable(f"is a URL that redirects more than {MAX_REDIRECTS} times")


def _url(text: str) -> URL:
    """A URL that is already quoted stays as it is, or a signed one would lose its signature."""
    return URL(text, encoded=bool(_NEEDS_NO_QUOTING.fullmatch(text)))


def _session(url: URL, hosts: Hosts) -> aiohttp.ClientSession:
    """For one request. The address is checked as its socket is made, so no later DNS answer can change it."""
    host = (url.raw_host or "").lower()
    if url.scheme not in ("http", "https"):
        raise Unreadable(_NOT_REACHED)
    if hosts.only and host not in hosts.only:
        raise Unreadable("is a URL of a host that is not among the engine's --allowed-media-domains")

    def checked_socket(address_info: Any) -> socket.socket:
        family, kind, protocol, _, (ip, port, *_) = address_info
        if not addresses.may_connect(ip, host, port, hosts.private):
            raise PermissionError
        return socket.socket(family, kind, protocol)

    connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver(), socket_factory=checked_socket)
    return aiohttp.ClientSession(connector=connector, headers=_HEADERS, auto_decompress=False)


async def _body(response: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> bytes:
    too_large = Unreadable(f"is a URL of more than {MAX_BYTES // 10**6} MB")
    if response.status != 200:
        raise Unreadable(f"is a URL that was answered with status {response.status}")
    if (response.content_length or 0) > MAX_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in response.content.iter_any():
        on_bytes(len(chunk))
        body += chunk
        if len(body) > MAX_BYTES:
            raise too_large
    return bytes(body)

"""Binds a port, unless that would open the worker to anyone."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from stoker.web.connections import Runner
from utils.errors import ConfigError
from utils.settings import ServerSettings

LOOPBACK = "127.0.0.1"


@contextlib.asynccontextmanager
async def listening(
    app: web.Application,
    host: str,
    port: int,
    settings: ServerSettings,
    *,
    shutdown_timeout_s: float = 1,
    **server_options: Any,
) -> AsyncIterator[str]:
    """Serve `app` and yield a base URL that reaches it from this machine, or raise ConfigError.

    A handler is cancelled when its client hangs up. Port 0 picks a free port.
    """
    if not (settings.keys or settings.allow_no_key or await _is_loopback(host)):
        raise ConfigError(
            f"Listening on {host} would let anyone who can reach this machine use it. "
            "Set API_KEY, or ALLOW_NO_KEY=true if something else guards the port."
        )
    runner = Runner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=shutdown_timeout_s, **server_options
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except (OSError, OverflowError, UnicodeError) as error:
            raise _cannot_listen(host, port, error) from None
        address, bound_port = runner.addresses[0][:2]
        address = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address)
        if ":" in address:
            address = f"[{address}]"
        yield f"http://{address}:{bound_port}"
    finally:
        await runner.cleanup()


async def _is_loopback(host: str) -> bool:
    if not host:  # the socket library's spelling of "every interface"
        return False
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, None, error) from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _cannot_listen(host: str, port: int | None, error: Exception) -> ConfigError:
    code = getattr(error, "errno", None)
    if code == errno.EADDRINUSE:
        return ConfigError(f"Port {port} is in use on {host}: stop what listens there, or pick another port.")
    if code == errno.EACCES:
        return ConfigError(f"This user may not listen on port {port}: pick a port above 1023.")
    if isinstance(error, OverflowError):
        return ConfigError(f"{port} is not a port: it must be between 0 and 65535.")
    return ConfigError(f"Cannot listen on {host!r}: it must be an address or name of this machine ({error}).")
